"""The `sm90` engine. Its kernels take every size at run time, so no shape compiles anything."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import DEFAULT, Config, Pass
from cudnn_attn.engines.rewrites.base import Launch, Lowering, Quirk
from cudnn_attn.engines.rewrites.fp8 import WIDEN_FP8
from cudnn_attn.engines.rewrites.gradients import SHARED_KEYS
from cudnn_attn.engines.rewrites.operands import (
    HEADS_OF_EIGHT,
    SCALE_SIGN,
    SMALLEST_SCALE,
    overflows,
)
from cudnn_attn.engines.sm90 import kernels
from cudnn_attn.engines.sm90.backward import Layout, backward
from cudnn_attn.engines.sm90.forward import forward
from cudnn_attn.engines.sm90.heuristics import head_class
from cudnn_attn.engines.sm90.problem import LONGEST, Sizes
from cudnn_attn.engines.spec import Feature, Spec
from cudnn_attn.errors import AttentionError, UnsupportedError, invalid
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.target import Target

ONE_PASS, TWO_KERNELS = Config("one pass"), Config("two kernels")


class Sm90Engine:
    name = "sm90"
    version = 1
    ignores_declared_sizes = True
    features = frozenset(Feature) - {
        *(Feature.FP32, Feature.FP64, Feature.PAGED, Feature.MASK, Feature.DROPOUT)
    }
    rewrites: Sequence[Quirk[Any, Any]] = (WIDEN_FP8, HEADS_OF_EIGHT, SHARED_KEYS, SCALE_SIGN)

    def refusals(self, spec: Spec, target: Target) -> list[str]:
        if target.sm != 90:
            return [f"has no kernel for {f'sm_{target.sm}' if target.sm else target.name}"]
        bias, dtype = spec.bias, torch.bfloat16 if spec.fp8 else spec.dtype
        by_key = (
            bias and bias.one_row and bias.dtype == dtype and not (bias.pre_scale or spec.dbias)
        )
        counts = [spec.s_q, spec.s_kv, spec.b * spec.h, abs(spec.band.origin or 0)]
        counts += [spec.tokens_q, spec.tokens_kv] if spec.packed and not spec.flexible else []
        faults = {
            "takes no head size over 512": head_class(spec.d, spec.d_v) is None,
            "takes only a bias of one row, in q's dtype, with no gradient": bias and not by_key,
            "takes no softcap under 2**-40": 0 < spec.softcap < SMALLEST_SCALE,
            "takes no length, offset or b * h of 2**29": max(counts) >= LONGEST,
        }
        return [reason for reason, holds in faults.items() if holds] + overflows(spec)

    def configs(self, spec: Spec, target: Target) -> Sequence[Config]:
        return [DEFAULT, ONE_PASS, TWO_KERNELS] if _has_two_ways(spec) else [DEFAULT]

    def build(self, spec: Spec, target: Target, config: Config, *, dry: bool) -> Pass:
        blocks = target.multiprocessors - (margin := spec.descriptor.sm_margin)
        if blocks < 1:
            expected = f"fewer than this GPU's {target.multiprocessors} multiprocessors"
            raise invalid("sm_margin", margin, expected)
        index = None if dry else target.index or 0
        lowering = Lowering[Spec, Args](
            target, lambda s, _: _launch(s, config, blocks, index), dry=dry
        )
        built = lowering.finish(self.name, lowering.lower(spec, self.rewrites))
        return dataclasses.replace(built, keeps_margin=True)


def _has_two_ways(spec: Spec) -> bool:
    """One pass adds up dq in no fixed order."""
    heads = head_class(spec.d, spec.d_v)
    return bool(spec.backward and not spec.deterministic and heads and heads.one_pass)


def _launch(spec: Spec, config: Config, blocks: int, index: int | None) -> Launch[Args]:
    """With no GPU's `index`, nothing is compiled."""
    variant, workspace = kernels.Variant.of(spec), 0
    needed: list[Kernel[Any]] = [kernels.SCHEDULE] if spec.ragged else []
    needed += [kernels.find_keys(variant.dtype)] * variant.bias
    one_pass = {ONE_PASS: True, TWO_KERNELS: False}.get(config) if _has_two_ways(spec) else False
    if not spec.backward:
        name = "forward"
        needed += [kernels.forward(variant, tiles) for tiles in variant.heads.forwards]
    else:
        lengths = (spec.tokens_q, spec.tokens_kv) if spec.packed else (spec.s_q, spec.s_kv)
        layout = Layout.of(
            spec, variant.heads, Sizes(spec.b, *lengths, spec.packed), blocks, one_pass
        )
        if not (spec.flexible or spec.packed):  # any other plan takes calls of several sizes
            one_pass = layout.one_pass
        ways = {None: "one pass or two kernels", True: "one pass", False: "two kernels"}
        name, workspace = f"backward in {ways[one_pass]}", _workspace_bytes(spec, layout)
        needed += [kernels.sum_splits(variant.dtype)]
        needed += [] if one_pass else kernels.two_kernels(variant).all
        needed += [] if one_pass is False else kernels.one_pass(variant).all
    name += f", heads of {variant.heads.d}/{variant.heads.d_v}"
    if index is None:
        return Launch(spec, name, workspace_bytes=workspace)
    try:
        shared, common = kernels.load(needed, index), (spec, variant, blocks, index)
    except AttentionError as error:  # as from an NVRTC or a driver that is too old
        raise UnsupportedError({Sm90Engine.name: str(error)[:300]}) from None
    run = backward(*common, one_pass) if spec.backward else forward(*common)
    return Launch(spec, name, run, workspace, shared)


def _workspace_bytes(spec: Spec, layout: Layout) -> int:
    """Each call takes what its own sizes need. This is for the plan's capacity."""
    size = layout.starts[-1]
    if spec.flexible and not spec.packed:
        size = size * spec.tokens_q // max(spec.b * spec.s_q, 1)
    keys = spec.tokens_kv if spec.by_tokens else spec.b * spec.s_kv
    return size + 4 * (layout.splits > 1) * layout.splits * keys * spec.hg * (spec.d + spec.d_v)
