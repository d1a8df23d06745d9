"""Turns the indices of top-k attention into lists of rows or into tiles. See csrc/top_k.cu.

Both kernels apply the band, and check the lengths and the indices. Both launches can be recorded.
"""

import math
from typing import NamedTuple

from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor.band import Band
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.mask_tiles import TILE, WORDS, tiles_of
from cudnn_attn.kernels.structs import CSRC, BandParams, Rows, SeqlenParams, address
from cudnn_attn.runtime.faults import reporter
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

LIST_UNIT = 128  # entries, of which the frontend's kernels read a multiple


class TopK(NamedTuple):
    indices: Rows
    step: int
    count: int  # type: ignore[assignment]
    heads: int
    band: BandParams
    seqs: SeqlenParams
    stray: int
    repeated: int
    finds_repeats: bool

    @staticmethod
    def of(indices: Tensor, info: SeqlenInfo, band: Band, finds_repeats: bool) -> "TopK":
        rows = Rows.of(indices, "thd" if info.packed_q else "bhsd")
        sizes = indices.stride(-1), indices.shape[-1], indices.shape[1]
        faults = (reporter(info.device, x) for x in (Fault.TOP_K, Fault.TOP_K_TWICE))
        batch = BandParams.of(band), SeqlenParams.of(info)
        return TopK._make((rows, *sizes, *batch, *faults, finds_repeats))


class RowSteps(NamedTuple):
    """How a key's row number grows with its page or batch entry, its token and its head."""

    entry: int
    token: int
    head: int


class _RowLists(NamedTuple):
    top_k: TopK
    rows: int
    lengths: int
    queries: int
    width: int
    entry_step: int
    token_step: int
    head_step: int


class _TileBits(NamedTuple):
    top_k: TopK
    index: int  # type: ignore[assignment]
    patterns: int
    down: int
    over: int


LIST_ROWS = Kernel(CSRC / "top_k.cu", "list_rows", _RowLists)
MARK_TILES = Kernel(CSRC / "top_k.cu", "mark_tiles", _TileBits)


class RowLists(NamedTuple):
    """An entry for each batch entry, row of q and head of the indices, in that order."""

    rows: Tensor  # those of its visible keys, and then -1
    lengths: Tensor
    queries: Tensor | None  # 0 for a row of padding and else 1, if there may be padding


def list_rows(
    indices: Tensor, info: SeqlenInfo, band: Band, steps: RowSteps, finds_repeats: bool
) -> RowLists:
    count, width = _ctas(indices, info), round_up(indices.shape[-1], LIST_UNIT)
    queries = indices.new_empty((count,)) if info.pads_queries else None
    lists = RowLists(indices.new_empty((count, width)), indices.new_empty((count,)), queries)
    given = TopK.of(indices, info, band, finds_repeats)
    LIST_ROWS.launch(
        info.device, _RowLists._make((given, *map(address, lists), width, *steps)), count
    )
    return lists


def mark_tiles(
    indices: Tensor, info: SeqlenInfo, band: Band, rows: int, keys: int, finds_repeats: bool
) -> tuple[Tensor, Tensor]:
    """The index and the patterns of a tiled mask. `info` keeps its sequences to these lengths."""
    b, heads, down, over = shape = tiles_of((info.b, indices.shape[1], rows, keys))
    if math.prod(shape) >= 2**31 - 2:
        expected = "fewer than 2**31 tiles in all (give max_len_q and max_len_kv when packed)"
        raise invalid("indices", f"a mask of shape {(b, heads, rows, keys)}", expected)
    rows_of_tiles = info.rows // TILE + b if info.packed_q else b * down
    index, patterns = map(indices.new_zeros, (shape, (2 + rows_of_tiles * heads * over, WORDS)))
    given = TopK.of(indices, info, band, finds_repeats)
    params = _TileBits(given, index.data_ptr(), patterns.data_ptr(), down, over)
    MARK_TILES.launch(info.device, params, _ctas(indices, info))
    return index, patterns


def _ctas(indices: Tensor, info: SeqlenInfo) -> int:
    return (1 if info.packed_q else info.b) * info.rows * indices.shape[1]
