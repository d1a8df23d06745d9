"""Launches the forward."""

import functools

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.sm90 import kernels
from cudnn_attn.engines.sm90.counters import Counters
from cudnn_attn.engines.sm90.params import Addresses, Params, Problem
from cudnn_attn.engines.sm90.problem import Side, Sizes, problem_of, schedules, score_inputs
from cudnn_attn.engines.sm90.tensor_maps import NO_MAP, readable, tensor_map
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.structs import address


def forward(spec: Spec, variant: kernels.Variant, blocks: int, counters: Counters) -> Runner[Args]:
    """`blocks` is how many multiprocessors it may take."""
    kernel, tiles, order = kernels.forward(variant), variant.heads.forward, spec.order

    @functools.lru_cache(maxsize=64)
    def laid_out(sizes: Sizes) -> tuple[Problem, Side]:
        side = Side.of_queries(spec, sizes, tiles.warpgroups // variant.heads.slices, blocks)
        return problem_of(spec, sizes), side

    def run(args: Args) -> None:
        q, k, v = readable(args.q), readable(args.k), readable(args.v)
        problem, side = laid_out(Sizes.of(args, order))
        (schedule,), _lists = schedules(args.seqlens, [side], q)
        scores, _copies = score_inputs(args)
        counter, _own = counters.take()
        params = Params(
            tensor_map(q, order, 64),
            tensor_map(k, order, tiles.block),
            tensor_map(v, order, tiles.block),
            NO_MAP,
            NO_MAP,
            problem,
            Addresses(args.out.data_ptr(), address(args.lse), *scores),
            side.tiling,
            schedule,
            counter,
        )
        kernel.launch(q.device, params, min(side.items, blocks))

    return run
