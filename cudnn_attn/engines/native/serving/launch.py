"""Launches a serving step's kernels."""

import functools
import secrets
from typing import Any

from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native import heuristics
from cudnn_attn.engines.native.extras import may_stray, score_params
from cudnn_attn.engines.native.operands import NO_OPERAND, loadable
from cudnn_attn.engines.native.params import (
    OPEN,
    UNSPLIT,
    Addresses,
    CacheScale,
    Fp8Scales,
    Params,
    Schedule,
    ServingParams,
    SplitListing,
    SplitLists,
    Tiling,
    Tree,
)
from cudnn_attn.engines.native.problem import Sizes, problem_of
from cudnn_attn.engines.native.serving import kernels
from cudnn_attn.engines.native.serving.caches import cache_of, queries
from cudnn_attn.engines.native.serving.layout import layout_of
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.structs import SeqlenParams, address, scale_strides
from cudnn_attn.masks import trees
from cudnn_attn.runtime.launches import derived, recorded, step

_READY = 1 | secrets.randbits(63)  # see `Partials` in csrc/decode/decode.cu


def serve(spec: Spec, variant: kernels.Variant, sms: int, index: int) -> Runner[Args]:
    """`sms` is how many SMs of GPU `index` it may take."""
    arch, order, group = variant.arch, spec.order, spec.h // spec.hg
    may_share = variant.may_find_v_in_k and spec.d_v <= spec.d
    page_inverse = (2**31 - 1) // spec.page_size if spec.page_size else 0
    merges_per_sm = 1 if spec.descriptor.sm_margin else kernels.MERGE_CTAS_PER_SM

    @recorded
    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        (q, k, v), info = map(loadable, (args.q, args.k, args.v)), args.batch(order)
        sizes, longest = Sizes.of(info), max(min(info.longest_q, spec.s_q), 1)
        if longest * group < variant.rows:  # a partial result then has room for no more rows
            info = info.bounded(longest, info.keys)
        v_in_k = may_share and k.data_ptr() == v.data_ptr() and k.stride() == v.stride()
        own = variant._replace(v_in_k=v_in_k, checks_indices=may_stray(spec, args, sizes))
        layout = derived(functools.partial(layout_of, spec, own), sizes, longest, sms)
        own, rule = own._replace(narrow=layout.narrow), layout.rule
        workspace = args.out.new_empty((layout.starts[-1] // 2,))
        base = workspace.data_ptr()
        header, counts, begin, end, tiles, partials, flags, lses, outs = (
            base + start for start in layout.starts[:-1]
        )
        schedule, seqs = Schedule(header, begin, end), SeqlenParams.of(info)
        tiles, partials = tiles if layout.way == "listed" else 0, partials if layout.partials else 0
        lists = SplitLists(counts, tiles, partials)
        caches, operands = (
            [cache_of(arch.name, x, spec.key_order) for x in (k, v)],
            [NO_OPERAND] * 5,
        )
        if layout.way != "decode":
            for i, (x, cache) in enumerate(zip((k, v), caches, strict=True), 1):
                operands[i] = arch.cache_operand(own, cache, x.shape[-1], index)
        scores = score_params(spec, args, sizes.b, held, serving=True)
        extras = scores.extras
        if variant.fp8_queries:
            extras = extras._replace(scales=Fp8Scales(address(getattr(args.scales, "q", None))))
        common = (
            *(*operands, problem_of(arch.name, spec, sizes)),
            Addresses(args.out.data_ptr(), address(args.lse), *scores.tensors),
            Tiling(rule.rows, spec.hg, 1, 1, *heuristics.Order.usual(sms * own.tiles.ctas_per_sm)),
            *(schedule, UNSPLIT, 0, OPEN, extras),
        )
        rows = queries(arch.name, q, order)
        rope = rows._replace(data=rows.data + 2 * kernels.ROPE_FROM)
        if args.q_rope is not None:
            held.append(q_rope := loadable(args.q_rope))
            rope = queries(arch.name, q_rope, order)
        depths = step(trees.depths, args["tree"]) if variant.depths else None
        params = ServingParams._make(
            (
                *(Params._make(common), rows, rope, *caches, seqs, rule, lists),
                *(_scale(getattr(args.scales, name, None)) for name in "kv"),
                _tree(args.tree, depths),
                *(outs, lses, layout.partial_rows, page_inverse, flags, _READY),
            )
        )
        device, grid = q.device, layout.entries * spec.hg
        if layout.way == "decode":
            return kernels.decode(own).launch(device, params, grid)
        if layout.way == "listed":
            few, many = kernels.SCHEDULE_SPLITS
            lister = few if sizes.b <= few.threads else many
            lister.launch(device, SplitListing(schedule, lists, seqs, rule), 1)
            ctas = derived(min, grid, arch.most_ctas(own.tiles.ctas_per_sm, sms))
            kernels.forward(own).launch(device, params, ctas, overlaps=arch.is_persistent)
        else:
            kernels.forward(own).launch(device, params, grid)
        if info.pads_queries or longest < info.rows or layout.partials:
            most = derived(min, grid, sms) * merges_per_sm
            kernels.merge(variant.dtype).launch(device, params, most, overlaps=arch.is_persistent)
        return None

    return run


def _scale(x: Any) -> CacheScale:
    return CacheScale(x.data_ptr(), *scale_strides(x)) if isinstance(x, Tensor) else CacheScale()


def _tree(visible: Tensor | None, depths: Tensor | None) -> Tree:
    if visible is None:
        return Tree()
    (entries, drafts, _), (to_entry, *steps) = visible.shape, visible.stride()
    of_depths = 0 if depths is None else step(Tensor.data_ptr, depths)
    return Tree(visible.data_ptr(), of_depths, drafts, to_entry * (entries > 1), *steps)
