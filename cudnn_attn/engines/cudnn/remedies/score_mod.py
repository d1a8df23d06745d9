"""Remedies for a graph with a `score_mod`: its operands at the declared sizes, and its dbias."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.cudnn.graph.program import outline
from cudnn_attn.engines.cudnn.graph.sdpa import edge_name
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.functions.derivative import derivative
from cudnn_attn.functions.dtypes import DTYPES
from cudnn_attn.functions.evaluation import Evaluation
from cudnn_attn.functions.intervals import stays_in_range
from cudnn_attn.functions.strays import strays
from cudnn_attn.kernels.ranges import check_strays


def stage_slopes(spec: GraphSpec, lower: Lower) -> Runner:
    inner = lower(spec)

    def run(args: GraphArgs) -> None:
        given = args["alibi_slopes"].narrow(-1, args.first_head, spec.h).float()
        if given.numel() == spec.h:
            given = given.expand(spec.slopes_b, spec.h)
        elif len(given) < spec.slopes_b:
            given = pad(given, (0, 0, 0, spec.slopes_b - len(given)))
        inner(args | {"alibi_slopes": layouts.as_plain(given)})

    return run


def stage_operands(spec: GraphSpec, lower: Lower) -> Runner:
    """Of a user's score_mod."""
    inner, (steps, stray_of) = lower(spec), strays(derivative(spec.score_mod).steps)
    operands = outline(spec.score_mod, spec.backward).operands
    to_check = [] if spec.backward else [n for x in operands if (n := stray_of[x.value])]
    sizes = spec.b, spec.descriptor.h, spec.s_q, spec.s_kv

    def run(args: GraphArgs) -> None:
        assert args.score_mod is not None
        head = torch.arange(args.first_head, args.first_head + spec.h, device=args.q.device)
        values = Evaluation(steps, args.score_mod, (head[0].float(), head, head, head, head))
        if to_check and not stays_in_range(args.score_mod, sizes):
            for number in to_check:
                check_strays(values[number], Fault.SCORE_MOD)
        found = {x.name: values[x.value].to(DTYPES[x.kind]) for x in operands}
        inner(args.bind({name: layouts.as_plain(x) for name, x in found.items()}))

    return run


def stage_shifts(spec: GraphSpec, lower: Lower) -> Runner:
    inner = lower(spec)

    def run(args: GraphArgs) -> None:
        lens_q, lens_kv = (x.view(torch.int32) for x in (args.ragged.lens_q, args.ragged.lens_kv))
        inner(args.bind({"shifts": lens_kv - lens_q}))

    return run


def stage_edges(spec: GraphSpec, lower: Lower) -> Runner:
    edges, inner = spec.edges, lower(spec)
    assert edges
    lines = spec.s_q if edges.by_row else spec.s_kv

    def laid_out(vector: Tensor, args: GraphArgs) -> Tensor:
        if vector.shape[1] > 1:
            every_head = vector.repeat_interleave(spec.descriptor.h // vector.shape[1], 1)
            vector = every_head.narrow(1, args.first_head, edges.h)
        staged = vector.new_zeros((edges.b, edges.h, lines), dtype=torch.int32)
        staged[..., : vector.shape[2]] = vector
        return staged

    def run(args: GraphArgs) -> None:
        assert args.mask is not None
        ranges = args.mask.ranges
        vectors = (
            ranges.rows.hull() if edges.by_row and ranges.rows else ranges.key_edges(edges.count)
        )
        inner(args.bind({edge_name(i): laid_out(x, args) for i, x in enumerate(vectors)}))

    return run


def bias_gradient_apart(spec: GraphSpec, lower: Lower) -> Runner:
    """cuDNN takes a bias's gradient after all of a `score_mod`'s backward, not before it."""
    for_bias, main = lower(spec.replace(only_dbias=True)), lower(spec.replace(dbias=False))

    def run(args: GraphArgs) -> None:
        for_bias(args)
        main(args)

    return run
