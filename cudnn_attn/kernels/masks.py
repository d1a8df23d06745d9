"""Launches the kernels of masks.cu."""

import math

import torch
from torch import Tensor

from cudnn_attn.kernels.padding import running_sums
from cudnn_attn.kernels.structs import column_words
from cudnn_attn.runtime.jit import THREADS, launch_on

_FILE = "masks.cu"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def transpose_toggles(
    at: Tensor, size: int, *, room: int, limit: int, causal: bool, by_row: bool
) -> tuple[Tensor, int]:
    """The first `room` toggles of each new line, and the most that one has, if within `limit`."""
    b, h, lines, width = at.shape
    at = at.contiguous()
    turned, most = at.new_empty((b, h, size, room)), at.new_zeros(())
    words = (turned.data_ptr(), most.data_ptr(), at.data_ptr(), lines, width, size, room, limit)
    blocks = b * h * -(-size // THREADS)
    launch_on(at.device, _FILE, "transpose_toggles", blocks, (*words, causal, by_row))
    return turned, int(most)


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
    cu_tokens, source = None, (0,) * 8
    if mask is not None and mask.numel():
        mask = mask if mask.stride(-1) == 1 else mask.contiguous()
        size, strides = mask.element_size(), mask.stride()
        steps = (strides[0] * size if mask.dim() == 3 else 0, strides[-2] * size)
        if mask.dim() == 2:
            cu_tokens = running_sums(lens[0], maxima[0], 1, len(mask))
        value, significant = _bit_pattern(valid_value, mask.dtype)
        aligned = math.gcd(mask.data_ptr(), *steps) % 16 == 0
        source = (mask.data_ptr(), mask.shape[-2], *steps, size, aligned, value, significant)
    elif mask is not None:
        bounds = (1, 0)
    strips = words.shape[1] // 8
    arguments = (
        *(words.data_ptr(), cu_mask_rows.data_ptr()),
        0 if cu_tokens is None else cu_tokens.data_ptr(),
        *(*column_words(lens[0]), *column_words(lens[1]), len(lens[0]), *maxima, strips),
        *(*bounds, *source),
    )
    launch_on(words.device, _FILE, "pack_mask", len(words) // 64 * strips, arguments)


def _bit_pattern(number: float, dtype: torch.dtype) -> tuple[int, int]:
    """A number's bits, and which of them count: all but the sign of a floating-point zero."""
    value = torch.tensor(number, dtype=dtype, device="cpu")
    significant = 2 ** (8 * dtype.itemsize - bool(dtype.is_floating_point and value == 0)) - 1
    return int(value.view(_INTEGERS[dtype.itemsize])) & significant, significant
