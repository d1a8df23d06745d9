"""The kernels give first derivatives. Asking for a second one raises."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from cudnn_attn.errors import UnsupportedError
from cudnn_attn.runtime.launches import stop_recording
from cudnn_attn.runtime.torch_private import is_transformed

Backward = Callable[..., tuple[Tensor | None, ...]]


def refuse_second_derivative(ctx: Any, *_: Any) -> NoReturn:
    reason = "has no second derivative, which a gradient penalty or a Hessian product needs"
    raise UnsupportedError({"attention": reason})


class _Gradients(torch.autograd.Function):
    """A backward or a `jvp`, recorded so that differentiating its results raises."""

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
