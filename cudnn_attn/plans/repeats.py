"""Lets a call that is laid out like a plan's last one go straight to that one's launches.

A model's layers follow one another so. The plan's descriptor settles all that is not compared here.
"""

from typing import Any, NamedTuple

from torch import Tensor

from cudnn_attn.engines.args import Again
from cudnn_attn.engines.base import Pass
from cudnn_attn.engines.spec import PassKind
from cudnn_attn.runtime import settings
from cudnn_attn.runtime.torch_private import is_profiling
from cudnn_attn.sequences import Seqs, placement


class Repeat(NamedTuple):
    layout: tuple[Any, ...]
    kind: PassKind
    built: Pass
    again: Again
    may_grow: bool

    def fits(self, q: Tensor, k: Tensor, v: Tensor, seqs: Seqs | None) -> bool:
        if is_profiling() or (seqs is not None and settings.checking()):
            return False
        return self.layout == layout_of(q, k, v, seqs, self.may_grow)


def layout_of(
    q: Tensor, k: Tensor, v: Tensor, seqs: Seqs | None, may_grow: bool
) -> tuple[Any, ...]:
    """The addresses of the lengths are part of it, and those of q, k and v are not."""
    lengths = None if seqs is None else (type(seqs), placement(seqs))
    negated = q.is_neg() or k.is_neg() or v.is_neg()
    of_keys = may_grow or (k.shape, k.stride(), v.stride())
    return q.shape, q.stride(), of_keys, negated, lengths
