"""The words of the structs in common.cuh."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.descriptor.band import Band
from cudnn_attn.sequences import Side, Sides
from cudnn_attn.sequences.spans import Extent, longest

_UNBOUNDED = 1 << 40


def column_words(column: Tensor | None) -> tuple[int, ...]:
    if column is None:
        return 0, 0, 0
    return column.data_ptr(), column.stride(-1), column.dtype is torch.int64


def sides_words(sides: Sides, extent: Extent, limits: tuple[int, int]) -> tuple[int, ...]:
    """Two `Side`s, and the `Column` of `kv_batch_index`."""

    def words(side: Side, packed: bool, rows: int, limit: int) -> tuple[int, ...]:
        return (
            *column_words(side.starts),
            *column_words(side.lens),
            packed,
            rows,
            longest(side, limit),
        )

    queries = words(sides.q, extent.packed_q, extent.rows, limits[0])
    keys = words(sides.kv, extent.packed_kv, extent.keys, limits[1])
    return *queries, *keys, *column_words(sides.kv_batch_index)


def page_table_words(sides: Sides, extent: Extent) -> tuple[int, ...]:
    table = sides.page_table
    return (
        *column_words(table),
        0 if table is None else table.stride(0),
        extent.page_size,
        extent.batch_kv,
    )


def band_words(band: Band) -> tuple[int, ...]:
    low = -_UNBOUNDED if band.low is None else band.low
    return low, _UNBOUNDED if band.high is None else band.high, band.floating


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
