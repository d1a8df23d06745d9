"""Launches the kernel of a forward-mode derivative."""

from torch import Tensor

from cudnn_attn.engines.args import GRADIENTS, INPUTS, Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native import kernels
from cudnn_attn.engines.native.counters import counters_of
from cudnn_attn.engines.native.extras import score_params
from cudnn_attn.engines.native.operands import NO_OPERAND, loadable
from cudnn_attn.engines.native.params import OPEN, Addresses, Params, TangentParams
from cudnn_attn.engines.native.problem import Sizes, WorkTiles, list_bytes, problem_of, schedule
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.structs import address


def tangent(spec: Spec, variant: kernels.Variant, sms: int, index: int) -> Runner[Args]:
    """`sms` is how many SMs of GPU `index` it may take."""
    arch, tiles, order = variant.arch, variant.heads.tangent, spec.order
    assert tiles is not None

    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launch
        inputs, sizes = [loadable(args[x]) for x in INPUTS + GRADIENTS], Sizes.of(args.batch(order))
        side = WorkTiles.of_queries(spec, sizes, tiles.warpgroups, sms)
        workspace = args.q.new_empty((list_bytes(sizes, [side]) // 2,))
        (tile_list,) = schedule(args.seqlens, [side], address(workspace))
        boxes = zip(inputs, (64, tiles.block, tiles.block) * 2, strict=True)
        q, k, v, dq, dk, dv = (arch.operand(x, order, rows, index) for x, rows in boxes)
        scores, problem = (
            score_params(spec, args, sizes.b, held),
            problem_of(arch.name, spec, sizes),
        )
        tensors = Addresses(args.out.data_ptr(), address(args.lse), *scores.tensors)
        counter = counters_of(index).take(args.q, held) if arch.is_persistent else 0
        work = side.tiling, tile_list, counter, OPEN
        common = Params(q, k, v, NO_OPERAND, NO_OPERAND, problem, tensors, *work, scores.extras)
        params = TangentParams(dq, dk, dv, common, address(args.dout), address(args.dlse))
        grid = min(side.total, arch.most_ctas(tiles.ctas_per_sm, sms))
        kernels.tangent(variant).launch(args.q.device, params, grid)

    return run
