"""`create_block_mask`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import BlockMask

import cudnn_attn as ca

from .._arguments import invalid, renaming

_MOST_COMPILED = 2**31  # scores. In compiled code, ours takes a bit for each


@renaming(b="B", h="H", s_q="Q_LEN", s_kv="KV_LEN")
def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    **options: Any,
) -> BlockMask:
    """PyTorch's own `BlockMask`, made with no entry for each score. `_compile` changes nothing.

    PyTorch makes it with a `BLOCK_SIZE` that is no multiple of 64, with further `options`, and in
    compiled code for over 2**31 scores.
    """
    sizes = tuple(BLOCK_SIZE) if isinstance(BLOCK_SIZE, (tuple, list)) else (BLOCK_SIZE,) * 2
    if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise invalid("BLOCK_SIZE", repr(BLOCK_SIZE), "a positive integer, or two")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    is_large = (
        torch.compiler.is_compiling() and (B or 1) * (H or 1) * Q_LEN * KV_LEN > _MOST_COMPILED
    )
    if options or is_large or sizes[0] % 64 or sizes[1] % 64:
        return pytorch.create_block_mask(
            mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, **options
        )
    mask = ca.masks.from_function(mask_mod, B, H, Q_LEN, KV_LEN, device=device)
    partial, full = mask.blocks(sizes)
    lists = *_listed(partial), *_listed(full)
    return BlockMask.from_kv_blocks(*lists, (sizes[0], sizes[1]), mask_mod, (Q_LEN, KV_LEN))


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    order = blocks.byte().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32), order.int()
