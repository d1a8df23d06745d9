"""`merge`: attention over two sets of keys, from the attention over each."""

import math

import torch
from torch import Tensor

from . import layouts
from .calls import parse_order
from .errors import invalid
from .tensor_checks import plain_tensor, tensor


def merge(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, layout: str = "bshd"
) -> tuple[Tensor, Tensor]:
    """Joins the `(out, lse)` of the same queries over two disjoint sets of keys, differentiably.

    The outputs follow `layout`, or are packed, `(tokens, h, d)`. A row that sees no key in either
    part has output 0, LSE -inf and zero gradients.
    """
    out_a, order = plain_tensor("out_a", out_a), parse_order(layout)
    if out_a.dim() == 3 and order == "bshd":
        order = "thd"
    if out_a.dim() != len(order) or not out_a.is_floating_point():
        got = f"{out_a.dtype} of shape {tuple(out_a.shape)}"
        raise invalid("out_a", got, f"a floating-point tensor in layout {layout!r}")
    shape = layouts.lse_shape(order, out_a.shape)
    tensor("out_b", out_b, out_a.shape, out_a.dtype, out_a.device)
    precise = plain_tensor("lse_a", lse_a).dtype is torch.float64
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        tensor(name, lse, shape, torch.float64 if precise else torch.float32, out_a.device)

    top = torch.maximum(lse_a, lse_b).detach()
    hidden = top == -math.inf
    top = top.masked_fill(hidden, 0)
    weight_a, weight_b = (lse_a - top).exp(), (lse_b - top).exp()
    total = (weight_a + weight_b).masked_fill(hidden, 1)
    axes = [layouts.lse_axes(order).index(axis) for axis in order[:-1]]

    def part(out: Tensor, weight: Tensor) -> Tensor:
        share = (weight / total).permute(axes)[..., None]
        return out.masked_fill(share == 0, 0) * share

    out = part(out_a, weight_a) + part(out_b, weight_b)
    return out.to(out_a.dtype).contiguous(), (top + total.log()).masked_fill(hidden, -math.inf)
