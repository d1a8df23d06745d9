"""Across ranks, attention has only first derivatives in reverse mode. Any other raises."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

import cudnn_attn as ca


class FirstOrder(torch.autograd.Function):
    """A subclass gives `gradients(ctx, *incoming, *saved_tensors)` in place of `backward`."""

    gradients: Callable[..., Any]

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        return _Recorded.apply(cls.gradients, ctx, *incoming, *ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        reason = "has no second derivative, and no forward-mode derivative"
        raise ca.UnsupportedError({"distributed.attention": reason})


class _Recorded(torch.autograd.Function):
    """A backward whose results depend, for autograd, on all that it read."""

    backward = jvp = staticmethod(FirstOrder.jvp)

    @staticmethod
    def forward(ctx: Any, gradients: Callable[..., Any], *arguments: Any) -> Any:
        return gradients(*arguments)
