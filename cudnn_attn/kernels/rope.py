"""RoPE in PyTorch, as csrc/append.cu applies it."""

import torch
from torch import Tensor


def apply_rope(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """In fp32 or wider. A position past the tables takes their last row."""
    x, size = x.to(torch.promote_types(x.dtype, torch.float32)), 2 * cos.shape[1]
    rows = positions.clamp(0, len(cos) - 1)[..., None]
    cos, sin = cos[rows].to(x.dtype), sin[rows].to(x.dtype)
    axis = -1 if interleaved else -2
    a, b = x[..., :size].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], axis)
    return torch.cat([pairs.flatten(-2), x[..., size:]], -1)
