"""The write into a cache that both versions of `flash_attn_with_kvcache` start with."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import cudnn_attn as ca

from ._arguments import renaming

_append_kv = renaming(cu_seqlens_q="cu_seqlens_k_new")(ca.append_kv)


def sequences_of(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The sequence of each token of a dense or a packed tensor, in a shape that broadcasts."""
    if cu_seqlens is None:
        return torch.arange(len(x), device=x.device)[:, None]
    token = torch.arange(len(x), device=x.device)
    return torch.searchsorted(cu_seqlens[1:-1].long(), token, right=True)


def _positions(x: Tensor, cu_seqlens: Tensor | None, starts: Tensor, in_order: bool) -> Tensor:
    """A token that is in no sequence gets 0."""
    place = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return starts[:, None] + place * in_order
    sequence = sequences_of(x, cu_seqlens)
    is_real = (place >= cu_seqlens[0]) & (place < cu_seqlens[-1])
    return (starts[sequence] + (place - cu_seqlens[sequence]) * in_order).where(is_real, 0)


class NewTokens(NamedTuple):
    """A call's new tokens and how they turn, under the caller's names and not yet checked."""

    q: Tensor
    k: Any
    v: Any
    rotary_cos: Any
    rotary_sin: Any
    rotary_interleaved: bool
    rotary_seqlens: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None

    @property
    def appends(self) -> bool:
        return self.k is not None or self.v is not None

    @property
    def turns(self) -> bool:
        return self.rotary_cos is not None or self.rotary_sin is not None


def append(
    step: NewTokens,
    caches: tuple[Tensor, Tensor],
    filled: ca.Padded | ca.Paged,
    held: Tensor,
    in_order: bool,
    scales: ca.Scales | None = None,
) -> Tensor:
    """Returns the queries, after RoPE. Unless they are `in_order`, all take the first new position.

    `held` has the caches' lengths before the write, and `filled` those after it.
    """
    q, k, v, cos, sin, interleaved, starts, *bounds = step
    fused: dict[str, Any] = {}
    if step.turns:
        angles = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
        if starts is None:
            fused, starts = angles, held
        else:
            k = ca.rotate(k, _positions(k, bounds[1], starts, True), **angles)
        alike = bounds[0] is bounds[1] and q.shape[:-2] == k.shape[:-2]
        if fused and alike and (in_order or (q.dim() == 4 and q.shape[1] == 1)):
            fused = angles | {"q": q}
        else:
            q = ca.rotate(q, _positions(q, bounds[0], starts, in_order), **angles)
    rotated = _append_kv(*caches, k, v, filled, scales=scales, **fused)
    return q if rotated is None else rotated
