"""Padding-free batches: rows that are several documents, end to end."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import cudnn_attn as ca

from .._arguments import invalid
from ._visibility import Visibility


def documents_at(begins: Tensor) -> dict[str, Any]:
    """Arguments of `attention`. `begins`, `(b, s)`, marks the first token of each document."""
    if not torch.compiler.is_compiling():
        bounds = pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0]
        return {"seqs": ca.Packed(bounds) if len(bounds) > len(begins) + 1 else None}
    # A graph cannot count the documents, but a mask has one size for any number of them.
    s = begins.shape[1]
    place = torch.arange(s, dtype=torch.int32, device=begins.device)
    starts = place.where(begins, 0).cummax(-1).values
    ends = pad(place.where(begins, s)[:, 1:], (0, 1), value=s).flip(-1).cummin(-1).values.flip(-1)
    rows = torch.stack([ends, starts], -1)[:, None]
    return {"mask": ca.masks.from_flashmask(rows, causal=False)}


def add_documents(mask: Visibility, given: ca.Packed | None, positions: Tensor | None) -> None:
    """Cuts a mask where only its layers are told to: at given bounds, or else at restarts.

    transformers itself looks at positions only when there is no cache, yet makes one by default.
    """
    b, _, s, _ = mask.shape
    begins = _at_bounds(given, b, s) if given is not None else _at_positions(positions, s)
    mask.has_documents = True
    if begins is None:
        return
    begins = begins.to(mask.device).expand(b, -1)
    if (known := mask.begins) is not None:
        begins = begins | known.to(mask.device)

    def same_document() -> Tensor:
        ids = begins.cumsum(-1)
        return ids[:, None, :, None] == ids[:, None, None, :]

    mask.narrow_to(mask.options | documents_at(begins), same_document)


def _at_bounds(given: ca.Packed, b: int, s: int) -> Tensor:
    bounds = _checked(given.cu_seqlens_q, given.cu_seqlens_kv, b, s)
    begins = torch.zeros(b * s + 1, dtype=torch.bool, device=bounds.device)
    begins[bounds] = begins[::s] = True
    return begins[:-1].view(b, s)


@torch.library.custom_op("cudnn_attn::checked_documents", mutates_args=())
def _checked(bounds: Tensor, keys: Tensor | None, b: int, s: int) -> Tensor:
    """An operator, so that compiled code makes these checks too."""
    values = bounds.tolist()
    if keys is not None and keys is not bounds and keys.tolist() != values:
        raise invalid("cu_seq_lens_k", "others", "the bounds of cu_seq_lens_q, in self-attention")
    if values != sorted(values) or not 0 <= values[0] <= values[-1] <= b * s:
        raise invalid("cu_seq_lens_q", values, f"ascending bounds from 0 to {b * s}")
    for first, end in itertools.pairwise(values):
        if first < end and first // s != (end - 1) // s:
            expected = f"documents that each lie in one row of {s} tokens"
            raise invalid("cu_seq_lens_q", f"one from {first} to {end}", expected)
    return bounds.clone()


_checked.register_fake(lambda bounds, *_: torch.empty_like(bounds))


def _at_positions(positions: Tensor | None, s: int) -> Tensor | None:
    if positions is None or positions.dim() != 2 or positions.shape[1] != s:
        return None
    earlier, later = positions[:, :-1], positions[:, 1:]
    restarts = (later < earlier) | (later == 0)
    has_some = torch.compiler.is_compiling() or restarts.any()
    return pad(restarts, (1, 0), value=True) if has_some else None
