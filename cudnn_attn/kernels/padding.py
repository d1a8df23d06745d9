"""The kernels of padding.cu, each beside what it computes in PyTorch for other devices."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.kernels.structs import column_words
from cudnn_attn.runtime.jit import THREADS, launch_on

_FILE = "padding.cu"
_PER_THREAD = 4


def running_sums(lens: Tensor, longest: int, multiple: int, most: int) -> Tensor:
    """int32 `(b + 1,)`: sums of the lengths, each clamped and rounded up, that stop at `most`."""
    if not lens.is_cuda:
        rounded = (lens.long().clamp(0, longest) + multiple - 1) // multiple * multiple
        return pad(rounded.cumsum(0).clamp(max=most), (1, 0)).int()
    sums = lens.new_empty(len(lens) + 1, dtype=torch.int32)
    words = (sums.data_ptr(), *column_words(lens), len(lens), longest, multiple, most)
    launch_on(lens.device, _FILE, "running_sums", 1, words)
    return sums


def padding_offsets(sums: Tensor, max_len: int, tokens: int) -> Tensor:
    if not sums.is_cuda:
        token = torch.arange(tokens, dtype=torch.int32, device=sums.device)
        sequence = torch.searchsorted(sums, token, right=True) - 1
        return (sequence * max_len - sums[sequence]).int()
    offsets = sums.new_empty(tokens)
    words = (offsets.data_ptr(), sums.data_ptr(), tokens, len(sums) - 1, max_len)
    launch_on(sums.device, _FILE, "padding_offsets", -(-tokens // THREADS), words)
    return offsets


def invert_offsets(offsets: Tensor, rows: int) -> Tensor:
    """The offsets that gather each padded row from its token. Padding's point past the tokens."""
    tokens = len(offsets)
    inverse = torch.full((rows,), tokens, dtype=torch.int64, device=offsets.device)
    if not offsets.is_cuda:
        token, row = _pairs(offsets, rows)
        return inverse.index_copy_(0, row, token - row)
    words = (inverse.data_ptr(), *column_words(offsets), tokens, rows)
    launch_on(offsets.device, _FILE, "invert_offsets", -(-tokens // THREADS), words)
    return inverse


def gather_rows(source: Tensor, offsets: Tensor) -> Tensor:
    """Row `r` of the result is row `r + offsets[r]` of `source`, or zeros if there is none."""
    source, rows = source.resolve_conj().resolve_neg().contiguous(), len(offsets)
    result = source.new_empty((rows, *source.shape[1:]))
    size = math.prod(source.shape[1:]) * source.element_size()
    if not result.numel():
        return result
    if not source.is_cuda:  # as bytes, since PyTorch cannot index every dtype
        into, origin = (x.view(-1).view(torch.uint8).view(len(x), size) for x in (result, source))
        to, from_ = _pairs(offsets, len(source))
        into.zero_()[to] = origin[from_]
        return result
    unit = math.gcd(16, size, source.data_ptr())
    words = (result.data_ptr(), source.data_ptr(), *column_words(offsets), rows, len(source))
    blocks = -(-rows * (size // unit) // (THREADS * _PER_THREAD))
    launch_on(source.device, _FILE, "gather_rows", blocks, (*words, unit, size // unit))
    return result


def _pairs(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The entries whose offsets lead to one of `rows` rows, and those rows."""
    entry = torch.arange(len(offsets), device=offsets.device)
    row = entry + offsets
    inside = (row >= 0) & (row < rows)
    return entry[inside], row[inside]
