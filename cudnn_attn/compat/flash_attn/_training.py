"""The six differentiable functions."""

from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca
from cudnn_attn.runtime.launches import entry_point, stop_recording

from .._arguments import renaming, tensor
from .._flash_options import NAMES, VARLEN_NAMES, in_pages, number, packed_of, score_options
from ._weights import engine_for, signed_weights


@renaming(**NAMES)
@entry_point
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is `(b, s_q, h, d)`, and k and v are `(b, s_kv, hg, d)`."""
    scores = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, None, scores, dropout_p, deterministic, return_attn_probs)


@renaming(**NAMES, q="qkv")
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `(b, s, 3, h, d)`."""
    q, k, v = tensor("qkv", qkv, "batch, tokens, 3, heads, d").unbind(-3)
    scores = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, None, scores, dropout_p, deterministic, return_attn_probs)


@renaming(**NAMES, k="kv")
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is `(b, s_q, h, d)`, and kv is `(b, s_kv, 2, hg, d)`."""
    k, v = tensor("kv", kv, "batch, tokens, 2, heads, d").unbind(-3)
    scores = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, None, scores, dropout_p, deterministic, return_attn_probs)


@renaming(**VARLEN_NAMES)
@entry_point
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q is `(tokens, h, d)`. k and v are likewise, or `(blocks, block size, hg, d)`."""
    packed = packed_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    seqs: ca.Packed | ca.Paged = packed
    if block_table is not None:
        k, v, table = in_pages(k, v, block_table)
        lens = cu_seqlens_k.diff()
        seqs = ca.Paged(table, lens, cu_seqlens_q=cu_seqlens_q, max_len_q=packed.max_len_q)
    scores = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, seqs, scores, dropout_p, deterministic, return_attn_probs)


@renaming(**NAMES, q="qkv", cu_seqlens_q="cu_seqlens", max_len_q="max_seqlen")
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `(tokens, 3, h, d)`."""
    q, k, v = tensor("qkv", qkv, "tokens, 3, heads, d").unbind(-3)
    seqs = ca.Packed(cu_seqlens, max_len_q=number(max_seqlen))
    scores = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, seqs, scores, dropout_p, deterministic, return_attn_probs)


@renaming(**VARLEN_NAMES, k="kv")
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is `(tokens, h, d)`, and kv is `(tokens, 2, hg, d)`."""
    k, v = tensor("kv", kv, "tokens, 2, heads, d").unbind(-3)
    seqs = packed_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    scores = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, seqs, scores, dropout_p, deterministic, return_attn_probs)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqs: ca.Packed | ca.Paged | None,
    scores: dict[str, Any],
    dropout_p: float,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    options: dict[str, Any] = scores | {"dropout_p": dropout_p, "deterministic": deterministic}
    if not return_attn_probs:
        return ca.attention(q, k, v, seqs=seqs, **options)
    if not dropout_p or isinstance(seqs, ca.Paged):
        return *ca.attention(q, k, v, seqs=seqs, return_lse=True, **options), q.new_empty((0,))
    stop_recording()
    rng = torch.randint(2**62, (2,), device=tensor("q", q).device)
    options |= {"rng": rng, "engine": engine_for(q)}
    results = ca.attention(q, k, v, seqs=seqs, return_lse=True, **options)
    return *results, signed_weights(q, k, seqs, options)
