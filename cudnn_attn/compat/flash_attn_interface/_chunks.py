"""`attention_chunk` and `cache_leftpad`, as other lengths and tables over the same tensors.

A query at position `p` of its sequence's keys sees only chunk `p // chunk`. So each chunk of each
sequence becomes a sequence of its own. Its queries and its keys end at the same position, which
keeps the diagonal in place.
"""

from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.kernels.ranges import check_lengths, checked_indices
from cudnn_attn.runtime.launches import stop_recording
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

from ._pages import from_key


def attention(
    q: Tensor, k: Tensor, v: Tensor, chunk: int, pads: Tensor | None, options: dict[str, Any]
) -> Any:
    """`ca.attention` in chunks, unless `chunk` is 0. A cache's lengths count its left `pads`."""
    if not chunk and pads is None:
        return ca.attention(q, k, v, **options)
    stop_recording()
    if not torch.compiler.is_compiling():  # an error must describe the caller's own tensors
        ca.describe(q, k, v, **options)
    seqs = options["seqs"]
    info = SeqlenInfo.of(q, k, seqs, "thd" if q.dim() == 3 else "bshd")
    if not (info.b and info.rows and info.keys):
        return ca.attention(q, k, v, **options)
    if isinstance(seqs, ca.Padded) and not chunk:
        lens, entries = _past(pads, seqs.lens_kv), seqs.kv_batch_index
        seqs = ca.Padded(None, lens, starts_kv=pads, kv_batch_index=entries)
    elif isinstance(seqs, ca.Padded | ca.Paged):
        k, v, seqs = _of_cache(k, v, info, chunk, pads)
    else:
        k, v, seqs = k.flatten(0, -3), v.flatten(0, -3), _of_tokens(info, chunk)
    options = options | {"seqs": seqs}
    if info.packed_q or not chunk:
        return ca.attention(q, k, v, **options)
    results, sizes = ca.attention(q.flatten(0, 1), k, v, **options), q.shape[:2]
    if not options["return_lse"]:
        return results.unflatten(0, sizes)
    out, lse = results
    return out.unflatten(0, sizes), lse.unflatten(1, sizes).transpose(0, 1).contiguous()


def _of_tokens(info: SeqlenInfo, chunk: int) -> ca.Packed:
    bounds_q, rows = _as_packed(info.starts_q, info.rows, info)
    bounds_kv, keys = _as_packed(info.starts_kv, info.keys, info)
    lens_q = bounds_q.diff() if info.lens_q is None else info.lens_q
    lens_kv = _checked_keys(bounds_q, info.lens_q, rows, bounds_kv, info.lens_kv, keys, True)
    chunk = min(chunk, info.keys)
    _, of_q, of_kv = _cut(bounds_q, lens_q, rows, bounds_kv, lens_kv, chunk)
    used_q = None if info.lens_q is None else _lengths(of_q)
    queries: dict[str, Any] = {"used_q": used_q, "max_len_q": min(chunk, info.longest_q)}
    if info.shared and info.rows == info.keys:
        return ca.Packed(of_q[0], **queries)
    longest = min(chunk, info.longest_kv)
    return ca.Packed(of_q[0], of_kv[0], used_kv=_lengths(of_kv), max_len_kv=longest, **queries)


def _of_cache(
    k: Tensor, v: Tensor, info: SeqlenInfo, chunk: int, pads: Tensor | None
) -> tuple[Tensor, Tensor, ca.Paged]:
    """A batch entry of a cache with no pages counts as one."""
    each, table = torch.arange(info.b, device=info.device), info.page_table
    if table is None:
        entries = each if info.kv_batch_index is None else info.kv_batch_index
        table = checked_indices(entries, info.batch_kv, Fault.KV_BATCH_INDEX)[:, None]
    bounds, rows = _as_packed(info.starts_q, info.rows, info)
    lens = _checked_keys(bounds, None, rows, pads, _past(pads, info.lens_kv), info.keys, False)
    if not chunk:
        assert pads is not None
        k, v, table = from_key(k, v, table, each, pads, 1, info.keys)
        return k, v, ca.Paged(table, lens, cu_seqlens_q=info.starts_q, max_len_q=info.max_len_q)
    chunk = min(chunk, info.keys)
    sequence, of_q, of_kv = _cut(bounds, bounds.diff(), rows, pads, lens, chunk)
    multiple = chunk if pads is None else 1
    k, v, table = from_key(k, v, table, sequence, of_kv[0, :-1], multiple, chunk)
    longest = min(chunk, info.longest_q)
    return k, v, ca.Paged(table, _lengths(of_kv), cu_seqlens_q=of_q[0], max_len_q=longest)


def _cut(
    bounds_q: Tensor,
    lens_q: Tensor,
    rows: int,
    starts_kv: Tensor | None,
    lens_kv: Tensor,
    chunk: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each of `n` chunks' sequence, and the starts and ends of its queries and keys, `(2, n + 1)`.

    `n` follows from the sizes alone, so nothing is read back: a run of queries meets at most 2 more
    chunks than it fills. The spare ones are empty, like the last, which marks the batch's end.
    """
    b, device = lens_q.shape[0], lens_q.device
    firsts = bounds_q[:-1] // chunk + torch.arange(0, 2 * b, 2, device=device)
    number = torch.arange(rows // chunk + 2 * b + 1, device=device)
    sequence = (torch.searchsorted(firsts, number, right=True) - 1).clamp(min=0)
    shift = lens_kv - lens_q
    first_key = ((shift // chunk - firsts)[sequence] + number) * chunk
    edges = torch.stack([first_key, first_key + chunk])
    of_q = (edges - shift[sequence]).clamp(min=0).minimum(lens_q[sequence]) + bounds_q[sequence]
    of_kv = edges.clamp(min=0).minimum(lens_kv[sequence])
    return sequence[:-1], of_q, of_kv if starts_kv is None else of_kv + starts_kv[sequence]


def _lengths(edges: Tensor) -> Tensor:
    return edges[1, :-1] - edges[0, :-1]


def _past(pads: Tensor | None, ends: Tensor | None) -> Tensor:
    assert ends is not None
    return ends if pads is None else ends - pads


def _as_packed(bounds: Tensor | None, size: int, info: SeqlenInfo) -> tuple[Tensor, int]:
    """One side's `cu_seqlens`, and its tokens. With no `bounds`, each sequence has `size`."""
    if bounds is not None:
        return bounds, size
    return torch.arange(info.b + 1, device=info.device) * size, info.b * size


@torch.library.custom_op("cudnn_attn::checked_keys", mutates_args=())
def _checked_keys(
    bounds_q: Tensor,
    lens_q: Tensor | None,
    rows: int,
    starts_kv: Tensor | None,
    lens_kv: Tensor | None,
    keys: int,
    packed_kv: bool,
) -> Tensor:
    """The keys' lengths. It reports the caller's bad values, which a rewrite would hide."""
    sizes = len(bounds_q) - 1, rows, keys, 1, True, packed_kv, bounds_q.device
    check_lengths(SeqlenInfo(*sizes, bounds_q, lens_q, None, starts_kv, lens_kv))
    lens = bounds_q.new_empty(sizes[0], dtype=torch.int64)
    return lens.copy_(starts_kv.diff() if lens_kv is None else lens_kv)  # type: ignore[union-attr]


_checked_keys.register_fake(lambda x, *_: x.new_empty(x.shape[0] - 1, dtype=torch.int64))
