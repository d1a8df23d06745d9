"""The three differentiable functions."""

from typing import Any

from torch import Tensor

import cudnn_attn as ca
from cudnn_attn.runtime.launches import entry_point

from .._arguments import invalid, renaming, tensor
from .._flash_options import NAMES, VARLEN_NAMES, packed_of, splits_nothing
from ._call import DENSE, PACKED, Call, Descales, options_of


@renaming(**NAMES)
@entry_point
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is `(b, s_q, h, d)`, and k and v are `(b, s_kv, hg, d)`. A descale is fp32 `(b, hg)`."""
    splits_nothing(num_splits)  # only checked, since 1 is the default here
    scores = softmax_scale, causal, window_size, softcap
    options = options_of(scores, attention_chunk, sm_margin, pack_gqa)
    descales = q_descale, k_descale, v_descale
    return _attend(q, k, v, qv, descales, None, options, deterministic, return_attn_probs)


@renaming(**NAMES, q="qkv")
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `(b, s, 3, h, d)`, or with `num_heads_q`, `(b, s, h + 2 * hg, d)`."""
    if tensor("qkv", qkv).dim() == 4:
        heads = qkv.shape[2]
        if type(num_heads_q) is not int or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
            expected = f"a count that leaves an even number of qkv's {heads} heads"
            raise invalid("num_heads_q", repr(num_heads_q), expected)
        q, k, v = qkv.tensor_split([num_heads_q, (heads + num_heads_q) // 2], 2)
    else:
        q, k, v = tensor("qkv", qkv, "batch, tokens, 3, heads, d").unbind(2)
        if num_heads_q not in (None, q.shape[2]):
            raise invalid("num_heads_q", repr(num_heads_q), f"None, or qkv's {q.shape[2]} heads")
    scores = softmax_scale, causal, window_size, softcap
    options = options_of(scores, attention_chunk, sm_margin, None)
    descales = q_descale, k_descale, v_descale
    return _attend(q, k, v, None, descales, None, options, deterministic, return_attn_probs)


@renaming(**VARLEN_NAMES, used_q="seqused_q", used_kv="seqused_k")
@entry_point
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are `(tokens, heads, d)`. `seqused_q` and `seqused_k` count the real tokens."""
    used = {"used_q": seqused_q, "used_kv": seqused_k}
    seqs = packed_of(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **used)
    splits_nothing(num_splits)
    scores = softmax_scale, causal, window_size, softcap
    options = options_of(scores, attention_chunk, sm_margin, pack_gqa)
    descales = q_descale, k_descale, v_descale
    return _attend(q, k, v, qv, descales, seqs, options, deterministic, return_attn_probs)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: Descales,
    seqs: ca.Packed | None,
    options: dict[str, Any],
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    options |= {"seqs": seqs, "deterministic": deterministic, "return_lse": bool(return_attn_probs)}
    axes = DENSE if seqs is None else PACKED
    return Call(q, tensor("k", k, axes), tensor("v", v, axes), qv, descales, options).run(q)
