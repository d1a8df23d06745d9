"""The structs of csrc/common.cuh, field for field."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.descriptor.band import Band
from cudnn_attn.errors import invalid
from cudnn_attn.runtime.faults import reporter
from cudnn_attn.runtime.launches import as_bytes, recorded
from cudnn_attn.runtime.params import packed
from cudnn_attn.sequences.seqlen_info import SeqlenInfo, SeqlenSide

CSRC = Path(__file__).with_name("csrc")
_UNBOUNDED = 1 << 40


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def scale_strides(scale: Tensor) -> tuple[int, ...]:
    """Of an FP8 cache's scale, along its pages, their tokens and its heads."""
    return (0, 0, 0, *scale.stride())[-3:]


class Column(NamedTuple):
    data: int = 0
    stride: int = 0
    wide: bool = False

    @staticmethod
    def of(x: Tensor | None) -> "Column":
        if x is None:
            return _ABSENT
        if x.is_neg():
            raise invalid("lengths", "a negated view", "a tensor whose memory holds its values")
        return Column(x.data_ptr(), x.stride(-1), x.dtype is torch.int64)


_ABSENT = packed(Column())


class SideParams(NamedTuple):
    starts: Column
    lens: Column
    packed: bool
    rows: int
    longest: int
    bad_start: int = 0
    bad_length: int = 0
    too_long: int = 0

    @staticmethod
    def of(side: SeqlenSide, device: torch.device) -> "SideParams":
        too_long = side.bad_length if side.limit is None else side.limit.fault
        faults = (reporter(device, x) for x in (side.bad_start, side.bad_length, too_long))
        columns = Column.of(side.starts), Column.of(side.lens)
        return SideParams(*columns, side.packed, side.rows, side.longest, *faults)


class PageTable(NamedTuple):
    entries: Column
    row_stride: int
    size: int
    pages: int
    bad_entry: int = 0

    @staticmethod
    def of(info: SeqlenInfo) -> "PageTable":
        table = info.page_table
        row_stride = 0 if table is None else table.stride(0)
        fault = reporter(info.device, Fault.KV_BATCH_INDEX if table is None else Fault.PAGE_TABLE)
        return PageTable(Column.of(table), row_stride, info.page_size, info.batch_kv, fault)


class SeqlenParams(NamedTuple):
    count: int  # type: ignore[assignment]
    q: SideParams
    kv: SideParams
    kv_batch_index: Column
    table: PageTable

    @staticmethod
    @recorded
    def of(info: SeqlenInfo) -> "SeqlenParams":
        """Already packed."""
        q, kv = SideParams.of(info.side_q, info.device), SideParams.of(info.side_kv, info.device)
        index = Column.of(info.kv_batch_index)
        return as_bytes(SeqlenParams(info.b, q, kv, index, PageTable.of(info)))


class BandParams(NamedTuple):
    low: int
    high: int
    sinks: int
    per_sequence_offset: bool

    @staticmethod
    def of(band: Band) -> "BandParams":
        low = -_UNBOUNDED if band.low is None else band.low
        high = _UNBOUNDED if band.high is None else band.high
        return BandParams(low, high, band.sinks, band.per_sequence_offset)


class Rows(NamedTuple):
    data: int = 0
    batch_stride: int = 0
    token_stride: int = 0
    head_stride: int = 0

    @staticmethod
    def of(x: Tensor, axes: str) -> "Rows":
        """`axes` is an order such as "bshd", or one with no "d" for an LSE."""
        strides, size, is_packed = x.stride(), x.element_size(), "t" in axes
        batch = 0 if is_packed else strides[axes.index("b")]
        token, head = strides[axes.index("t" if is_packed else "s")], strides[axes.index("h")]
        return Rows(x.data_ptr(), batch * size, token * size, head * size)
