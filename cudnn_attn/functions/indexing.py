"""A captured tensor on its way to one entry, as `table[h]` in `table[h][q]`."""

from typing import Any

import torch
from torch import Tensor, fx

_WHOLE = slice(None)


class Indexed(fx.Proxy):
    """`indices` has None for each axis that still lacks one."""

    def __init__(
        self, recorder: Any, tensor: Tensor, indices: tuple[Any, ...] | None = None
    ) -> None:
        self.tracer: Any = recorder
        self.tensor, self.indices = tensor, indices or (None,) * tensor.dim()
        self.open = [axis for axis, x in enumerate(self.indices) if x is None]
        self.shape, self.ndim = torch.Size(tensor.shape[axis] for axis in self.open), len(self.open)
        self.dtype, self.device = tensor.dtype, tensor.device

    def __repr__(self) -> str:
        return f"a part of a tensor of shape {tuple(self.tensor.shape)}"

    def at(self, given: tuple[Any, ...]) -> Any:
        """Its entry once each axis has an index, and until then a smaller part."""
        count = sum(x is not Ellipsis for x in given)
        if count > self.ndim or len(given) > count + 1:
            self.tracer.refuse("more indices than a tensor has axes")
        spread = [y for x in given for y in ([_WHOLE] * (self.ndim - count) if x is ... else [x])]
        tensor, indices = self.tensor, [*self.indices]
        for axis, x in zip(self.open, spread, strict=False):
            if not isinstance(x, slice):
                indices[axis] = self.tracer.scalar(x)
            elif any(isinstance(bound, fx.Proxy) for bound in (x.start, x.stop, x.step)):
                self.tracer.refuse("a slice with a traced bound")
            elif x != _WHOLE:
                tensor = tensor[(_WHOLE,) * axis + (x,)]
        if all(x is not None for x in indices):
            return self.tracer.load(tensor, indices)
        return Indexed(self.tracer, tensor, tuple(indices))

    def squeeze(self, dim: int | None = None) -> Any:
        axes = range(self.ndim) if dim is None else [range(self.ndim)[dim]]
        return self.at(
            tuple(0 if n == 1 and i in axes else _WHOLE for i, n in enumerate(self.shape))
        )

    def pointwise(self, function: Any, *args: Any, **kwargs: Any) -> "Indexed":
        """Of the whole tensor, which is ordinary PyTorch."""
        return Indexed(self.tracer, function(self.tensor, *args, **kwargs), self.indices)


def embedding(
    recorder: Any,
    input: Any,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None or scale_grad_by_freq or sparse:
        recorder.refuse("an embedding with `max_norm`, `scale_grad_by_freq` or `sparse`")
    if padding_idx is not None and weight.requires_grad:  # that row gets no gradient
        rows = torch.arange(weight.shape[0], device=weight.device)[:, None]
        weight = weight.where(rows != padding_idx % weight.shape[0], weight.detach())
    return Indexed(recorder, weight).at((input,))
