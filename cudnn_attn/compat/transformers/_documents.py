"""Padding-free batches: rows that are several documents, end to end."""

import torch
from torch import Tensor
from torch.nn.functional import pad

import cudnn_attn as ca

from .._arguments import invalid
from ._visibility import Visibility


def packed_at(restarts: Tensor) -> ca.Packed | None:
    """`restarts`, `(b, s - 1)`, marks the tokens after each row's first that begin a document."""
    begins = pad(restarts, (1, 0), value=True).flatten()
    bounds = pad(begins.nonzero()[:, 0], (0, 1), value=len(begins))
    return ca.Packed(bounds) if len(bounds) > len(restarts) + 1 else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def add_documents(mask: Visibility, given: ca.Packed | None, positions: Tensor | None) -> None:
    """Cuts a mask where only its layers are told to: at given bounds, or else at restarts.

    transformers itself looks at positions only when there is no cache, yet makes one by default.
    """
    (b, _, s, _), known = mask.shape, mask.options["seqs"]
    begins = torch.zeros(b * s + 1, dtype=torch.bool, device=mask.device)
    restarts = begins[:-1].view(b, s)[:, 1:]
    if given is not None:
        bounds, keys = given.cu_seqlens_q, given.cu_seqlens_kv
        if keys is not None and not torch.equal(bounds, keys):
            raise invalid(
                "cu_seq_lens_k", "others", "the bounds of cu_seq_lens_q, in self-attention"
            )
        values = bounds.tolist()
        if values != sorted(values) or not 0 <= values[0] <= values[-1] <= b * s:
            raise invalid("cu_seq_lens_q", values, f"ascending bounds from 0 to {b * s}")
        begins[bounds.to(mask.device)] = True
    elif positions is not None and positions.dim() == 2 and positions.shape[1] == s:
        restarts |= (positions.diff() < 0) | (positions[:, 1:] == 0)
    if known is not None:
        begins[known.cu_seqlens_q] = True

    def same_document() -> Tensor:
        ids = pad(restarts, (1, 0)).cumsum(-1)
        return ids[:, None, :, None] == ids[:, None, None, :]

    mask.narrow_to(mask.options | {"seqs": packed_at(restarts)}, same_document)
    mask.has_documents = True
