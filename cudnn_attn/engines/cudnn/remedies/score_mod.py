"""Remedies that lay out the operands of a `score_mod` at the sizes that its graph declares."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.base import Runner, Tensors
from cudnn_attn.engines.cudnn.graph.sdpa import edge_name
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import Spec


def stage_slopes(spec: Spec, lower: Lower) -> Runner:
    inner = lower(spec)

    def run(tensors: Tensors) -> None:
        given = tensors["alibi_slopes"][..., tensors.get("heads", slice(None))].float()
        if given.numel() == spec.h:
            given = given.expand(spec.slopes_b, spec.h)
        elif len(given) < spec.slopes_b:
            given = pad(given, (0, 0, 0, spec.slopes_b - len(given)))
        inner(tensors | {"alibi_slopes": layouts.as_plain(given)})

    return run


def stage_shifts(spec: Spec, lower: Lower) -> Runner:
    inner = lower(spec)

    def run(tensors: Tensors) -> None:
        lens_q, lens_kv = (tensors[name].view(torch.int32) for name in ("lens_q", "lens_kv"))
        inner(tensors | {"shifts": lens_kv - lens_q})

    return run


def stage_edges(spec: Spec, lower: Lower) -> Runner:
    edges, inner = spec.mask, lower(spec)
    assert edges
    lines = spec.s_q if edges.by_row else spec.s_kv

    def laid_out(vector: Tensor, tensors: Tensors) -> Tensor:
        if vector.shape[1] > 1:
            every_head = vector.repeat_interleave(edges.all_heads // vector.shape[1], 1)
            vector = every_head[:, tensors.get("heads", slice(None))]
        staged = vector.new_zeros((edges.b, edges.h, lines), dtype=torch.int32)
        staged[..., : vector.shape[2]] = vector
        return staged

    def run(tensors: Tensors) -> None:
        mask = tensors["mask"]
        vectors = mask.row_hull() if edges.by_row else mask.keys.widened(edges.count).at.unbind(-1)
        inner(tensors | {edge_name(i): laid_out(x, tensors) for i, x in enumerate(vectors)})

    return run
