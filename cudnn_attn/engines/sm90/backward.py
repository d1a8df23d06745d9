"""Launches a backward: in two kernels, or in one pass that adds up dq in fp32."""

import functools
from typing import NamedTuple

from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90 import heuristics, kernels
from cudnn_attn.engines.sm90.counters import Counters
from cudnn_attn.engines.sm90.heuristics import HeadClass
from cudnn_attn.engines.sm90.params import Addresses, Params, Problem
from cudnn_attn.engines.sm90.problem import Side, Sizes, problem_of, schedules, score_inputs
from cudnn_attn.engines.sm90.tensor_maps import NO_MAP, readable, tensor_map
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.structs import address
from cudnn_attn.runtime.params import TensorMap, to_c


class Layout(NamedTuple):
    """A backward's work and its workspace, for one call's sizes."""

    one_pass: bool
    problem: Problem
    by_statistics: Side
    by_queries: Side
    by_keys: Side
    splits: int
    statistic_floats: int
    dq_floats: int

    @staticmethod
    def of(
        spec: Spec, heads: HeadClass, sizes: Sizes, blocks: int, one_pass: bool | None
    ) -> "Layout":
        if one_pass is None:
            one_pass = heuristics.prefers_one_pass(_seen_keys(spec, sizes))
        rows = heads.one_pass.block if one_pass and heads.one_pass else 64
        by_statistics = by_queries = Side.of(sizes, False, rows, spec.h, blocks, 1)
        if not one_pass:
            by_queries = Side.of_queries(spec, sizes, heads.dq.warpgroups // heads.slices, blocks)
        keys = 64 if heads.is_wide else 128 if one_pass else 64 * heads.dkv.warpgroups
        units, queries = spec.hg * heads.slices, sizes.rows // (sizes.b if sizes.packed else 1)
        items = sizes.most_tiles(sizes.keys, keys) * units
        splits = heuristics.splits(items, queries * spec.h // spec.hg, blocks)
        by_keys = Side.of(sizes, True, keys, units * splits, blocks, splits)
        padded = by_statistics.tiles * rows
        floats = 2 * spec.h * padded, heads.d * spec.h * padded * one_pass
        problem = problem_of(spec, sizes, padded)
        return Layout(one_pass, problem, by_statistics, by_queries, by_keys, splits, *floats)


def _seen_keys(spec: Spec, sizes: Sizes) -> float:
    """About how many a query sees. A packed batch is taken to have lengths that vary widely."""
    band, keys = (
        spec.band,
        min(sizes.keys, 2 * sizes.keys / sizes.b) if sizes.packed else sizes.keys,
    )
    if band.low is not None and band.high is not None:
        return min(keys / 2, band.high - band.low)
    return keys / 2 if band.bounded else keys


def backward(
    spec: Spec, variant: kernels.Variant, blocks: int, counters: Counters, one_pass: bool | None
) -> Runner[Args]:
    """With `one_pass` None, each call's sizes decide."""
    heads, order = variant.heads, spec.order
    laid_out = functools.lru_cache(64)(
        lambda sizes: Layout.of(spec, heads, sizes, blocks, one_pass)
    )
    ways = {False: (kernels.two_kernels(variant), heads.dkv)}
    if heads.one_pass:
        ways[True] = kernels.one_pass(variant), heads.one_pass
    most_helpers = blocks if spec.descriptor.sm_margin else 2**31 - 1

    def run(args: Args) -> None:
        q, k, v, dout = readable(args.q), readable(args.k), readable(args.v), args["dout"]
        layout: Layout = laid_out(Sizes.of(args, order))
        (way, tiles), problem, device = ways[layout.one_pass], layout.problem, q.device
        sides = [layout.by_keys, layout.by_queries]
        sides += [layout.by_statistics] if heads.is_wide else []
        lists, _lists = schedules(args.seqlens, sides, q)
        scores, _copies = score_inputs(args)
        counter, _own = counters.take()
        workspace = args["lse"].new_empty(layout.statistic_floats + layout.dq_floats)
        dk, dv, statistics = args["dk"], args["dv"], workspace.data_ptr()
        if layout.splits > 1:
            fresh = workspace.new_empty if args.seqlens is None else workspace.new_zeros
            dk, dv = fresh((layout.splits, *dk.shape)), fresh((layout.splits, *dv.shape))
        addresses = Addresses(
            args.out.data_ptr(),
            args["lse"].data_ptr(),
            *scores,
            dout.data_ptr(),
            address(args.dlse),
            args["dq"].data_ptr(),
            dk.data_ptr(),
            dv.data_ptr(),
            statistics,
            statistics + 4 * layout.statistic_floats if layout.one_pass else 0,
        )
        shared = problem, to_c(addresses)
        if way.find_statistics:
            side = layout.by_statistics
            helper = Params(
                NO_MAP, NO_MAP, NO_MAP, NO_MAP, NO_MAP, *shared, side.tiling, lists[-1], counter
            )
            way.find_statistics.launch(device, helper, min(side.items, most_helpers))
        if way.dq:
            maps = _maps(order, (q, k, v, dout), 64, heads.dq.block)
            out, side = tensor_map(args.out, order, 64), layout.by_queries
            params = Params(*maps, out, *shared, side.tiling, lists[1], counter)
            way.dq.launch(device, params, min(side.items, blocks))
        maps, side = _maps(order, (q, k, v, dout), tiles.block, 64), layout.by_keys
        params = Params(*maps, NO_MAP, *shared, side.tiling, lists[0], counter)
        way.dkv.launch(device, params, min(side.items, blocks))
        if way.round_dq:
            way.round_dq.launch(device, helper, min(layout.by_statistics.items, most_helpers))
        if layout.splits > 1:
            args["dk"].copy_(dk.sum(0))
            args["dv"].copy_(dv.sum(0))

    return run


def _maps(
    order: str, tensors: tuple[Tensor, ...], rows: int, keys: int
) -> tuple[TensorMap, TensorMap, TensorMap, TensorMap]:
    q, k, v, dout = tensors
    return (
        tensor_map(q, order, rows),
        tensor_map(k, order, keys),
        tensor_map(v, order, keys),
        tensor_map(dout, order, rows),
    )
