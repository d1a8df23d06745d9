"""`flash_attn_with_kvcache`."""

from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from .._arguments import invalid, renaming, tensor
from .._flash_append import NewTokens, append
from .._flash_options import NAMES, cache_lengths, column, in_pages, score_options, splits_nothing

_AXES = "batch, tokens, heads, d"
_of_cache = renaming(k="k_cache", v="v_cache")


@renaming(
    **NAMES, lens_kv="cache_seqlens", starts_kv="cache_leftpad", kv_batch_index="cache_batch_idx"
)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, in place, and attends. No gradient flows.

    q is `(b, s_q, h, d)`. The caches are `(b, room, hg, d)`, or `(blocks, block size, hg, d)`.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = bool(return_softmax_lse)
    options["batch_invariant"] = splits_nothing(num_splits)
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        tensor(name, x, _AXES)
    step = NewTokens(q, k, v, rotary_cos, rotary_sin, rotary_interleaved)
    appends = step.appends
    if step.turns and not appends:
        raise invalid("rotary_cos", "a tensor", "None, unless k and v are given")
    if appends and cache_seqlens is None:
        raise invalid("cache_seqlens", None, "the lengths after which k and v go")
    added = tensor("k", k, _AXES).shape[1] if appends else 0
    if block_table is not None:
        for name, value in (("batch_idx", cache_batch_idx), ("leftpad", cache_leftpad)):
            if value is not None:
                raise invalid(f"cache_{name}", "a tensor", "None, since there is a block_table")
        k_cache, v_cache, block_table = _in_pages(k_cache, v_cache, block_table)
    elif cache_batch_idx is None:
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]
    room = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    held = cache_lengths(cache_seqlens, len(q), q.device, room - added)
    ends = held + added if added else held
    filled: ca.Padded | ca.Paged = ca.Padded(None, ends, kv_batch_index=cache_batch_idx)
    seqs = filled = filled if block_table is None else ca.Paged(block_table, ends)
    if cache_leftpad is not None:  # cache_seqlens and rotary positions both count that padding
        lens = ends - column("cache_leftpad", cache_leftpad, len(q), q.device)
        seqs = ca.Padded(None, lens, starts_kv=cache_leftpad, kv_batch_index=cache_batch_idx)
    with torch.no_grad():
        if appends:
            if not torch.compiler.is_compiling():  # a bad argument must leave the caches alone
                _describe(q, k_cache, v_cache, seqs=seqs, **options)
            in_order = causal or options["window"] != (None, None)
            q = append(step, (k_cache, v_cache), filled, held, in_order)
        return _attention(q, k_cache, v_cache, seqs=seqs, **options)


_attention, _describe = _of_cache(ca.attention), _of_cache(ca.describe)
_in_pages = _of_cache(in_pages)
