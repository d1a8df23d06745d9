"""aten's flash and cuDNN attention operators, which SDPA and `varlen_attn` end in.

Each kernel gets its operator's arguments by name, less those that have their defaults.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._passes import CUDNN, FLASH, Arguments, backward, forward, run

# Any other argument that is in use leaves the call to PyTorch. Among those is dropout: its mask is
# PyTorch's in both passes, so a backward is right on either side, whichever ran its forward.
_TAKEN = {
    *("query", "key", "value", "attn_bias", "out", "grad_out", "logsumexp", "grad_logsumexp"),
    *("cum_seq_q", "cum_seq_k", "max_q", "max_k", "seqused_k", "block_table", "num_splits"),
    *("is_causal", "scale", "window_size_left", "window_size_right", "compute_log_sumexp"),
    *("rng_state", "unused", "philox_seed", "philox_offset"),
}
_CUDNN_INTO = "_cudnn_attention_forward_no_dropout_inplace"
# The PyTorch that brought that operator also moved cuDNN's diagonal for a cache to bottom-right.
_ALIGNS_CACHES = hasattr(torch.ops.aten, _CUDNN_INTO)


def takes(given: Arguments) -> bool:
    """What passes here may still meet an `UnsupportedError`."""
    if any(isinstance(x, Tensor) or x for name, x in given.items() if name not in _TAKEN):
        return False
    q, k = given["query"], given["key"]
    if given["cum_seq_q"] is None:
        fits = given.get("seqused_k") is None and given.get("block_table") is None
        fits = fits and q.dim() == k.dim() == given["value"].dim() == 4
    else:
        is_cudnn_cache = "compute_log_sumexp" in given and given.get("seqused_k") is not None
        is_top_left = is_cudnn_cache and given.get("is_causal") and not _ALIGNS_CACHES
        fits = given.get("attn_bias") is None and not is_top_left
    return fits and q.dtype in (torch.float16, torch.bfloat16) and q.numel() * k.numel() > 0


def _flash_forward(given: Arguments) -> tuple[Any, ...]:
    q = given["query"]
    rng, unused = (q.new_empty(shape, dtype=torch.uint64) for shape in (2, ()))
    return *run(forward, FLASH, given), rng, unused, q.new_empty(0)


def _cudnn_forward(given: Arguments) -> tuple[Any, ...]:
    out, lse = run(forward, CUDNN, given)
    sizes = map(given.get, ("cum_seq_q", "cum_seq_k", "max_q", "max_k"))
    seed, offset = (lse.new_empty((), dtype=torch.int64) for _ in range(2))
    return out, lse if out.dim() == 3 else lse.unsqueeze(3), *sizes, seed, offset, None


def _forward_into(axes: str, given: Arguments) -> Any:
    return run(forward, axes, given)[1]


def _backward(axes: str, given: Arguments) -> Any:
    if given["grad_out"] is None:
        return None, None, None
    if given["logsumexp"].dim() == 4:
        given["logsumexp"] = given["logsumexp"].squeeze(3)
    return run(backward, axes, given)


KERNELS: dict[str, Callable[[Arguments], Any]] = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_forward_no_dropout_inplace": functools.partial(_forward_into, FLASH),
    "_flash_attention_backward": functools.partial(_backward, FLASH),
    "_cudnn_attention_forward": _cudnn_forward,
    _CUDNN_INTO: functools.partial(_forward_into, CUDNN),
    "_cudnn_attention_backward": functools.partial(_backward, CUDNN),
}
