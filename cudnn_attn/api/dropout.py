"""Dropout's `rng`."""

import torch
from torch import Tensor

_LARGE_ODD_NUMBER = 0x1B873593A4093823


def draw_rng(device: torch.device) -> Tensor:
    """Drawn on the device, so that each replay of a captured graph draws anew."""
    return torch.randint(2**62, (2,), device=device)


def for_share(rng: Tensor, number: int) -> Tensor:
    """Ranks that were seeded alike must still draw a mask of their own for each share of a call."""
    return rng + number * _LARGE_ODD_NUMBER % 2**62
