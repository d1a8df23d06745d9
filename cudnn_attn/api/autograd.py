"""Runs a call straight on its plan, with autograd when it needs gradients."""

from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api.call import Call
from cudnn_attn.api.derivatives import differentiable_once
from cudnn_attn.api.keys import key_of
from cudnn_attn.kernels.merge import sink_gradient
from cudnn_attn.plans.cache import cache_for
from cudnn_attn.plans.executor import Executor
from cudnn_attn.plans.inputs import Inputs
from cudnn_attn.plans.plan import Plan
from cudnn_attn.sequences import columns


def plan_for(call: Call, training: bool, bias_grad: bool, with_lse: bool) -> Plan:
    key = key_of(call, training, bias_grad)
    return cache_for(key).serve(key, with_lse)


class Attention(torch.autograd.Function):
    """Keeps the forward's plan, so the backward is built into it from whichever thread runs it."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        sink_logits: Tensor | None,
        inputs: Inputs,
        plan: Executor,
        *captured: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        out, lse = plan.forward(q, k, v, inputs, True)
        # Saving lengths and scales makes autograd object if they change before the backward.
        lengths = () if inputs.seqs is None else columns(inputs.seqs).values()
        scales = () if inputs.scales is None else inputs.scales._of_forward()
        given = bias, inputs.rng, inputs.alibi_slopes, sink_logits
        ctx.save_for_backward(q, k, v, out, lse, *given, *captured, *lengths, *scales)
        ctx.score_mod = inputs.score_mod and inputs.score_mod._replace(tensors=())
        ctx.plan, ctx.seqs, ctx.mask, ctx.scales = plan, inputs.seqs, inputs.mask, inputs.scales
        ctx.strides = q.stride(), k.stride(), v.stride()
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @differentiable_once
    def backward(ctx: Any, *tensors: Any) -> tuple[Tensor | None, ...]:
        dout, dlse, q, k, v, out, lse, bias, rng, slopes, sinks, *rest = tensors
        captured = tuple(rest[: len(ctx.needs_input_grad) - 7])
        if (q.stride(), k.stride(), v.stride()) != ctx.strides:
            q, k, v = map(_restrided, (q, k, v), ctx.strides)
        dout = torch.zeros_like(out) if dout is None else dout
        score_mod = ctx.score_mod and ctx.score_mod._replace(tensors=captured)
        inputs = Inputs(ctx.seqs, bias, rng, ctx.mask, slopes, sinks, ctx.scales, score_mod)
        with_dbias = ctx.needs_input_grad[3]
        found = ctx.plan.backward(q, k, v, inputs, out, lse, dout, dlse, with_dbias, None, True)
        dsink = None
        if ctx.needs_input_grad[4]:
            dsink = sink_gradient(found.dout, dlse, out, lse, sinks, ctx.plan.desc.order)
        dcaptured = [found.dcaptured.get(i) for i in range(len(captured))]  # autograd rounds them
        return found.dq, found.dk, found.dv, found.dbias, dsink, None, None, *dcaptured


def _restrided(saved: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Hooks that offload saved tensors may hand them back with strides that the plan lacks."""
    if saved.stride() == strides:
        return saved
    restored = torch.empty_strided(saved.shape, strides, dtype=saved.dtype, device=saved.device)
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in strides)
    restored[once].copy_(saved[once])
    return restored
