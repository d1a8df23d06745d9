"""The write into a cache that both versions of `flash_attn_with_kvcache` start with."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import cudnn_attn as ca

from ._arguments import renaming
from ._flash_options import column

_append_kv = renaming(cu_seqlens_q="cu_seqlens_k_new")(ca.append_kv)


class Tokens(NamedTuple):
    """Where the tokens of a dense or a packed tensor belong, in shapes that broadcast to them."""

    sequence: Tensor
    place: Tensor

    @staticmethod
    def of(x: Tensor, cu_seqlens: Tensor | None) -> "Tokens":
        place = torch.arange(x.shape[-3], device=x.device)
        if cu_seqlens is None:
            return Tokens(torch.arange(len(x), device=x.device)[:, None], place)
        sequence = torch.searchsorted(cu_seqlens[1:-1].long(), place, right=True)
        return Tokens(sequence, (place - cu_seqlens[sequence]).clamp(min=0))


def append(
    given: dict[str, Any],
    caches: tuple[Tensor, Tensor],
    filled: ca.Padded | ca.Paged,
    held: Tensor,
    in_order: bool,
    scales: ca.Scales | None = None,
) -> Tensor:
    """Returns the queries, after RoPE. Unless they are `in_order`, all take the first new position.

    `given` has the caller's arguments by name. `held` has the caches' lengths before the write,
    and `filled` those after it.
    """
    q: Tensor = given["q"]
    k, starts = given["k"], given.get("rotary_seqlens")
    bounds = given.get("cu_seqlens_q"), given.get("cu_seqlens_k_new")
    fused: dict[str, Any] = {}
    if given["rotary_cos"] is not None or given["rotary_sin"] is not None:
        angles = {name: given[name] for name in ("rotary_cos", "rotary_sin", "rotary_interleaved")}
        if starts is None:
            fused, starts = angles, held
        else:
            starts = column("rotary_seqlens", starts, len(held), q.device)
            of_k = Tokens.of(k, bounds[1])
            k = ca.rotate(k, starts[of_k.sequence] + of_k.place, **angles)
        alike = bounds[0] is bounds[1] and q.shape[:-2] == k.shape[:-2]
        if fused and alike and (in_order or (q.dim() == 4 and q.shape[1] == 1)):
            fused = angles | {"q": q}
        else:
            of_q = Tokens.of(q, bounds[0])
            q = ca.rotate(q, starts[of_q.sequence] + of_q.place * in_order, **angles)
    rotated = _append_kv(*caches, k, given["v"], filled, scales=scales, **fused)
    return q if rotated is None else rotated
