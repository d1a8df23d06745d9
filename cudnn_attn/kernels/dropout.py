"""Dropout's mask on every engine but `cudnn`. csrc/draws.cuh defines it."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.kernels.structs import CSRC
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.params import Int32

_LEVELS, _WORD = 2**16, 2**32 - 1
_NEGATIVES, _MINUS_INFINITY = 0x7C00, 0xFC00  # how many fp16 numbers are below 0; the least's bits


class DropoutParams(NamedTuple):
    rng: int = 0
    threshold: Int32 = 0
    flip: Int32 = 0
    gain: float = 1.0
    unused: Int32 = 0

    @staticmethod
    def of(p: float, rng: Tensor) -> "DropoutParams":
        """`rng` is contiguous."""
        both = _threshold(p) * 0x10001
        return DropoutParams(rng.data_ptr(), (both ^ 2**31) - 2**31, -(p <= 0.5), 1 / (1 - p))


def _threshold(p: float) -> int:
    """The bits of the fp16 number that the rarer outcome's share of the draws is below."""
    count = round(min(p, 1 - p) * _LEVELS)
    return _MINUS_INFINITY - count if count <= _NEGATIVES else count - _NEGATIVES - 1


class _Keep(NamedTuple):
    kept: int
    sequence: int
    position: int
    first_key: int
    heads: int
    rows: int
    keys: int
    dropout: DropoutParams


KEEP_WEIGHTS = Kernel(CSRC / "dropout.cu", "keep_weights", _Keep)


def kept_weights(p: float, rng: Tensor, rows: Tensor, heads: int, keys: int) -> Tensor:
    """Bool `(batch, heads, rows, keys)`.

    `rows` is int64 `(3, batch, rows)`: each one's sequence, its position and its first key's.
    """
    _, batch, count = rows.shape
    if rng.is_cuda:
        kept = rng.new_empty((batch, heads, count, keys), dtype=torch.bool)
        rng, rows = rng.contiguous(), rows.contiguous()
        addresses = (x.data_ptr() for x in (kept, *rows))
        params = _Keep._make((*addresses, heads, count, keys, DropoutParams.of(p, rng)))
        KEEP_WEIGHTS.launch(rng.device, params, batch * heads * count)
        return kept
    sequence, query, first_key = rows[:, :, None, :, None]
    head, key = (torch.arange(n, device=rng.device) for n in (heads, keys))
    seed, key = _mix(_mix(_mix(rng[0]) + rng[1]) + sequence), first_key + key
    philox_key = (seed ^ seed >> 32) + head[:, None, None] * 0x9E3779B9
    x, y = seed + (query & ~8), (seed >> 32) + (key & ~1)
    for _ in range(5):
        product = (x & _WORD) * 0xD256D193
        x, y = product >> 32 ^ y ^ philox_key, product
    draws = (x.where(query & 8 == 0, y) >> 16 * (key & 1)).short().view(torch.float16)
    below: Tensor = draws < torch.tensor(_threshold(p), device="cpu").short().view(torch.float16)
    return ~below if p <= 0.5 else below


def _mix(x: Tensor) -> Tensor:
    """One step of SplitMix64, on signed integers that wrap."""
    x = x + (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 2**64 + 1)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return x
