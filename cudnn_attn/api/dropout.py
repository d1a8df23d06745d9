"""Dropout's `rng`."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_LARGE_ODD_NUMBER = 0x1B873593A4093823


def draw_rng(device: torch.device, training: bool) -> Tensor:
    """Drawn on the device, so that each replay of a captured graph draws anew."""

    def draw() -> Tensor:
        return torch.randint(2**62, (2,), device=device)

    if training and torch.compiler.is_dynamo_compiling():
        # To save memory, the compiler may draw again in the backward. It restores the generator
        # for that only inside a checkpoint.
        rng: Tensor = checkpoint(draw, use_reentrant=False)
        return rng
    return draw()


def for_share(rng: Tensor, number: int) -> Tensor:
    """Ranks that were seeded alike must still draw a mask of their own for each share of a call."""
    return rng + number * _LARGE_ODD_NUMBER % 2**62
