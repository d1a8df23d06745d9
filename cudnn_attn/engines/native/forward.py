"""Launches the forward."""

import functools

from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native import kernels
from cudnn_attn.engines.native.counters import counters_of
from cudnn_attn.engines.native.extras import ScoreLayout, score_addresses, score_params
from cudnn_attn.engines.native.heuristics import Tiles, forward_tiles
from cudnn_attn.engines.native.operands import NO_OPERAND, View, operand, places_of
from cudnn_attn.engines.native.params import OPEN, Addresses, Params, Problem
from cudnn_attn.engines.native.problem import (
    Sizes,
    WorkTiles,
    list_bytes,
    problem_of,
    schedule,
)
from cudnn_attn.engines.native.repeats import repeating
from cudnn_attn.engines.spec import Spec
from cudnn_attn.functions.intervals import stays_in_range
from cudnn_attn.kernels.structs import SeqlenParams, address
from cudnn_attn.runtime.recordings import Launch, recorded
from cudnn_attn.runtime.torch_private import current_stream


def forward(spec: Spec, variant: kernels.Variant, sms: int, index: int) -> Runner[Args]:
    """`sms` is how many SMs of GPU `index` it may take."""
    heads, order = variant.heads, spec.order
    counters = counters_of(index)

    @functools.lru_cache(maxsize=64)
    def laid_out(sizes: Sizes) -> tuple[Problem, WorkTiles, int, Tiles]:
        tiles = forward_tiles(heads, spec.band, sizes.typical(sizes.rows), sizes.mean(sizes.rows))
        side = WorkTiles.of_queries(spec, sizes, tiles.warpgroups // heads.slices, sms)
        return problem_of(spec, sizes), side, list_bytes(sizes, [side]), tiles

    def launches(
        addresses: list[int],
        views: tuple[View, ...],
        sizes: Sizes,
        seqs: SeqlenParams | None,
        options: ScoreLayout | None,
        checks_indices: bool,
    ) -> list[Launch]:
        problem, side, _, tiles = laid_out(sizes)
        workspace, counter, *inputs, out, lse = addresses[:7]
        scores, extras, before = score_params(spec, addresses[7:], options, sizes.b)
        (tile_list,), listing = schedule(seqs, sizes, [side], workspace)
        boxes = zip(inputs, views, (64, tiles.block, tiles.block), strict=True)
        q, k, v = (operand(at, view, order, rows, index) for at, view, rows in boxes)
        rest = problem, Addresses(out, lse, *scores), side.tiling, tile_list, counter, OPEN, extras
        params = Params(q, k, v, NO_OPERAND, NO_OPERAND, *rest)
        grid = min(side.total, sms * tiles.ctas_per_sm)
        kernel = kernels.forward(variant._replace(checks_indices=checks_indices), tiles)
        return [*before, *listing, Launch(kernel, params, grid)]

    launch = recorded(launches, index)

    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        addresses, views = places_of((args.q, args.k, args.v), held)
        sizes, seqs, size, workspace = Sizes.of(args, order), None, 0, 0
        others, options = score_addresses(spec, args, sizes.b, held)
        is_plain = not held and options is None
        if args.seqlens is not None:
            held.append(args.out.new_empty((size := laid_out(sizes)[2]) // 2))
            seqs, workspace = SeqlenParams.of(args.seqlens), held[-1].data_ptr()
        counter = counters.take(stream := current_stream(index), held)
        addresses += args.out.data_ptr(), address(args.lse), *others
        checks = args.score_mod is not None and not stays_in_range(
            args.score_mod, (sizes.b, spec.h, sizes.rows, sizes.keys)
        )
        places = workspace, counter, *addresses
        recording = launch(stream, places, views, sizes, seqs, options, checks)
        if is_plain:
            args.again = repeating(recording, size, counters)

    return run
