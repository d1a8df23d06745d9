"""Attention as `torch.library` operators, for `torch.compile`, `torch.export` and other tracers.

Exported programs store these schemas, so they may only gain arguments with defaults, at the end.
Plans are chosen inside the operators, at run time, so a new shape needs no new trace.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.api import call as calls
from cudnn_attn.api.autograd import plan_for
from cudnn_attn.api.call import Call
from cudnn_attn.api.keys import key_of
from cudnn_attn.api.seqs_schema import SEQS, flatten_seqs, unflatten_seqs
from cudnn_attn.checks.tensors import E4M3, E5M2, tensor
from cudnn_attn.descriptor import layouts
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.merge import sink_gradient
from cudnn_attn.masks.toggles import Toggles
from cudnn_attn.plans import call_checks
from cudnn_attn.plans.cache import cache_for
from cudnn_attn.plans.plan import executor_of
from cudnn_attn.scales import SCALED, Scales
from cudnn_attn.sequences import Paged

_CALL = (
    f"Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? rng, {SEQS},"
    " bool causal, SymInt? left, SymInt? right, SymInt? offset,"
    " float? scale, float dropout_p, bool deterministic, str layout, bool training, bool bias_grad,"
    " Tensor? alibi_slopes=None, Tensor? sink_logits=None, SymInt sink_tokens=0,"
    " float? softcap=None, int sm_margin=0, Tensor? mask=None, SymInt mask_size=0,"
    " bool mask_by_row=True, bool mask_causal=False, Tensor? page_table=None, bool fp8=False,"
    " ScalarType? out_dtype=None, "
    + ", ".join(f"Tensor? scale_{name}=None" for name in SCALED)
    + ", str? engine=None"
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
    page_table: Tensor | None = None
    fp8: bool = False
    out_dtype: torch.dtype | None = None
    scale_q: Tensor | None = None
    scale_k: Tensor | None = None
    scale_v: Tensor | None = None
    scale_out: Tensor | None = None
    scale_dout: Tensor | None = None
    scale_dp: Tensor | None = None
    scale_dq: Tensor | None = None
    scale_dk: Tensor | None = None
    scale_dv: Tensor | None = None
    engine: str | None = None


def run(call: Call, training: bool, bias_grad: bool) -> tuple[Tensor, Tensor]:
    q, k, v, inputs, options = call
    left, right = (None if side < 0 else side for side in (options.left, options.right))
    offset = options.align
    if isinstance(offset, str):
        offset = 0 if offset == "top_left" else None  # type: ignore[assignment]
    ops, scales = torch.ops.cudnn_attn, inputs.scales
    if scales is not None and scales.amax is not None:
        raise invalid("scales.amax", "a tensor", "None in traced code, where no input is written")
    results: tuple[Tensor, Tensor] = (
        ops.attention if inputs.mask is None else ops.masked_attention
    )(
        *(q, k, v, inputs.bias, inputs.rng),
        *flatten_seqs(q, k, inputs.seqs, options.order),
        *(options.causal, left, right, offset, options.scale, options.dropout_p),
        *(options.deterministic, "bshd" if options.order == "thd" else options.order),
        *(training, bias_grad, inputs.alibi_slopes, inputs.sink_logits),
        *(options.sink_tokens, options.softcap, options.sm_margin),
        *((None, 0, True, False) if inputs.mask is None else inputs.mask),
        inputs.seqs.page_table if isinstance(inputs.seqs, Paged) else None,
        *(scales is not None, options.out_dtype),
        *[None if scales is None else getattr(scales, name) for name in SCALED],
        options.engine,
    )
    return results


def _unflatten(a: _Arguments) -> Call:
    """The call, checked again, since the operators can be called directly."""
    seqs = unflatten_seqs(*a[5:13], a.page_table)
    options = calls.parse_options(
        *(a.layout, a.causal, (a.left, a.right), a.sink_tokens),
        "bottom_right" if a.offset is None else a.offset,
        *(a.softcap, a.scale, a.dropout_p, a.deterministic, a.sm_margin, a.out_dtype, a.engine),
        seqs=seqs,
    )
    if a.dropout_p and a.rng is None:
        raise invalid("rng", None, "a tensor, since there is dropout")
    mask = None
    if a.mask is not None:
        if a.mask.dtype is not torch.int32 or a.mask.dim() != 4 or not a.mask.numel():
            raise invalid("mask", f"{a.mask.dtype} {tuple(a.mask.shape)}", "a Mask's toggles")
        mask = Toggles(a.mask, a.mask_size, a.mask_by_row, a.mask_causal)
    scales = Scales(**{name: getattr(a, f"scale_{name}") for name in SCALED}) if a.fp8 else None
    with torch.autocast(a.q.device.type, enabled=False), torch.no_grad():
        given = (seqs, a.bias, a.rng, mask, a.alibi_slopes, a.sink_logits, scales)
        call = calls.parse_call(a.q, a.k, a.v, given, options)
    # The bias goes on as it came, since its gradient must have its shape.
    return call._replace(inputs=call.inputs._replace(bias=a.bias))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    a = _Arguments(*arguments)
    call = _unflatten(a)
    out, lse = executor_of(plan_for(call, a.training, a.bias_grad, True)).forward(*call[:4], True)
    assert lse is not None
    return out, lse


def _backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a = _Arguments(*arguments)
    call = _unflatten(a)
    key = key_of(call, True, a.bias_grad)
    cache = cache_for(key)
    plan = cache.router.find(key) or executor_of(cache.serve(key, with_lse=True))
    found = plan.backward(*call[:4], out, lse, dout, dlse, a.bias_grad)
    dbias = found["dbias"] if a.bias_grad else dout.new_empty(0)
    return found["dq"], found["dk"], found["dv"], dbias


@torch.library.custom_op("cudnn_attn::sink_gradient", mutates_args=())
def _sink_gradient(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, sink_logits: Tensor, layout: str
) -> Tensor:
    order = "thd" if out.dim() == 3 else calls.parse_order(layout)
    tensor("dout", dout, out.shape, out.dtype, out.device)
    for name, x in (("lse", lse), ("dlse", lse if dlse is None else dlse)):
        tensor(name, x, layouts.lse_shape(order, out.shape), torch.float32, out.device)
    call_checks.per_head("sink_logits", sink_logits, out, order)
    return sink_gradient(dout, dlse, out, lse, sink_logits, order)


_sink_gradient.register_fake(lambda dout, dlse, out, lse, sinks, _: sinks.new_empty(sinks.shape))


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    a = _Arguments(*arguments)
    order = "thd" if a.q.dim() == 3 else a.layout
    lse = a.q.new_empty(layouts.lse_shape(order, a.q.shape), dtype=torch.float32)
    return a.q.new_empty((*a.q.shape[:-1], a.v.shape[-1]), dtype=a.out_dtype), lse


def _backward_shapes(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    a = _Arguments(*arguments)
    dbias = a.bias.new_empty(a.bias.shape) if a.bias_grad else dout.new_empty(0)
    dtype = E5M2 if a.q.dtype is E4M3 else None
    return *(x.new_empty(x.shape, dtype=dtype) for x in (a.q, a.k, a.v)), dbias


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
