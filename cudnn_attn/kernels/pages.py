"""Launches the kernel of pages.cu."""

import torch
from torch import Tensor

from cudnn_attn.errors import AttentionError
from cudnn_attn.kernels.structs import Rows, page_table_words
from cudnn_attn.runtime.jit import launch, load
from cudnn_attn.sequences import Sides
from cudnn_attn.sequences.spans import Extent

_FILE = "pages.cu"
_BLOCKS = 16  # for each sequence


def load_kernels(index: int) -> None:
    load(_FILE, "stage_pages", index)


def stage_pages(
    pools: dict[str, tuple[Rows, int]],
    sides: Sides,
    extent: Extent,
    lens_kv: Tensor,
    shape: tuple[int, int],
) -> dict[str, Tensor]:
    """Tables of this `shape` that hold only pages of the pools, by their names in the graph.

    Each of k and v comes with the stride of the graph's pages in bytes, or 0 for no spare pages.
    Those lie a whole number of pages from the pool, so that one table can name both, and the graph
    gets whichever lies lower in memory.
    """
    staged, words = {}, []
    for name, (pool, page_bytes) in pools.items():
        table = pool.tensor.new_empty(shape[0] * shape[1], dtype=torch.int32)
        staged[f"{name}_pages"] = table
        address, batch, token, head = pool.words()
        heads, chunks = pool.size("h", 0), pool.size("d", 0) * pool.tensor.element_size() // 16
        spare = apart = step = 0
        if page_bytes:
            one = (extent.page_size - 1) * token + (heads - 1) * head + 16 * chunks
            # Pages may interleave, and then only as many as the pool has are sure not to overlap.
            step = 1 if extent.count <= extent.batch_kv else -(-one // page_bytes)
            memory = table.new_empty(extent.count * step * page_bytes + one, dtype=torch.uint8)
            staged[f"spare_{name}"] = memory = memory[(address - memory.data_ptr()) % page_bytes :]
            spare = memory.data_ptr()
            apart = (spare - address) // page_bytes
            if abs(apart) + max(extent.count * step, extent.batch_kv) >= 2**31:
                raise AttentionError("fresh GPU memory lies too far from the pool to be numbered")
            staged[name] = memory if apart < 0 else pool.tensor
        words += [table.data_ptr(), address, batch, token, head, spare, step * page_bytes, 0, 0]
        words += [chunks, max(-apart, 0), max(apart, 0), step]
    words += (lens_kv.data_ptr(), shape[1], heads, *page_table_words(sides, extent))
    launch(_FILE, "stage_pages", lens_kv.get_device(), (shape[0], _BLOCKS), words)
    return staged
