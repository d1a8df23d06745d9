"""Launches a serving step's kernels."""

import functools
import math
import secrets
from typing import Any

from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90 import heuristics
from cudnn_attn.engines.sm90.extras import Scoring, scoring, told
from cudnn_attn.engines.sm90.operands import NO_OPERAND, View, operand, places_of
from cudnn_attn.engines.sm90.params import (
    NO_EXTRAS,
    OPEN,
    Addresses,
    Cache,
    CacheScale,
    ItemListing,
    Params,
    Schedule,
    ServingParams,
    SplitLists,
    Tiling,
    Tree,
)
from cudnn_attn.engines.sm90.problem import (
    Sizes,
    problem_of,
)
from cudnn_attn.engines.sm90.repeats import repeating
from cudnn_attn.engines.sm90.serving import kernels
from cudnn_attn.engines.sm90.serving.layout import Layout, layout_of
from cudnn_attn.engines.spec import Spec, Stride
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.structs import Rows, SeqlenParams, address
from cudnn_attn.runtime.params import packed
from cudnn_attn.runtime.recordings import Launch, recorded
from cudnn_attn.runtime.torch_private import current_stream

_Sizes = tuple[int, int, int, bool]  # a `Sizes`, which is slower to make
_NO_CACHE_OPTIONS = (0, 0, 0), (0, 0, ())
_READY = 1 | secrets.randbits(63)  # see `Partials` in csrc/decode.cu


def serve(spec: Spec, variant: kernels.Variant, blocks: int, index: int) -> Runner[Args]:
    """`blocks` is how many multiprocessors of GPU `index` it may take."""
    order = spec.order

    @functools.lru_cache(maxsize=256)
    def laid_out(sizes: _Sizes, longest: int, values_in_keys: bool) -> Layout:
        chosen = variant._replace(values_in_keys=values_in_keys)
        return layout_of(spec, chosen, Sizes(*sizes), longest, blocks)

    def launches(
        addresses: list[int],
        views: tuple[View, ...],
        shape: tuple[_Sizes, int, bool],
        seqs: SeqlenParams | None,
        options: Scoring | None,
        steps: tuple[Any, ...],
    ) -> list[Launch]:
        workspace, _, q, k, v, out, lse, k_scale, v_scale, tree, *others = addresses
        layout, seqs = laid_out(*shape), seqs or SeqlenParams.dense(*shape[0][:3])
        header, counts, begin, end, items, partials, flags, lses, outs, _ = (
            workspace + start for start in layout.starts
        )
        schedule, rule = Schedule(header, begin, end), layout.rule
        lists = SplitLists(counts, items, partials) if layout.way == "listed" else SplitLists()
        rest = (
            problem_of(spec, Sizes(*shape[0])),
            Addresses(out, lse, *told(spec, others, options, shape[0][0]).tensors),
            Tiling(rule.rows, spec.hg, 1, 1, *heuristics.sections(rule.slots)),
        )
        operands = [NO_OPERAND] * 5
        if layout.way != "decode" and not variant.fp8:
            box = layout.variant.box
            operands[1:3] = (operand(0, x, spec.key_order, box, index) for x in views[1:])
        params = ServingParams(
            Params._make((*operands, *rest, schedule, 0, OPEN, NO_EXTRAS)),
            _queries(q, views[0], order),
            _cache(k, views[1], spec),
            _cache(v, views[2], spec),
            *(seqs, rule, lists),
            CacheScale(k_scale, steps[0]),
            CacheScale(v_scale, steps[1]),
            Tree(tree, *steps[2]),
            *(outs, lses, layout.partial_rows, flags, _READY),
        )
        params, grid = packed(params), layout.entries * spec.hg
        if layout.way == "decode":
            return [Launch(kernels.decode(variant), params, grid)]
        made = [Launch(kernels.forward(layout.variant), params, grid)]
        if layout.way == "listed":
            listing = Launch(kernels.LIST_ITEMS, ItemListing(schedule, lists, seqs, rule), 1)
            made = [listing, made[0]._replace(blocks=min(grid, rule.slots), overlaps=True)]
        if layout.partials or spec.ragged:
            most = min(grid, blocks) * (1 if spec.descriptor.sm_margin else kernels.MERGE_RESIDENTS)
            made.append(Launch(kernels.merge(variant.dtype), params, most, True))
        return made

    launch, may_share = recorded(launches, index), variant.is_sliced and spec.d_v <= spec.d
    element_bytes, batch, tokens = spec.kv_dtype.itemsize, order.find("b"), order.find("s")

    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        addresses, views = places_of((args.q, args.k, args.v), held, element_bytes)
        if (info := args.seqlens) is None:
            b, seqs = views[0][0][batch], None
            sizes = b, (longest := views[0][0][tokens]), views[1][0][tokens], False
        else:
            b, seqs, longest = info.b, SeqlenParams.of(info), info.longest_q
            sizes = b, info.rows, info.keys, info.packed_q
        values_in_keys = may_share and addresses[1] == addresses[2] and views[1][1] == views[2][1]
        shape = sizes, longest, values_in_keys
        workspace = args.out.new_empty((size := laid_out(*shape).starts[-1]) // 2)
        (of_cache, steps), (others, options) = _of_cache(args), scoring(spec, args, b, held)
        addresses += args.out.data_ptr(), address(args.lse), *of_cache, *others
        addresses[:0] = workspace.data_ptr(), 0  # it has no counter outside its workspace
        recording = launch(current_stream(index), addresses, views, shape, seqs, options, steps)
        if not (held or may_share or spec.has_scales or spec.tree_drafts) and options is None:
            args.again = repeating(recording, size, None)

    return run


def _of_cache(args: Args) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The addresses of the two scales and the tree, and the other fields of their structs."""
    if args.scales is None and args.tree is None:
        return _NO_CACHE_OPTIONS
    given = (None, None) if args.scales is None else (args.scales.k, args.scales.v)
    k, v = (x if isinstance(x, Tensor) else None for x in given)
    x = args.tree
    of_tree = () if x is None else (x.shape[1], x.stride(0) * (len(x) > 1), *x.stride()[1:])
    steps = 0 if k is None else k.dim(), 0 if v is None else v.dim(), of_tree
    return (address(k), address(v), address(x)), steps


def _queries(at: int, view: View, order: str) -> Rows:
    _check_reach(view, 2, 16)
    batch, head, token, _ = Stride.of(order, view[1])
    return Rows(at, 2 * batch, 2 * token, 2 * head)


def _cache(at: int, view: View, spec: Spec) -> Cache:
    element_bytes = spec.kv_dtype.itemsize
    steps = tuple([step * element_bytes * (n > 1) for n, step in zip(*view, strict=True)])
    page, head, token, _ = Stride.of(spec.key_order, steps)
    unit = math.gcd(page, token)
    unit = unit if 0 < unit < 2**31 else 16
    _check_reach(view, element_bytes, unit)
    return Cache(at, head, unit, page // unit, token // unit)


def _check_reach(view: View, element_bytes: int, unit: int) -> None:
    """The kernels number a tensor's rows in 31 bits, which count such units of bytes."""
    last = sum([(n - 1) * step for n, step in zip(*view, strict=True)]) * element_bytes
    if last >= 2**31 * unit:
        reason = f"takes no tensor with these strides that spans over {2 * unit} GiB"
        raise UnsupportedError({"sm90": reason})
