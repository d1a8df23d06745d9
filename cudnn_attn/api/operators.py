"""Attention as one `torch.library` operator, for `torch.compile`, `torch.export` and other tracers.

It picks its plan at run time, so a new shape needs no new trace. docs/compile.md names it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cudnn_attn.api import eager, flops, shared_values, vmap
from cudnn_attn.api.derivatives import differentiable_once
from cudnn_attn.api.keys import plan_of
from cudnn_attn.api.op_arguments import (
    CAPTURED,
    Named,
    decode,
    encode,
    order_of,
    tensor_names,
    unflatten,
    views_of,
)
from cudnn_attn.checks.tensors import E4M3, E5M2
from cudnn_attn.descriptor import layouts
from cudnn_attn.errors import UnsupportedError, invalid
from cudnn_attn.functions.program import learned
from cudnn_attn.plans.plan import executor_of
from cudnn_attn.runtime.launches import entry_point, is_recording, recorded, step, stop_recording
from cudnn_attn.runtime.torch_private import below_autograd, is_in_torch_func, needs_tangents

library = torch.library.Library("cudnn_attn", "FRAGMENT")
_CALL = "Tensor q, Tensor k, Tensor v, Tensor[] tensors, SymInt[] integers, str options"
# `learned` names the inputs that get a gradient besides q, k and v.
_GRADIENTS = f"Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_CALL}, str learned"


def attend(q: Tensor, k: Tensor, v: Tensor, named: Named) -> Any:
    """The output and the LSE, and any largest scores."""
    operator, (tensors, integers, options) = overload("attend", named), encode(named)
    if is_in_torch_func():
        return Attend.apply(operator, integers, options, q, k, v, *tensors)
    return operator(q, k, v, tensors, integers, options)


def overload(name: str, named: Named) -> Any:
    name += "_with_max_scores" if name == "attend" and named.get("has_max_scores") else ""
    packet = getattr(torch.ops.cudnn_attn, name)
    is_prepared = named.get("mask") is not None and not named.get("mask_transient")
    return packet.uncaptured if is_prepared else packet.default


@recorded
def _forward(q: Tensor, k: Tensor, v: Tensor, *encoded: Any) -> tuple[Any, ...]:
    call = unflatten((q, k, v), named := decode(*encoded))
    plan = plan_of(call, "training" in named, "bias_grad" in named, True)
    maxima = None
    if call.options.has_max_scores:
        maxima = q.new_empty(
            layouts.lse_shape(call.options.order, call.q.shape), dtype=torch.float32
        )
    out, lse = executor_of(plan).forward(*call[:3], call.inputs._replace(max_scores=maxima), True)
    return (views_of(named).to_result(out, q), lse, maxima)[: 2 + call.options.has_max_scores]


@recorded
def _backward(dout: Tensor, dlse: Any, out: Tensor, lse: Tensor, *rest: Any) -> list[Tensor]:
    q, k, v, *encoded, names = rest
    call, names = unflatten((q, k, v), named := decode(*encoded)), tuple(names.split())
    executor = executor_of(plan_of(call, True, "bias" in names, True, counts=False))
    given = views_of(named), (q, k, v), call.inputs, (dout, dlse, out, lse), names
    found = eager.gradients(executor, *given, "v_in_k" in named)
    for name in set(names) & set(CAPTURED):
        found[name] = step(Tensor.to, found[name], named[name].dtype)
    return [found[name] for name in ("q", "k", "v", *names)]


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    named = decode(*arguments[3:])
    q, _, v = (views := views_of(named)).of_inputs(arguments[:3])
    lse = q.new_empty(layouts.lse_shape(order_of(q, named), q.shape), dtype=torch.float32)
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=named.get("out_dtype"))
    maxima = [torch.empty_like(lse)] if "has_max_scores" in named else []
    return views.to_result(out, arguments[0]), lse, *maxima


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    operands, named = arguments[4:7], decode(*arguments[7:10])
    views, dtype = views_of(named), E5M2 if operands[0].dtype is E4M3 else None
    found = [x.new_empty(x.shape, dtype=dtype) for x in views.of_inputs(operands)]
    others = [named[name].new_empty(named[name].shape) for name in arguments[10].split()]
    return [*map(views.to_gradient, found, operands), *others]


class Attend(torch.autograd.Function):
    """In the form that `torch.func` takes too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(operator: Any, integers: list[int], options: str, *tensors: Tensor) -> Any:
        return operator(*tensors[:3], [*tensors[3:]], integers, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.integers, ctx.options = inputs[1:3]
        ctx.save_for_backward(*output[:2], *inputs[3:])
        ctx.mark_non_differentiable(*output[2:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> Any:
        saved = ctx.saved_tensors
        may_share = "indices" in tensor_names(ctx.options) and not is_in_torch_func()
        v_in_k = may_share and shared_values.is_v_in_k(ctx, saved[3])
        differentiate = functools.partial(_differentiate, ctx, v_in_k)
        found = differentiable_once(differentiate, dout, dlse, *saved)
        return shared_values.with_one_gradient(found, 4) if v_in_k else found


def _differentiate(ctx: Any, v_in_k: bool, dout: Any, dlse: Any, *saved: Any) -> Any:
    out, lse, *tensors = saved
    encoded: Any = tensors[3:], ctx.integers, ctx.options
    named, names = decode(*encoded), tensor_names(ctx.options)
    encoded = encode(named | {"v_in_k": True}) if v_in_k else encoded
    needs = dict(zip(names, ctx.needs_input_grad[6:], strict=True))
    wanted = [name for name in ("bias", "sink_logits", *CAPTURED) if needs.get(name)]
    # A tensor may have come to require a gradient since the function was traced.
    able = [CAPTURED[i] for i in learned(named["score_mod"])] if "score_mod" in named else []
    if unable := [name for name in wanted if name in CAPTURED and name not in able]:
        expected = "one that required a gradient when the function was traced"
        raise invalid(f"score_mod's {unable[0]}", "one that did not", expected)
    given = torch.zeros_like(out) if dout is None else dout, dlse, out, lse, *tensors[:3]
    found = overload("attend_backward", named)(*given, *encoded, " ".join(wanted))
    others = dict(zip(wanted, found[3:], strict=True))
    return None, None, None, *found[:3], *map(others.get, names)


def _differentiable(operator: Any, *arguments: Any) -> Any:
    if isinstance(arguments[3], list):
        q, k, v, tensors, integers, options = arguments
        return Attend.apply(operator, integers, options, q, k, v, *tensors)
    return [
        *differentiable_once(lambda *_: (*operator(*arguments),), *arguments[:7], *arguments[7])
    ]


def _autograd_kernel(operator: Any, kernel: Callable[..., Any], count: int) -> Any:
    """`count` tensors come before the list. On plain tensors that need no gradient, as in compiled
    code, it goes straight to the launch: the dispatcher's way there enters Python once more."""

    @entry_point
    def run(*arguments: Any) -> Any:
        if needs_tangents():  # an operator sees none, and would pass on zeros
            raise UnsupportedError(
                {"attention": "has a forward-mode derivative only in eager code"}
            )
        tensors = *arguments[:count], *arguments[count]
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
            stop_recording()
            return _differentiable(operator, *arguments)
        if is_recording():
            return kernel(*arguments)
        with below_autograd():
            return operator(*arguments)

    return run


def _define(name: str, schema: str, kernel: Any, shapes: Any, count: int) -> None:
    # A prepared mask is baked into a CUDA graph, so Inductor, which would replay one with another
    # mask copied in, must leave the second overload out of its graphs.
    for suffix, tags in (("", []), (".uncaptured", [torch.Tag.cudagraph_unsafe])):
        library.define(name + suffix + schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
        operator = getattr(getattr(torch.ops.cudnn_attn, name), suffix[1:] or "default")
        library.impl(operator, kernel, "CompositeExplicitAutograd")
        library.impl(operator, _autograd_kernel(operator, kernel, count), "Autograd")
        torch.library.register_fake(operator, shapes, lib=library)
        rule = functools.partial(vmap.attention, operator, count - 3)
        torch.library.register_vmap(operator, rule, lib=library)


for _name, _more in (("attend", ""), ("attend_with_max_scores", ", Tensor")):
    _define(_name, f"({_CALL}) -> (Tensor, Tensor{_more})", _forward, _forward_shapes, 3)
    register_flop_formula(getattr(torch.ops.cudnn_attn, _name), get_raw=True)(flops.forward)
_define("attend_backward", f"({_GRADIENTS}) -> Tensor[]", _backward, _backward_shapes, 7)
register_flop_formula(torch.ops.cudnn_attn.attend_backward, get_raw=True)(flops.backward)
