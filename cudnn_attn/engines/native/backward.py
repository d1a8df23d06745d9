"""Launches a backward: split into a dQ and a dK/dV kernel, or fused, with dQ summed in fp32."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import resolve
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native import heuristics, kernels
from cudnn_attn.engines.native.counters import counters_of
from cudnn_attn.engines.native.extras import score_params
from cudnn_attn.engines.native.heuristics import HeadClass, Order, Tiles
from cudnn_attn.engines.native.operands import NO_OPERAND, loadable
from cudnn_attn.engines.native.params import UNSPLIT, Addresses, Gate, Params, QSplits, Tiling
from cudnn_attn.engines.native.problem import Sizes, WorkTiles, list_bytes, problem_of, schedule
from cudnn_attn.engines.native.splits import KvTiles, Splits
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.mask_tiles import SAMPLE, TILE
from cudnn_attn.kernels.structs import address
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.launches import derived, fixed, recorded, step

_SPLIT_BYTES = 32  # of a `QSplit`
_WIDEST_SLICE = 256  # as in csrc/common/dkv_epilogue.cuh


class Workspace(NamedTuple):
    """The sizes of a backward's buffers, or their offsets, or their addresses."""

    stats: int
    dq_accum: int
    dq_turns: int
    progress: int
    split_counts: int
    splits_of_tickets: int
    splits_of_slots: int
    partials: int
    schedule: int
    end: int = 0


def guiding_band(spec: Spec) -> Band:
    """The band that the heuristics go by. Their choices decide the order of a backward's sums.

    A plan drops a bound that hides nothing at its lengths. A deterministic backward must have the
    same bits on any plan, and so goes by the window as it was given.
    """
    if not spec.deterministic:
        return spec.band
    given = resolve(spec.descriptor)
    return Band.of_window(given.window_size_left, given.window_size_right, given.sink_tokens)


