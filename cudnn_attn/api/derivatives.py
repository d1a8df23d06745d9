"""The kernels give first derivatives in reverse mode. Any other is right, or raises."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from cudnn_attn.api.call import Call, needs_gradients
from cudnn_attn.descriptor.enums import EngineName
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.runtime.torch_private import is_in_torch_func, is_transformed

Backward = Callable[..., tuple[Tensor | None, ...]]


def refuse_second_derivative(ctx: Any, *_: Any) -> NoReturn:
    reason = "has no second derivative, which a gradient penalty or a Hessian product needs"
    raise UnsupportedError({"attention": reason})


def refuse_forward_mode() -> NoReturn:
    reason = (
        'has a forward-mode derivative only in eager code with engine="reference",'
        " with no FP8, no score_mod and no input that requires a gradient"
    )
    raise UnsupportedError({"attention": reason})


class _Gradients(torch.autograd.Function):
    """A backward, recorded so that differentiating its results raises."""

    generate_vmap_rule = True
    backward = jvp = staticmethod(refuse_second_derivative)

    @staticmethod
    def forward(backward: Backward, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return backward(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: object) -> None:
        pass


def differentiable_once(backward: Backward) -> Backward:
    """For a `backward(ctx, *gradients, *saved_tensors)`.

    PyTorch's `once_differentiable` looks only at the incoming gradients, and so silently drops the
    second derivative with respect to the saved inputs.
    """

    @functools.wraps(backward)
    def guarded(ctx: Any, *gradients: Tensor | None) -> Any:
        tensors = (*gradients, *ctx.saved_tensors)
        if torch.is_grad_enabled() or is_transformed():
            return _Gradients.apply(functools.partial(backward, ctx), *tensors)
        return backward(ctx, *tensors)

    return guarded


def carrying_tangents(call: Call) -> Call:
    """A call in forward mode, made to run on `reference`, whose PyTorch operators carry tangents.

    On a GPU that is far slower than a 16-bit kernel, so there it must be asked for.
    """
    q, k, v, inputs, options = call
    tensors: tuple[Tensor | None, ...] = (
        q,
        k,
        v,
        inputs.bias,
        inputs.alibi_slopes,
        inputs.sink_logits,
    )
    tensors += () if inputs.score_mod is None else inputs.score_mod.tensors
    tangents = [unpack_dual(x).tangent for x in tensors if x is not None and not is_in_torch_func()]
    if tangents and all(tangent is None for tangent in tangents):
        return call
    unnamed = None if q.is_cuda and q.element_size() == 2 else EngineName.REFERENCE
    engine = options.engine or unnamed
    if (
        engine != EngineName.REFERENCE
        or inputs.scales
        or inputs.score_mod
        or needs_gradients(call)[0]
    ):
        refuse_forward_mode()
    q, k, v = map(_outside_autograd, (q, k, v))
    bias, slopes, sinks = (x if x is None else _outside_autograd(x) for x in tensors[3:])
    inputs = inputs._replace(bias=bias, alibi_slopes=slopes, sink_logits=sinks)
    return Call(q, k, v, inputs, options._replace(engine=engine))


def _outside_autograd(x: Tensor) -> Tensor:
    """With grad mode off, a copy keeps the tangent that `detach` would drop."""
    return x.clone() if x.requires_grad else x
