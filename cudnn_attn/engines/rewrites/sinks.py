"""Remedies for the two kinds of sinks: learned logits, and the first keys beside a window."""

import math
from dataclasses import replace

import torch

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.base import Runner, Tensors
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import KEY_SIDE, Spec
from cudnn_attn.kernels.merge import join_parts
from cudnn_attn.kernels.ragged import Move, move_rows, prepare
from cudnn_attn.kernels.structs import Rows
from cudnn_attn.sequences import Sides
from cudnn_attn.sequences.spans import Extent, longest


def join_sink_logits(spec: Spec, lower: Lower) -> Runner:
    """A sink is a part with one logit and no value. A backward needs only the LSE that has it."""
    inner = lower(spec.but(sink_logits=False, lse=True))

    def run(tensors: Tensors) -> None:
        staged = _with_lse(tensors, spec.order)
        inner(staged)
        logits = tensors["sink_logits"].float()[:, None]
        join_parts(staged["out"], staged["lse"], None, logits, spec.order)
        if spec.lse:
            hide_padding(tensors, spec.order, spec.s_q)

    return inner if spec.backward else run


def hide_padding(tensors: Tensors, order: str, limit: int) -> None:
    """Puts the LSE of padding rows back to -inf, since they have no sink either."""
    lse, q, sides = tensors["lse"], tensors["q"], tensors.get("sides")
    if sides is None or (sides.q.starts is None and sides.q.lens is None):
        return
    own = Sides(sides.q, sides.q)
    extent = Extent.of(q, q, own, order)
    if not (lse.is_cuda and lse.numel()):
        real = extent.spans(own, (limit, limit), q.device)[0].locate(extent.rows, extent.packed_q)[
            2
        ]
        lse.masked_fill_(~real if extent.packed_q else ~real[:, None], -math.inf)
        return
    with torch.cuda.device(q.device):
        spans = prepare(
            own,
            [],
            band=Band(),
            extent=extent,
            declared=extent.count,
            limits=(limit, limit),
            device=q.device,
        )
        rows = Rows(lse, layouts.lse_axes(order))
        move_rows([Move(rows, spans.table.begin_q, spans.table.end_q)], extent.count)


def can_split(spec: Spec) -> bool:
    """A bias or a mask has no tiles to spare, and a dropout mask follows its graph."""
    return bool(spec.band.sinks) and not (spec.bias or spec.mask or spec.dropout)


def split_off_sink_tokens(spec: Spec, lower: Lower) -> Runner:
    """One launch for the window, and one for the sinks that lie to the left of it."""
    band, axis = spec.band, layouts.token_axis(spec.order)
    assert band.low is not None
    count, left = band.sinks, Band(high=band.low - 1, origin=band.origin)
    if spec.ragged:  # with the keys cut short, the lengths no longer tell where the diagonal is
        few = spec.viewed(
            s_kv=round_up(count, max(spec.page_size, 128)),
            band=replace(left, floating=True),
            shifts=True,
        )
    else:
        few = spec.viewed(s_kv=count, band=left.within(spec.s_q, count)).copied("dk", "dv")
    window = lower(spec.but(band=replace(band, sinks=0), lse=True))
    sinks = lower(few.but(lse=True))
    summed = spec.results if spec.backward else ("out", "lse")

    def run(tensors: Tensors) -> None:
        tensors = _with_lse(tensors, spec.order)
        window(tensors)
        if spec.ragged:
            part = tensors | _cut_short(spec, tensors)
        else:
            names = tensors.keys() & KEY_SIDE
            part = tensors | {name: tensors[name].narrow(axis, 0, count) for name in names}
        own = {name: part[name].new_empty(part[name].shape) for name in summed}
        sinks(part | own)
        if not spec.backward:
            return join_parts(tensors["out"], tensors["lse"], own["out"], own["lse"], spec.order)
        for name in summed:
            part[name].add_(own[name])

    return run


def _cut_short(spec: Spec, tensors: Tensors) -> Tensors:
    """Sides with only the sinks for keys, and the offset that each sequence's diagonal had."""
    sides, q = tensors["sides"], tensors["q"]
    shifts = torch.zeros(spec.b, dtype=torch.int32, device=q.device)
    if spec.band.floating:
        extent = Extent.of(q, tensors["k"], sides, spec.order)
        queries, keys = extent.spans(sides, (spec.s_q, spec.s_kv), q.device)
        shifts[: extent.count] = keys.lens - queries.lens
    few = sides.kv._replace(max_len=longest(sides.kv, spec.band.sinks))
    return {"sides": sides._replace(kv=few), "shifts": shifts}


def _with_lse(tensors: Tensors, order: str) -> Tensors:
    if "lse" in tensors:
        return tensors
    q = tensors["q"]
    return tensors | {"lse": q.new_empty(layouts.lse_shape(order, q.shape), dtype=torch.float32)}
