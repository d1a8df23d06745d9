"""PyTorch's `torch.nn.attention.varlen.varlen_attn`. docs/sdpa.md lists every difference."""

from typing import Any

from torch import Tensor

import cudnn_attn as ca
from cudnn_attn.runtime.launches import entry_point

from ._arguments import invalid, renaming, tensor
from ._flash_options import score_options, splits_nothing
from ._varlen_batch import batch_of

__all__ = ["varlen_attn"]


@renaming(
    q="query",
    k="key",
    v="value",
    cu_seqlens_q="cu_seq_q",
    cu_seqlens_kv="cu_seq_k",
    cu_seqlens_k="cu_seq_k",
    max_len_q="max_q",
    max_len_kv="max_k",
    window="window_size",
    used_kv="seqused_k",
    lens_kv="seqused_k",
    page_table="block_table",
)
@entry_point
def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """Attention over packed `(tokens, heads, d)` tensors, or from packed queries over pages.

    Args:
        cu_seq_k: With a `block_table` it may be None, since `seqused_k` then has the lengths.
        return_aux: PyTorch's `AuxRequest`. With `lse=True`, the result is `(out, lse)`.
        window_size: `(left, right)` of the bottom-right diagonal, with -1 for no bound. So
            `(-1, 0)` is causal.
        enable_gqa: Lets `key` and `value` have fewer heads than `query`.
        seqused_k: `(b,)`. How many of each sequence's keys are real.
        block_table: `(b, entries)`, for a `key` and a `value` of `(pages, page size, hg, d)`.
        num_splits: 1 means `batch_invariant=True`. Any other count is a hint.
    """
    return_lse = return_aux is not None and getattr(return_aux, "lse", None)
    if not isinstance(return_lse, bool):
        raise invalid("return_aux", repr(return_aux), "an AuxRequest or None")
    if not isinstance(enable_gqa, bool):
        raise invalid("enable_gqa", repr(enable_gqa), "True or False")
    h = tensor("query", query, "tokens, heads, d").shape[1]
    k, v, seqs = batch_of(key, value, cu_seq_q, cu_seq_k, max_q, max_k, seqused_k, block_table)
    if not enable_gqa and k.shape[-2] != h:
        raise invalid("key", f"{k.shape[-2]} heads", f"query's {h}, unless enable_gqa is True")
    options = score_options(scale, False, window_size, 0, None)
    options["batch_invariant"] = num_splits is not None and splits_nothing(num_splits)
    return ca.attention(query, k, v, seqs=seqs, return_lse=return_lse, **options)
