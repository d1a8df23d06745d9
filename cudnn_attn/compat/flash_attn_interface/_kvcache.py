"""`flash_attn_with_kvcache`, and the schedule that it may be given."""

from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from .._arguments import invalid, renaming, tensor
from .._flash_append import NewTokens, append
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
    rotary = rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens
    step = NewTokens(q, k, v, *rotary, cu_seqlens_q, cu_seqlens_k_new)
    scores = softmax_scale, causal, window_size, softcap
    options = options_of(scores, attention_chunk, sm_margin, pack_gqa)
    options["return_lse"] = bool(return_softmax_lse)
    options["batch_invariant"] = splits_nothing(num_splits)
    b, appends = batch_of("q", q, "cu_seqlens_q", cu_seqlens_q), step.appends
    _refuse_unused(step, cache_seqlens, number(max_seqlen_q))
    caches = tensor("k_cache", k_cache, DENSE), tensor("v_cache", v_cache, DENSE)
    for name, given in (
        ("cache_batch_idx", cache_batch_idx),
        ("cache_leftpad", cache_leftpad),  # cache_seqlens and rotary positions count that padding
        ("rotary_seqlens", rotary_seqlens),
    ):
        if given is not None:
            column(name, given, b, q.device)
    if cache_batch_idx is None and page_table is None:
        caches = k_cache[:b], v_cache[:b]
    table = None
    # Only pages go with packed tokens, so for those each batch entry of a cache is a block.
    if page_table is not None or cu_seqlens_q is not None or cu_seqlens_k_new is not None:
        table = _table(page_table, cache_batch_idx, k_cache.shape[0], b, q.device)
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
    with torch.no_grad():
        call = Call(q, *caches, qv, (q_descale, k_descale, v_descale), options, "v_cache")
        if appends:
            if not torch.compiler.is_compiling():  # a bad argument must leave the caches alone
                _check(call, q)
            in_order = causal or options["window"] != (None, None) or call.chunk > 0
            step = _widened(step, caches)
            q = append(step, caches, filled, held, in_order, call.options["scales"])
        results = _run(call, q, cache_leftpad)
    return (*results, None, None) if return_softmax_lse else results


def _refuse_unused(step: NewTokens, cache_seqlens: object, longest: int | None) -> None:
    for name in () if step.appends else ("rotary_cos", "rotary_sin", "cu_seqlens_k_new"):
        if getattr(step, name) is not None:
            raise invalid(name, "a value", "None, unless k and v are given")
    if step.appends and cache_seqlens is None:
        raise invalid("cache_seqlens", None, "the lengths after which k and v go")
    if step.cu_seqlens_q is None and longest is not None and longest < step.q.shape[1]:
        raise invalid("max_seqlen_q", longest, f"None, or at least q's {step.q.shape[1]} tokens")


def _table(
    table: Tensor | None, entries: Tensor | None, blocks: int, b: int, device: torch.device
) -> Tensor:
    """The blocks of each of `b` sequences, which are the cache's `entries` or its first."""
    if table is not None:
        table = tensor("page_table", table, "batch, pages")
        if entries is None:
            return table
        known = entries.clamp(0, len(table) - 1)  # any other entry has no pages to write to
        return table[known].where((known == entries)[:, None], -1)
    if entries is None and blocks < b:
        raise invalid("k_cache", f"a batch of {blocks}", f"at least q's {b}")
    return (torch.arange(b, device=device) if entries is None else entries)[:, None]


def _widened(step: NewTokens, caches: tuple[Tensor, Tensor]) -> NewTokens:
    """With its tensors as `append_kv` takes them."""
    for name, x, cache in zip("kv", (step.k, step.v), caches, strict=True):
        if tensor(name, x).dtype != cache.dtype:
            raise invalid(name, x.dtype, f"its cache's dtype, {cache.dtype}")
    names = "q", "k", "v", "rotary_cos", "rotary_sin"
    return step._replace(**{name: widened(getattr(step, name)) for name in names})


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
