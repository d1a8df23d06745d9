"""The page tables of a prefill over a paged KV cache."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.errors import AttentionError
from cudnn_attn.kernels.structs import (
    CSRC,
    PageTable,
    Rows,
    address,
)
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

_BLOCKS = 16  # for each sequence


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
    lens_kv: int
    width: int
    heads: int
    table: PageTable


STAGE_PAGES = Kernel(CSRC / "pages.cu", "stage_pages", _Stage)


class StagedPool(NamedTuple):
    table: Tensor
    base: Tensor  # the memory from whose start the table's page numbers count
    spare: Tensor | None  # it must outlive the graph's launch


def stage_pages(
    pools: Sequence[tuple[Tensor, int]],
    order: str,
    info: SeqlenInfo,
    lens_kv: Tensor,
    shape: tuple[int, int],
) -> list[StagedPool]:
    """Page tables of this `shape` that name only valid pages, for k and for v.

    Each pool comes with the stride of the graph's pages in bytes, or 0 for no spare pages. Those
    lie a whole number of pages from the pool, so that one table can name both.
    """
    staged, params, heads = [], [], pools[0][0].shape[order.index("h")]
    for pool, page_bytes in pools:
        table = pool.new_empty(shape[0] * shape[1], dtype=torch.int32)
        rows, chunks = Rows.of(pool, order), pool.shape[-1] * pool.element_size() // 16
        memory, apart, step = None, 0, 0
        if page_bytes:
            one = (info.page_size - 1) * rows.token_stride + (heads - 1) * rows.head_stride
            one += 16 * chunks
            # Pages may interleave, and then only as many as the pool has are sure not to overlap.
            step = 1 if info.b <= info.batch_kv else -(-one // page_bytes)
            memory = table.new_empty(info.b * step * page_bytes + one, dtype=torch.uint8)
            memory = memory[(rows.data - memory.data_ptr()) % page_bytes :]
            apart = (memory.data_ptr() - rows.data) // page_bytes
            if abs(apart) + max(info.b * step, info.batch_kv) >= 2**31:
                raise AttentionError("fresh GPU memory lies too far from the pool to be numbered")
        spare = Rows(address(memory), step * page_bytes)
        numbers = max(-apart, 0), max(apart, 0), step
        params.append(_Pool(table.data_ptr(), rows, spare, chunks, *numbers))
        staged.append(StagedPool(table, pool if memory is None or apart >= 0 else memory, memory))
    stage = _Stage(tuple(params), lens_kv.data_ptr(), shape[1], heads, PageTable.of(info))
    STAGE_PAGES.launch(info.device, stage, shape[0], _BLOCKS)
    return staged
