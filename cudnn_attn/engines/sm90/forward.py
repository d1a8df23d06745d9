"""Launches the forward."""

import functools
from typing import Any

from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90 import kernels
from cudnn_attn.engines.sm90.counters import counters_of
from cudnn_attn.engines.sm90.extras import preparer
from cudnn_attn.engines.sm90.heuristics import Tiles, forward_tiles
from cudnn_attn.engines.sm90.operands import NO_OPERAND, Place, operand, places_of
from cudnn_attn.engines.sm90.params import OPEN, Addresses, Extras, Params, Problem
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
from cudnn_attn.kernels.structs import SeqlenParams, address
from cudnn_attn.runtime.jit import Prepared, enqueue
from cudnn_attn.runtime.torch_private import current_stream


def forward(spec: Spec, variant: kernels.Variant, blocks: int, index: int) -> Runner[Args]:
    """`blocks` is how many multiprocessors of GPU `index` it may take."""
    heads, order = variant.heads, spec.order
    counters, prepare = counters_of(index), preparer(spec)

    @functools.lru_cache(maxsize=64)
    def laid_out(sizes: Sizes) -> tuple[Problem, Side, int, Tiles]:
        tiles = forward_tiles(heads, spec.band, sizes.typical(sizes.rows), sizes.mean(sizes.rows))
        side = Side.of_queries(spec, sizes, tiles.warpgroups // heads.slices, blocks)
        return problem_of(spec, sizes), side, list_bytes(sizes, [side]), tiles

    @functools.lru_cache(maxsize=REMEMBERED_CALLS)
    def launches(
        places: tuple[Place, ...],
        addresses: tuple[Any, ...],
        sizes: Sizes,
        seqs: SeqlenParams | None,
        workspace: int,
        counter: int,
        extras: Extras,
    ) -> list[Prepared]:
        problem, side, _, tiles = laid_out(sizes)
        (tile_list,), before = schedule(seqs, sizes, [side], workspace, index)
        boxes = zip(places, (64, tiles.block, tiles.block), strict=True)
        q, k, v = (operand(place, order, rows, index) for place, rows in boxes)
        rest = problem, Addresses(*addresses), side.tiling, tile_list, counter, OPEN, extras
        params = Params(q, k, v, NO_OPERAND, NO_OPERAND, *rest)
        kernel = kernels.forward(variant, tiles)
        return [*before, kernel.prepared(index, params, min(side.items, blocks * tiles.residents))]

    def run(given: Args) -> None:
        held: list[Tensor] = []  # until the launches
        args, extras = prepare(given, held)
        places = places_of((args.q, args.k, args.v), held)
        sizes, seqs, workspace = Sizes.of(args, order), None, 0
        scores = score_inputs(args, sizes.b, held, variant.table)
        addresses = args.out.data_ptr(), address(args.lse), *scores
        if args.seqlens is not None:
            held.append(args.out.new_empty(laid_out(sizes)[2] // 2))
            seqs, workspace = SeqlenParams.of(args.seqlens), held[-1].data_ptr()
        counter = counters.take(stream := current_stream(index), held)
        enqueue(launches(places, addresses, sizes, seqs, workspace, counter, extras), index, stream)

    return run
