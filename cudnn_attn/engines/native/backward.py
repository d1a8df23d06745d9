"""Launches a backward: split into a dQ and a dK/dV kernel, or fused, with dQ summed in fp32."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native import heuristics, kernels
from cudnn_attn.engines.native.counters import counters_of
from cudnn_attn.engines.native.extras import score_params
from cudnn_attn.engines.native.heuristics import HeadClass, Order, Tiles
from cudnn_attn.engines.native.operands import NO_OPERAND, loadable
from cudnn_attn.engines.native.params import Addresses, Gate, Gradient, Params, Sums, Tiling
from cudnn_attn.engines.native.problem import Sizes, WorkTiles, list_bytes, problem_of, schedule
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.mask_tiles import SAMPLE, TILE
from cudnn_attn.kernels.structs import address
from cudnn_attn.runtime.jit import THREADS, Kernel
from cudnn_attn.runtime.launches import derived, fixed, recorded, step


class BackwardLayout(NamedTuple):
    """A backward's work and its workspace, for one call's sizes."""

    fused: bool
    stats_rows: int
    by_keys: WorkTiles
    by_queries: WorkTiles
    dkv: Tiles
    splits: int
    starts: tuple[int, ...]  # offsets of the stats, dq_accum, `Progress`, the schedule and the end
    gate: Gate = Gate()

    @staticmethod
    def of(
        spec: Spec, heads: HeadClass, sizes: Sizes, sms: int, fused: bool | None
    ) -> "BackwardLayout":
        group = spec.h // spec.hg
        if fused is None:
            length = sizes.typical(sizes.keys) * (heuristics.SHOWN_BY_A_BIAS if spec.bias else 1)
            length *= heuristics.WITH_DROPOUT if spec.dropout and heads.d == 64 else 1
            load = sizes.b * sizes.mean(sizes.rows) * spec.h / sms
            fused = heuristics.prefers_fused(heads, spec.band, length, group, load)
        dkv = heads.fused if fused and heads.fused else heads.dkv
        rows = kernels.stats_rows(dkv)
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
        return BackwardLayout(fused, padded, *sides, dkv, splits, starts)


def backward(
    spec: Spec, variant: kernels.Variant, sms: int, index: int, fused: bool | None
) -> Runner[Args]:
    """With `fused` None, each call's sizes decide."""
    arch, heads, order = variant.arch, variant.heads, spec.order
    sum_splits = kernels.sum_splits(variant.dtype)
    most_helpers = sms if spec.descriptor.sm_margin else 2**31 - 1

    def lay_out(sizes: Sizes) -> tuple[BackwardLayout, ...]:
        """The backwards to launch, over one workspace. Under a mask, a gate picks one of two."""
        usual = BackwardLayout.of(spec, heads, sizes, sms, fused)
        is_gated = heads.masked_fused_from and fused is None and usual.fused and usual.splits == 1
        if not (spec.mask and is_gated):
            return (usual,)
        if (other := BackwardLayout.of(spec, heads, sizes, sms, False)).splits > 1:
            return (usual,)
        rows = spec.mask.b * spec.mask.h * min(sizes.rows, spec.s_q)
        least = min(rows * heads.masked_fused_from // TILE**2 // SAMPLE + 1, 2**30)
        return usual._replace(gate=Gate(least, 2**31 - 1)), other._replace(gate=Gate(0, least))

    def launches_of(
        layout: BackwardLayout,
    ) -> list[tuple[Kernel[Params], WorkTiles, int, tuple[int, ...]]]:
        """Each kernel with its work, its most CTAs, and the tile heights of q, k, v, dout and
        out, as far as it loads them."""
        tiles = fixed(layout.dkv)
        keys, rows, most = heads.dq.block, tiles.block, arch.most_ctas(tiles.ctas_per_sm, sms)
        own = kernels.fused(variant) if layout.fused else kernels.split_backward(variant)
        of_dq = arch.most_ctas(1 if layout.fused else heads.dq.ctas_per_sm, sms)
        boxes = (rows, 64, 64, rows, rows)[: 4 + layout.fused]
        first_loads = not (layout.fused and arch.is_persistent)
        found = [
            (own.first, layout.by_queries, of_dq, (64, keys, keys, 64, 64) * first_loads),
            (own.dkv, layout.by_keys, most, boxes),
        ]
        return [*found, (own.last, layout.by_queries, of_dq, ())] if own.last else found

    @recorded
    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        inputs = [loadable(x) for x in (args.q, args.k, args.v, args["dout"], args.out)]
        lse, dk, dv, sizes = args["lse"], args["dk"], args["dv"], Sizes.of(args.batch(order))
        layouts = derived(lay_out, sizes)
        workspace = lse.new_empty((max(layout.starts[-1] for layout in layouts) // 4,))
        splits, dk_parts, dv_parts = layouts[0].splits, dk, dv
        if splits > 1:  # fp32 partials. No kernel writes their padding
            fresh = lse.new_empty if args.seqlens is None else lse.new_zeros
            dk_parts, dv_parts = fresh((splits, *dk.shape)), fresh((splits, *dv.shape))
        scores = score_params(spec, args, sizes.b, held)
        counter = counters_of(index).take(lse, held) if arch.is_persistent else 0
        gradients = map(address, (inputs[3], args.dlse, args.dq, dk_parts, dv_parts))
        given = inputs[4].data_ptr(), lse.data_ptr(), *scores.tensors, *gradients
        base = workspace.data_ptr()
        for layout in layouts:
            stats, dq_accum, progress, tile_lists = (base + x for x in layout.starts[:4])
            tensors = Addresses._make((*given, stats, dq_accum * layout.fused))
            problem = problem_of(arch.name, spec, sizes, layout.stats_rows)
            of_keys, of_queries = schedule(
                args.seqlens, [layout.by_keys, layout.by_queries], tile_lists
            )
            for kernel, side, most, boxes in launches_of(layout):
                loaded = [
                    arch.operand(x, order, n, index) for x, n in zip(inputs, boxes, strict=False)
                ]
                loaded += [NO_OPERAND] * (5 - len(loaded))
                work = side.tiling, of_keys if side.by_keys else of_queries
                rest = progress if layout.fused else counter, layout.gate, scores.extras
                params = Params._make((*loaded, problem, tensors, *work, *rest))
                kernel.launch(lse.device, params, derived(min, side.total, most))
        if splits > 1:
            of_k = Gradient(dk.data_ptr(), dk_parts.data_ptr(), dk.numel() // 4)
            of_v = Gradient(dv.data_ptr(), dv_parts.data_ptr(), dv.numel() // 4)
            grid = derived(min, -(-of_k.fours // THREADS), most_helpers)
            sum_splits.launch(lse.device, Sums(of_k, of_v, splits), grid)
        if scores.dbias is not None:
            dbias, sums = args["dbias"], scores.dbias
            if sums.shape[0] != dbias.shape[0]:
                copies, sums = sums, sums.new_empty((1, *sums.shape[1:]))
                step(torch.sum, copies, 0, keepdim=True, out=sums)
            dbias.copy_(sums if sums.shape == dbias.shape else sums.narrow(3, 0, dbias.shape[3]))

    return run
