"""Launches the kernel of decode.cu."""

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.runtime.jit import launch, load

LENGTHS = 64  # how many consecutive lengths one table serves
_KERNEL = "dense_decode.cu", "dense_pages"


def load_kernels(index: int) -> None:
    load(*_KERNEL, index)


def dense_pages(
    index: int, declared: int, batch: int, heads: int, first_length: int, strides: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The pages of k and of v, the query lengths, and a row of key lengths for each length.

    `strides` are k's over batch and heads, and then v's, in pages.
    """
    pitch = round_up(declared, 4)  # keeps every row on a 16-byte boundary
    table = torch.empty((3 + LENGTHS, pitch), dtype=torch.int32, device=index)
    words = table.data_ptr(), pitch, batch, heads, first_length, *strides
    launch(*_KERNEL, index, (len(table), 1), words)
    return table[0], table[1], table[2], table[3:]
