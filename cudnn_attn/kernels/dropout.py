"""Dropout's mask as a hash of `rng` and each weight's coordinates, so that both passes agree."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.kernels.structs import CSRC
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.torch_private import is_transformed


class _Keep(NamedTuple):
    kept: int
    rng: int
    sequence: int
    position: int
    first_key: int
    heads: int
    rows: int
    keys: int
    threshold: int


KEEP_WEIGHTS = Kernel(CSRC / "dropout.cu", "keep_weights", _Keep)


def kept_weights(p: float, rng: Tensor, rows: Tensor, heads: int, keys: int) -> Tensor:
    """Bool `(batch, heads, rows, keys)`.

    `rows` is int64 `(3, batch, rows)`: each one's sequence, its position and its first key's.
    """
    threshold, (_, batch, count) = int(p * 2**32), rows.shape
    if rng.is_cuda and not is_transformed():
        kept = rng.new_empty((batch, heads, count, keys), dtype=torch.bool)
        rng, rows = rng.contiguous(), rows.contiguous()
        addresses = (x.data_ptr() for x in (kept, rng, *rows))
        params = _Keep._make((*addresses, heads, count, keys, threshold))
        KEEP_WEIGHTS.launch(rng.device, params, batch * heads * count)
        return kept
    sequence, position, first_key = rows[:, :, None, :, None]
    head, key = (torch.arange(n, device=rng.device) for n in (heads, keys))
    state = _mix(_mix(rng[0]) + rng[1])
    for coordinate in (sequence, head[:, None, None], position, first_key + key):
        state = _mix(state + coordinate)
    return (state & 0xFFFFFFFF) >= threshold


def _mix(x: Tensor) -> Tensor:
    """One step of SplitMix64, on signed integers that wrap."""
    x = x + (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 2**64 + 1)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return x
