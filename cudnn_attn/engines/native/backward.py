"""Launches a backward: split into a dQ and a dK/dV kernel, or fused, with dQ summed in fp32."""

import functools
import itertools
import math
from typing import Any, NamedTuple

from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native import heuristics, kernels
from cudnn_attn.engines.native.counters import counters_of
from cudnn_attn.engines.native.extras import ADDRESSES, ScoreLayout, score_addresses, score_params
from cudnn_attn.engines.native.heuristics import HeadClass, Order, Tiles
from cudnn_attn.engines.native.operands import NO_OPERAND, View, operand, places_of
from cudnn_attn.engines.native.params import (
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
from cudnn_attn.engines.native.problem import (
    Sizes,
    WorkTiles,
    list_bytes,
    problem_of,
    schedule,
)
from cudnn_attn.engines.native.repeats import repeating
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.mask_tiles import SAMPLE, TILE
from cudnn_attn.kernels.structs import SeqlenParams, address
from cudnn_attn.runtime.jit import THREADS, Kernel
from cudnn_attn.runtime.params import packed
from cudnn_attn.runtime.recordings import Launch, recorded
from cudnn_attn.runtime.torch_private import current_stream


class BackwardLayout(NamedTuple):
    """A backward's work and its workspace, for one call's sizes."""

    fused: bool
    problem: Problem
    by_keys: WorkTiles
    by_queries: WorkTiles
    dkv: Tiles
    splits: int
    starts: tuple[int, ...]  # offsets of the stats, dq_accum, `Progress`, the schedule and the end

    @staticmethod
    def of(
        spec: Spec, heads: HeadClass, sizes: Sizes, sms: int, fused: bool | None
    ) -> "BackwardLayout":
        group = spec.h // spec.hg
        if fused is None:
            length = sizes.typical(sizes.keys) * (heuristics.SHOWN_BY_A_BIAS if spec.bias else 1)
            load = sizes.b * sizes.mean(sizes.rows) * spec.h / sms
            fused = heuristics.prefers_fused(heads, spec.band, length, group, load)
        dkv = heads.fused if fused and heads.fused else heads.dkv
        rows = dkv.block if fused else 64
        by_queries = WorkTiles.of_queries(spec, sizes, heads.dq.warpgroups // heads.slices, sms)
        keys, units = 64 if heads.is_wide else 64 * dkv.warpgroups, spec.hg * heads.slices
        count, queries = sizes.most_tiles(sizes.keys, keys) * units, sizes.typical(sizes.rows)
        splits = heuristics.splits(count, queries * group, sms)
        splits = 1 if spec.batch_invariant else splits
        together, order = group, Order.usual(sms)
        if fused and splits == 1 and not spec.mask:
            tiles = None if spec.ragged else -(-sizes.keys // keys)
            together, order = heuristics.fused_order(spec.band, tiles, count, group, sms)
        by_keys = WorkTiles.of(sizes, True, Tiling(keys, units * splits, together, splits, *order))
        sides, padded = (by_keys, by_queries), sizes.most_tiles(sizes.rows, rows) * rows
        of_fused = 4 * heads.d * spec.h * padded, 128 + round_up(8 * sizes.b * spec.h, 128)
        parts = 16 * spec.h * padded, *(part * fused for part in of_fused)
        starts = tuple(itertools.accumulate((0, *parts, list_bytes(sizes, sides) * spec.ragged)))
        return BackwardLayout(fused, problem_of(spec, sizes, padded), *sides, dkv, splits, starts)


class _Given(NamedTuple):
    """The arguments that the fused and the split backward share."""

    places: list[tuple[int, View]]  # of q, k, v, dout and out
    tensors: tuple[Any, ...]  # `Addresses` up to dv
    extras: Extras
    workspace: int
    counter: int


def backward(
    spec: Spec, variant: kernels.Variant, sms: int, index: int, fused: bool | None
) -> Runner[Args]:
    """With `fused` None, each call's sizes decide."""
    heads, order = variant.heads, spec.order
    counters, sum_splits = counters_of(index), kernels.sum_splits(variant.dtype)
    most_helpers = sms if spec.descriptor.sm_margin else 2**31 - 1

    @functools.lru_cache(maxsize=64)
    def laid_out(sizes: Sizes) -> list[tuple[BackwardLayout, Gate]]:
        """The backwards to launch, over one workspace. Under a mask, a gate picks one of two."""
        usual = BackwardLayout.of(spec, heads, sizes, sms, fused)
        if not (spec.mask and fused is None and usual.fused and usual.splits == 1):
            return [(usual, OPEN)]
        if (other := BackwardLayout.of(spec, heads, sizes, sms, False)).splits > 1:
            return [(usual, OPEN)]
        rows = spec.mask.b * spec.mask.h * min(sizes.rows, spec.s_q)
        least = min(
            rows * heuristics.FUSED_UNDER_A_MASK_FROM[heads.d] // TILE**2 // SAMPLE + 1, 2**30
        )
        return [(usual, Gate(least, 2**31 - 1)), (other, Gate(0, least))]

    def launches_of(
        layout: BackwardLayout, gate: Gate, given: _Given, sizes: Sizes, seqs: SeqlenParams | None
    ) -> list[Launch]:
        stats, dq_accum, progress, tile_lists, _ = (given.workspace + x for x in layout.starts)
        tensors = packed(Addresses._make((*given.tensors, stats, dq_accum * layout.fused)))
        sides = [layout.by_keys, layout.by_queries]
        lists, made = schedule(seqs, sizes, sides, tile_lists)
        counter = progress if layout.fused else given.counter

        def add(
            kernel: Kernel[Params], side: WorkTiles, most: int, boxes: tuple[int, ...] = ()
        ) -> None:
            """`boxes` has the TMA box heights of q, k, v, dout and out, as far as it loads them."""
            loaded = [
                operand(*x, order, n, index) for x, n in zip(given.places, boxes, strict=False)
            ]
            loaded += [NO_OPERAND] * (5 - len(loaded))
            work = side.tiling, lists[sides.index(side)], counter, gate
            params = Params._make((*loaded, layout.problem, tensors, *work, given.extras))
            made.append(Launch(kernel, params, min(side.total, most)))

        keys, rows, most = heads.dq.block, layout.dkv.block, sms * layout.dkv.ctas_per_sm
        if layout.fused:
            first, dkv = kernels.fused(variant)
            add(first, layout.by_queries, sms)
            add(dkv, layout.by_keys, most, (rows, 64, 64, rows, rows))
        else:
            first, dkv = kernels.split_backward(variant)
            add(first, layout.by_queries, sms * heads.dq.ctas_per_sm, (64, keys, keys, 64, 64))
            add(dkv, layout.by_keys, most, (rows, 64, 64, rows))
        return made

    def launches(
        addresses: list[int],
        views: tuple[View, ...],
        sizes: Sizes,
        seqs: SeqlenParams | None,
        options: ScoreLayout | None,
    ) -> list[Launch]:
        dout, out, lse, dq, dk, dv, dlse, dk_parts, dv_parts = addresses[5:-ADDRESSES]
        scores, extras, made = score_params(spec, addresses[-ADDRESSES:], options, sizes.b)
        tensors = out, lse, *scores, dout, dlse, dq, dk_parts or dk, dv_parts or dv
        places = list(zip(addresses[2:], views, strict=False))
        given = _Given(places, tensors, packed(extras), *addresses[:2])
        for layout, gate in laid_out(sizes):
            made += launches_of(layout, gate, given, sizes, seqs)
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
        layouts = laid_out(sizes := Sizes.of(args, order))
        layout, size = layouts[0][0], max(layouts[0][0].starts[-1], layouts[-1][0].starts[-1])
        addresses += *map(address, (lse, args.dq, dk, dv, args.dlse)), 0, 0
        if layout.splits > 1:  # fp32 partials. No kernel writes their padding
            fresh = lse.new_empty if args.seqlens is None else lse.new_zeros
            held += fresh((layout.splits, *dk.shape)), fresh((layout.splits, *dv.shape))
            addresses[-2:] = map(address, held[-2:])
        seqs = None if args.seqlens is None else SeqlenParams.of(args.seqlens)
        workspace, stream = lse.new_empty(size // 4), current_stream(index)
        is_plain = not held and args.dlse is None
        addresses[:0] = workspace.data_ptr(), counters.take(stream, held)
        others, options = score_addresses(spec, args, sizes.b, held)
        recording = launch(stream, (*addresses, *others), views, sizes, seqs, options)
        if is_plain and options is None:
            args.again = repeating(recording, size, counters)
        if spec.dbias:
            dbias, sums = args["dbias"], held[-1]
            dbias.copy_(sums if sums.shape == dbias.shape else sums[..., : dbias.shape[3]])

    return run
