"""Launches the forward."""

import functools

import torch
from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90 import kernels
from cudnn_attn.engines.sm90.counters import counters_of
from cudnn_attn.engines.sm90.operands import NO_OPERAND, operand, place_of
from cudnn_attn.engines.sm90.params import Addresses, Params, Problem
from cudnn_attn.engines.sm90.problem import Side, Sizes, problem_of, schedules, score_inputs
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.structs import address


def forward(spec: Spec, variant: kernels.Variant, blocks: int, index: int) -> Runner[Args]:
    """`blocks` is how many multiprocessors of GPU `index` it may take."""
    kernel, tiles, order = kernels.forward(variant), variant.heads.forward, spec.order
    counters, device = counters_of(index), torch.device("cuda", index)

    @functools.lru_cache(maxsize=64)
    def laid_out(sizes: Sizes) -> tuple[Problem, Side]:
        side = Side.of_queries(spec, sizes, tiles.warpgroups // variant.heads.slices, blocks)
        return problem_of(spec, sizes), side

    def run(args: Args) -> None:
        held: list[Tensor] = []  # until the launch
        problem, side = laid_out(Sizes.of(args, order))
        params = Params(
            operand(place_of(args.q, held), order, 64, index),
            operand(place_of(args.k, held), order, tiles.block, index),
            operand(place_of(args.v, held), order, tiles.block, index),
            NO_OPERAND,
            NO_OPERAND,
            problem,
            Addresses(args.out.data_ptr(), address(args.lse), *score_inputs(args, held)),
            side.tiling,
            schedules(args, [side], held)[0],
            counters.take(held),
        )
        kernel.launch(device, params, min(side.items, blocks))

    return run
