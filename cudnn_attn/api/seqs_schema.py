"""`Padded`, `Packed` and `Paged` as the arguments of an operator."""

from typing import Any

from cudnn_attn.sequences import Packed, Padded, Paged, Seqs

SEQS = (
    "Tensor? starts_q, Tensor? lens_q, Tensor? starts_kv, Tensor? lens_kv, Tensor? kv_batch_index,"
    " SymInt? max_len_q, SymInt? max_len_kv, str seqs"
)


def flatten_seqs(seqs: Seqs | None) -> tuple[Any, ...]:
    """A compiler may copy a tensor, so a side that is the other's twin goes as None."""
    if seqs is None:
        return None, None, None, None, None, None, None, "dense"
    q, kv, index, _ = sides = seqs._sides()
    kind = (
        "packed" if isinstance(seqs, Packed) else "paged" if isinstance(seqs, Paged) else "padded"
    )
    if sides.shared:
        return q.starts, q.lens, None, None, index, q.max_len, None, kind
    return q.starts, q.lens, kv.starts, kv.lens, index, q.max_len, kv.max_len, kind


def unflatten_seqs(*arguments: Any) -> Seqs | None:
    """From the arguments of `SEQS`, and a page table."""
    starts_q, lens_q, starts_kv, lens_kv, index, max_q, max_kv, kind, page_table = arguments
    # Distinct objects, so that both passes agree on whether this is self-attention.
    starts_kv, lens_kv = map(_twin, (starts_kv, lens_kv))
    if kind == "packed":
        return Packed(
            starts_q, starts_kv, used_q=lens_q, used_kv=lens_kv, max_len_q=max_q, max_len_kv=max_kv
        )
    if kind == "padded":
        return Padded(lens_q, lens_kv, starts_q=starts_q, starts_kv=starts_kv, kv_batch_index=index)
    return (
        Paged(page_table, lens_kv, cu_seqlens_q=starts_q, max_len_q=max_q)
        if kind == "paged"
        else None
    )


def _twin(x: Any) -> Any:
    return x if x is None else x.detach()
