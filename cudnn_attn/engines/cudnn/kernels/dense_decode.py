"""The page tables that describe a dense KV cache as a paged one."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.cudnn.kernels import CSRC
from cudnn_attn.runtime.jit import Kernel

LENGTHS = 64  # how many consecutive lengths one table serves


class _Pages(NamedTuple):
    table: int
    pitch: int
    batch: int
    heads: int
    first_length: int
    k_batch: int
    k_head: int
    v_batch: int
    v_head: int


DENSE_PAGES = Kernel(CSRC / "dense_decode.cu", "dense_pages", _Pages)


def dense_pages(
    device: torch.device,
    declared: int,
    batch: int,
    heads: int,
    first_length: int,
    strides: tuple[int, int, int, int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The pages of k and of v, the query lengths, and a row of key lengths for each length.

    `strides` are k's over batch and heads, and then v's, in pages.
    """
    pitch = round_up(declared, 4)  # keeps every row on a 16-byte boundary
    table = torch.empty((3 + LENGTHS, pitch), dtype=torch.int32, device=device)
    params = _Pages(table.data_ptr(), pitch, batch, heads, first_length, *strides)
    DENSE_PAGES.launch(device, params, len(table))
    return table[0], table[1], table[2], table[3:]
