"""Launches the forward, or the tangent, which takes the same Q work tiles."""

import torch
from torch import Tensor

from cudnn_attn.engines.args import GRADIENTS, INPUTS, Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native import fp8, kernels
from cudnn_attn.engines.native.counters import counters_of
from cudnn_attn.engines.native.extras import may_stray, score_params
from cudnn_attn.engines.native.heuristics import Tiles, forward_tiles
from cudnn_attn.engines.native.operands import NO_OPERAND, loadable
from cudnn_attn.engines.native.params import OPEN, UNSPLIT, Addresses, Params, TangentParams
from cudnn_attn.engines.native.problem import Sizes, WorkTiles, list_bytes, problem_of, schedule
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.structs import address
from cudnn_attn.runtime.launches import derived, fixed, recorded


def forward(spec: Spec, variant: kernels.Variant, sms: int, index: int) -> Runner[Args]:
    """`sms` is how many SMs of GPU `index` it may take."""
    arch, heads, order = variant.arch, variant.heads, spec.order
    names = INPUTS + GRADIENTS if spec.tangent else INPUTS

    def lay_out(sizes: Sizes) -> tuple[Tiles, WorkTiles, int, int]:
        """With the grid, and the bytes of a varlen schedule."""
        lengths = sizes.typical(sizes.rows), sizes.mean(sizes.rows)
        tiles = heads.tangent if spec.tangent else forward_tiles(heads, spec.band, *lengths)
        assert tiles is not None
        cluster, at_once = tiles.cluster, sms // tiles.cluster
        side = WorkTiles.of_queries(
            spec, sizes, cluster * tiles.warpgroups // heads.slices, at_once
        )
        grid = cluster * min(side.total, arch.most_ctas(tiles.ctas_per_sm, at_once))
        return tiles, side, grid, list_bytes(sizes, [side])

    @recorded
    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        sizes = Sizes.of(args.batch(order))
        tiles, side, grid, size = derived(lay_out, sizes)
        tiles, problem = fixed(tiles), problem_of(arch.name, spec, sizes)
        scores = score_params(spec, args, sizes.b, held)
        tensors = Addresses(args.out.data_ptr(), address(args.lse), *scores.tensors)
        extras = scores.extras
        if variant.fp8:
            inputs, scales = fp8.operands(
                spec, args, (tiles.block, heads.d), (problem, tensors), held
            )
            extras = extras._replace(scales=scales)
        else:
            inputs = [loadable(args[name]) for name in names]
        workspace = None if args.seqlens is None else args.out.new_empty((size // 2,))
        (tile_list,) = schedule(args.seqlens, [side], address(workspace))
        boxes = zip(inputs, (64, tiles.block, tiles.block) * 2, strict=False)
        q, k, v, *tangents = (arch.operand(x, order, rows, index) for x, rows in boxes)
        counter = counters_of(index).take(args.q, held) if arch.is_persistent else 0
        work = side.tiling, tile_list, UNSPLIT, counter, OPEN
        params = Params(q, k, v, NO_OPERAND, NO_OPERAND, problem, tensors, *work, extras)
        if spec.tangent:
            results = address(args.dout), address(args.dlse)
            whole = TangentParams._make((*tangents, params, *results))
            kernels.tangent(variant).launch(args.q.device, whole, grid)
        else:
            is_int8 = inputs[0].dtype is torch.int8
            own = variant._replace(checks_indices=may_stray(spec, args, sizes), int8=is_int8)
            kernels.forward(own, tiles).launch(args.q.device, params, grid)

    return run
