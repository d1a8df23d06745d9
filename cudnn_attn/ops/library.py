"""Attention as `torch.library` operators, for `torch.compile`, `torch.export` and other tracers.

Exported programs store these schemas, so they may only gain arguments with defaults, at the end.
Plans are chosen inside the operators, at run time, so a new shape needs no new trace.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import calls, layouts
from ..calls import Call
from ..errors import invalid
from ..plans.manager import manager_for
from ..sequences import Packed, Padded, Seqs
from .eager import plan_for

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? rng, Tensor? starts_q, Tensor? lens_q,"
    " Tensor? starts_kv, Tensor? lens_kv, Tensor? kv_batch_index, SymInt? max_len_q,"
    " SymInt? max_len_kv, str seqs, bool causal, SymInt? left, SymInt? right, SymInt? offset,"
    " float? scale, float dropout_p, bool deterministic, str layout, bool training, bool bias_grad"
)
_TENSORS = 10  # how many of those arguments, from the first, are tensors


def run(call: Call, training: bool, bias_grad: bool) -> tuple[Tensor, Tensor]:
    options = call.options
    left, right = (None if side < 0 else side for side in (options.left, options.right))
    offset = options.align
    if isinstance(offset, str):
        offset = 0 if offset == "top_left" else None  # type: ignore[assignment]
    results: tuple[Tensor, Tensor] = torch.ops.cudnn_attn.attention(
        *(call.q, call.k, call.v, call.bias, call.rng),
        *_flatten(call.seqs),
        *(options.causal, left, right, offset, options.scale, options.dropout_p),
        *(options.deterministic, "bshd" if options.order == "thd" else options.order),
        *(training, bias_grad),
    )
    return results


def _flatten(seqs: Seqs | None) -> tuple[Any, ...]:
    """A compiler may copy a tensor, so a side that is the other's twin goes as None."""
    if seqs is None:
        return None, None, None, None, None, None, None, "dense"
    q, kv, index = sides = seqs._sides()
    kind = "packed" if isinstance(seqs, Packed) else "padded"
    if sides.shared:
        return q.starts, q.lens, None, None, index, q.max_len, None, kind
    return q.starts, q.lens, kv.starts, kv.lens, index, q.max_len, kv.max_len, kind


def _unflatten(arguments: Sequence[Any]) -> Call:
    """The call, checked again, since the operators can be called directly."""
    q, k, v, bias, rng, starts_q, lens_q, starts_kv, lens_kv, index = arguments[:_TENSORS]
    max_q, max_kv, kind, causal, left, right, offset, *rest = arguments[_TENSORS:]
    scale, dropout_p, deterministic, layout, _, _ = rest
    # Distinct objects, so that both passes agree on whether this is self-attention.
    starts_kv, lens_kv = (x if x is None else x.detach() for x in (starts_kv, lens_kv))
    seqs: Seqs | None = None
    if kind == "packed":
        used = {"used_q": lens_q, "used_kv": lens_kv}
        seqs = Packed(starts_q, starts_kv, **used, max_len_q=max_q, max_len_kv=max_kv)
    elif kind == "padded":
        seqs = Padded(lens_q, lens_kv, starts_q=starts_q, starts_kv=starts_kv, kv_batch_index=index)
    align = "bottom_right" if offset is None else offset
    options = calls.parse_options(
        causal, (left, right), align, scale, dropout_p, deterministic, layout, seqs
    )
    if dropout_p and rng is None:
        raise invalid("rng", None, "a tensor, since there is dropout")
    with torch.autocast(q.device.type, enabled=False):
        call = calls.parse_call(q, k, v, bias, rng, seqs, options)
    return call._replace(bias=bias)  # as it came, since its gradient must have its shape


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _unflatten(arguments)
    plan = plan_for(call, arguments[-2], arguments[-1], with_lse=True)
    out, lse = plan._forward(call.q, call.k, call.v, call.seqs, call.bias, call.rng, True)
    assert lse is not None
    return out, lse


def _backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call, bias_grad = _unflatten(arguments), arguments[-1]
    request = calls.request_of(call, True, bias_grad)
    manager = manager_for(request)
    plan = manager._router.find(request) or manager._serve(request, with_lse=True)
    tensors = plan._inputs(call.q, call.k, call.v, call.seqs, call.bias, call.rng)
    plan._backward(tensors, dout, out, lse, dlse, bias_grad)
    dbias = tensors["dbias"] if bias_grad else dout.new_empty(0)
    return tensors["dq"], tensors["dk"], tensors["dv"], dbias


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    order = "thd" if q.dim() == 3 else arguments[-3]
    lse = q.new_empty(layouts.lse_shape(order, q.shape), dtype=torch.float32)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), lse


def _backward_shapes(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    q, k, v, bias = arguments[:4]
    dbias = bias.new_empty(bias.shape) if arguments[-1] else dout.new_empty(0)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), dbias


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.values = inputs[_TENSORS:-2]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    bias_grad = ctx.needs_input_grad[3]
    dq, dk, dv, dbias = torch.ops.cudnn_attn.attention_backward(
        dout, dlse, out, lse, *tensors, *ctx.values, True, bias_grad
    )
    return dq, dk, dv, dbias if bias_grad else None, *[None] * (len(ctx.needs_input_grad) - 4)


_attention = torch.library.custom_op(
    "cudnn_attn::attention", _forward, mutates_args=(), schema=f"({_CALL}) -> (Tensor, Tensor)"
)
_attention.register_fake(_forward_shapes)
_attention.register_autograd(_differentiate, setup_context=_save)

_attention_backward = torch.library.custom_op(
    "cudnn_attn::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_CALL})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
_attention_backward.register_fake(_backward_shapes)
