"""Attention as `torch.library` operators, for `torch.compile`, `torch.export` and other tracers.

Exported programs store these schemas, so they may only gain arguments with defaults, at the end.
Plans are chosen inside the operators, at run time, so a new shape needs no new trace.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import calls, layouts
from ..calls import Call
from ..errors import invalid
from ..kernels.joins import sink_gradient
from ..masks.toggles import Toggles
from ..plans import checks
from ..plans.manager import manager_for
from ..sequences import Packed, Padded, Seqs
from ..tensor_checks import tensor
from .eager import plan_for

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? rng, Tensor? starts_q, Tensor? lens_q,"
    " Tensor? starts_kv, Tensor? lens_kv, Tensor? kv_batch_index, SymInt? max_len_q,"
    " SymInt? max_len_kv, str seqs, bool causal, SymInt? left, SymInt? right, SymInt? offset,"
    " float? scale, float dropout_p, bool deterministic, str layout, bool training, bool bias_grad,"
    " Tensor? alibi_slopes=None, Tensor? sink_logits=None, SymInt sink_tokens=0,"
    " float? softcap=None, int sm_margin=0, Tensor? mask=None, SymInt mask_size=0,"
    " bool mask_by_row=True, bool mask_causal=False"
)


class _Arguments(NamedTuple):
    """The schema's arguments. The dispatcher leaves off those at the end that have defaults."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Any
    rng: Tensor | None
    starts_q: Any
    lens_q: Tensor | None
    starts_kv: Tensor | None
    lens_kv: Tensor | None
    kv_batch_index: Tensor | None
    max_len_q: int | None
    max_len_kv: int | None
    seqs: str
    causal: bool
    left: int | None
    right: int | None
    offset: int | None
    scale: float | None
    dropout_p: float
    deterministic: bool
    layout: str
    training: bool
    bias_grad: bool
    alibi_slopes: Tensor | None = None
    sink_logits: Tensor | None = None
    sink_tokens: int = 0
    softcap: float | None = None
    sm_margin: int = 0
    mask: Tensor | None = None
    mask_size: int = 0
    mask_by_row: bool = True
    mask_causal: bool = False


