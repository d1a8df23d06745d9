"""Transposing a mask's toggles, and packing a mask into bits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.kernels.padding import running_sums
from cudnn_attn.kernels.structs import CSRC, Column, address
from cudnn_attn.runtime.jit import THREADS, Kernel

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class _Transpose(NamedTuple):
    to: int
    most: int
    source: int
    lines: int
    width: int
    size: int
    room: int
    limit: int
    causal: bool
    by_row: bool


class _Pack(NamedTuple):
    words: int
    cu_mask_rows: int
    cu_tokens: int
    lens_q: Column
    lens_kv: Column
    count: int  # type: ignore[assignment]
    max_q: int
    max_kv: int
    strips: int
    low: int
    high: int
    mask: int = 0
    mask_rows: int = 0
    batch_stride: int = 0
    row_stride: int = 0
    size: int = 0
    aligned: bool = False
    value: int = 0
    significant: int = 0


TRANSPOSE_TOGGLES = Kernel(CSRC / "masks.cu", "transpose_toggles", _Transpose)
PACK_MASK = Kernel(CSRC / "masks.cu", "pack_mask", _Pack)


def transpose_toggles(
    at: Tensor, size: int, *, room: int, limit: int, causal: bool, by_row: bool
) -> tuple[Tensor, int]:
    """The first `room` toggles of each new line, and the most that one has, if within `limit`."""
    b, h, lines, width = at.shape
    at = at.contiguous()
    flipped, most = at.new_empty((b, h, size, room)), at.new_zeros(())
    addresses = flipped.data_ptr(), most.data_ptr(), at.data_ptr()
    params = _Transpose(*addresses, lines, width, size, room, limit, causal, by_row)
    TRANSPOSE_TOGGLES.launch(at.device, params, b * h * -(-size // THREADS))
    return flipped, int(most)


def pack_mask(
    words: Tensor,
    cu_mask_rows: Tensor,
    lens: tuple[Tensor, Tensor],
    maxima: tuple[int, int],
    bounds: tuple[int, int],
    mask: Tensor | None,
    valid_value: float,
) -> None:
    """Fills `words`, from `mask` if there is one, and else from the bounds on `column - row`."""
    low, high = bounds if mask is None else (1, 0)  # an empty mask shows nothing
    params = _Pack(
        words=words.data_ptr(),
        cu_mask_rows=cu_mask_rows.data_ptr(),
        cu_tokens=0,
        lens_q=Column.of(lens[0]),
        lens_kv=Column.of(lens[1]),
        count=len(lens[0]),
        max_q=maxima[0],
        max_kv=maxima[1],
        strips=words.shape[1] // 8,
        low=low,
        high=high,
    )
    if mask is not None and mask.numel():
        mask = mask if mask.stride(-1) == 1 else mask.contiguous()
        size, packed = mask.element_size(), mask.dim() == 2
        batch_stride, row_stride = 0 if packed else mask.stride(0) * size, mask.stride(-2) * size
        faults = Fault.MASK_LENS_Q, Fault.MASK_ROWS
        cu_tokens = running_sums(lens[0], maxima[0], 1, len(mask), *faults) if packed else None
        value, significant = _bit_pattern(valid_value, mask.dtype)
        params = params._replace(
            cu_tokens=address(cu_tokens),
            mask=mask.data_ptr(),
            mask_rows=mask.shape[-2],
            batch_stride=batch_stride,
            row_stride=row_stride,
            size=size,
            aligned=math.gcd(mask.data_ptr(), batch_stride, row_stride) % 16 == 0,
            value=value,
            significant=significant,
        )
    PACK_MASK.launch(words.device, params, len(words) // 64 * params.strips)


def _bit_pattern(number: float, dtype: torch.dtype) -> tuple[int, int]:
    """A number's bits, and which of them count: all but the sign of a floating-point zero."""
    value = torch.tensor(number, dtype=dtype, device="cpu")
    significant = 2 ** (8 * dtype.itemsize - bool(dtype.is_floating_point and value == 0)) - 1
    return int(value.view(_INTEGERS[dtype.itemsize])) & significant, significant
