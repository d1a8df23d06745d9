"""Launches a serving step: the list of its items, the forward, and the merge of the splits."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90.operands import NO_OPERAND, Place, places_of
from cudnn_attn.engines.sm90.params import (
    NO_EXTRAS,
    OPEN,
    Addresses,
    CacheScale,
    Params,
    Schedule,
    ServingParams,
    SplitLists,
    SplitPlan,
    SplitRule,
    Tiling,
    Tree,
)
from cudnn_attn.engines.sm90.problem import (
    LONGEST,
    REMEMBERED_CALLS,
    Sizes,
    problem_of,
    score_inputs,
)
from cudnn_attn.engines.sm90.serving import kernels
from cudnn_attn.engines.spec import Spec, Stride
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.structs import Rows, SeqlenParams, address
from cudnn_attn.runtime.jit import Prepared, enqueue
from cudnn_attn.runtime.params import packed
from cudnn_attn.runtime.torch_private import current_stream

_ENTRY_BYTES = 48  # of a `SplitSequence`
_Options = tuple[CacheScale, CacheScale, Tree]
_NO_OPTIONS = CacheScale(), CacheScale(), Tree()


class Layout(NamedTuple):
    """A step's work and its workspace, for one call's sizes."""

    variant: kernels.Variant
    rule: SplitRule
    is_small: bool  # see `SmallStep` in csrc/splits.cuh
    entries: int  # tiles and their splits, at most
    partials: int  # those of them that are splits, at most
    partial_rows: int
    starts: tuple[int, ...]  # bytes to each part of the workspace, and to its end

    @staticmethod
    def of(
        spec: Spec, variant: kernels.Variant, sizes: Sizes, longest: int, blocks: int
    ) -> "Layout":
        """No sequence has more than `longest` queries."""
        group, band = spec.h // spec.hg, spec.band
        if sizes.rows * group >= LONGEST:
            raise UnsupportedError({"sm90": "takes no 2**29 queries and heads of a group"})
        mean = min(sizes.mean(sizes.rows), longest)
        if variant.has_few_rows_form and (longest if mean > 1 else 1) * group <= kernels.FEW_ROWS:
            variant = variant._replace(few_rows=True)
        elif variant.heads.narrow and mean * group <= 64:
            variant = variant._replace(narrow=True)
        tiles, rows = variant.tiles, min(variant.rows, longest * group)
        widest = sizes.keys
        if band.low is not None and band.high is not None:
            widest = min(widest, max(band.high - band.low, 0) + band.sinks + rows)
        slots, shortest = (
            blocks * tiles.residents,
            1 if variant.few_rows else 2 if rows <= 16 else 4,
        )
        shortest = LONGEST // tiles.block if spec.batch_invariant else shortest
        whole = sizes.most_tiles(sizes.rows * group, variant.rows)
        most_splits = -(-widest // (tiles.block * shortest))
        # A `SplitRule` makes no split shorter than this many of them allow.
        most = min(4 * slots // spec.hg, 2 * whole * most_splits) + 1
        rule = SplitRule(variant.rows, group, spec.hg, tiles.block, widest, slots, shortest, most)
        partials = (most + 1) * (most_splits > 1)
        entries = whole + partials
        is_small = sizes.b <= 32 and 2 * whole * spec.hg <= slots
        if is_small:  # the rule then makes no more items than there are slots
            entries = min(slots // spec.hg, whole * max(most_splits, 1))
            partials = entries * (most_splits > 1)
        lses = 4 * partials * spec.hg * rows
        lists = _ENTRY_BYTES * entries, _ENTRY_BYTES * partials
        parts = 16, 16, 4 * sizes.b, 4 * sizes.b, *lists, lses, lses * spec.d_v
        starts = itertools.accumulate((0, *(round_up(part, 16) for part in parts)))
        return Layout(variant, rule, is_small, entries, partials, rows, tuple(starts))


def serve(spec: Spec, variant: kernels.Variant, blocks: int, index: int) -> Runner[Args]:
    """`blocks` is how many multiprocessors of GPU `index` it may take."""
    order = spec.order

    @functools.lru_cache(maxsize=256)
    def laid_out(sizes: Sizes, longest: int, values_in_keys: bool) -> Layout:
        chosen = variant._replace(values_in_keys=values_in_keys)
        return Layout.of(spec, chosen, sizes, longest, blocks)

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
        header, counts, begin, end, items, partials, lses, outs, _ = (
            workspace + start for start in layout.starts
        )
        schedule, rule = Schedule(header, begin, end), layout.rule
        lists = SplitLists() if layout.is_small else SplitLists(counts, items, partials)
        rest = (
            problem_of(spec, shape[0]),
            Addresses(*addresses),
            Tiling(rule.rows, spec.hg, 1, 1, 0, 0),
        )
        common = Params._make((*[NO_OPERAND] * 5, *rest, schedule, 0, OPEN, NO_EXTRAS))
        q = _rows(places[0], order, 2)
        k, v = (_rows(place, spec.key_order, spec.kv_dtype.itemsize) for place in places[1:])
        params = packed(
            ServingParams(
                common, q, k, v, seqs, rule, lists, *options, outs, lses, layout.partial_rows
            )
        )
        forward, grid = kernels.forward(layout.variant), layout.entries * spec.hg
        if layout.is_small:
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


def _rows(place: Place, order: str, element_bytes: int) -> Rows:
    batch, head, token, _ = (step * element_bytes for step in Stride.of(order, place[2]))
    return Rows(place[0], batch, token, head)
