"""The kernels give first derivatives in reverse mode. Any other is right, or raises."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from cudnn_attn.api.call import Call, needs_gradients
from cudnn_attn.engines import dispatch
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.runtime.launches import stop_recording
from cudnn_attn.runtime.torch_private import is_in_torch_func, is_transformed

Backward = Callable[..., tuple[Tensor | None, ...]]


def refuse_second_derivative(ctx: Any, *_: Any) -> NoReturn:
    reason = "has no second derivative, which a gradient penalty or a Hessian product needs"
    raise UnsupportedError({"attention": reason})


def refuse_forward_mode() -> NoReturn:
    carrier = dispatch.carriers_of_tangents()[0]
    reason = (
        f'has a forward-mode derivative only in eager code with engine="{carrier}",'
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


def differentiable_once(backward: Backward, *tensors: Tensor | None) -> Any:
    """`backward(*tensors)`, where those are the incoming gradients and the saved tensors.

    PyTorch's `once_differentiable` looks only at the incoming gradients, and so silently drops the
    second derivative with respect to the saved inputs.
    """
    if torch.is_grad_enabled() or is_transformed():
        stop_recording()
        return _Gradients.apply(backward, *tensors)
    return backward(*tensors)


def carrying_tangents(call: Call) -> Call:
    """A call in forward mode, made to run on an engine whose PyTorch operators carry tangents.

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
    carriers = dispatch.carriers_of_tangents()
    engine = options.engine or (None if q.is_cuda and q.element_size() == 2 else carriers[0])
    if engine not in carriers or inputs.scales or inputs.score_mod or needs_gradients(call)[0]:
        refuse_forward_mode()
    q, k, v = map(_outside_autograd, (q, k, v))
    bias, slopes, sinks = (x if x is None else _outside_autograd(x) for x in tensors[3:])
    inputs = inputs._replace(bias=bias, alibi_slopes=slopes, sink_logits=sinks)
    return Call(q, k, v, inputs, options._replace(engine=engine))


def _outside_autograd(x: Tensor) -> Tensor:
    """With grad mode off, a copy keeps the tangent that `detach` would drop."""
    return x.clone() if x.requires_grad else x
