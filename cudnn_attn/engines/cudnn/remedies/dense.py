"""Remedies that move the diagonal of a batch whose sequences all have the same length."""

import math

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.base import Runner, Tensors
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import KEY_SIDE, QUERY_SIDE, Spec


def has_idle_rows(spec: Spec) -> bool:
    return spec.band.live(spec.s_q, spec.s_kv) != (range(spec.s_q), range(spec.s_kv))


def trim(spec: Spec, lower: Lower) -> Runner:
    """Leaves out the queries that see no key, and the keys that no query sees."""
    rows, keys = spec.band.live(spec.s_q, spec.s_kv)
    inner = lower(_part(spec, rows, keys))
    axis = layouts.token_axis(spec.order)

    def run(tensors: Tensors) -> None:
        for name in spec.results:
            result, live = tensors[name], rows if name in QUERY_SIDE else keys
            result.narrow(axis, 0, live.start).zero_()
            result.narrow(axis, live.stop, result.shape[axis] - live.stop).zero_()
        if spec.dbias:
            tensors["dbias"].zero_()
        part = _views(spec, tensors, rows, keys)
        inner(part)
        if spec.lse and not spec.backward and len(rows) < spec.s_q:
            tensors["lse"].fill_(-math.inf)[..., rows.start : rows.stop] = part["lse"]

    return run


def split_at_diagonal(spec: Spec, lower: Lower) -> Runner:
    """A causal backward as two: the keys that every query sees, then a top-left triangle."""
    assert spec.band.high
    rows, front, back = range(spec.s_q), range(spec.band.high), range(spec.band.high, spec.s_kv)
    rectangle, triangle = (lower(_part(spec, rows, keys)) for keys in (front, back))

    def run(tensors: Tensors) -> None:
        rectangle(_views(spec, tensors, rows, front))
        dq = torch.empty_like(tensors["dq"])
        triangle(_views(spec, tensors, rows, back) | {"dq": dq})
        tensors["dq"].add_(dq)

    return run


def prepend_queries(spec: Spec, lower: Lower) -> Runner:
    """Puts idle queries in front, until the band's right edge is the top-left diagonal."""
    count = spec.band.high or 1  # with no edge to move, a lone query only needs a second one
    longer = spec.but(s_q=spec.s_q + count, band=spec.band.shifted(-count))
    inner = lower(longer.copied(*QUERY_SIDE))
    # The axis of each tensor's queries, and what the new rows of an input hold.
    axes = {name: layouts.token_axis(spec.order) for name in spec.operands if name in QUERY_SIDE}
    if spec.lse:
        axes["lse"] = 2
    if spec.bias and not spec.bias.one_row:
        axes |= {"bias": 2, "dbias": 2} if spec.dbias else {"bias": 2}
    results = axes.keys() & (("dq", "dbias") if spec.backward else ("out", "lse"))

    def run(tensors: Tensors) -> None:
        grown = {}
        for name, axis in axes.items():
            shape = list(tensors[name].shape)
            shape[axis] += count
            grown[name] = tensors[name].new_empty(shape)
            if name not in results:
                grown[name].narrow(axis, 0, count).fill_(math.inf if name == "lse" else 0)
                grown[name].narrow(axis, count, spec.s_q).copy_(tensors[name])
        inner(tensors | grown)
        for name in results:
            tensors[name].copy_(grown[name].narrow(axes[name], count, spec.s_q))

    return run


def worth_splitting(spec: Spec) -> bool:
    """Whether the hidden triangle outweighs a second launch and a pass over dq."""
    band = spec.band
    if band.low is not None or not band.high or spec.dropout:
        return False
    triangle = (spec.s_kv - band.high) ** 2 / 2
    return triangle > spec.s_q * max(_COPY_COST, spec.s_kv / 32)


def worth_prepending(band: Band, s_q: int, s_kv: int) -> bool:
    """Whether a backward over the moved band, with its copies, beats one over every tile."""
    if band.high is None:
        return False
    rows = s_q + band.high + (s_kv - s_q if band.floating else 0)
    pairs = rows * s_kv - min(rows, s_kv) * (2 * s_kv - min(rows, s_kv)) / 2
    if band.low is not None:
        pairs = min(pairs, min(rows, s_kv) * (band.high - band.low + _TILE))
    return pairs + 3 * _COPY_COST * rows < s_q * s_kv


_TILE = 128
_COPY_COST = 128  # a pass over one row of one tensor takes about as long as this many of its keys


def _part(spec: Spec, rows: range, keys: range) -> Spec:
    band = spec.band.shifted(rows.start - keys.start).within(len(rows), len(keys))
    return spec.viewed(s_q=len(rows), s_kv=len(keys), band=band)


def _views(spec: Spec, tensors: Tensors, rows: range, keys: range) -> Tensors:
    def cut(tensor: Tensor, axis: int, span: range) -> Tensor:
        return tensor.narrow(axis, span.start, len(span))

    part = dict(tensors)
    for name in spec.operands:
        span = keys if name in KEY_SIDE else rows
        part[name] = cut(tensors[name], layouts.token_axis(spec.order), span)
    for name in tensors.keys() & ("bias", "dbias"):
        assert spec.bias
        part[name] = cut(
            tensors[name] if spec.bias.one_row else cut(tensors[name], 2, rows), 3, keys
        )
    if spec.lse and len(rows) < spec.s_q:
        # cuDNN takes no strides for the LSE, and needs it on a 16-byte boundary.
        part["lse"] = cut(tensors["lse"], 2, rows).clone(memory_format=torch.contiguous_format)
    return part
