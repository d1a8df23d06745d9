"""Runs a call on its plan, with autograd when it needs gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import layouts
from .calls import Call, descriptor_of, needs_gradients
from .plans.manager import plan_manager
from .plans.plan import Plan
from .sequences import Seqs, columns


def run(call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    q, k, v, bias, rng, seqs, options = call
    training, bias_grad = needs_gradients(call)
    plan = plan_manager()._get(descriptor_of(call, training, bias_grad), q.device, return_lse)
    if options.dropout_p and rng is None:
        # Drawn on the device, so that each replay of a captured graph draws anew.
        rng = torch.randint(2**62, (2,), dtype=torch.int64, device=q.device)
    if training:
        return _Attention.apply(q, k, v, bias, rng, seqs, plan)  # type: ignore[no-any-return]
    lse = None
    if return_lse:
        lse = q.new_empty(layouts.lse_shape(options.order, q.shape), dtype=torch.float32)
    return plan.forward(q, k, v, lse=lse, seqs=seqs, bias=bias, rng=rng)


class _Attention(torch.autograd.Function):
    """Keeps the forward's plan, so the backward is built into it from whichever thread runs it."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        rng: Tensor | None,
        seqs: Seqs | None,
        plan: Plan,
    ) -> tuple[Tensor, Tensor | None]:
        out, lse = plan.forward(q, k, v, seqs=seqs, bias=bias, rng=rng)
        # Saving the lengths too makes autograd object if they change before the backward.
        lengths = () if seqs is None else columns(seqs).values()
        ctx.save_for_backward(q, k, v, out, lse, bias, rng, *lengths)
        ctx.plan, ctx.seqs = plan, seqs
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, bias, rng, *_ = ctx.saved_tensors
        dout = torch.zeros_like(out) if dout is None else dout
        dbias = bias.new_empty(bias.shape) if ctx.needs_input_grad[3] else None
        gradients = ctx.plan.backward(
            dout, q, k, v, out, lse, dlse=dlse, dbias=dbias, seqs=ctx.seqs, bias=bias, rng=rng
        )
        return *gradients, dbias, None, None, None
