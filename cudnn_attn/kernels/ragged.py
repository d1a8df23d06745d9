"""Launches the kernels of ragged.cu."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..band import Band
from ..sequences import Side, Sides
from ..spans import longest
from ..values import round_up
from .runtime import column_words, launch, load

_FILE = "ragged.cu"
_UNBOUNDED = 1 << 40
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
    packed: bool,
    count: int,
    declared: int,
    batch_kv: int,
    rows: tuple[int, int],
    limits: tuple[int, int],
    device: torch.device,
) -> Prepared:
    """Clamped lengths, and ragged offsets for `tensors`: (side, batch stride, token stride) each.

    There are `count` sequences, and spare empty ones up to `declared`. `rows` and `limits` are as
    in `Spans.of`, for the queries and then the keys.
    """
    pitch = round_up(declared + 1, 2)  # keeps every row on a 16-byte boundary
    spans = len(Table._fields)
    memory = torch.empty((spans + len(tensors), pitch), dtype=torch.int64, device=device)
    table = memory.data_ptr()
    offsets = table + 8 * pitch * spans
    low = -_UNBOUNDED if band.low is None else band.low
    high = _UNBOUNDED if band.high is None else band.high
    words = [table, offsets, pitch, count, declared, packed, batch_kv, low, high, band.floating]
    words += _side(sides.q, rows[0], limits[0]) + _side(sides.kv, rows[1], limits[1])
    words += (*column_words(sides.kv_batch_index), len(tensors))
    for tensor in tensors:
        words += tensor
    words += (0, 0, 0) * (_MOST_TENSORS - len(tensors))
    launch(_FILE, "prepare_ragged", device.index, (1, 1), words)
    each = memory.unbind()
    return Prepared(count, Table(*range(table, offsets, 8 * pitch)), each[0], each[1], each[spans:])


def _side(side: Side, rows: int, limit: int) -> tuple[int, ...]:
    return *column_words(side.starts), *column_words(side.lens), rows, longest(side, limit)


class Rows(NamedTuple):
    """A tensor, and its axes: an order such as "bshd", or one with no "d" for an LSE."""

    tensor: Tensor
    axes: str

    def size(self, axis: str, absent: int) -> int:
        return self.tensor.shape[self.axes.index(axis)] if axis in self.axes else absent

    def words(self) -> tuple[int, int, int, int]:
        strides = dict(zip(self.axes.replace("t", "s"), self.tensor.stride(), strict=True))
        size = self.tensor.element_size()
        batch, token, head = strides.get("b", 0), strides["s"], strides["h"]
        return self.tensor.data_ptr(), batch * size, token * size, head * size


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
