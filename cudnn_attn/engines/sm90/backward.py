"""Launches a backward: in two kernels, or in one pass that adds up dq in fp32."""

import functools
import itertools
from typing import Any, NamedTuple

from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90 import heuristics, kernels
from cudnn_attn.engines.sm90.counters import counters_of
from cudnn_attn.engines.sm90.extras import preparer
from cudnn_attn.engines.sm90.heuristics import HeadClass
from cudnn_attn.engines.sm90.operands import NO_OPERAND, Place, operand, places_of
from cudnn_attn.engines.sm90.params import (
    OPEN,
    Addresses,
    Extras,
    Gate,
    Gradient,
    Params,
    Problem,
    Sums,
)
from cudnn_attn.engines.sm90.problem import (
    REMEMBERED_CALLS,
    Side,
    Sizes,
    list_bytes,
    problem_of,
    schedule,
    score_inputs,
)
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.mask_tiles import SAMPLE, TILE
from cudnn_attn.kernels.structs import SeqlenParams, address
from cudnn_attn.runtime.jit import THREADS, Kernel, Prepared, enqueue
from cudnn_attn.runtime.params import packed
from cudnn_attn.runtime.torch_private import current_stream


class Layout(NamedTuple):
    """A backward's work and its workspace, for one call's sizes."""

    one_pass: bool
    problem: Problem
    by_keys: Side
    by_queries: Side
    by_statistics: Side
    splits: int
    starts: tuple[int, ...]  # bytes to the statistics, dq's sums, the lists of tiles, and the end

    @staticmethod
    def of(
        spec: Spec, heads: HeadClass, sizes: Sizes, blocks: int, one_pass: bool | None
    ) -> "Layout":
        if one_pass is None:
            one_pass = heuristics.prefers_one_pass(heads, spec.band, sizes.typical(sizes.keys))
        dkv = heads.one_pass if one_pass and heads.one_pass else heads.dkv
        rows = dkv.block if one_pass else 64
        by_statistics = by_queries = Side.of(sizes, False, rows, spec.h, blocks)
        if not one_pass:
            by_queries = Side.of_queries(spec, sizes, heads.dq.warpgroups // heads.slices, blocks)
        keys, units = 64 if heads.is_wide else 64 * dkv.warpgroups, spec.hg * heads.slices
        items, queries = sizes.most_tiles(sizes.keys, keys) * units, sizes.typical(sizes.rows)
        splits = heuristics.splits(items, queries * spec.h // spec.hg, blocks)
        splits = 1 if spec.batch_invariant else splits
        grouped = one_pass and spec.h > spec.hg
        section = heuristics.GROUPED_ONE_PASS_SECTION if grouped else heuristics.SECTION
        by_keys = Side.of(sizes, True, keys, units * splits, blocks, splits, section)
        sides = by_keys, by_queries, by_statistics
        padded = by_statistics.tiles * rows
        parts = 16 * spec.h * padded, 4 * heads.d * spec.h * padded * one_pass
        starts = itertools.accumulate((0, *parts, list_bytes(sizes, sides) * spec.ragged))
        return Layout(one_pass, problem_of(spec, sizes, padded), *sides, splits, tuple(starts))


def backward(
    spec: Spec, variant: kernels.Variant, blocks: int, index: int, one_pass: bool | None
) -> Runner[Args]:
    """With `one_pass` None, each call's sizes decide."""
    heads, order = variant.heads, spec.order
    counters, sum_splits = counters_of(index), kernels.sum_splits(variant.dtype)
    prepare = preparer(spec)
    most_helpers = blocks if spec.descriptor.sm_margin else 2**31 - 1

    @functools.lru_cache(maxsize=64)
    def laid_out(sizes: Sizes) -> list[tuple[Layout, Gate]]:
        """The ways that are launched. They share one workspace."""
        usual = Layout.of(spec, heads, sizes, blocks, one_pass)
        if not (spec.mask and one_pass is None and usual.one_pass and usual.splits == 1):
            return [(usual, OPEN)]
        if (other := Layout.of(spec, heads, sizes, blocks, False)).splits > 1:
            return [(usual, OPEN)]
        rows = spec.mask.b * spec.mask.h * min(sizes.rows, spec.s_q)
        least = min(
            rows * heuristics.ONE_PASS_UNDER_A_MASK_FROM[heads.d] // TILE**2 // SAMPLE + 1, 2**30
        )
        return [(usual, Gate(least, 2**31 - 1)), (other, Gate(0, least))]

    @functools.lru_cache(maxsize=REMEMBERED_CALLS)
    def launches(
        places: tuple[Place, ...],
        addresses: tuple[Any, ...],
        sizes: Sizes,
        seqs: SeqlenParams | None,
        workspace: int,
        counter: int,
        extras: Extras,
        number: int,
    ) -> list[Prepared]:
        layout, gate = laid_out(sizes)[number]
        statistics, dq_sums, tile_lists, _ = (workspace + start for start in layout.starts)
        tensors = packed(Addresses._make((*addresses, statistics, dq_sums * layout.one_pass)))
        sides = [layout.by_keys, layout.by_queries]
        sides += [layout.by_statistics] * heads.is_wide
        lists, made = schedule(seqs, sizes, sides, tile_lists, index)

        def add(kernel: Kernel[Params], side: Side, most: int, boxes: tuple[int, ...] = ()) -> None:
            """`boxes` has the rows in a box of q, k, v, dout and out, as far as it loads them."""
            loaded = [operand(x, order, n, index) for x, n in zip(places, boxes, strict=False)]
            rest = (
                layout.problem,
                tensors,
                side.tiling,
                lists[sides.index(side)],
                counter,
                gate,
                extras,
            )
            params = Params._make((*loaded, *[NO_OPERAND] * (5 - len(loaded)), *rest))
            made.append(kernel.prepared(index, params, min(side.items, most)))

        way = (kernels.one_pass if layout.one_pass else kernels.two_kernels)(variant)
        keys, rows = heads.dq.block, way.tiles.block
        if way.find_statistics:
            add(way.find_statistics, layout.by_statistics, most_helpers)
        if way.dq:
            add(way.dq, layout.by_queries, blocks * heads.dq.residents, (64, keys, keys, 64, 64))
        add(way.dkv, layout.by_keys, blocks * way.tiles.residents, (rows, 64, 64, rows))
        if way.round_dq:
            add(way.round_dq, layout.by_statistics, most_helpers)
        return made

    def run(given: Args) -> None:
        held: list[Tensor] = []  # until the launches
        args, extras = prepare(given, held)
        out, dout, lse, dk, dv = args.out, args["dout"], args["lse"], args["dk"], args["dv"]
        places = places_of((args.q, args.k, args.v, dout, out), held)
        ways = laid_out(sizes := Sizes.of(args, order))
        layout, size = ways[0][0], max(ways[0][0].starts[-1], ways[-1][0].starts[-1])
        if layout.splits > 1:  # in fp32 for each split. No kernel writes their padding
            fresh = lse.new_empty if args.seqlens is None else lse.new_zeros
            dk, dv = fresh((layout.splits, *dk.shape)), fresh((layout.splits, *dv.shape))
        addresses = (
            *(places[4][0], lse.data_ptr(), *score_inputs(args, sizes.b, held, variant.table)),
            *(places[3][0], address(args.dlse), address(args.dq), dk.data_ptr(), dv.data_ptr()),
        )
        seqs = None if args.seqlens is None else SeqlenParams.of(args.seqlens)
        workspace, stream = lse.new_empty(size // 4), current_stream(index)
        at, counter = workspace.data_ptr(), counters.take(stream, held)
        for way in range(len(ways)):
            enqueue(
                launches(places, addresses, sizes, seqs, at, counter, extras, way), index, stream
            )
        if spec.dbias:
            given["dbias"].copy_(args["dbias"][..., : given["dbias"].shape[3]])
        if layout.splits > 1:
            gradients = _gradient(args["dk"], dk), _gradient(args["dv"], dv)
            grid = min(-(-gradients[0].fours // THREADS), most_helpers)
            sum_splits.launch(out.device, Sums(*gradients, layout.splits), grid)

    return run


def _gradient(result: Tensor, parts: Tensor) -> Gradient:
    return Gradient(result.data_ptr(), parts.data_ptr(), result.numel() // 4)
