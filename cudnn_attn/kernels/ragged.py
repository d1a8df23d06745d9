"""Launches the kernels of ragged.cu."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor.band import Band
from cudnn_attn.kernels.structs import Rows, band_words, sides_words
from cudnn_attn.runtime.jit import launch, load
from cudnn_attn.sequences import Sides
from cudnn_attn.sequences.spans import Extent

_FILE = "ragged.cu"
_MOST_TENSORS, _MOST_MOVES, _ROWS_PER_BLOCK = 9, 4, 64


class Follows(IntEnum):
    QUERIES = 0
    KEYS = 1
    INDEXED_KEYS = 2  # keys whose batch entry is picked by `kv_batch_index`


class Table(NamedTuple):
    """Device addresses of int32 arrays with an entry for each sequence.

    Rows from `begin` up to `end` take part in attention; the rest are padding or see nothing.
    """

    lens_q: int
    lens_kv: int
    starts_q: int
    begin_q: int
    end_q: int
    begin_kv: int
    end_kv: int


class Prepared(NamedTuple):
    sequences: int
    table: Table
    lens_q: Tensor  # cuDNN reads these two as int32; they also keep the table's memory alive
    lens_kv: Tensor
    offsets: Sequence[Tensor]


def load_kernels(index: int) -> None:
    for name in ("prepare_ragged", "move_rows"):
        load(_FILE, name, index)


def prepare(
    sides: Sides,
    tensors: Sequence[tuple[Follows, int, int]],
    *,
    band: Band,
    extent: Extent,
    declared: int,
    limits: tuple[int, int],
    device: torch.device,
    served: int = 0,
    longest_first: bool = False,
) -> Prepared:
    """Clamped lengths, and ragged offsets for `tensors`: (side, batch stride, token stride) each.

    There are spare empty sequences up to `declared`. Those of at most `served` queries count as
    empty too. `limits` are the plan's longest lengths. `longest_first` sorts the lengths and
    offsets of up to 256 sequences, but not the rest of the table.
    """
    pitch = round_up(declared + 1, 2)  # keeps every row on a 16-byte boundary
    spans = len(Table._fields)
    memory = torch.empty((spans + len(tensors), pitch), dtype=torch.int64, device=device)
    table = memory.data_ptr()
    offsets = table + 8 * pitch * spans
    words = [table, offsets, pitch, extent.count, declared, extent.batch_kv, served, longest_first]
    words += (*band_words(band), *sides_words(sides, extent, limits), len(tensors))
    for tensor in tensors:
        words += tensor
    words += (0, 0, 0) * (_MOST_TENSORS - len(tensors))
    launch(_FILE, "prepare_ragged", device.index, (1, 1), words)
    each = memory.unbind()
    addresses = Table(*range(table, offsets, 8 * pitch))
    return Prepared(extent.count, addresses, each[0], each[1], each[spans:])


class Move(NamedTuple):
    """Fills the rows of `to` that lie outside each sequence's `begin` and `end`.

    With an `origin`, the rows inside are copied from it, starting at each sequence's `source`.
    The three are addresses of int32 arrays. In an LSE, the rows outside and any -inf become
    infinity times `hidden_lse`.
    """

    to: Rows
    begin: int
    end: int
    origin: Rows | None = None
    source: int = 0
    hidden_lse: int = -1


def move_rows(moves: Sequence[Move], count: int) -> None:
    """Carries out up to four moves over `count` sequences, in one launch."""
    words: list[int] = []
    most = 0
    for to, begin, end, origin, source, hidden_lse in moves:
        packed = "t" in to.axes
        batches, rows = to.size("b", 1), to.size("t" if packed else "s", 0)
        chunks = to.size("d", 0) * to.tensor.element_size() // 16
        words += to.words() + (origin.words() if origin else (0, 0, 0, 0))
        words += (packed, batches, rows, to.size("h", 0), chunks)
        words += (begin, end, source, count, hidden_lse)
        most = max(most, batches * rows)
    words += [0] * (len(words) // len(moves) * (_MOST_MOVES - len(moves)))
    grid = (-(-most // _ROWS_PER_BLOCK), len(moves))
    launch(_FILE, "move_rows", moves[0].to.tensor.device.index, grid, words)
