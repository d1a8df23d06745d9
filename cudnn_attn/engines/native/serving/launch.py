"""Launches a serving step's kernels."""

import functools
import secrets
from typing import Any

from torch import Tensor

from cudnn_attn.checks.values import next_power_of_2
from cudnn_attn.engines.args import Again, Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native import heuristics
from cudnn_attn.engines.native.extras import ScoreLayout, score_addresses, score_params
from cudnn_attn.engines.native.operands import NO_OPERAND, UNIT, View, mapped, places_of
from cudnn_attn.engines.native.params import (
    NO_EXTRAS,
    OPEN,
    Addresses,
    Cache,
    CacheScale,
    Params,
    Schedule,
    ServingParams,
    SplitListing,
    SplitLists,
    Strides,
    Tiling,
    Tree,
)
from cudnn_attn.engines.native.problem import LONGEST, Sizes, problem_of
from cudnn_attn.engines.native.repeats import repeating
from cudnn_attn.engines.native.serving import kernels
from cudnn_attn.engines.native.serving.caches import Form, placing, queries
from cudnn_attn.engines.native.serving.layout import ServingLayout, layout_of
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.structs import SeqlenParams, address
from cudnn_attn.masks import trees
from cudnn_attn.runtime.params import packed
from cudnn_attn.runtime.recordings import Launch, recorded
from cudnn_attn.runtime.torch_private import current_stream

_Sizes = tuple[int, int, int, bool]  # a `Sizes`, which is slower to make
_NO_CACHE_OPTIONS = (0, 0, 0, 0), (0, 0, ())
_READY = 1 | secrets.randbits(63)  # see `Partials` in csrc/decode/decode.cu


