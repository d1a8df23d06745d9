"""Launches the forward."""

from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native import kernels
from cudnn_attn.engines.native.counters import counters_of
from cudnn_attn.engines.native.extras import may_stray, score_params
from cudnn_attn.engines.native.heuristics import Tiles, forward_tiles
from cudnn_attn.engines.native.operands import NO_OPERAND, loadable
from cudnn_attn.engines.native.params import OPEN, Addresses, Params
from cudnn_attn.engines.native.problem import Sizes, WorkTiles, list_bytes, problem_of, schedule
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.structs import address
from cudnn_attn.runtime.launches import derived, fixed, recorded


def forward(spec: Spec, variant: kernels.Variant, sms: int, index: int) -> Runner[Args]:
    """`sms` is how many SMs of GPU `index` it may take."""
    arch, heads, order = variant.arch, variant.heads, spec.order

    def lay_out(sizes: Sizes) -> tuple[Tiles, WorkTiles, int, int]:
        """With the grid, and the bytes of a varlen schedule."""
        tiles = forward_tiles(heads, spec.band, sizes.typical(sizes.rows), sizes.mean(sizes.rows))
        side = WorkTiles.of_queries(spec, sizes, tiles.warpgroups // heads.slices, sms)
        return (
            tiles,
            side,
            min(side.total, arch.most_ctas(tiles.ctas_per_sm, sms)),
            list_bytes(sizes, [side]),
        )

    @recorded
    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launches
        inputs, sizes = [loadable(x) for x in (args.q, args.k, args.v)], Sizes.of(args.batch(order))
        tiles, side, grid, size = derived(lay_out, sizes)
        tiles, problem = fixed(tiles), problem_of(arch.name, spec, sizes)
        scores = score_params(spec, args, sizes.b, held)
        workspace = None if args.seqlens is None else args.q.new_empty((size // 2,))
        (tile_list,) = schedule(args.seqlens, [side], address(workspace))
        boxes = zip(inputs, (64, tiles.block, tiles.block), strict=True)
        q, k, v = (arch.operand(x, order, rows, index) for x, rows in boxes)
        tensors = Addresses(args.out.data_ptr(), address(args.lse), *scores.tensors)
        counter = counters_of(index).take(args.q, held) if arch.is_persistent else 0
        work = side.tiling, tile_list, counter, OPEN
        params = Params(q, k, v, NO_OPERAND, NO_OPERAND, problem, tensors, *work, scores.extras)
        kernel = kernels.forward(
            variant._replace(checks_indices=may_stray(spec, args, sizes)), tiles
        )
        kernel.launch(args.q.device, params, grid)

    return run
