"""The memory layouts of q, k and v, and the arithmetic of their axes.

An *order* names a tensor's axes: "bshd", "sbhd", "bhsd", or "thd" for packed tokens.
"""

from collections.abc import Sequence
from enum import auto

import torch
from torch import Tensor

from cudnn_attn.checks.values import NamedEnum

Shape = tuple[int, ...]


class Layout(NamedEnum):
    """How q, k and v lie in memory. A digit marks the axis along which they are interleaved."""

    BSHD_BSHD_BSHD = auto()
    BS3HD = auto()
    BSH3D = auto()
    BSHD_BS2HD = auto()
    BSHD_BSH2D = auto()
    SBHD_SBHD_SBHD = auto()
    SB3HD = auto()
    SBH3D = auto()
    SBHD_SB2HD = auto()
    SBHD_SBH2D = auto()
    THD_THD_THD = auto()
    T3HD = auto()
    TH3D = auto()
    THD_T2HD = auto()
    THD_TH2D = auto()
    BHSD_BHSD_BHSD = auto()


def order_of(layout: Layout) -> str:
    return layout.split("_")[0].replace("3", "")


def layouts_in(order: str) -> list[Layout]:
    """The layouts whose tensors have this order, the one of three separate tensors first."""
    return [layout for layout in Layout if order_of(layout) == order]


def storage_axes(layout: Layout) -> tuple[str, str]:
    """The axes of the tensor that q is a view of, and of the one that k and v are views of."""
    parts = layout.split("_")
    return parts[0], parts[-1]


def token_axis(order: str) -> int:
    return order.index("t" if order == "thd" else "s")


def key_order(order: str, paged: bool) -> str:
    """The order of k and v. A pool's pages are its batch, even under packed queries."""
    return "bshd" if paged and order == "thd" else order


def head_axis(order: str) -> int:
    """Counted from the end, so that it holds for a pool under packed queries too."""
    return order.index("h") - len(order)


def shape_in(order: str, *, b: int, s: int, h: int, d: int) -> Shape:
    """The shape of a tensor; `s` is the token count when it is packed."""
    sizes = {"b": b, "s": s, "t": s, "h": h, "d": d}
    return tuple(sizes[axis] for axis in order)


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * max(size, 1))
    return tuple(reversed(strides))[: len(shape)]


def view_strides(axes: str, shape: Sequence[int]) -> Shape:
    """The strides of one view, of this shape, into a contiguous tensor with `axes`."""
    sizes = iter(shape)
    whole = contiguous_strides([int(axis) if axis.isdigit() else next(sizes) for axis in axes])
    return tuple(stride for axis, stride in zip(axes, whole, strict=True) if not axis.isdigit())


def same_strides(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two sets of strides address the same elements of a tensor of this shape."""
    return 0 in shape or all(x == y or size == 1 for size, x, y in zip(shape, a, b, strict=True))


def broadcast_strides(tensor: Tensor) -> Shape:
    """With 0 for each axis of size 1."""
    return tuple(step * (n > 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()


def as_plain(tensor: Tensor) -> Tensor:
    """The tensor or a copy, contiguous, on a 16-byte boundary, and with no pending negation."""
    return tensor if is_plain(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def aligned(tensor: Tensor) -> Tensor:
    """Like `as_plain`, but any copy has the tensor's own strides."""
    if not tensor.numel() or (tensor.data_ptr() % 16 == 0 and not tensor.is_neg()):
        return tensor
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def lse_axes(order: str) -> str:
    return "ht" if order == "thd" else "bhs"


def lse_shape(order: str, q_shape: Sequence[int]) -> Shape:
    """Along `lse_axes`."""
    return tuple(q_shape[order.index(axis)] for axis in lse_axes(order))


def along_heads(x: Tensor, order: str) -> Tensor:
    """A number for each head, shaped to broadcast over such a tensor. A scalar stays one."""
    return x.view(-1, *[1] * (len(order) - 1 - order.index("h"))) if x.dim() else x


def as_bhsd(tensor: Tensor, order: str) -> Tensor:
    """A view with axes (batch, heads, tokens, head size); packed tokens are a batch of one."""
    if order == "thd":
        return tensor.transpose(0, 1)[None]
    return tensor.permute([order.index(axis) for axis in "bhsd"])


def by_token(tensor: Tensor, axes: str) -> Tensor:
    """A view of an operand or an LSE, with its axes in the order of "bshd" or "thd"."""
    return tensor.permute([axes.index(axis) for axis in "btshd" if axis in axes])


def from_by_token(tensor: Tensor, axes: str) -> Tensor:
    """The inverse of `by_token`."""
    ordered = [axis for axis in "btshd" if axis in axes]
    return tensor.permute([ordered.index(axis) for axis in axes])
