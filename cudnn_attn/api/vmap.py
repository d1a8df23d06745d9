"""The operators' rules for `torch.vmap`. Each returns the results, and their mapped axes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api.op_arguments import decode, sequences

Operator = Callable[..., Any]


def attention(operator: Operator, first: int, info: Any, axes: Any, *arguments: Any) -> Any:
    """The mapped axis joins the batch, unless another input than q, k and v has a batch too.

    `first` is the place of q. A backward starts with dout, dlse, out and lse.
    """
    count, rest = info.batch_size, arguments[first + 3 :]
    named = decode(*rest[:3])
    # Sink logits have no batch, but a backward would sum their gradient over the mapped axis.
    are_shared = not first and "sink_logits" in named and axes[3] == [None]
    if (
        (rest[0] and not are_shared)
        or named.keys() & {"score_mod", "fp8", "has_max_scores"}
        or sequences(named)
    ):
        return one_by_one(operator, count, axes, arguments)
    at = named.get("layout", "bshd").index("b")

    def joined(x: Tensor | None, axis: int | None, batch_axis: int) -> Tensor | None:
        if x is None:
            return None
        x = x.expand(count, *x.shape) if axis is None else x.movedim(axis, 0)
        return x.movedim(0, batch_axis).flatten(batch_axis, batch_axis + 1)

    batch_axes = (at, 0, at, 0)[:first] + (at,) * 3
    results = operator(*map(joined, arguments, axes, batch_axes), *rest)
    mapped: Any = [at] * 3 if first else (at, 0)
    split = (
        x.unflatten(axis, (count, x.shape[axis] // max(count, 1)))
        for x, axis in zip(results, mapped, strict=True)
    )
    return type(mapped)(split), mapped


def one_by_one(operator: Operator, count: int, axes: Any, arguments: Any) -> Any:
    def picked(x: Any, axis: Any, i: int) -> Any:
        if isinstance(axis, list | tuple):
            return [picked(*pair, i) for pair in zip(x, axis, strict=True)]
        return x if axis is None else x.select(axis, i)

    results = [operator(*picked(arguments, axes, i)) for i in range(count)]
    kind = type(results[0])
    return kind(map(torch.stack, zip(*results, strict=True))), kind([0] * len(results[0]))
