"""Launches a serving step's kernels."""

import functools
import math
import secrets
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90 import heuristics
from cudnn_attn.engines.sm90.operands import NO_OPERAND, Place, places_of
from cudnn_attn.engines.sm90.params import (
    NO_EXTRAS,
    OPEN,
    Addresses,
    Cache,
    CacheScale,
    Params,
    Schedule,
    ServingParams,
    SplitLists,
    SplitPlan,
    Tiling,
    Tree,
)
from cudnn_attn.engines.sm90.problem import (
    REMEMBERED_CALLS,
    Sizes,
    problem_of,
    score_inputs,
)
from cudnn_attn.engines.sm90.serving import kernels
from cudnn_attn.engines.sm90.serving.layout import Layout, layout_of
from cudnn_attn.engines.spec import Spec, Stride
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.structs import Rows, SeqlenParams, address
from cudnn_attn.runtime.jit import Prepared, enqueue
from cudnn_attn.runtime.params import packed
from cudnn_attn.runtime.torch_private import current_stream

_Options = tuple[CacheScale, CacheScale, Tree]
_NO_OPTIONS = CacheScale(), CacheScale(), Tree()
_READY = secrets.randbits(63)  # see `Partials` in csrc/decode.cu


def serve(spec: Spec, variant: kernels.Variant, blocks: int, index: int) -> Runner[Args]:
    """`blocks` is how many multiprocessors of GPU `index` it may take."""
    order = spec.order

    @functools.lru_cache(maxsize=256)
    def laid_out(sizes: Sizes, longest: int, values_in_keys: bool) -> Layout:
        chosen = variant._replace(values_in_keys=values_in_keys)
        return layout_of(spec, chosen, sizes, longest, blocks)

    @functools.lru_cache(maxsize=REMEMBERED_CALLS)
    def launches(
        places: tuple[Place, ...],
        addresses: tuple[Any, ...],
        options: _Options,
        shape: tuple[Sizes, int, bool],
        seqs: SeqlenParams,
        workspace: int,
    ) -> list[Prepared]:
        layout = laid_out(*shape)
        header, counts, begin, end, items, partials, flags, lses, outs, _ = (
            workspace + start for start in layout.starts
        )
        schedule, rule = Schedule(header, begin, end), layout.rule
        lists = SplitLists(counts, items, partials) if layout.way == "listed" else SplitLists()
        rest = (
            problem_of(spec, shape[0]),
            Addresses(*addresses),
            Tiling(rule.rows, spec.hg, 1, 1, *heuristics.sections(rule.slots)),
        )
        common = Params._make((*[NO_OPERAND] * 5, *rest, schedule, 0, OPEN, NO_EXTRAS))
        q = _queries(places[0], order)
        k, v = (_cache(place, spec.key_order, spec.kv_dtype.itemsize) for place in places[1:])
        last = outs, lses, layout.partial_rows, flags, _READY
        params = packed(ServingParams(common, q, k, v, seqs, rule, lists, *options, *last))
        grid = layout.entries * spec.hg
        if layout.way == "decode":
            return [kernels.decode(variant).prepared(index, params, grid)]
        forward = kernels.forward(layout.variant)
        if layout.way == "small":
            made = [forward.prepared(index, params, grid)]
        else:
            plan = kernels.PLAN.prepared(index, SplitPlan(schedule, lists, seqs, rule), 1)
            made = [plan, forward.prepared(index, params, min(grid, rule.slots), overlaps=True)]
        if layout.partials or spec.ragged:
            most = blocks if spec.descriptor.sm_margin else 2 * blocks
            made.append(
                kernels.merge(variant.dtype).prepared(index, params, min(grid, most), overlaps=True)
            )
        return made

    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        _, k, v = places = places_of((args.q, args.k, args.v), held, spec.kv_dtype.itemsize)
        info = args.batch(order)
        values_in_keys = variant.is_sliced and k[::2] == v[::2] and spec.d_v <= spec.d
        shape = Sizes(info.b, info.rows, info.keys, info.packed_q), info.longest_q, values_in_keys
        addresses = args.out.data_ptr(), address(args.lse), *score_inputs(args, info.b, held)
        workspace = args.out.new_empty(laid_out(*shape).starts[-1], dtype=torch.uint8)
        seqs, at = SeqlenParams.of(info), workspace.data_ptr()
        enqueue(
            launches(places, addresses, _options(args), shape, seqs, at),
            index,
            current_stream(index),
        )

    return run


def _options(args: Args) -> _Options:
    if args.scales is None and args.tree is None:
        return _NO_OPTIONS
    k, v, tree = _NO_OPTIONS
    if args.scales is not None:
        given = args.scales.k, args.scales.v
        k, v = (CacheScale(x.data_ptr(), x.dim()) if isinstance(x, Tensor) else k for x in given)
    if (x := args.tree) is not None:
        tree = Tree(x.data_ptr(), x.shape[1], x.stride(0) * (len(x) > 1), *x.stride()[1:])
    return k, v, tree


def _queries(place: Place, order: str) -> Rows:
    _check_reach(place, 2, 16)
    batch, head, token, _ = (2 * step for step in Stride.of(order, place[2]))
    return Rows(place[0], batch, token, head)


def _cache(place: Place, order: str, element_bytes: int) -> Cache:
    steps = tuple(step * element_bytes * (n > 1) for n, step in zip(*place[1:], strict=True))
    page, head, token, _ = Stride.of(order, steps)
    unit = math.gcd(page, token)
    unit = unit if 0 < unit < 2**31 else 16
    _check_reach(place, element_bytes, unit)
    return Cache(place[0], head, unit, page // unit, token // unit)


def _check_reach(place: Place, element_bytes: int, unit: int) -> None:
    """The kernels number a tensor's rows in 31 bits, which count such units of bytes."""
    last = sum((n - 1) * step for n, step in zip(*place[1:], strict=True)) * element_bytes
    if last >= 2**31 * unit:
        reason = f"takes no tensor with these strides that spans over {2 * unit} GiB"
        raise UnsupportedError({"sm90": reason})
