"""Padding-free batches: rows that are several documents, end to end."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import cudnn_attn as ca

from .._arguments import invalid
from . import _caches
from ._patterns import Pattern
from ._visibility import Visibility


def _runs_at(begins: Tensor) -> dict[str, Any]:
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


def add_documents(mask: Visibility, arguments: Mapping[str, Any]) -> None:
    """Cuts a mask where a layer's arguments say: at given bounds, or else at restarts."""
    if not mask.takes_documents or mask.has_documents:
        return
    b, _, s, _ = mask.shape
    if (bounds := given_bounds(arguments)) is not None:
        part(mask, at_bounds(bounds, b, s))
    elif mask.by_positions and (positions := arguments.get("position_ids")) is not None:
        part(mask, at_positions(positions, s))
    else:
        return
    mask.has_documents = True


def part(mask: Visibility, begins: Tensor | None) -> None:
    """Into documents, each with chunks of its own. Its cache then takes no more tokens."""
    if begins is None:
        return
    _caches.note_documents(mask.cache, begins)
    begins = begins.to(mask.device).expand(mask.shape[0], -1)
    if (known := mask.begins) is not None:
        begins = begins | known.to(mask.device)
    mask.begins = begins
    if (pattern := mask.pattern) is None:
        shown = mask.visible() & _same_run(begins)
        mask.become({"mask": shown}, lambda: shown)
        return
    for size, _ in pattern.chunks:
        place = torch.arange(begins.shape[1], device=begins.device)
        begins = (place - place.where(begins, 0).cummax(-1).values) % size == 0
    _cut(mask, pattern, begins)


def cut_into_runs(mask: Visibility, pattern: Pattern) -> None:
    """Those that the model's own mask function has."""
    place = torch.arange(mask.shape[2], device=mask.device)
    begins = (place == 0).expand(mask.shape[0], -1)
    for ids in pattern.groups:
        begins = begins | (ids.diff(prepend=ids[:, :1]) != 0)
    mask.begins = begins
    for size, first in pattern.chunks:
        begins = begins | ((place - first) % size == 0)
    _cut(mask, pattern, begins)


def _cut(mask: Visibility, pattern: Pattern, begins: Tensor) -> None:
    mask.become(
        pattern.band | _runs_at(begins),
        lambda: pattern.shows(begins.shape[1], begins.device) & _same_run(begins),
    )


def _same_run(begins: Tensor) -> Tensor:
    ids = begins.cumsum(-1)
    return ids[:, None, :, None] == ids[:, None, None, :]


def given_bounds(arguments: Mapping[str, Any]) -> ca.Packed | None:
    bounds = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    return None if bounds[0] is bounds[1] is None else ca.Packed(*bounds)  # type: ignore[arg-type]


def at_bounds(given: ca.Packed, b: int, s: int) -> Tensor:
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


def at_positions(positions: Tensor | None, s: int) -> Tensor | None:
    if positions is None or positions.dim() != 2 or positions.shape[1] != s:
        return None
    restarts = _caches.restarts(positions)
    has_some = torch.compiler.is_compiling() or restarts.any()
    return pad(restarts, (1, 0), value=True) if has_some else None
