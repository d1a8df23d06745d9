"""`flash_attn_with_kvcache`, and the schedule that it may be given."""

from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from .._arguments import invalid, renaming, tensor
from .._flash_append import append
from .._flash_options import cache_lengths, column, in_pages, number, splits_nothing
from ._call import DENSE, Call, batch_of, options_of, widened

_of_cache = renaming(k="k_cache", v="v_cache", block_table="page_table")
_in_pages, _check, _run = _of_cache(in_pages), _of_cache(Call.check), _of_cache(Call.run)


@renaming(
    scale="softmax_scale",
    window="window_size",
    lens_kv="cache_seqlens",
    starts_kv="cache_leftpad",
    kv_batch_index="cache_batch_idx",
    max_len_q="max_seqlen_q",
)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, in place, and attends. No gradient flows.

    The caches are `(b, room, hg, d)`, or `(pages, page size, hg, d)`. q is `(b, s_q, h, d)`, or
    packed by `cu_seqlens_q`, and k and v likewise by `cu_seqlens_k_new`.
    """
    given: dict[str, Any] = {  # PyTorch 2.11 cannot compile `locals()`
        "q": q, "k": k, "v": v, "k_cache": k_cache, "page_table": page_table,
        "cache_seqlens": cache_seqlens, "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad, "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k_new": cu_seqlens_k_new, "max_seqlen_q": max_seqlen_q,
        "rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "rotary_seqlens": rotary_seqlens,
        "rotary_interleaved": rotary_interleaved,
    }  # fmt: skip
    scores = softmax_scale, causal, window_size, softcap
    options = options_of(scores, attention_chunk, sm_margin, pack_gqa)
    options["return_lse"] = bool(return_softmax_lse)
    options["batch_invariant"] = splits_nothing(num_splits)
    b, appends = batch_of("q", q, "cu_seqlens_q", cu_seqlens_q), k is not None or v is not None
    _refuse_unused(given, appends)
    caches = tensor("k_cache", k_cache, DENSE), tensor("v_cache", v_cache, DENSE)
    if cache_batch_idx is not None:
        column("cache_batch_idx", cache_batch_idx, b, q.device)
    elif page_table is None:
        caches = k_cache[:b], v_cache[:b]
    table = _table(given, b)
    if table is not None:
        k_pages, v_pages, table = _in_pages(*caches, table)
        caches = k_pages, v_pages
    room = caches[0].shape[1] * (1 if table is None else table.shape[1])
    count = batch_of("k", tensor("k", k), "cu_seqlens_k_new", cu_seqlens_k_new) if appends else b
    if count != b:
        raise invalid("k", f"{count} sequences", f"q's {b}")
    each = k.shape[1] if k is not None and cu_seqlens_k_new is None else 0
    held = cache_lengths(cache_seqlens, b, q.device, room - each)
    ends = held + each if each else held
    ends = ends if cu_seqlens_k_new is None else ends + cu_seqlens_k_new.diff()

    filled: ca.Padded | ca.Paged
    if table is not None:
        filled = ca.Paged(table, ends, cu_seqlens_q=cu_seqlens_k_new)
        longest = None if cu_seqlens_q is None else number(max_seqlen_q)
        options["seqs"] = ca.Paged(table, ends, cu_seqlens_q=cu_seqlens_q, max_len_q=longest)
    else:
        options["seqs"] = filled = ca.Padded(None, ends, kv_batch_index=cache_batch_idx)
    if cache_leftpad is not None:  # cache_seqlens and rotary positions both count that padding
        lens = ends - column("cache_leftpad", cache_leftpad, b, q.device)
        options["seqs"] = ca.Padded(
            None, lens, starts_kv=cache_leftpad, kv_batch_index=cache_batch_idx
        )
    with torch.no_grad():
        call = Call(q, *caches, qv, (q_descale, k_descale, v_descale), options, "v_cache")
        if appends:
            if not torch.compiler.is_compiling():  # a bad argument must leave the caches alone
                _check(call, q)
            in_order = causal or options["window"] != (None, None)
            given |= _new_tokens(given, caches)
            q = append(given, caches, filled, held, in_order, call.options["scales"])
        results = _run(call, q)
    return (*results, None, None) if return_softmax_lse else results


def _refuse_unused(given: dict[str, Any], appends: bool) -> None:
    turns = given["rotary_cos"] is not None or given["rotary_sin"] is not None
    for name in () if appends else ("rotary_cos", "rotary_sin", "cu_seqlens_k_new"):
        if given[name] is not None:
            raise invalid(name, "a value", "None, unless k and v are given")
    if given["rotary_seqlens"] is not None and not turns:
        raise invalid("rotary_seqlens", "a value", "None, unless rotary_cos is given")
    if appends and given["cache_seqlens"] is None:
        raise invalid("cache_seqlens", None, "the lengths after which k and v go")
    longest, q = number(given["max_seqlen_q"]), given["q"]
    if given["cu_seqlens_q"] is None and longest is not None and longest < q.shape[1]:
        raise invalid("max_seqlen_q", longest, f"None, or at least q's {q.shape[1]} tokens")


def _table(given: dict[str, Any], b: int) -> Tensor | None:
    """Only pages go with packed tokens, so for those each batch entry of a cache is a block."""
    table, entries = given["page_table"], given["cache_batch_idx"]
    if table is None and given["cu_seqlens_q"] is None and given["cu_seqlens_k_new"] is None:
        return None
    if given["cache_leftpad"] is not None:
        raise invalid("cache_leftpad", "a value", "None, with a page_table or packed tokens")
    if table is not None:
        table = tensor("page_table", table, "batch, pages")
        if entries is None:
            return table
        known = entries.clamp(0, len(table) - 1)  # any other entry has no pages to write to
        return table[known].where((known == entries)[:, None], -1)
    if entries is None and len(given["k_cache"]) < b:
        raise invalid("k_cache", f"a batch of {len(given['k_cache'])}", f"at least q's {b}")
    return (torch.arange(b, device=given["q"].device) if entries is None else entries)[:, None]


def _new_tokens(given: dict[str, Any], caches: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    """q, k and v, as `append_kv` takes them."""
    for name, cache in zip("kv", caches, strict=True):
        if tensor(name, given[name]).dtype != cache.dtype:
            raise invalid(name, given[name].dtype, f"its cache's dtype, {cache.dtype}")
    return {name: widened(given[name]) for name in "qkv"}


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor. A schedule changes no result, and each call here makes its own."""
    return tensor("cache_seqlens", cache_seqlens).new_empty(0, dtype=torch.int32)