class BackwardLayout(NamedTuple):
    """A backward's work and its workspace, for one call's sizes."""

    fused: bool
    stats_rows: int
    by_keys: WorkTiles
    by_queries: WorkTiles
    dkv: Tiles
    splits: Splits
    starts: Workspace
    gate: Gate = Gate()

    @staticmethod
    def of(
        spec: Spec, heads: HeadClass, sizes: Sizes, sms: int, fused: bool | None
    ) -> "BackwardLayout":
        if fused is None:
            band = guiding_band(spec)
            length = sizes.typical(sizes.keys) * (heuristics.SHOWN_BY_A_BIAS if spec.bias else 1)
            length *= heuristics.WITH_DROPOUT if spec.dropout and heads.d == 64 else 1
            length *= heuristics.WITH_ORDERED_DQ if spec.deterministic and band.bounded else 1
            load = sizes.b * sizes.mean(sizes.rows) * spec.h / sms
            fused = heuristics.prefers_fused(heads, band, length, load)
        dkv = heads.fused if fused and heads.fused else heads.dkv
        by_queries = WorkTiles.of_queries(spec, sizes, heads.dq.warpgroups // heads.slices, sms)
        by_keys, splits = _kv_tiles(spec, heads, dkv, sizes, sms, fused)
        rows = kernels.stats_rows(dkv)
        padded = sizes.most_tiles(sizes.rows, rows) * rows
        width = min(spec.d, _WIDEST_SLICE) + min(spec.d_v, _WIDEST_SLICE)
        parts = Workspace(
            stats=16 * spec.h * padded,
            dq_accum=fused * 4 * heads.d * spec.h * padded,
            dq_turns=fused * spec.deterministic * spec.h * padded // 8,
            progress=fused * (128 + 8 * sizes.b * spec.h),
            split_counts=8 * by_keys.may_split,
            splits_of_tickets=_SPLIT_BYTES * by_keys.total * by_keys.may_split,
            splits_of_slots=_SPLIT_BYTES * splits.slots,
            partials=4 * splits.slots * by_keys.tokens * width,
            schedule=list_bytes(sizes, (by_keys, by_queries)) * spec.ragged,
        )
        starts = itertools.accumulate(round_up(part, 128) for part in (0, *parts[:-1]))
        return BackwardLayout(fused, padded, by_keys, by_queries, dkv, splits, Workspace(*starts))


def _kv_tiles(
    spec: Spec, heads: HeadClass, dkv: Tiles, sizes: Sizes, sms: int, fused: bool
) -> tuple[WorkTiles, Splits]:
    band, group, units = guiding_band(spec), spec.h // spec.hg, spec.hg * heads.slices
    keys = 64 if heads.is_wide else 64 * dkv.warpgroups
    count = sizes.most_tiles(sizes.keys, keys) * units
    known = KvTiles(count, keys, units, group, sizes.b, sms * dkv.ctas_per_sm)
    if spec.batch_invariant:
        splits = Splits()
    elif (is_sparse := kernels.is_block_sparse(spec)) or spec.ragged or band.sinks:
        queries = sizes.rows if spec.deterministic else min(sizes.rows, spec.s_q)
        splits = known.measured_splits(band, queries, is_sparse, sms)
    else:
        splits = known.even_splits(spec.band, sizes.rows, sizes.keys)
    together, order = group, Order.usual(sms)
    if fused and spec.deterministic:
        order = heuristics.ordered_dq(band, group, sms)
    elif fused and spec.mask:
        order = heuristics.masked_order(sms)
    elif fused:
        tiles = None if spec.ragged else -(-sizes.keys // keys)
        together, order = heuristics.fused_order(band, tiles, count, group, sms)
    chunks = max(2 * sms // max(count, 1), 1) if splits.slots else 1
    whole = WorkTiles.of(sizes, True, Tiling(keys, units, together, chunks, *order))
    return whole._replace(total=count + splits.slots, may_split=splits.slots > 0), splits


class _Launch(NamedTuple):
    kernel: Kernel[Params]
    side: WorkTiles
    grid: int
    boxes: tuple[int, ...] = ()  # the tile heights of those of q, k, v, dout and out that it loads
    overlaps: bool = False  # the kernel before it


def backward(
    spec: Spec, variant: kernels.Variant, sms: int, index: int, fused: bool | None
) -> Runner[Args]:
    """With `fused` None, each call's sizes decide."""
    arch, heads, order = variant.arch, variant.heads, spec.order
    split_tiles, sum_splits = kernels.splitting(variant)
    most_sums = sms if spec.descriptor.sm_margin else 2**31 - 1
    overlaps = arch.is_persistent and not spec.descriptor.sm_margin

    def lay_out(sizes: Sizes) -> tuple[BackwardLayout, ...]:
        """The backwards to launch, over one workspace. Under a mask, a gate picks one of two."""
        usual = BackwardLayout.of(spec, heads, sizes, sms, fused)
        if not (spec.mask and heads.masked_fused_from and fused is None and usual.fused):
            return (usual,)
        other = BackwardLayout.of(spec, heads, sizes, sms, False)
        rows = spec.mask.b * spec.mask.h * min(sizes.rows, spec.s_q)
        least = min(rows * heads.masked_fused_from // TILE**2 // SAMPLE + 1, 2**30)
        return usual._replace(gate=Gate(least, 2**31 - 1)), other._replace(gate=Gate(0, least))

    def launches_of(layout: BackwardLayout) -> list[_Launch]:
        tiles, by_keys, by_queries = fixed(layout.dkv), layout.by_keys, layout.by_queries
        keys, rows, most = heads.dq.block, tiles.block, arch.most_ctas(tiles.ctas_per_sm, sms)
        own = kernels.backward(variant, layout.fused, spec.deterministic)
        of_dq = arch.most_ctas(1 if layout.fused else heads.dq.ctas_per_sm, sms)
        of_dq = derived(min, by_queries.total, of_dq)
        first_loads = not (layout.fused and arch.is_persistent)
        boxes = (rows, 64, 64, rows, rows)[: 4 + layout.fused]
        first = _Launch(own.first, by_queries, of_dq, (64, keys, keys, 64, 64) * first_loads)
        dkv = _Launch(own.dkv, by_keys, derived(min, by_keys.total, most), boxes)
        last = [_Launch(own.last, by_queries, of_dq)] if own.last else []
        if not by_keys.may_split:
            return [first, dkv, *last]
        slots = layout.splits.slots
        sums = _Launch(sum_splits, by_keys, derived(min, slots, most_sums), (), overlaps)
        listing = _Launch(split_tiles, by_keys, 1)
        return [listing, first._replace(overlaps=overlaps), dkv, sums, *last]

    @recorded
    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        inputs = [loadable(x) for x in (args.q, args.k, args.v, args["dout"], args.out)]
        lse, sizes = args["lse"], Sizes.of(args.batch(order))
        layouts = derived(lay_out, sizes)
        workspace = lse.new_empty((max(layout.starts.end for layout in layouts) // 4,))
        scores = score_params(spec, args, sizes.b, held)
        counter = counters_of(index).take(lse, held) if arch.is_persistent else 0
        gradients = map(address, (inputs[3], args.dlse, args.dq, args.dk, args.dv))
        given = inputs[4].data_ptr(), lse.data_ptr(), *scores.tensors, *gradients
        base = workspace.data_ptr()
        for layout in layouts:
            at, splits = Workspace._make(base + x for x in layout.starts), UNSPLIT
            of_dq = at.dq_accum * layout.fused, at.dq_turns * (layout.fused and spec.deterministic)
            tensors = Addresses._make((*given, at.stats, *of_dq))
            problem = problem_of(arch.name, spec, sizes, layout.stats_rows)
            of_keys, of_queries = schedule(
                args.seqlens, [layout.by_keys, layout.by_queries], at.schedule
            )
            if layout.by_keys.may_split:
                lists = at.split_counts, at.splits_of_tickets, at.splits_of_slots, at.partials
                splits = QSplits(*lists, sms * layout.dkv.ctas_per_sm, *layout.splits)
            for kernel, side, grid, boxes, is_early in launches_of(layout):
                loaded = [
                    arch.operand(x, order, n, index) for x, n in zip(inputs, boxes, strict=False)
                ]
                loaded += [NO_OPERAND] * (5 - len(loaded))
                work = side.tiling, of_keys if side.by_keys else of_queries, splits
                rest = at.progress if layout.fused else counter, layout.gate, scores.extras
                params = Params._make((*loaded, problem, tensors, *work, *rest))
                kernel.launch(lse.device, params, grid, overlaps=is_early)
        if scores.dbias is not None:
            dbias, sums = args["dbias"], scores.dbias
            if sums.shape[0] != dbias.shape[0]:
                copies, sums = sums, sums.new_empty((1, *sums.shape[1:]))
                step(torch.sum, copies, 0, keepdim=True, out=sums)
            dbias.copy_(sums if sums.shape == dbias.shape else sums.narrow(3, 0, dbias.shape[3]))

    return run
