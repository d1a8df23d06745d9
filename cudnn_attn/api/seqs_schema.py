"""`Padded`, `Packed` and `Paged` as the arguments of an operator."""

from typing import Any

from torch import Tensor

from cudnn_attn.sequences import Packed, Padded, Paged, Seqs
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

SEQS = (
    "Tensor? starts_q, Tensor? lens_q, Tensor? starts_kv, Tensor? lens_kv, Tensor? kv_batch_index,"
    " SymInt? max_len_q, SymInt? max_len_kv, str seqs"
)
SEQS_NAMES = tuple(each.split()[1] for each in SEQS.split(","))


def flatten_seqs(q: Tensor, k: Tensor, seqs: Seqs | None, order: str) -> tuple[Any, ...]:
    """A compiler may copy a tensor, so a key side that is the queries' own goes as None."""
    if seqs is None:
        return None, None, None, None, None, None, None, "dense"
    info = SeqlenInfo.of(q, k, seqs, order)
    kind = "paged" if isinstance(seqs, Paged) else "packed" if info.packed_q else "padded"
    starts, lens, longest = (
        (None, None, None) if info.shared else (info.starts_kv, info.lens_kv, info.max_len_kv)
    )
    columns = info.starts_q, info.lens_q, starts, lens, info.kv_batch_index
    return *columns, info.max_len_q, longest, kind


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