def serve(spec: Spec, variant: kernels.Variant, sms: int, index: int) -> Runner[Args]:
    """`sms` is how many SMs of GPU `index` it may take."""
    order, place = spec.order, placing(spec)

    @functools.lru_cache(maxsize=256)
    def laid_out(sizes: _Sizes, longest: int, v_in_k: bool) -> ServingLayout:
        chosen = variant._replace(v_in_k=v_in_k)
        return layout_of(spec, chosen, Sizes(*sizes), longest, sms)

    def launches(
        addresses: list[int],
        of_queries: View,
        forms: tuple[Form, Form],
        shape: tuple[_Sizes, int, bool],
        seqs: SeqlenParams | None,
        may_pad: bool,
        options: ScoreLayout | None,
        steps: tuple[Any, ...],
    ) -> list[Launch]:
        keys, k_head, k_page, v_head, v_page = addresses[:5]
        workspace, _, q, k, v, out, lse, k_scale, v_scale, tree, depths, *others = addresses[5:]
        layout, seqs = laid_out(*shape), seqs or SeqlenParams.dense(*shape[0][:2], keys)
        header, counts, begin, end, tiles, partials, flags, lses, outs, _ = (
            workspace + start for start in layout.starts
        )
        schedule, rule = Schedule(header, begin, end), layout.rule
        lists = SplitLists(counts, tiles, partials) if layout.way == "listed" else SplitLists()
        rest = (
            problem_of(spec, Sizes(*shape[0])),
            Addresses(out, lse, *score_params(spec, others, options, shape[0][0]).tensors),
            Tiling(rule.rows, spec.hg, 1, 1, *heuristics.Order.usual(rule.slots)),
        )
        operands = [NO_OPERAND] * 5
        if layout.way != "decode" and not variant.fp8:
            for i, (d, token, *_) in enumerate(forms, 1):
                strides = Strides(token=token // UNIT or 1)
                operands[i] = mapped(0, d, strides, layout.variant.box, index)
        params = ServingParams(
            Params._make((*operands, *rest, schedule, 0, OPEN, NO_EXTRAS)),
            queries(q, of_queries, order),
            _cache(k, k_head, k_page, forms[0]),
            _cache(v, v_head, v_page, forms[1]),
            *(seqs, rule, lists),
            CacheScale(k_scale, steps[0]),
            CacheScale(v_scale, steps[1]),
            Tree(tree, depths, *steps[2]),
            *(outs, lses, layout.partial_rows, flags, _READY),
        )
        params, grid = packed(params), layout.entries * spec.hg
        if layout.way == "decode":
            return [Launch(kernels.decode(variant), params, grid)]
        made = [Launch(kernels.forward(layout.variant), params, grid)]
        if layout.way == "listed":
            listing = Launch(kernels.SCHEDULE_SPLITS, SplitListing(schedule, lists, seqs, rule), 1)
            made = [listing, made[0]._replace(grid=min(grid, rule.slots), overlaps=True)]
        if layout.partials or may_pad:
            most = min(grid, sms) * (1 if spec.descriptor.sm_margin else kernels.MERGE_CTAS_PER_SM)
            made.append(Launch(kernels.merge(variant.dtype), params, most, True))
        return made

    launch, may_share = recorded(launches, index), variant.is_sliced and spec.d_v <= spec.d
    element_bytes, batch, tokens = spec.kv_dtype.itemsize, order.find("b"), order.find("s")
    has_other_values, group = spec.d_v != spec.d, spec.h // spec.hg

    def capacity(keys: int) -> int:
        """The count of keys that a dense call's launches are worked out for."""
        return next_power_of_2(keys) if spec.flexible and 1 < 2 * keys < LONGEST else keys

    def growing(again: Again, most: int, forms: tuple[Form, Form]) -> Again:
        def grown(q: Tensor, k: Tensor, v: Tensor, *results: Tensor) -> bool:
            shape, strides, of_values = k.shape, k.stride(), v.stride()
            k_form, k_head, k_page = v_form, v_head, v_page = place(shape, strides)
            if has_other_values or of_values != strides:
                v_form, v_head, v_page = place(v.shape, of_values)
            if capacity(keys := shape[tokens]) != most or (k_form, v_form) != forms:
                return False
            return again(q, k, v, *results, numbers=(keys, k_head, k_page, v_head, v_page))

        return grown

    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        depths = None
        addresses, views = places_of((args.q, args.k, args.v), held, element_bytes)
        if (info := args.seqlens) is None:
            b, seqs, keys = views[0][0][batch], None, views[1][0][tokens]
            sizes = b, (longest := views[0][0][tokens]), capacity(keys), False
        else:
            b, longest, keys = info.b, max(min(info.longest_q, spec.s_q), 1), info.keys
            if longest * group < variant.rows:  # a partial result then has room for no more rows
                info = info.bounded(longest, keys)
            seqs = SeqlenParams.of(info)
            sizes = b, info.rows, keys, info.packed_q
        v_in_k = may_share and addresses[1] == addresses[2] and views[1][1] == views[2][1]
        shape = sizes, longest, v_in_k
        workspace = args.out.new_empty((size := laid_out(*shape).starts[-1]) // 2)
        if variant.depths:
            held.append(depths := trees.depths(args["tree"]))
        of_cache, steps = _of_cache(args, depths)
        others, options = score_addresses(spec, args, b, held)
        addresses += args.out.data_ptr(), address(args.lse), *of_cache, *others
        k, v = place(*views[1]), place(*views[2])
        numbers, forms = (keys, *k[1:], *v[1:]), (k.form, v.form)
        addresses[:0] = *numbers, workspace.data_ptr(), 0  # it has no counter outside its workspace
        may_pad = info is not None and (info.pads_queries or longest < info.rows)
        key = views[0], forms, shape, seqs, may_pad, options, steps
        recording = launch(current_stream(index), addresses, *key)
        if not (held or may_share or spec.has_scales or spec.tree_drafts) and options is None:
            args.again = repeating(recording, size, None, numbers)
            if spec.flexible and seqs is None:
                args.again, args.may_grow = growing(args.again, sizes[2], forms), True

    return run


def _of_cache(args: Args, depths: Tensor | None) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The addresses of the two scales and the tree, and the other fields of their structs."""
    if args.scales is None and args.tree is None:
        return _NO_CACHE_OPTIONS
    given = (None, None) if args.scales is None else (args.scales.k, args.scales.v)
    k, v = (x if isinstance(x, Tensor) else None for x in given)
    x = args.tree
    of_tree = () if x is None else (x.shape[1], x.stride(0) * (len(x) > 1), *x.stride()[1:])
    steps = 0 if k is None else k.dim(), 0 if v is None else v.dim(), of_tree
    return (address(k), address(v), address(x), address(depths)), steps


def _cache(at: int, head_stride: int, page_step: int, form: Form) -> Cache:
    _, token, unit, _ = form
    return Cache(at, head_stride, page_step, unit, token // unit)
