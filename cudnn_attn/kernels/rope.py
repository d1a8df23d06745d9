"""RoPE in PyTorch, as csrc/append.cu applies it."""

import torch
from torch import Tensor


def apply_rope(x: Tensor, rows: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """In fp32 or wider. `rows` are each token's position, which must be in the tables."""
    x, size = x.to(torch.promote_types(x.dtype, torch.float32)), 2 * cos.shape[1]
    cos, sin = (table[rows[..., None]].to(x.dtype) for table in (cos, sin))
    axis = -1 if interleaved else -2
    a, b = x[..., :size].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], axis)
    return torch.cat([pairs.flatten(-2), x[..., size:]], -1)
