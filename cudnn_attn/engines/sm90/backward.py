"""Launches a backward: in two kernels, or in one pass that adds up dq in fp32."""

import functools
import itertools
import math
from typing import Any, NamedTuple

from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90 import heuristics, kernels
from cudnn_attn.engines.sm90.counters import counters_of
from cudnn_attn.engines.sm90.extras import ADDRESSES, Scoring, scoring, told
from cudnn_attn.engines.sm90.heuristics import HeadClass, Order, Tiles
from cudnn_attn.engines.sm90.operands import NO_OPERAND, View, operand, places_of
from cudnn_attn.engines.sm90.params import (
    OPEN,
    Addresses,
    Extras,
    Gate,
    Gradient,
    Params,
    Problem,
    Sums,
    Tiling,
)
from cudnn_attn.engines.sm90.problem import (
    Side,
    Sizes,
    list_bytes,
    problem_of,
    schedule,
)
from cudnn_attn.engines.sm90.repeats import repeating
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.mask_tiles import SAMPLE, TILE
from cudnn_attn.kernels.structs import SeqlenParams, address
from cudnn_attn.runtime.jit import THREADS, Kernel
from cudnn_attn.runtime.params import packed
from cudnn_attn.runtime.recordings import Launch, recorded
from cudnn_attn.runtime.torch_private import current_stream


