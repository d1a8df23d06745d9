"""ALiBi's usual slopes."""

import torch
from torch import Tensor

from cudnn_attn.checks import values


def usual_slopes(h: int, *, device: torch.device | str | None = None) -> Tensor:
    """What `alibi_slopes=True` stands for, in fp32. A share of the heads needs its own part."""
    where = torch.get_default_device() if device is None else torch.device(device)
    return default_slopes(values.integer("h", h, 1), torch.float32, where)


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
