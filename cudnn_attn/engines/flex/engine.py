"""The `cudnn_intervals` engine, for masks that are no band.

It takes each row's ranges of keys, and skips every tile that they miss. Its kernels are compiled
once for each head geometry, and serve any lengths and any mask.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor.resolved import FEW_RANGES
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import DEFAULT, Config, Pass
from cudnn_attn.engines.flex import frontend
from cudnn_attn.engines.flex.kernel import NAME, FlexKernel
from cudnn_attn.engines.flex.varlen import with_lengths
from cudnn_attn.engines.rewrites.base import Kind, Launch, Lowering, Quirk
from cudnn_attn.engines.rewrites.fp8 import WIDEN_FP8
from cudnn_attn.engines.rewrites.operands import SCALE_SIGN, overflows, pad_heads
from cudnn_attn.engines.rewrites.sinks import SINK_LOGITS
from cudnn_attn.engines.rewrites.unseen import UNSEEN_KEYS
from cudnn_attn.engines.spec import GRID_LIMIT, Feature, Spec
from cudnn_attn.runtime.target import Target

_GPUS = (90, 100, 103)


def _head_sizes(spec: Spec) -> tuple[int, int]:
    d, d_v = round_up(spec.d, 8), round_up(spec.d_v, 8)
    if max(d, d_v) <= 128:
        return d, d_v
    return (192, 128) if d <= 192 and d_v <= 128 else (256, 256)


_HEAD_SIZES: Quirk[Spec, Args] = Quirk(
    "it takes only some head sizes",
    "they are padded with zeros",
    kind=Kind.REFUSED,
    applies=lambda s: _head_sizes(s) != (s.d, s.d_v),
    remedy=lambda s, lower: pad_heads(s, lower, *_head_sizes(s)),
    test="odd_head_size",
)


class FlexEngine:
    name = NAME
    version = 1
    ignores_declared_sizes = False
    needs_mask_ranges = True
    features = frozenset(
        {Feature.BF16, Feature.FP16, Feature.FP8, Feature.MASK, Feature.VARLEN}
        | {Feature.SINK_TOKENS, Feature.SINK_LOGITS, Feature.DETERMINISTIC, Feature.LSE_GRADIENT}
    )
    rewrites: Sequence[Quirk[Any, Any]] = (
        WIDEN_FP8,
        SINK_LOGITS,
        UNSEEN_KEYS,
        SCALE_SIGN,
        _HEAD_SIZES,
    )

    def refusals(self, spec: Spec, target: Target) -> list[str]:
        if target.sm not in _GPUS:
            return [f"has no kernel for {f'sm_{target.sm}' if target.sm else target.name}"]
        mask, elements = spec.mask, spec.replace(flexible=False).most_elements
        # Reading the lengths back is worth its wait only where cudnn needs gigabytes.
        reads_back = spec.deterministic and not (mask or spec.band.sinks or spec.flexible)
        many = mask and (not mask.row_ranges or (mask.row_ranges > FEW_RANGES and mask.key_edges))
        faults = {
            "takes no lengths that only the GPU knows": spec.ragged and not reads_back,
            "takes no head size over 256": max(spec.d, spec.d_v) > 256,
            f"takes no batch or heads beyond {GRID_LIMIT}": max(spec.b, spec.h) > GRID_LIMIT,
            "takes no tensor of 2**31 elements": elements >= 2**31,
            f"a row may see more than {FEW_RANGES} ranges of keys": many,
            "takes a band only at fixed lengths": spec.flexible and not mask,
            f"{frontend.NAME} or a package it needs is not installed": not frontend.is_installed(),
        }
        return [reason for reason, holds in faults.items() if holds] + overflows(spec)

    def needs_maxima(self, target: Target) -> bool:
        return False

    def configs(self, spec: Spec, target: Target) -> Sequence[Config]:
        return [DEFAULT]

    def build(self, spec: Spec, target: Target, config: Config, *, dry: bool) -> Pass:
        name, kernels = f"flex_attention_{spec.kind.direction}_sm{target.sm}", []

        def bottom(spec: Spec, number: int) -> Launch[Args]:
            if dry:
                return Launch(spec, name, workspace_bytes=_workspace_bytes(spec))
            kernel = FlexKernel(spec, torch.device(f"cuda:{target.index}"))
            kernels.append(kernel)
            shared = kernel.is_compiled
            if spec.mask or not torch.cuda.is_current_stream_capturing():
                kernel.set_up()
            run = with_lengths(kernel) if spec.ragged else kernel
            return Launch(spec, name, run, _workspace_bytes(spec), shared)

        def can_capture() -> bool:
            """Planning a band's tiles waits for the GPU, and so does reading a batch's lengths."""
            return all(kernel.band_plan for kernel in kernels)

        lowering = Lowering(target, bottom, dry=dry)
        built = lowering.finish(NAME, lowering.lower(spec, self.rewrites))
        return built if spec.mask else dataclasses.replace(built, can_capture=can_capture)


def _workspace_bytes(spec: Spec) -> int:
    """A backward's fp32 accumulators, but for their padding to whole tiles."""
    rows, keys = spec.b * spec.s_q, spec.b * spec.s_kv
    rows, keys = (spec.tokens_q, spec.tokens_kv) if spec.packed else (rows, keys)
    for_keys = keys * spec.hg * (spec.d + spec.d_v) * (spec.h > spec.hg)
    return 4 * (rows * spec.h * (spec.d + 2) + for_keys) * spec.backward
