"""DeepSeek's FP8 latent cache, which the attention kernels do not read.

A row has 512 columns in e4m3, an fp32 scale for each 128 of them, and 64 rotary columns in bf16.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.checks.tensors import E4M3
from cudnn_attn.errors import invalid
from cudnn_attn.kernels import casts
from cudnn_attn.kernels.ranges import checked_indices
from cudnn_attn.kernels.structs import CSRC, Column, PageTable
from cudnn_attn.runtime.faults import reporter
from cudnn_attn.runtime.jit import THREADS, Kernel

ROW_BYTES, COLUMNS = 656, 576


class _LatentRows(NamedTuple):
    to: int
    cache: int
    lists: PageTable
    lengths: Column
    width: int


WIDEN = Kernel(CSRC / "latent_rows.cu", "widen_latent_rows", _LatentRows)


def widened_rows(cache: Tensor, lists: Tensor, lengths: Tensor) -> Tensor:
    """bf16 `(*lists.shape, 576)`, of which only each list's first `lengths` rows are written."""
    if cache.shape[1:] != (ROW_BYTES,) or not cache.is_contiguous() or cache.data_ptr() % 16:
        raise invalid("cache", f"shape {tuple(cache.shape)}", "aligned rows of 656 bytes")
    (count, width), device = lists.shape, cache.device
    if not casts.has_kernel(device):
        is_used = torch.arange(width, device=device) < lengths[:, None]
        rows = cache[checked_indices(lists, len(cache), Fault.PAGE_TABLE, is_used)]
        latent, scales, rope = rows.split([512, 16, 128], -1)
        latent = latent.view(E4M3).float() * scales.view(torch.float32).repeat_interleave(128, -1)
        return torch.cat([latent.bfloat16(), rope.view(torch.bfloat16)], -1)
    found, fault = cache.new_empty((count, width, COLUMNS), dtype=torch.bfloat16), Fault.PAGE_TABLE
    table = PageTable(Column.of(lists), lists.stride(0), 1, len(cache), reporter(device, fault))
    params = _LatentRows(found.data_ptr(), cache.data_ptr(), table, Column.of(lengths), width)
    WIDEN.launch(device, params, -(-32 * width // THREADS), count)
    return found
