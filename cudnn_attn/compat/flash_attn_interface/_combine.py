"""`flash_attn_combine`."""

import functools

import torch
from torch import Tensor

import cudnn_attn as ca

from .._arguments import invalid, renaming, tensor


@renaming(out_a="out_partial", lse_a="lse_partial")
def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges outputs `(splits, b, s, h, d)` by their LSEs `(splits, b, s, h)`, and gives both."""
    shape = tuple(tensor("out_partial", out_partial, "splits, batch, tokens, heads, d").shape)
    if not shape[0]:
        raise invalid("out_partial", f"shape {shape}", "one or more splits")
    if tensor("lse_partial", lse_partial).shape != shape[:-1]:
        raise invalid("lse_partial", f"shape {tuple(lse_partial.shape)}", f"shape {shape[:-1]}")
    if out_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise invalid("out_dtype", out_dtype, "float32, bfloat16, float16 or None")
    dtype = out_dtype or out_partial.dtype
    if out is not None and (tensor("out", out).shape, out.dtype) != (shape[1:], dtype):
        got = f"{out.dtype} of shape {tuple(out.shape)}"
        raise invalid("out", got, f"{dtype} of shape {shape[1:]}")
    parts = list(zip(out_partial.float(), lse_partial.mT, strict=True))
    nothing = torch.zeros_like(parts[0][0]), torch.full_like(parts[0][1], -torch.inf)
    merged, lse = functools.reduce(lambda a, b: ca.merge(*a, *b), parts, nothing)
    return merged.to(dtype) if out is None else out.copy_(merged), lse.mT
