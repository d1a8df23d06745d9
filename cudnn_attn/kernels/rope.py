"""Rotary embedding in PyTorch, as the kernel of `append_kv` applies it."""

from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.errors import invalid


def rotate(
    x: Tensor,
    positions: Tensor,
    rotary_cos: Tensor,
    rotary_sin: Tensor,
    *,
    rotary_interleaved: bool = False,
) -> Tensor:
    """Turns `(..., heads, d)` as `append_kv` turns its keys, but by positions of your own.

    `positions` holds integers, and broadcasts to the axes before the heads. It is differentiable.
    """
    if tensor_checks.floats("x", x).dim() < 2:
        raise invalid("x", f"shape {tuple(x.shape)}", "the axes (..., heads, d)")
    check_angles(rotary_cos, rotary_sin, x)
    tensor_checks.on_device("positions", tensor_checks.integers("positions", positions), x.device)
    sizes = zip(reversed(positions.shape), reversed(x.shape[:-2]), strict=False)
    if positions.dim() > x.dim() - 2 or any(got not in (1, size) for got, size in sizes):
        expected = f"a shape that broadcasts to {tuple(x.shape[:-2])}"
        raise invalid("positions", f"shape {tuple(positions.shape)}", expected)
    interleaved = values.flag("rotary_interleaved", rotary_interleaved)
    return turned(x, positions, rotary_cos, rotary_sin, interleaved).to(x.dtype)


def check_angles(cos: Any, sin: Any, x: Tensor) -> None:
    tensor_checks.on_device("rotary_cos", tensor_checks.floats("rotary_cos", cos), x.device)
    if cos.dim() != 2 or not cos.numel() or 2 * cos.shape[1] > x.shape[-1]:
        expected = f"shape (positions, 1 to {x.shape[-1] // 2} pairs)"
        raise invalid("rotary_cos", f"shape {tuple(cos.shape)}", expected)
    tensor_checks.tensor("rotary_sin", sin, cos.shape, cos.dtype, x.device)


def turned(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """In fp32 or wider. A position past the tables takes their last row."""
    x, size = x.to(torch.promote_types(x.dtype, torch.float32)), 2 * cos.shape[1]
    rows = positions.clamp(0, len(cos) - 1)[..., None]
    cos, sin = cos[rows].to(x.dtype), sin[rows].to(x.dtype)
    axis = -1 if interleaved else -2
    a, b = x[..., :size].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], axis)
    return torch.cat([pairs.flatten(-2), x[..., size:]], -1)
