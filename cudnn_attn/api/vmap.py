"""The operators' rules for `torch.vmap`. Each returns the results, and their mapped axes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api.op_schema import Arguments

Operator = Callable[..., Any]
Axes = Sequence[int | None]


def one_by_one(operator: Operator, info: Any, axes: Axes, *arguments: Any) -> tuple[Any, Any]:
    pairs = list(zip(arguments, axes, strict=True))
    results = [
        operator(*(x if axis is None else x.select(axis, i) for x, axis in pairs))
        for i in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


def attention(
    operator: Operator, backward: bool, info: Any, axes: Axes, *arguments: Any
) -> tuple[Any, Any]:
    """The mapped axis joins the batch, unless another input than q, k and v has a batch too."""
    first = 4 if backward else 0  # a backward starts with dout, dlse, out and lse
    a, count = Arguments(*arguments[first:]), info.batch_size
    batched = a.bias, a.rng, a.mask, a.tree, a.alibi_slopes, a.score_mod
    if (
        a.seqs != "dense"
        or a.fp8
        or any(x is not None for x in batched)
        or any(axis is not None for axis in axes[first + 3 :])
    ):
        return one_by_one(operator, info, axes, *arguments)
    at = a.layout.index("b")

    def joined(x: Tensor | None, axis: int | None, batch_axis: int) -> Tensor | None:
        if x is None:
            return None
        x = x.expand(count, *x.shape) if axis is None else x.movedim(axis, 0)
        return x.movedim(0, batch_axis).flatten(batch_axis, batch_axis + 1)

    batch_axes = (at, 0, at, 0)[:first] + (at,) * 3
    results = operator(*map(joined, arguments, axes, batch_axes), *a[3:])
    mapped = (at, at, at, None) if backward else (at, 0)
    split = (
        x if axis is None else x.unflatten(axis, (count, x.shape[axis] // max(count, 1)))
        for x, axis in zip(results, mapped, strict=True)
    )
    return tuple(split), mapped
