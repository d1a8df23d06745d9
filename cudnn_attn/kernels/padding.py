"""Moves between padded and packed rows, on a GPU in kernels and elsewhere in PyTorch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.kernels.ranges import checked_indices
from cudnn_attn.kernels.structs import CSRC, Column
from cudnn_attn.runtime.faults import reporter
from cudnn_attn.runtime.jit import THREADS, Kernel

_PER_THREAD = 4


class _Sums(NamedTuple):
    sums: int
    lens: Column
    count: int  # type: ignore[assignment]
    longest: int
    multiple: int
    most: int
    bad_length: int
    bad_sum: int


class _Offsets(NamedTuple):
    offsets: int
    sums: int
    tokens: int
    count: int  # type: ignore[assignment]
    max_len: int


class _Invert(NamedTuple):
    inverse: int
    offsets: Column
    tokens: int
    rows: int


class _Gather(NamedTuple):
    to: int
    source: int
    offsets: Column
    rows: int
    source_rows: int
    unit: int
    units: int


RUNNING_SUMS = Kernel(CSRC / "padding.cu", "running_sums", _Sums)
PADDING_OFFSETS = Kernel(CSRC / "padding.cu", "padding_offsets", _Offsets)
INVERT_OFFSETS = Kernel(CSRC / "padding.cu", "invert_offsets", _Invert)
GATHER_ROWS = Kernel(CSRC / "padding.cu", "gather_rows", _Gather)


def running_sums(
    lens: Tensor, longest: int, multiple: int, most: int, bad_length: Fault, bad_sum: Fault
) -> Tensor:
    """int32 `(b + 1,)`: sums of the lengths, each rounded up to a `multiple`."""
    if not lens.is_cuda:
        rounded = -(-checked_indices(lens, longest + 1, bad_length) // multiple) * multiple
        return pad(checked_indices(rounded.cumsum(0), most + 1, bad_sum), (1, 0)).int()
    sums = lens.new_empty(len(lens) + 1, dtype=torch.int32)
    faults = reporter(lens.device, bad_length), reporter(lens.device, bad_sum)
    params = _Sums(sums.data_ptr(), Column.of(lens), len(lens), longest, multiple, most, *faults)
    RUNNING_SUMS.launch(lens.device, params, 1)
    return sums


def padding_offsets(sums: Tensor, max_len: int, tokens: int) -> Tensor:
    if not sums.is_cuda:
        token = torch.arange(tokens, dtype=torch.int32, device=sums.device)
        sequence = torch.searchsorted(sums, token, right=True) - 1
        return (sequence * max_len - sums[sequence]).int()
    offsets = sums.new_empty(tokens)
    params = _Offsets(offsets.data_ptr(), sums.data_ptr(), tokens, len(sums) - 1, max_len)
    PADDING_OFFSETS.launch(sums.device, params, -(-tokens // THREADS))
    return offsets


def invert_offsets(offsets: Tensor, rows: int) -> Tensor:
    """The offsets that gather each padded row from its token. Padding's point past the tokens."""
    tokens = len(offsets)
    inverse = torch.full((rows,), tokens, dtype=torch.int64, device=offsets.device)
    if not offsets.is_cuda:
        token, row = _pairs(offsets, rows)
        return inverse.index_copy_(0, row, token - row)
    params = _Invert(inverse.data_ptr(), Column.of(offsets), tokens, rows)
    INVERT_OFFSETS.launch(offsets.device, params, -(-tokens // THREADS))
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
    sizes = rows, len(source), unit, size // unit
    params = _Gather(result.data_ptr(), source.data_ptr(), Column.of(offsets), *sizes)
    blocks = -(-rows * (size // unit) // (THREADS * _PER_THREAD))
    GATHER_ROWS.launch(source.device, params, blocks)
    return result


def _pairs(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The entries whose offsets lead to one of `rows` rows, and those rows."""
    entry = torch.arange(len(offsets), device=offsets.device)
    row = entry + offsets
    inside = (row >= 0) & (row < rows)
    return entry[inside], row[inside]
