"""Padding-free batches: rows that are several documents, end to end."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

import cudnn_attn as ca

from .._arguments import invalid
from ._visibility import Visibility


def packed_at(begins: Tensor) -> ca.Packed | None:
    """`begins`, `(b, s)`, marks the first token of each document, and so of each row."""
    bounds = pad(begins.flatten().nonzero()[:, 0], (0, 1), value=begins.numel())
    return ca.Packed(bounds) if len(bounds) > len(begins) + 1 else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def add_documents(mask: Visibility, given: ca.Packed | None, positions: Tensor | None) -> None:
    """Cuts a mask where only its layers are told to: at given bounds, or else at restarts.

    transformers itself looks at positions only when there is no cache, yet makes one by default.
    """
    b, _, s, _ = mask.shape
    begins = _at_bounds(given, b, s) if given is not None else _at_positions(positions, s)
    mask.has_documents = True
    if begins is None:
        return
    begins = begins.to(mask.device).expand(b, -1).contiguous()
    if (known := mask.options["seqs"]) is not None:
        begins.view(-1)[known.cu_seqlens_q[:-1]] = True

    def same_document() -> Tensor:
        ids = begins.cumsum(-1)
        return ids[:, None, :, None] == ids[:, None, None, :]

    mask.narrow_to(mask.options | {"seqs": packed_at(begins)}, same_document)


def _at_bounds(given: ca.Packed, b: int, s: int) -> Tensor:
    bounds, keys = given.cu_seqlens_q, given.cu_seqlens_kv
    values = bounds.tolist()
    if keys is not None and keys is not bounds and keys.tolist() != values:
        raise invalid("cu_seq_lens_k", "others", "the bounds of cu_seq_lens_q, in self-attention")
    if values != sorted(values) or not 0 <= values[0] <= values[-1] <= b * s:
        raise invalid("cu_seq_lens_q", values, f"ascending bounds from 0 to {b * s}")
    for first, end in itertools.pairwise(values):
        if first < end and first // s != (end - 1) // s:
            expected = f"documents that each lie in one row of {s} tokens"
            raise invalid("cu_seq_lens_q", f"one from {first} to {end}", expected)
    begins = torch.zeros(b * s + 1, dtype=torch.bool, device=bounds.device)
    begins[bounds] = begins[::s] = True
    return begins[:-1].view(b, s)


def _at_positions(positions: Tensor | None, s: int) -> Tensor | None:
    if positions is None or positions.dim() != 2 or positions.shape[1] != s:
        return None
    earlier, later = positions[:, :-1], positions[:, 1:]
    restarts = (later < earlier) | (later == 0)
    return pad(restarts, (1, 0), value=True) if restarts.any() else None
