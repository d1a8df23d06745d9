"""The arguments that FlashAttention-2 and -3 share, as those of `attention`."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cudnn_attn as ca
from cudnn_attn.runtime.launches import assumed

from ._arguments import invalid, tensor

NAMES = {"scale": "softmax_scale", "window": "window_size", "page_table": "block_table"}
VARLEN_NAMES = NAMES | {
    "cu_seqlens_kv": "cu_seqlens_k",
    "lens_kv": "cu_seqlens_k",
    "max_len_q": "max_seqlen_q",
    "max_len_kv": "max_seqlen_k",
}


def score_options(
    softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any
) -> dict[str, Any]:
    """A negative side of the window is unbounded, and a softcap of 0 is none."""
    if isinstance(window_size, Tensor | np.ndarray):
        window_size = window_size.tolist()
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise invalid("window_size", repr(window_size), "a pair (left, right)")
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": tuple(
            None if isinstance(side, int | numbers.Integral) and side < 0 else side
            for side in map(number, window_size)
        ),
        "softcap": None if softcap == 0 else softcap,
        "alibi_slopes": None if alibi_slopes is None else tensor("alibi_slopes", alibi_slopes),
    }


def in_pages(k: Tensor, v: Tensor, block_table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views whose pages are a power of 2, as cuDNN needs, if the blocks lie end to end."""
    size = tensor("k", k, "blocks, block size, heads, d").shape[1]
    tensor("v", v, "blocks, block size, heads, d")
    table, page = tensor("block_table", block_table, "batch, blocks"), size & -size
    if page == size or any(x.shape[1] != size or x.stride(0) != size * x.stride(1) for x in (k, v)):
        return k, v, table
    parts = size // page
    k, v = (x.unflatten(1, (parts, page)).flatten(0, 1) for x in (k, v))
    return k, v, (table[..., None] * parts + table.new_ones(parts).cumsum(0) - 1).flatten(1)


def splits_nothing(num_splits: object) -> bool:
    """Any count but 1 is a hint: the device splits the keys by their real lengths."""
    if isinstance(num_splits, bool) or not isinstance(num_splits, int) or num_splits < 0:
        raise invalid("num_splits", repr(num_splits), "an integer of 0 or more")
    return num_splits == 1


def packed_of(cu_q: Tensor, cu_k: Tensor, max_q: Any, max_k: Any, **used: Any) -> ca.Packed:
    """The core knows self-attention by both sides having the very same objects."""
    max_q, max_k = number(max_q), number(max_k)
    seqs = ca.Packed(cu_q, tensor("cu_seqlens_k", cu_k), max_len_q=max_q, max_len_kv=max_k, **used)
    if cu_q is not cu_k and not _same_memory(cu_q, cu_k):
        return seqs
    longest = None if max_q is None or max_k is None else max(max_q, max_k)
    return ca.Packed(cu_q, cu_q, max_len_q=longest, max_len_kv=longest, **used)


def _same_memory(a: Tensor, b: Tensor) -> bool:
    if torch.compiler.is_compiling() or a.is_meta:
        return False
    return (a.device, a.dtype) == (b.device, b.dtype) and assumed(Tensor.is_set_to, a, b)


def number(length: Any) -> Any:
    """A maximum often comes as `lengths.max()`."""
    return length.item() if isinstance(length, Tensor) and length.numel() == 1 else length


def cache_lengths(given: object, b: int, device: torch.device, most: int) -> Tensor:
    given = most if given is None else given
    if not isinstance(given, int | numbers.Integral) or isinstance(given, bool):
        return column("cache_seqlens", given, b, device)
    if not 0 <= int(given) <= most:
        raise invalid("cache_seqlens", given, f"a length from 0 to {most}, which leaves room for k")
    return torch.full((b,), int(given), dtype=torch.int32, device=device)


def column(name: str, given: object, b: int, device: torch.device) -> Tensor:
    x = tensor(name, given)
    whole = x.dtype in (torch.int32, torch.int64)
    if not whole or x.shape != (b,) or x.device != device:
        got = f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
        raise invalid(name, got, f"{b} integers on {device}, like q's batch")
    return x
