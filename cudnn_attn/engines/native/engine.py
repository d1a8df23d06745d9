"""The engine of one architecture. Its kernels take every size at run time, so no shape compiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import DEFAULT, Config, Pass
from cudnn_attn.engines.native import fp8, kernels, top_k
from cudnn_attn.engines.native.architecture import Architecture
from cudnn_attn.engines.native.backward import BackwardLayout, backward, guiding_band
from cudnn_attn.engines.native.forward import forward
from cudnn_attn.engines.native.problem import LONGEST, Sizes
from cudnn_attn.engines.native.serving import kernels as serving_kernels
from cudnn_attn.engines.native.serving import launch as serving
from cudnn_attn.engines.native.serving.layout import layout_of
from cudnn_attn.engines.native.serving.scope import has_odd_heads, serves
from cudnn_attn.engines.rewrites.base import Launch, Lowering, Quirk
from cudnn_attn.engines.rewrites.filled_rows import filled_rows
from cudnn_attn.engines.rewrites.fp8 import WIDEN_FP8, WIDEN_QUERIES, widen
from cudnn_attn.engines.rewrites.gradients import SHARED_KEYS
from cudnn_attn.engines.rewrites.operands import (
    HEADS_OF_EIGHT,
    SCALE_SIGN,
    SMALLEST_SCALE,
    overflows,
    pad_heads,
)
from cudnn_attn.engines.rewrites.unseen import UNSEEN_KEYS, may_hide_keys
from cudnn_attn.engines.spec import Feature, Spec
from cudnn_attn.errors import AttentionError, UnsupportedError, invalid
from cudnn_attn.functions.program import learned
from cudnn_attn.kernels.casts import RECAST
from cudnn_attn.kernels.mask_tiles import MAP_BIAS, MAP_MASK, SORT_STRIPS
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.target import Target

TESTED_ON = (90,)  # the compute capabilities that the GPU tests have run on
FUSED, SPLIT = Config("one pass"), Config("two kernels")  # stored tunings hold these names
# These load whole KV blocks, also where a window starts inside one. In int8, a block has one scale.
_BEHIND_A_WINDOW = dataclasses.replace(
    UNSEEN_KEYS,
    applies=lambda s: (
        bool(kernels.is_block_sparse(s) or s.dropout or s.fp8)
        and s.band.low is not None
        and may_hide_keys(s)
    ),
)
_FILLED_ROWS = filled_rows(caps_weights=True)
_OF_TRAINING = (_FILLED_ROWS, HEADS_OF_EIGHT, SHARED_KEYS, _BEHIND_A_WINDOW, SCALE_SIGN)
_ODD_CACHE = dataclasses.replace(
    HEADS_OF_EIGHT,
    reason="a cache's heads must fill whole 16 bytes",
    applies=has_odd_heads,
    remedy=lambda s, lower: pad_heads(s, lower, round_up(s.d, 16), round_up(s.d_v, 16)),
)
_OF_SERVING: Sequence[Quirk[Any, Any]] = (_ODD_CACHE, SCALE_SIGN)
# Where the forward has chosen its own format, the backward gets the inputs as they came.
_AFTER_EIGHT_BITS = dataclasses.replace(
    WIDEN_FP8,
    applies=lambda s: s.backward,
    remedy=lambda s, lower: widen(s, lower, fp8.chooses_format),
)
_OF_TOP_K = top_k.TOP_K_AS_PAGES, top_k.TOP_K_AS_MASK

_NOT_FOR_TANGENTS = frozenset(
    {Feature.MASK, Feature.BIAS, Feature.SOFTCAP, Feature.ALIBI, Feature.SCORE_MOD, Feature.DROPOUT}
)


class _Gpu(NamedTuple):
    arch: Architecture
    sm: int
    sms: int  # that a pass may take
    index: int | None  # type: ignore[assignment]  # None compiles nothing
    loaded: list[Kernel[Any]]

    def load(self, needed: list[Kernel[Any]]) -> bool:
        self.loaded.extend(needed)
        try:
            return kernels.load(needed, self.sm, self.index or 0)
        except AttentionError as error:  # as from an NVRTC or a driver that is too old
            raise UnsupportedError({self.arch.name: str(error)[:300]}) from None


class NativeEngine:
    version = 1
    ignores_declared_sizes = True
    needs_mask_ranges = False
    features = frozenset(Feature) - {Feature.FP32, Feature.FP64}
    rewrites: Sequence[Quirk[Any, Any]] = (
        *_OF_TOP_K,
        WIDEN_FP8,
        *_OF_TRAINING,
        WIDEN_QUERIES,
        _ODD_CACHE,
    )

    def __init__(self, arch: Architecture) -> None:
        self.arch, self.name = arch, arch.name

    def refusals(self, spec: Spec, target: Target) -> list[str]:
        if target.sm not in self.arch.gpus:
            return [f"has no kernel for {f'sm_{target.sm}' if target.sm else target.name}"]
        repeats = spec.deterministic or spec.batch_invariant
        counts = [spec.s_q, spec.s_kv, spec.b * spec.h, abs(spec.band.origin or 0)]
        counts += [spec.tokens_q, spec.tokens_kv] if spec.packed and not spec.flexible else []
        spec = top_k.rewritten(spec)
        invariant = spec.batch_invariant and not (spec.backward or spec.tangent)
        needs_serving = spec.page_size or spec.tree_drafts or invariant
        heads = self.arch.head_class(spec.d, spec.d_v)
        fits, is_plain = serves(spec) or heads, _NOT_FOR_TANGENTS.isdisjoint(spec.features)
        faults = {
            "takes no head size over 512, but for 576 in inference": not fits,
            "takes pages, trees and batch_invariant only with no dropout, the first two with heads"
            " that fill whole 16 bytes, and the last with an FP8 q only over pages": needs_serving
            and not serves(spec),
            "takes only a post-scale bias": spec.bias and spec.bias.pre_scale,
            "sums the gradients of a bias and of captured tensors in no fixed order": repeats
            and _learns(spec),
            "takes a forward-mode derivative only up to head size 256, and with no mask, bias,"
            " softcap, ALiBi, score_mod or dropout": spec.tangent
            and not (is_plain and heads and heads.tangent),
            "takes no softcap under 2**-40": 0 < spec.softcap < SMALLEST_SCALE,
            "takes no length, offset or b * h of 2**29": max(counts) >= LONGEST,
        }
        return [reason for reason, holds in faults.items() if holds] + overflows(spec)

    def needs_maxima(self, target: Target) -> bool:
        return False

    def configs(self, spec: Spec, target: Target) -> Sequence[Config]:
        if self.arch.is_portable and target.sm == 90 and not spec.descriptor.engine:
            return []  # `tune` need not time it beside Hopper's own
        return [DEFAULT, FUSED, SPLIT] if _may_fuse(self.arch, spec) else [DEFAULT]

    def build(self, spec: Spec, target: Target, config: Config, *, dry: bool) -> Pass:
        sms = target.multiprocessors - (margin := spec.descriptor.sm_margin)
        if sms < 1:
            expected = f"fewer than this GPU's {target.multiprocessors} multiprocessors"
            raise invalid("sm_margin", margin, expected)
        index = None if dry else target.index or 0
        gpu = _Gpu(self.arch, target.sm, sms, index, [])
        is_serving = serves(inner := top_k.rewritten(spec))
        launch, rewrites = (_serve, _OF_SERVING) if is_serving else (_train, _OF_TRAINING)
        lowering = Lowering[Spec, Args](target, lambda s, _: launch(s, config, gpu), dry=dry)
        run = lowering.lower(spec, (*_OF_TOP_K, _widening(self.arch, inner), *rewrites))
        built = lowering.finish(self.name, run, needs_bounds=False, checks_lengths=True)
        untested = () if target.sm in TESTED_ON else tuple(gpu.loaded)
        if is_serving and not spec.fp8 and set(built.workarounds) <= set(map(str, _OF_TOP_K)):
            built = dataclasses.replace(built, q_rope_from=serving_kernels.ROPE_FROM)
        return dataclasses.replace(built, keeps_margin=self.arch.is_persistent, untested=untested)


def _widening(arch: Architecture, spec: Spec) -> Quirk[Any, Any]:
    """The rewrite for whatever is in FP8 and has no kernel."""
    if arch.has_fp8 and fp8.has_kernel(spec):
        return _AFTER_EIGHT_BITS
    is_cache = serves(spec) and (spec.page_size or not spec.fp8)
    return WIDEN_QUERIES if is_cache else WIDEN_FP8


def _learns(spec: Spec) -> bool:
    """Whether the pass finds more gradients than those of q, k and v."""
    return spec.dbias or bool(spec.backward and spec.score_mod and learned(spec.score_mod))


def _may_fuse(arch: Architecture, spec: Spec) -> bool:
    """The fused backward has no registers left for a full bias.

    It can sum dQ in a fixed order only where all earlier KV tiles add to a block that one does.
    """
    heads = arch.head_class(spec.d, spec.d_v)
    skips_tiles = spec.mask or spec.bias or guiding_band(spec).low is not None
    can_order = heads and heads.orders_dq and not skips_tiles
    needs_split = spec.batch_invariant or kernels.has_table(spec) or _learns(spec)
    needs_split = needs_split or (spec.deterministic and not can_order)
    return bool(spec.backward and not needs_split and heads and heads.fused)


def _before_scores(spec: Spec) -> list[Kernel[Any]]:
    """The kernels that find what a key bias or a mask hides."""
    has_key_bias = spec.bias is not None and spec.bias.one_row
    find_keys = kernels.find_keys(spec.dtype, kernels.has_wide_bias(spec))
    of_mask: list[Kernel[Any]] = [MAP_MASK, SORT_STRIPS] if spec.mask else []
    return [*[find_keys] * has_key_bias, *of_mask]


def _serve(spec: Spec, config: Config, gpu: _Gpu) -> Launch[Args]:
    arch, sm, sms, index, _ = gpu
    variant = serving_kernels.Variant.of(spec, arch, sm)
    most = (LONGEST - 1) * spec.hg // spec.h  # a flexible plan may declare more than any call has
    sizes = Sizes(
        spec.b, min(spec.tokens_q if spec.packed else spec.s_q, most), spec.s_kv, spec.packed
    )
    workspace = layout_of(spec, variant, sizes, spec.s_q, sms).starts[-1]
    name = f"serving forward{' in FP8' * spec.fp8}, heads of {variant.heads.d}/{variant.heads.d_v}"
    if index is None:
        return Launch(spec, name, workspace_bytes=workspace)
    shared = gpu.load([*variant.kernels, *_before_scores(spec)])
    run = serving.serve(spec, variant, sms, index)
    return Launch(spec, name, fp8.around(spec, run, False) if spec.fp8 else run, workspace, shared)


def _train(spec: Spec, config: Config, gpu: _Gpu) -> Launch[Args]:
    arch, _, sms, index, _ = gpu
    variant, workspace = kernels.Variant.of(spec, arch), 0
    needed: list[Kernel[Any]] = [kernels.SCHEDULE] if spec.ragged else []
    needed += [*_before_scores(spec), *[MAP_BIAS] * variant.table]
    fused = {FUSED: True, SPLIT: False}.get(config) if _may_fuse(arch, spec) else False
    if spec.tangent:
        name = "tangent"
        needed += [kernels.tangent(variant)]
    elif not spec.backward:
        name = "forward" + " in eight bits" * spec.fp8
        forms = [variant, *[variant._replace(int8=True)] * spec.fp8]
        needed += [kernels.forward(x, tiles) for x in forms for tiles in variant.heads.forwards]
        for tiles in variant.heads.forwards * spec.fp8:
            needed += [RECAST, *fp8.quantizers(variant.heads.d, tiles.block)]
    else:
        lengths = (spec.tokens_q, spec.tokens_kv) if spec.packed else (spec.s_q, spec.s_kv)
        layout = BackwardLayout.of(
            spec, variant.heads, Sizes(spec.b, *lengths, spec.packed), sms, fused
        )
        is_gated = spec.mask and layout.fused and variant.heads.masked_fused_from
        if not (spec.flexible or spec.packed or is_gated):  # nothing varies
            fused = layout.fused
        names = {None: "one pass or two kernels", True: "one pass", False: "two kernels"}
        name, workspace = f"backward in {names[fused]}", _workspace_bytes(spec, layout)
        needed += kernels.splitting(variant)
        for is_fused in (False, True) if fused is None else (fused,):
            needed += kernels.backward(variant, is_fused, spec.deterministic).all
    name += f", heads of {variant.heads.d}/{variant.heads.d_v}"
    if index is None:
        return Launch(spec, name, workspace_bytes=workspace)
    shared, common = gpu.load(needed), (spec, variant, sms, index)
    run = backward(*common, fused) if spec.backward else forward(*common)
    return Launch(spec, name, fp8.around(spec, run, True) if spec.fp8 else run, workspace, shared)


def _workspace_bytes(spec: Spec, layout: BackwardLayout) -> int:
    """Each call takes what its own sizes need. This is for the plan's capacity."""
    partials = layout.starts.schedule - layout.starts.partials
    size = layout.starts.end - partials
    if spec.flexible and not spec.packed:
        size = size * spec.tokens_q // max(spec.b * spec.s_q, 1)
    if spec.dbias and spec.bias:
        size += 4 * spec.bias.b * spec.bias.h * (1 if spec.bias.one_row else spec.s_q) * spec.s_kv
    return size + partials
