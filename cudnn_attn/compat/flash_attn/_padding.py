"""The functions of `flash_attn.bert_padding`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

import cudnn_attn as ca

from .._arguments import invalid, renaming, tensor


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """`(b, s, ...)` less its padding, as `(hidden, indices, cu_seqlens, max_seqlen, used_seqlens)`.

    The tokens of `unused_mask` are kept too, but do not count in `used_seqlens`.
    """
    if tensor("hidden_states", hidden_states).dim() < 2:
        raise invalid("hidden_states", f"shape {tuple(hidden_states.shape)}", "shape (b, s, ...)")
    kept = used = _marks("attention_mask", attention_mask, hidden_states)
    if unused_mask is not None:
        kept = used | _marks("unused_mask", unused_mask, hidden_states)
    lengths, indices = kept.sum(-1, dtype=torch.int32), kept.flatten().nonzero()[:, 0]
    return (
        ca.padding.remove(hidden_states, _offsets(indices)),
        indices,
        pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
        int(lengths.max()) if len(lengths) else 0,
        used.sum(-1, dtype=torch.int32),
    )


@renaming(packed="hidden_states", padding_offset="indices", max_len="seqlen")
def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros in the padding."""
    return ca.padding.rebuild(hidden_states, _offsets(indices), batch, seqlen)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows at `indices`."""
    return tensor("input", input)[tensor("indices", indices, "tokens")]


def _offsets(indices: Tensor) -> Tensor:
    count = tensor("indices", indices, "tokens").shape[0]
    return indices - torch.arange(count, device=indices.device)


def _marks(name: str, mask: Tensor, like: Tensor) -> Tensor:
    if tensor(name, mask).shape != like.shape[:2] or mask.device != like.device:
        got = f"shape {tuple(mask.shape)} on {mask.device}"
        raise invalid(name, got, f"shape {tuple(like.shape[:2])} on {like.device}")
    return mask != 0
