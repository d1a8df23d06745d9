"""Launches the kernel of pages.cu."""

import torch
from torch import Tensor

from ..errors import AttentionError
from ..sequences import Sides
from ..spans import Extent
from ..values import round_up
from .runtime import launch, load
from .structs import Rows, page_table_words

_FILE = "pages.cu"
_BLOCKS = 8  # for each sequence


def load_kernels(index: int) -> None:
    load(_FILE, "stage_pages", index)


def stage_pages(
    v: Rows, sides: Sides, extent: Extent, lens_kv: Tensor, shape: tuple[int, int], page_bytes: int
) -> dict[str, Tensor]:
    """Tables of this `shape` that hold only pages of the pool, by their names in the graph.

    With `page_bytes`, the stride of the graph's pages, last pages of v are copied to spare ones.
    Those lie a whole number of pages from the pool, so that one table can name both. The "v" that
    comes back is then whichever lies lower in memory.
    """
    size = shape[0] * shape[1]
    tables = v.tensor.new_empty((2, round_up(size, 4)), dtype=torch.int32)
    staged = {"k_pages": tables[0], "v_pages": tables[1]}
    pool, *strides = v.words()
    heads, chunks = v.size("h", 0), v.size("d", 0) * v.tensor.element_size() // 16
    spare = v_first = spare_first = step = 0
    if page_bytes:
        one = (extent.page_size - 1) * strides[1] + (heads - 1) * strides[2] + 16 * chunks
        # Pages may interleave, and then only as many as the pool has are sure not to overlap.
        step = 1 if extent.count <= extent.batch_kv else -(-one // page_bytes)
        memory = v.tensor.new_empty(extent.count * step * page_bytes + one, dtype=torch.uint8)
        staged["spare_pages"] = memory = memory[(pool - memory.data_ptr()) % page_bytes :]
        spare = memory.data_ptr()
        apart = (spare - pool) // page_bytes
        if abs(apart) + max(extent.count * step, extent.batch_kv) >= 2**31:
            raise AttentionError("fresh GPU memory lies too far from the pool for a page number")
        v_first, spare_first = max(-apart, 0), max(apart, 0)
        staged["v"] = memory if apart < 0 else v.tensor
    words = [tables[0].data_ptr(), tables[1].data_ptr(), lens_kv.data_ptr(), shape[1]]
    words += (*page_table_words(sides, extent), pool, *strides, spare, step * page_bytes, 0, 0)
    words += (heads, chunks, v_first, spare_first, step)
    launch(_FILE, "stage_pages", v.tensor.get_device(), (shape[0], _BLOCKS), words)
    return staged
