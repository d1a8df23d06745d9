"""The two kernels of split-KV decoding. csrc/split_kv.cu says what a split is."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.cudnn.kernels import CSRC
from cudnn_attn.kernels.structs import (
    BandParams,
    Rows,
    SeqlenParams,
)
from cudnn_attn.runtime.jit import THREADS, Kernel
from cudnn_attn.sequences.seqlen_info import SeqlenInfo


class _Extras(NamedTuple):
    sinks: int
    head: int
    left: int
    right: int


class _Addresses(NamedTuple):
    table: int
    batch: int
    token: int


class _Plan(NamedTuple):
    lens_q: int
    lens_kv: int
    seen_by: int
    sequences: int
    folded: int
    k: _Addresses
    v: _Addresses
    queries: Rows
    heads: int
    most: int
    shares: int
    chunks: int
    width: int
    wave: int
    extras: _Extras
    band: BandParams
    seqs: SeqlenParams


class _Merge(NamedTuple):
    out: Rows
    lse: Rows
    parts: int
    lses: int
    seen_by: int
    sequences: int
    heads: int
    most: int
    shares: int
    chunks: int
    count: int  # type: ignore[assignment]
    splits: int
    extras: int
    ways: int
    bf16: bool


PLAN_SPLITS = Kernel(CSRC / "split_kv.cu", "plan_splits", _Plan)
COMBINE_SPLITS = Kernel(CSRC / "split_kv.cu", "combine_splits", _Merge)


class SplitKV(NamedTuple):
    """How a plan cuts the keys of its batches into splits."""

    most: int  # queries in a split
    shares: int  # into which a sequence's queries are cut
    wave: int  # splits that fill the GPU once
    width: int  # entries in a split's page table
    band: BandParams
    extras: _Extras
    splits: int

    @staticmethod
    def of(
        b: int, most: int, shares: int, wave: int, width: int, band: Band, paged: bool
    ) -> "SplitKV":
        left, right = band.low is not None, band.high is not None
        extras = _Extras(band.sinks > 0, left and paged, left * (most - 1), right * (most - 1))
        count = b * shares
        splits = (wave if count == 1 else 2 * wave + count) + count * sum(extras)
        return SplitKV(most, shares, wave, width, BandParams.of(band), extras, splits)


class Splits(NamedTuple):
    """A batch with one query for each split, and what is needed to combine its results."""

    q: Tensor
    lens_q: Tensor
    lens_kv: Tensor
    k_pages: Tensor
    v_pages: Tensor
    seen_by: Tensor
    sequences: Tensor


def plan_splits(
    how: SplitKV, q: Tensor, order: str, info: SeqlenInfo, strides: Sequence[tuple[int, int]]
) -> Splits:
    """`strides` are k's and v's over batch and tokens, in the units of the graph's pages."""
    heads, d = q.shape[order.index("h")], q.shape[-1]
    column, table = round_up(how.splits, 4), round_up(how.splits * how.width, 4)
    sizes = column, column, table, table, column, 4 * info.b * how.shares
    memory = q.new_empty(sum(sizes), dtype=torch.int32).split_with_sizes(sizes)
    made = Splits(q.new_empty((how.splits, heads * how.most, d)), *memory)
    params = _Plan(
        lens_q=made.lens_q.data_ptr(),
        lens_kv=made.lens_kv.data_ptr(),
        seen_by=made.seen_by.data_ptr(),
        sequences=made.sequences.data_ptr(),
        folded=made.q.data_ptr(),
        k=_Addresses(made.k_pages.data_ptr(), *strides[0]),
        v=_Addresses(made.v_pages.data_ptr(), *strides[1]),
        queries=Rows.of(q, order),
        heads=heads,
        most=how.most,
        shares=how.shares,
        chunks=d // 8,
        width=how.width,
        wave=how.wave,
        extras=how.extras,
        band=how.band,
        seqs=SeqlenParams.of(info),
    )
    PLAN_SPLITS.launch(info.device, params, how.splits)
    return made


def combine_splits(
    how: SplitKV, made: Splits, parts: Tensor, lses: Tensor, out: Rows, lse: Rows
) -> None:
    """From each split's output and LSE, `(splits, heads * most, ...)`."""
    count, (_, folded, d_v), ways = made.sequences.shape[0] // 4, parts.shape, 1
    while ways < THREADS // 16 and 2 * ways * count < how.wave:
        ways *= 2
    params = _Merge(
        out=out,
        lse=lse,
        parts=parts.data_ptr(),
        lses=lses.data_ptr(),
        seen_by=made.seen_by.data_ptr(),
        sequences=made.sequences.data_ptr(),
        heads=folded // how.most,
        most=how.most,
        shares=how.shares,
        chunks=d_v // 8,
        count=count,
        splits=how.splits,
        extras=sum(how.extras),
        ways=ways,
        bf16=parts.dtype is torch.bfloat16,
    )
    COMBINE_SPLITS.launch(parts.device, params, -(-count * folded * ways * 16 // THREADS))
