"""Turns the arguments of `attention` into a ring's schedule, and runs it."""

import itertools
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from ..compat._arguments import invalid
from ._layout import Held, Runs, bounds_of, count, read
from ._links import Link
from ._ring import AroundRing, Ring
from ._schedule import Band, RingSide, schedule

_BAND = ("causal", "window", "align", "sink_tokens")
_FOR_BLOCKS = ("softcap", "scale", "dropout_p", "rng", "deterministic", "sm_margin", "engine")


def refused_by_ring(options: dict[str, Any], h: int) -> str | None:
    """The first argument that a ring cannot honour."""
    seqs, slopes = options["seqs"], options["alibi_slopes"]
    if isinstance(seqs, ca.Padded):
        return "seqs"
    for name in ("mask", "bias", "scales"):
        if options[name] is not None:
            return name
    per_sequence = isinstance(slopes, Tensor) and seqs is not None and slopes.numel() > h
    return "alibi_slopes" if per_sequence else None


def band_of(options: dict[str, Any]) -> Band:
    left, right = options["window"] or (None, None)
    align = options["align"]
    return Band(
        None if left is None else int(left),
        0 if options["causal"] else None if right is None else int(right),
        align.strip().lower() if isinstance(align, str) else int(align),
        0 if left is None else int(options["sink_tokens"]),
        options["alibi_slopes"] is not None,
    )


def around_ring(
    link: Link,
    held: Held,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """In "bshd", or packed. The batch becomes more heads, so that rows lie together."""
    seqs, (tokens, h, _) = options["seqs"], q.shape[-3:]
    b = 1 if (is_packed := q.dim() == 3) else len(q)
    sides = [_side(seqs, runs, keys) for keys, runs in zip((False, True), held, strict=True)]
    slopes, sinks = options["alibi_slopes"], options["sink_logits"]
    for_blocks = {name: options[name] for name in _FOR_BLOCKS}
    if slopes is not None:
        for_blocks["alibi_slopes"] = slopes.expand(b, h).flatten()
    for_blocks["is_training"] = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (q, k, v, sinks)
    )
    plan = schedule(*sides, band_of(options), link.rank)
    ring = Ring(link, plan, {name: options[name] for name in _BAND}, for_blocks)
    folded = [x if is_packed else x.transpose(0, 1).flatten(1, 2) for x in (q, k, v)]
    if sinks is not None:  # one for each row, as padding has none
        sinks = sinks.float().repeat(b)[:, None].expand(-1, tokens)
        if seqs is not None:
            sinks = sinks.where(_real_rows(sides[0], link.rank, q.device), -torch.inf)
    out, lse = AroundRing.apply(*folded, sinks, ring)
    if not is_packed:
        out, lse = out.unflatten(1, (b, h)).transpose(0, 1), lse.unflatten(0, (b, h))
    return out, lse if options["return_lse"] else None


def _side(seqs: ca.Packed | None, held: tuple[Runs, ...], keys: bool) -> RingSide:
    bounds = bounds_of(seqs, sum(map(count, held)), keys=keys)
    documents = list(itertools.starmap(range, itertools.pairwise(bounds)))
    if seqs is not None:
        is_own = keys and (seqs.cu_seqlens_kv is not None or seqs.used_kv is not None)
        name = "used_kv" if is_own else "used_q"  # an unset side copies the queries'
        for i, length in enumerate(() if (used := getattr(seqs, name)) is None else read(used)):
            if not 0 <= length <= len(documents[i]):
                raise invalid(f"seqs.{name}[{i}]", length, f"from 0 to {len(documents[i])}")
            documents[i] = documents[i][:length]
    return RingSide(tuple(documents), held)


def _real_rows(side: RingSide, rank: int, device: torch.device) -> Tensor:
    real = torch.zeros(sum(map(count, side.held)), dtype=torch.bool, device="cpu")
    for document in side.documents:
        real[document.start : document.stop] = True
    parts = [real[run.start : run.stop] for run in side.held[rank]]
    return torch.cat(parts or [real[:0]]).to(device, non_blocking=True)
