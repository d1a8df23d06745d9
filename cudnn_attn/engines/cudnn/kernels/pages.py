"""The page tables of a prefill over a paged KV cache."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.cudnn.kernels import CSRC
from cudnn_attn.kernels.ragged import RaggedOffsets
from cudnn_attn.kernels.ranges import checked_pages
from cudnn_attn.kernels.structs import (
    BandParams,
    PageTable,
    Rows,
    address,
)
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

_BLOCKS = 16  # for each sequence
MOST_PAGES = 2**31 - 1


class _Pool(NamedTuple):
    table: int
    pages: Rows
    spare: Rows
    chunks: int
    first: int
    spare_first: int
    spare_step: int


class _Stage(NamedTuple):
    pools: Annotated[tuple[_Pool, ...], 2]
    lens_q: int
    lens_kv: int
    width: int
    heads: int
    spares: int
    band: BandParams
    table: PageTable


STAGE_PAGES = Kernel(CSRC / "pages.cu", "stage_pages", _Stage)


class StagedPool(NamedTuple):
    table: Tensor
    base: Tensor  # the memory from whose start the table's page numbers count
    spare: Tensor | None  # it must outlive the graph's launch


class _Paging(NamedTuple):
    """A pool, and memory for its spare pages."""

    pool: Tensor
    page_bytes: int  # the stride of the graph's pages
    step: int = 0  # pages from one spare to the next
    memory: Tensor | None = None

    @property
    def apart(self) -> int:
        """Pages from the pool to the first spare, which is at the next whole number of them."""
        if self.memory is None:
            return 0
        return -((self.pool.data_ptr() - self.memory.data_ptr()) // self.page_bytes)


def stage_pages(
    pools: Sequence[tuple[Tensor, int]],
    order: str,
    info: SeqlenInfo,
    band: Band,
    ragged: RaggedOffsets,
    shape: tuple[int, int],
) -> list[StagedPool]:
    """Page tables of this `shape` that name only valid pages which hold no unseen key.

    k's pool and v's each come with the stride of the graph's pages in bytes, or 0 for no spare
    pages. Those lie a whole number of pages from the pool, so that one table can name both.
    """
    spares = 1 + (band.low is not None) + bool(band.sinks)
    count = info.b * spares
    pagings = [_with_spares(pool, page_bytes, order, count) for pool, page_bytes in pools]
    if any(abs(x.apart) + max(count * x.step, info.batch_kv) > MOST_PAGES for x in pagings):
        pagings, info = _moved_together(pagings, order, info, band)
    staged, params = [], []
    for paging in pagings:
        (pool, page_bytes, step, memory), apart = paging, paging.apart
        if memory is not None:
            memory = memory[pool.data_ptr() + apart * page_bytes - memory.data_ptr() :]
        table = pool.new_empty(shape[0] * shape[1], dtype=torch.int32)
        rows = Rows.of(pool, order), Rows(address(memory), step * page_bytes)
        chunks, numbers = (
            pool.shape[-1] * pool.element_size() // 16,
            (max(-apart, 0), max(apart, 0)),
        )
        params.append(_Pool(table.data_ptr(), *rows, chunks, *numbers, step))
        staged.append(StagedPool(table, pool if memory is None or apart >= 0 else memory, memory))
    stage = _Stage(
        pools=tuple(params),
        lens_q=ragged.table.lens_q,
        lens_kv=ragged.table.lens_kv,
        width=shape[1],
        heads=pools[0][0].shape[order.index("h")],
        spares=spares,
        band=BandParams.of(band),
        table=PageTable.of(info),
    )
    STAGE_PAGES.launch(info.device, stage, shape[0], _BLOCKS)
    return staged


def _page_span(pool: Tensor, order: str) -> int:
    """Bytes from the start of a page to its end. Other pages may lie in between."""
    steps = zip(order, pool.shape, pool.stride(), strict=True)
    return (1 + sum((n - 1) * step for axis, n, step in steps if axis != "b")) * pool.element_size()


def _with_spares(pool: Tensor, page_bytes: int, order: str, count: int) -> _Paging:
    if not page_bytes:
        return _Paging(pool, 0)
    span = _page_span(pool, order)
    # Pages may interleave, and then only as many as the pool has are sure not to overlap.
    step = 1 if count <= pool.shape[order.index("b")] else -(-span // page_bytes)
    memory = pool.new_empty(count * step * page_bytes + span, dtype=torch.uint8)
    return _Paging(pool, page_bytes, step, memory)


def _moved_together(
    pagings: list[_Paging], order: str, info: SeqlenInfo, band: Band
) -> tuple[list[_Paging], SeqlenInfo]:
    """Copies each pool to just before its spares, when it is from an allocator that is far away.

    Only the pages in the table are copied, if they are fewer and none interleave.
    """
    assert info.page_table is not None
    axis, table = order.index("b"), info.page_table
    apart = all(_page_span(x.pool, order) <= x.page_bytes for x in pagings)
    picked = None
    if apart and table.numel() < info.batch_kv:
        picked = checked_pages(info, band).flatten()
        table = torch.arange(len(picked), device=info.device).view(table.shape)
        info = info._replace(page_table=table, batch_kv=len(picked))
    moved = []
    for paging in pagings:
        pool, spares = paging.pool, paging.memory
        assert spares is not None
        size = (info.batch_kv - 1) * paging.page_bytes + _page_span(pool, order)
        whole = spares.new_empty(size + len(spares))
        pages = pool if picked is None else pool.index_select(axis, picked)
        copy = whole[:size].view(pool.dtype).as_strided(pages.shape, pool.stride()).copy_(pages)
        moved.append(paging._replace(pool=copy, memory=whole[size:]))
    return moved, info
