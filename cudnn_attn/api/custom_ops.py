"""Attention as `torch.library` operators, for `torch.compile`, `torch.export` and other tracers.

Plans are chosen inside the operators, at run time, so a new shape needs no new trace.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cudnn_attn.api import call as calls
from cudnn_attn.api import flops, vmap
from cudnn_attn.api.autograd import plan_for
from cudnn_attn.api.call import Call
from cudnn_attn.api.derivatives import (
    differentiable_once,
    refuse_forward_mode,
    refuse_second_derivative,
)
from cudnn_attn.api.keys import key_of
from cudnn_attn.api.op_schema import CAPTURED, SCHEMA, Arguments, flatten, unflatten
from cudnn_attn.checks.tensors import E4M3, E5M2, tensor
from cudnn_attn.descriptor import layouts
from cudnn_attn.errors import invalid
from cudnn_attn.functions.program import learned
from cudnn_attn.kernels.merge import sink_gradient
from cudnn_attn.plans import call_checks
from cudnn_attn.plans.cache import cache_for
from cudnn_attn.plans.plan import executor_of
from cudnn_attn.runtime.torch_private import is_in_forward_mode, is_in_torch_func


def run(call: Call, training: bool, bias_grad: bool) -> tuple[Tensor, Tensor]:
    arguments = flatten(call, training, bias_grad)
    attend = _InTorchFunc.apply if is_in_torch_func() else _attend
    results: tuple[Tensor, Tensor] = attend(*arguments)
    return results


def _attend(*arguments: Any) -> Any:
    return getattr(torch.ops.cudnn_attn, _name(Arguments(*arguments)))(*arguments)


def _name(a: Arguments) -> str:
    if a.score_mod is not None:
        return "modified_attention"
    return "attention" if a.mask is None else "masked_attention"


def _parsed(arguments: tuple[Any, ...]) -> Arguments:
    """An operator cannot see its inputs' tangents, and PyTorch would take its own for zero."""
    if is_in_forward_mode():
        refuse_forward_mode()
    return Arguments(*arguments)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    a = _parsed(arguments)
    call = unflatten(a)
    out, lse = executor_of(plan_for(call, a.training, a.bias_grad, True)).forward(*call[:4], True)
    assert lse is not None
    return out, lse


def _backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    a = _parsed(arguments)
    call = unflatten(a)
    key = key_of(call, True, a.bias_grad)
    cache = cache_for(key)
    plan = cache.router.find(key) or executor_of(cache.serve(key, with_lse=True))
    found = plan.backward(*call[:4], out, lse, dout, dlse, a.bias_grad, None, True)
    dbias = found["dbias"] if a.bias_grad else dout.new_empty(0)
    dcaptured = [
        found.dcaptured[i].to(x.dtype) if i in found.dcaptured else x
        for i, x in enumerate(_captured_shapes(a, dout))
    ]
    return found["dq"], found["dk"], found["dv"], dbias, *dcaptured


def _captured_shapes(a: Arguments, dout: Tensor) -> list[Tensor]:
    """The last results of a backward with a score_mod. Those that get no gradient are empty."""
    if a.score_mod is None:
        return []
    like = {i: a.captured[i] for i in learned(a.score_mod)}
    return [
        like[i].new_empty(like[i].shape) if i in like else dout.new_empty(0)
        for i in range(len(CAPTURED))
    ]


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
_sink_gradient.register_vmap(functools.partial(vmap.one_by_one, _sink_gradient))


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    a = _parsed(arguments)
    lse = a.q.new_empty(layouts.lse_shape(a.order, a.q.shape), dtype=torch.float32)
    return a.q.new_empty((*a.q.shape[:-1], a.v.shape[-1]), dtype=a.out_dtype), lse


def _backward_shapes(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    a = _parsed(arguments)
    dbias = a.bias.new_empty(a.bias.shape) if a.bias_grad else dout.new_empty(0)
    dtype = E5M2 if a.q.dtype is E4M3 else None
    return (
        *(x.new_empty(x.shape, dtype=dtype) for x in (a.q, a.k, a.v)),
        dbias,
        *_captured_shapes(a, dout),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    named = Arguments(*inputs)._asdict()
    ctx.names = [name for name, value in named.items() if isinstance(value, Tensor)]
    ctx.save_for_backward(*output, *(named.pop(name) for name in ctx.names))
    ctx.values = named
    ctx.set_materialize_grads(False)


@differentiable_once
def _differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, out: Tensor, lse: Tensor, *tensors: Any
) -> tuple[Any, ...]:
    dout = torch.zeros_like(out) if dout is None else dout
    needed = dict(zip(Arguments._fields, ctx.needs_input_grad, strict=False))
    a = Arguments(**ctx.values, **dict(zip(ctx.names, tensors, strict=True)))
    a, ops = a._replace(training=True, bias_grad=needed["bias"]), torch.ops.cudnn_attn
    found = getattr(ops, f"{_name(a)}_backward")(dout, dlse, out, lse, *a)
    gradients = dict(zip(("q", "k", "v", "bias", *CAPTURED), found, strict=False))
    if a.score_mod is not None:  # the others may have come to require one since it was traced
        wanted = {CAPTURED[i] for i in learned(a.score_mod)}
        if unlearned := [name for name in CAPTURED if needed.get(name) and name not in wanted]:
            expected = "one that required a gradient when the function was traced"
            raise invalid(f"score_mod's {unlearned[0]}", "one that did not", expected)
    if needed.get("sink_logits"):
        gradients["sink_logits"] = ops.sink_gradient(dout, dlse, out, lse, a.sink_logits, a.layout)
    return tuple(gradients.get(name) if wanted else None for name, wanted in needed.items())


class _InTorchFunc(torch.autograd.Function):
    """The operator with its own derivative, in the only form that `torch.func` takes."""

    generate_vmap_rule = True
    forward, backward = staticmethod(_attend), staticmethod(_differentiate)
    setup_context = staticmethod(_save)


def _define(name: str, gradients: int, *tags: torch.Tag) -> None:
    options: dict[str, Any] = {"mutates_args": (), "tags": tags}
    schema = f"({SCHEMA}) -> (Tensor, Tensor)"
    forward = torch.library.custom_op(f"cudnn_attn::{name}", _forward, schema=schema, **options)
    forward.register_fake(_forward_shapes)
    forward.register_autograd(_differentiate, setup_context=_save)
    schema = f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {SCHEMA})"
    schema += f" -> ({', '.join(['Tensor'] * gradients)})"
    backward = torch.library.custom_op(
        f"cudnn_attn::{name}_backward", _backward, schema=schema, **options
    )
    backward.register_fake(_backward_shapes)
    backward.register_autograd(refuse_second_derivative)
    forward.register_vmap(functools.partial(vmap.attention, forward, False))
    backward.register_vmap(functools.partial(vmap.attention, backward, True))
    register_flop_formula(getattr(torch.ops.cudnn_attn, name), get_raw=True)(flops.forward)
    register_flop_formula(getattr(torch.ops.cudnn_attn, f"{name}_backward"), get_raw=True)(
        flops.backward
    )


_define("attention", 4)
# A prepared mask is baked into a CUDA graph, so Inductor, which would replay one with another
# mask copied in, must leave these calls out of its graphs.
_define("masked_attention", 4, torch.Tag.cudagraph_unsafe)
_define("modified_attention", 4 + len(CAPTURED), torch.Tag.cudagraph_unsafe)
