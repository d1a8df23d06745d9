"""ALiBi's usual slopes."""

import torch
from torch import Tensor


def default_slopes(h: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a call in `dtype`. Heads past the largest power of 2 go halfway between the others."""
    power = 1
    while 2 * power <= h:
        power *= 2
    head = torch.arange(
        1, h + 1, dtype=dtype if dtype is torch.float64 else torch.float32, device=device
    )
    if h > power:
        head = head.where(head <= power, head - (power + 0.5))
    return torch.exp2(head * (-8 / power))
