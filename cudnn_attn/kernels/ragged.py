"""The two kernels around a ragged cuDNN launch."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor.band import Band
from cudnn_attn.kernels.structs import (
    CSRC,
    BandParams,
    Rows,
    SeqlenParams,
)
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.launches import empty, recorded
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

_ROWS_PER_BLOCK = 64


class Follows(IntEnum):
    """Which side's tokens a tensor has."""

    QUERIES = 0
    KEYS = 1
    INDEXED_KEYS = 2  # keys whose batch entry is picked by `kv_batch_index`


class Offsets(NamedTuple):
    """How to work out one tensor's ragged offsets. The strides are in elements."""

    follows: Follows
    batch_stride: int
    token_stride: int


class _Prepare(NamedTuple):
    spans: int
    offsets: int
    pitch: int
    declared: int
    skip_up_to: int
    longest_first: bool
    cut_front: bool
    band: BandParams
    seqs: SeqlenParams
    tensor_count: int
    tensors: Annotated[tuple[Offsets, ...], 9]


class Move(NamedTuple):
    """Fills the rows of a tensor that lie outside each sequence's `begin` and `end`."""

    to: Rows
    origin: Rows
    packed: bool
    batches: int
    rows: int
    heads: int
    chunks: int
    begin: int
    end: int
    source: int
    count: int  # type: ignore[assignment]
    hidden_lse: int

    @staticmethod
    def of(
        to: Tensor,
        axes: str,
        count: int,
        begin: int,
        end: int,
        origin: Rows = Rows(),  # noqa: B008
        source: int = 0,
        hidden_lse: int = -1,
    ) -> "Move":
        """`begin`, `end` and `source` are addresses of int32 arrays over `count` sequences.

        With an `origin`, the rows inside are copied from it, starting at each sequence's `source`.
        In an LSE, the rows outside and any -inf become infinity times `hidden_lse`.
        """
        shape, packed = to.shape, "t" in axes
        batches = 1 if packed else shape[axes.index("b")]
        rows, heads = shape[axes.index("t" if packed else "s")], shape[axes.index("h")]
        chunks = shape[-1] * to.element_size() // 16 if "d" in axes else 0
        sizes = packed, batches, rows, heads, chunks
        return Move(Rows.of(to, axes), origin, *sizes, begin, end, source, count, hidden_lse)


class _Moves(NamedTuple):
    moves: Annotated[tuple[Move, ...], 4]


PREPARE_RAGGED = Kernel(CSRC / "ragged.cu", "prepare_ragged", _Prepare)
MOVE_ROWS = Kernel(CSRC / "ragged.cu", "move_rows", _Moves)


class SpanTable(NamedTuple):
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


class RaggedOffsets(NamedTuple):
    sequences: int
    table: SpanTable
    arrays: Sequence[Tensor]  # the table's. They hold int32, whatever their dtype
    offsets: Sequence[Tensor]

    @property
    def lens_q(self) -> Tensor:
        return self.arrays[0]

    @property
    def lens_kv(self) -> Tensor:
        return self.arrays[1]

    def rows(self, name: str) -> Tensor:
        """An array of the table, with one more entry for where the batch ends."""
        return self.arrays[SpanTable._fields.index(name)].view(torch.int32)[: self.sequences + 1]


def prepare(
    info: SeqlenInfo,
    tensors: tuple[Offsets, ...],
    band: Band,
    *,
    declared: int,
    skip_up_to: int = 0,
    longest_first: bool = False,
    cut_front: bool = False,
) -> RaggedOffsets:
    """Clamped lengths, and ragged offsets for each of `tensors`, for `declared` sequences.

    Those beyond the batch's own are empty, and so are those of at most `skip_up_to` queries.
    `longest_first` sorts the lengths and offsets of up to 256 sequences, but not the other arrays.
    `cut_front` leaves out the keys behind a window that is aligned bottom-right.
    """
    memory, table = span_table(info, tensors, band, declared, skip_up_to, longest_first, cut_front)
    each = memory.unbind()
    return RaggedOffsets(info.b, table, each[: len(table)], each[len(table) :])


@recorded
def span_table(
    info: SeqlenInfo,
    tensors: tuple[Offsets, ...],
    band: Band,
    declared: int,
    skip_up_to: int = 0,
    longest_first: bool = False,
    cut_front: bool = False,
) -> tuple[Tensor, SpanTable]:
    """The launch of `prepare`. The tensor has a row for each array, and then for each offsets."""
    pitch = round_up(declared + 1, 2)  # keeps every row on a 16-byte boundary
    spans = len(SpanTable._fields)
    memory = empty((spans + len(tensors), pitch), torch.int64, info.device)
    first = memory.data_ptr()
    params = _Prepare(
        spans=first,
        offsets=first + 8 * pitch * spans,
        pitch=pitch,
        declared=declared,
        skip_up_to=skip_up_to,
        longest_first=longest_first,
        cut_front=cut_front,
        band=BandParams.of(band),
        seqs=SeqlenParams.of(info),
        tensor_count=len(tensors),
        tensors=tensors,
    )
    PREPARE_RAGGED.launch(info.device, params, 1)
    return memory, SpanTable._make(first + 8 * i * pitch for i in range(spans))


def move_rows(device: torch.device, *moves: Move) -> None:
    """Carries out up to four moves in one launch."""
    most = max([move.batches * move.rows for move in moves])
    MOVE_ROWS.launch(device, _Moves(moves), -(-most // _ROWS_PER_BLOCK), len(moves))