def run(call: Call, training: bool, bias_grad: bool) -> tuple[Tensor, Tensor]:
    q, k, v, inputs, options = call
    left, right = (None if side < 0 else side for side in (options.left, options.right))
    offset = options.align
    if isinstance(offset, str):
        offset = 0 if offset == "top_left" else None  # type: ignore[assignment]
    ops = torch.ops.cudnn_attn
    results: tuple[Tensor, Tensor] = (
        ops.attention if inputs.mask is None else ops.masked_attention
    )(
        *(q, k, v, inputs.bias, inputs.rng),
        *_flatten(inputs.seqs),
        *(options.causal, left, right, offset, options.scale, options.dropout_p),
        *(options.deterministic, "bshd" if options.order == "thd" else options.order),
        *(training, bias_grad, inputs.alibi_slopes, inputs.sink_logits),
        *(options.sink_tokens, options.softcap, options.sm_margin),
        *(() if inputs.mask is None else inputs.mask),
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


def _unflatten(a: _Arguments) -> Call:
    """The call, checked again, since the operators can be called directly."""
    # Distinct objects, so that both passes agree on whether this is self-attention.
    starts_kv, lens_kv = (x if x is None else x.detach() for x in (a.starts_kv, a.lens_kv))
    seqs: Seqs | None = None
    if a.seqs == "packed":
        used = {"used_q": a.lens_q, "used_kv": lens_kv}
        seqs = Packed(a.starts_q, starts_kv, **used, max_len_q=a.max_len_q, max_len_kv=a.max_len_kv)
    elif a.seqs == "padded":
        starts = {"starts_q": a.starts_q, "starts_kv": starts_kv}
        seqs = Padded(a.lens_q, lens_kv, **starts, kv_batch_index=a.kv_batch_index)
    options = calls.parse_options(
        *(a.layout, a.causal, (a.left, a.right), a.sink_tokens),
        "bottom_right" if a.offset is None else a.offset,
        *(a.softcap, a.scale, a.dropout_p, a.deterministic, a.sm_margin, seqs),
    )
    if a.dropout_p and a.rng is None:
        raise invalid("rng", None, "a tensor, since there is dropout")
    mask = None
    if a.mask is not None:
        if a.mask.dtype is not torch.int32 or a.mask.dim() != 4 or not a.mask.numel():
            raise invalid("mask", f"{a.mask.dtype} {tuple(a.mask.shape)}", "a Mask's toggles")
        mask = Toggles(a.mask, a.mask_size, a.mask_by_row, a.mask_causal)
    with torch.autocast(a.q.device.type, enabled=False):
        given = (seqs, a.bias, a.rng, mask, a.alibi_slopes, a.sink_logits)
        call = calls.parse_call(a.q, a.k, a.v, given, options)
    # The bias goes on as it came, since its gradient must have its shape.
    return call._replace(inputs=call.inputs._replace(bias=a.bias))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    a = _Arguments(*arguments)
    call = _unflatten(a)
    out, lse = plan_for(call, a.training, a.bias_grad, with_lse=True)._forward(*call[:4], True)
    assert lse is not None
    return out, lse


def _backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a = _Arguments(*arguments)
    call = _unflatten(a)
    request = calls.request_of(call, True, a.bias_grad)
    manager = manager_for(request)
    plan = manager._router.find(request) or manager._serve(request, with_lse=True)
    tensors = plan._tensors(*call[:4])
    plan._backward(tensors, dout, out, lse, dlse, a.bias_grad)
    dbias = tensors["dbias"] if a.bias_grad else dout.new_empty(0)
    return tensors["dq"], tensors["dk"], tensors["dv"], dbias


@torch.library.custom_op("cudnn_attn::sink_gradient", mutates_args=())
def _sink_gradient(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, sink_logits: Tensor, layout: str
) -> Tensor:
    order = "thd" if out.dim() == 3 else calls.parse_order(layout)
    tensor("dout", dout, out.shape, out.dtype, out.device)
    for name, x in (("lse", lse), ("dlse", lse if dlse is None else dlse)):
        tensor(name, x, layouts.lse_shape(order, out.shape), torch.float32, out.device)
    checks.per_head("sink_logits", sink_logits, out, order)
    return sink_gradient(dout, dlse, out, lse, sink_logits, order)


_sink_gradient.register_fake(lambda dout, dlse, out, lse, sinks, _: sinks.new_empty(sinks.shape))


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    a = _Arguments(*arguments)
    order = "thd" if a.q.dim() == 3 else a.layout
    lse = a.q.new_empty(layouts.lse_shape(order, a.q.shape), dtype=torch.float32)
    return a.q.new_empty((*a.q.shape[:-1], a.v.shape[-1])), lse


def _backward_shapes(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    a = _Arguments(*arguments)
    dbias = a.bias.new_empty(a.bias.shape) if a.bias_grad else dout.new_empty(0)
    return *(x.new_empty(x.shape) for x in (a.q, a.k, a.v)), dbias


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    named = _Arguments(*inputs)._asdict()
    ctx.names = [name for name, value in named.items() if isinstance(value, Tensor)]
    ctx.save_for_backward(*output, *(named.pop(name) for name in ctx.names))
    ctx.values = named
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    needed = dict(zip(_Arguments._fields, ctx.needs_input_grad, strict=False))
    a = _Arguments(**ctx.values, **dict(zip(ctx.names, tensors, strict=True)))
    a, ops = a._replace(training=True, bias_grad=needed["bias"]), torch.ops.cudnn_attn
    backward = ops.attention_backward if a.mask is None else ops.masked_attention_backward
    gradients = dict(zip(("q", "k", "v", "bias"), backward(dout, dlse, out, lse, *a), strict=True))
    if needed.get("sink_logits"):
        gradients["sink_logits"] = ops.sink_gradient(dout, dlse, out, lse, a.sink_logits, a.layout)
    return tuple(gradients.get(name) if wanted else None for name, wanted in needed.items())


def _define(name: str, *tags: torch.Tag) -> None:
    options: dict[str, Any] = {"mutates_args": (), "tags": tags}
    schema = f"({_CALL}) -> (Tensor, Tensor)"
    forward = torch.library.custom_op(f"cudnn_attn::{name}", _forward, schema=schema, **options)
    forward.register_fake(_forward_shapes)
    forward.register_autograd(_differentiate, setup_context=_save)
    schema = f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_CALL})"
    schema += " -> (Tensor, Tensor, Tensor, Tensor)"
    name = f"cudnn_attn::{name}_backward"
    torch.library.custom_op(name, _backward, schema=schema, **options).register_fake(
        _backward_shapes
    )


_define("attention")
# A prepared mask is baked into a CUDA graph, so Inductor, which would replay one with another
# mask copied in, must leave these calls out of its graphs.
_define("masked_attention", torch.Tag.cudagraph_unsafe)