class Layout(NamedTuple):
    """A backward's work and its workspace, for one call's sizes."""

    one_pass: bool
    problem: Problem
    by_keys: Side
    by_queries: Side
    dkv: Tiles
    splits: int
    starts: tuple[int, ...]  # bytes to the statistics, dq's sums, `Progress`, the lists and the end

    @staticmethod
    def of(
        spec: Spec, heads: HeadClass, sizes: Sizes, blocks: int, one_pass: bool | None
    ) -> "Layout":
        group = spec.h // spec.hg
        if one_pass is None:
            length = sizes.typical(sizes.keys) * (heuristics.SHOWN_BY_A_BIAS if spec.bias else 1)
            load = sizes.b * sizes.mean(sizes.rows) * spec.h / blocks
            one_pass = heuristics.prefers_one_pass(heads, spec.band, length, group, load)
        dkv = heads.one_pass if one_pass and heads.one_pass else heads.dkv
        rows = dkv.block if one_pass else 64
        by_queries = Side.of_queries(spec, sizes, heads.dq.warpgroups // heads.slices, blocks)
        keys, units = 64 if heads.is_wide else 64 * dkv.warpgroups, spec.hg * heads.slices
        items, queries = sizes.most_tiles(sizes.keys, keys) * units, sizes.typical(sizes.rows)
        splits = heuristics.splits(items, queries * group, blocks)
        splits = 1 if spec.batch_invariant else splits
        together, order = group, Order.usual(blocks)
        if one_pass and splits == 1 and not spec.mask:
            tiles = None if spec.ragged else -(-sizes.keys // keys)
            together, order = heuristics.one_pass_order(spec.band, tiles, items, group, blocks)
        by_keys = Side.of(sizes, True, Tiling(keys, units * splits, together, splits, *order))
        sides, padded = (by_keys, by_queries), sizes.most_tiles(sizes.rows, rows) * rows
        of_one_pass = 4 * heads.d * spec.h * padded, 128 + round_up(8 * sizes.b * spec.h, 128)
        parts = 16 * spec.h * padded, *(part * one_pass for part in of_one_pass)
        starts = tuple(itertools.accumulate((0, *parts, list_bytes(sizes, sides) * spec.ragged)))
        return Layout(one_pass, problem_of(spec, sizes, padded), *sides, dkv, splits, starts)


class _Given(NamedTuple):
    """What both ways are told."""

    places: list[tuple[int, View]]  # of q, k, v, dout and out
    tensors: tuple[Any, ...]  # `Addresses` up to dv
    extras: Extras
    workspace: int
    counter: int


def backward(
    spec: Spec, variant: kernels.Variant, blocks: int, index: int, one_pass: bool | None
) -> Runner[Args]:
    """With `one_pass` None, each call's sizes decide."""
    heads, order = variant.heads, spec.order
    counters, sum_splits = counters_of(index), kernels.sum_splits(variant.dtype)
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

    def one_way(
        layout: Layout, gate: Gate, given: _Given, sizes: Sizes, seqs: SeqlenParams | None
    ) -> list[Launch]:
        statistics, dq_sums, progress, tile_lists, _ = (given.workspace + x for x in layout.starts)
        tensors = packed(Addresses._make((*given.tensors, statistics, dq_sums * layout.one_pass)))
        sides = [layout.by_keys, layout.by_queries]
        lists, made = schedule(seqs, sizes, sides, tile_lists)
        counter = progress if layout.one_pass else given.counter

        def add(kernel: Kernel[Params], side: Side, most: int, boxes: tuple[int, ...] = ()) -> None:
            """`boxes` has the rows in a box of q, k, v, dout and out, as far as it loads them."""
            loaded = [
                operand(*x, order, n, index) for x, n in zip(given.places, boxes, strict=False)
            ]
            loaded += [NO_OPERAND] * (5 - len(loaded))
            work = side.tiling, lists[sides.index(side)], counter, gate
            params = Params._make((*loaded, layout.problem, tensors, *work, given.extras))
            made.append(Launch(kernel, params, min(side.items, most)))

        keys, rows, most = heads.dq.block, layout.dkv.block, blocks * layout.dkv.residents
        if layout.one_pass:
            first, dkv = kernels.one_pass(variant)
            add(first, layout.by_queries, blocks)
            add(dkv, layout.by_keys, most, (rows, 64, 64, rows, rows))
        else:
            first, dkv = kernels.two_kernels(variant)
            add(first, layout.by_queries, blocks * heads.dq.residents, (64, keys, keys, 64, 64))
            add(dkv, layout.by_keys, most, (rows, 64, 64, rows))
        return made

    def launches(
        addresses: list[int],
        views: tuple[View, ...],
        sizes: Sizes,
        seqs: SeqlenParams | None,
        options: Scoring | None,
    ) -> list[Launch]:
        dout, out, lse, dq, dk, dv, dlse, dk_parts, dv_parts = addresses[5:-ADDRESSES]
        scores, extras, made = told(spec, addresses[-ADDRESSES:], options, sizes.b)
        tensors = out, lse, *scores, dout, dlse, dq, dk_parts or dk, dv_parts or dv
        places = list(zip(addresses[2:], views, strict=False))
        given = _Given(places, tensors, packed(extras), *addresses[:2])
        for layout, gate in laid_out(sizes):
            made += one_way(layout, gate, given, sizes, seqs)
        if dk_parts:
            of_k, of_v = (math.prod(shape) // 4 for shape, _ in views[1:3])
            sums = Sums(Gradient(dk, dk_parts, of_k), Gradient(dv, dv_parts, of_v), layout.splits)
            made.append(Launch(sum_splits, sums, min(-(-of_k // THREADS), most_helpers)))
        return made

    launch = recorded(launches, index)

    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        lse, dk, dv = args["lse"], args["dk"], args["dv"]
        addresses, views = places_of((args.q, args.k, args.v, args["dout"], args.out), held)
        ways = laid_out(sizes := Sizes.of(args, order))
        layout, size = ways[0][0], max(ways[0][0].starts[-1], ways[-1][0].starts[-1])
        addresses += *map(address, (lse, args.dq, dk, dv, args.dlse)), 0, 0
        if layout.splits > 1:  # in fp32 for each split. No kernel writes their padding
            fresh = lse.new_empty if args.seqlens is None else lse.new_zeros
            held += fresh((layout.splits, *dk.shape)), fresh((layout.splits, *dv.shape))
            addresses[-2:] = map(address, held[-2:])
        seqs = None if args.seqlens is None else SeqlenParams.of(args.seqlens)
        workspace, stream = lse.new_empty(size // 4), current_stream(index)
        is_plain = not held and args.dlse is None
        addresses[:0] = workspace.data_ptr(), counters.take(stream, held)
        others, options = scoring(spec, args, sizes.b, held)
        recording = launch(stream, (*addresses, *others), views, sizes, seqs, options)
        if is_plain and options is None:
            args.again = repeating(recording, size, counters)
        if spec.dbias:
            dbias, sums = args["dbias"], held[-1]
            dbias.copy_(sums if sums.shape == dbias.shape else sums[..., : dbias.shape[3]])

    return run
