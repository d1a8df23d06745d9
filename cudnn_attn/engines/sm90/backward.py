"""Launches a backward: in two kernels, or in one pass that adds up dq in fp32."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90 import heuristics, kernels
from cudnn_attn.engines.sm90.counters import counters_of
from cudnn_attn.engines.sm90.heuristics import HeadClass
from cudnn_attn.engines.sm90.operands import NO_OPERAND, Place, operand, place_of
from cudnn_attn.engines.sm90.params import Addresses, Operand, Params, Problem
from cudnn_attn.engines.sm90.problem import Side, Sizes, problem_of, schedules, score_inputs
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.structs import address
from cudnn_attn.runtime.params import packed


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
    spec: Spec, variant: kernels.Variant, blocks: int, index: int, one_pass: bool | None
) -> Runner[Args]:
    """With `one_pass` None, each call's sizes decide."""
    heads, order = variant.heads, spec.order
    counters, device = counters_of(index), torch.device("cuda", index)
    ways = {False: (kernels.two_kernels(variant), heads.dkv)}
    if heads.one_pass:
        ways[True] = kernels.one_pass(variant), heads.one_pass
    most_helpers = blocks if spec.descriptor.sm_margin else 2**31 - 1

    @functools.lru_cache(maxsize=64)
    def laid_out(sizes: Sizes) -> Layout:
        return Layout.of(spec, heads, sizes, blocks, one_pass)

    def operands(
        places: list[Place], rows: int, keys: int
    ) -> tuple[Operand, Operand, Operand, Operand]:
        q, k, v, dout = places
        return (
            operand(q, order, rows, index),
            operand(k, order, keys, index),
            operand(v, order, keys, index),
            operand(dout, order, rows, index),
        )

    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        places = [place_of(x, held) for x in (args.q, args.k, args.v, args["dout"])]
        layout = laid_out(Sizes.of(args, order))
        way, tiles = ways[layout.one_pass]
        sides = [layout.by_keys, layout.by_queries, layout.by_statistics][: 2 + heads.is_wide]
        lists, counter = schedules(args, sides, held), counters.take(held)
        dk, dv = (
            _partial_sums(args, layout.splits) if layout.splits > 1 else (args["dk"], args["dv"])
        )
        shared = layout.problem, _addresses(args, layout, dk, dv, held)
        if way.find_statistics:
            side, none = layout.by_statistics, NO_OPERAND
            helper = Params(none, none, none, none, none, *shared, side.tiling, lists[-1], counter)
            way.find_statistics.launch(device, helper, min(side.items, most_helpers))
        if way.dq:
            side, out = layout.by_queries, operand(place_of(args.out, held), order, 64, index)
            inputs = operands(places, 64, heads.dq.block)
            params = Params(*inputs, out, *shared, side.tiling, lists[1], counter)
            way.dq.launch(device, params, min(side.items, blocks))
        side, inputs = layout.by_keys, operands(places, tiles.block, 64)
        params = Params(*inputs, NO_OPERAND, *shared, side.tiling, lists[0], counter)
        way.dkv.launch(device, params, min(side.items, blocks))
        if way.round_dq:
            way.round_dq.launch(device, helper, min(layout.by_statistics.items, most_helpers))
        if layout.splits > 1:
            args["dk"].copy_(dk.sum(0))
            args["dv"].copy_(dv.sum(0))

    return run


def _partial_sums(args: Args, splits: int) -> tuple[Tensor, Tensor]:
    """fp32 dk and dv for each split. No kernel writes their padding."""
    fresh = args["lse"].new_empty if args.seqlens is None else args["lse"].new_zeros
    return fresh((splits, *args["dk"].shape)), fresh((splits, *args["dv"].shape))


def _addresses(args: Args, layout: Layout, dk: Tensor, dv: Tensor, held: list[Tensor]) -> Addresses:
    held.append(args["lse"].new_empty(layout.statistic_floats + layout.dq_floats))
    workspace = held[-1].data_ptr()
    addresses = Addresses(
        args.out.data_ptr(),
        address(args.lse),
        *score_inputs(args, held),
        dout=address(args.dout),
        dlse=address(args.dlse),
        dq=address(args.dq),
        dk=dk.data_ptr(),
        dv=dv.data_ptr(),
        statistics=workspace,
        dq_sums=workspace + 4 * layout.statistic_floats if layout.one_pass else 0,
    )
    return packed(addresses)
