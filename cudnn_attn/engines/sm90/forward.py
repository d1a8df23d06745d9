"""Launches the forward."""

import functools
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90 import kernels
from cudnn_attn.engines.sm90.counters import counters_of
from cudnn_attn.engines.sm90.heuristics import Tiles, forward_tiles
from cudnn_attn.engines.sm90.operands import NO_OPERAND, Place, operand, place_of
from cudnn_attn.engines.sm90.params import Addresses, Params, Problem
from cudnn_attn.engines.sm90.problem import (
    REMEMBERED_CALLS,
    Launch,
    Side,
    Sizes,
    list_bytes,
    problem_of,
    schedule,
    score_inputs,
)
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.structs import SeqlenParams, address
from cudnn_attn.runtime.params import packed


def forward(spec: Spec, variant: kernels.Variant, blocks: int, index: int) -> Runner[Args]:
    """`blocks` is how many multiprocessors of GPU `index` it may take."""
    heads, order = variant.heads, spec.order
    counters, device = counters_of(index), torch.device("cuda", index)

    @functools.lru_cache(maxsize=64)
    def laid_out(sizes: Sizes) -> tuple[Problem, Side, int, Tiles]:
        tiles = forward_tiles(heads, spec.band, sizes.typical(sizes.rows))
        side = Side.of_queries(spec, sizes, tiles.warpgroups // heads.slices, blocks)
        return problem_of(spec, sizes), side, list_bytes(sizes, [side]), tiles

    @functools.lru_cache(maxsize=REMEMBERED_CALLS)
    def launches(
        places: tuple[Place, Place, Place],
        addresses: tuple[Any, ...],
        sizes: Sizes,
        seqs: SeqlenParams | None,
        workspace: int,
        counter: int,
    ) -> list[Launch]:
        problem, side, _, tiles = laid_out(sizes)
        (tile_list,), before = schedule(seqs, sizes, [side], workspace)
        boxes = zip(places, (64, tiles.block, tiles.block), strict=True)
        q, k, v = (operand(place, order, rows, index) for place, rows in boxes)
        rest = problem, Addresses(*addresses), side.tiling, tile_list, counter
        params = packed(Params(q, k, v, NO_OPERAND, NO_OPERAND, *rest))
        return [*before, (kernels.forward(variant, tiles), params, min(side.items, blocks))]

    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        places = place_of(args.q, held), place_of(args.k, held), place_of(args.v, held)
        addresses = args.out.data_ptr(), address(args.lse), *score_inputs(args, held)
        sizes, seqs, workspace = Sizes.of(args, order), None, 0
        if args.seqlens is not None:
            held.append(args.out.new_empty(laid_out(sizes)[2] // 2))
            seqs, workspace = SeqlenParams.of(args.seqlens), held[-1].data_ptr()
        counter = counters.take(held)
        for kernel, params, grid in launches(places, addresses, sizes, seqs, workspace, counter):
            kernel.launch(device, params, grid)

    return run
