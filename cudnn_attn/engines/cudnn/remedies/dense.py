"""Remedies that move the diagonal of a batch whose sequences all have the same length."""

import math

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.args import KEY_SIDE, QUERY_SIDE, Name, Tensors
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner


def has_idle_rows(spec: GraphSpec) -> bool:
    return spec.band.live(spec.s_q, spec.s_kv) != (range(spec.s_q), range(spec.s_kv))


def trim(spec: GraphSpec, lower: Lower) -> Runner:
    """Leaves out the queries that see no key, and the keys that no query sees."""
    rows, keys = spec.band.live(spec.s_q, spec.s_kv)
    inner = lower(_part(spec, rows, keys))
    axis = layouts.token_axis(spec.order)

    def run(args: GraphArgs) -> None:
        for name in spec.results:
            result, live = args[name], rows if name in QUERY_SIDE else keys
            result.narrow(axis, 0, live.start).zero_()
            result.narrow(axis, live.stop, result.shape[axis] - live.stop).zero_()
        if spec.dbias:
            args["dbias"].zero_()
        part = _views(spec, args, rows, keys)
        inner(part)
        if spec.lse and not spec.backward and len(rows) < spec.s_q:
            args["lse"].fill_(-math.inf)[..., rows.start : rows.stop] = part["lse"]

    return run


def split_at_diagonal(spec: GraphSpec, lower: Lower) -> Runner:
    """A causal backward as two: the keys that every query sees, then a top-left triangle."""
    assert spec.band.high
    rows, front, back = range(spec.s_q), range(spec.band.high), range(spec.band.high, spec.s_kv)
    rectangle, triangle = (lower(_part(spec, rows, keys)) for keys in (front, back))

    def run(args: GraphArgs) -> None:
        rectangle(_views(spec, args, rows, front))
        dq = torch.empty_like(args["dq"])
        triangle(_views(spec, args, rows, back) | {"dq": dq})
        args["dq"].add_(dq)

    return run


def prepend_queries(spec: GraphSpec, lower: Lower) -> Runner:
    """Prepends queries of zeros, until the band's right edge is the top-left diagonal."""
    count = spec.band.high or 1  # with no edge to move, a lone query only needs a second one
    longer = spec.replace(s_q=spec.s_q + count, band=spec.band.shifted(-count))
    inner = lower(longer.copied(*QUERY_SIDE))
    # The axis of each tensor's queries, and what the new rows of an input hold.
    axes: dict[Name, int] = {
        name: layouts.token_axis(spec.order) for name in spec.operands if name in QUERY_SIDE
    }
    if spec.lse:
        axes["lse"] = 2
    if spec.bias and not spec.bias.one_row:
        axes |= {"bias": 2, "dbias": 2} if spec.dbias else {"bias": 2}
    written = ("dq", "dbias") if spec.backward else ("out", "lse")
    results = [name for name in axes if name in written]

    def run(args: GraphArgs) -> None:
        grown: Tensors = {}
        for name, axis in axes.items():
            shape = list(args[name].shape)
            shape[axis] += count
            grown[name] = args[name].new_empty(shape)
            if name not in results:
                grown[name].narrow(axis, 0, count).fill_(math.inf if name == "lse" else 0)
                grown[name].narrow(axis, count, spec.s_q).copy_(args[name])
        inner(args | grown)
        for name in results:
            args[name].copy_(grown[name].narrow(axes[name], count, spec.s_q))

    return run


def with_full_lengths(spec: GraphSpec, inner: Runner) -> Runner:
    """Gives a dense graph that has a padding mask the lengths that hide nothing."""

    def run(args: GraphArgs) -> None:
        # Made afresh: a kept tensor would tie the plan to one stream, and to captured graphs.
        rows = args.q.new_full((spec.b,), spec.s_q, dtype=torch.int32)
        keys = rows if spec.s_kv == spec.s_q else torch.full_like(rows, spec.s_kv)
        inner(args.bind({"lens_q": rows, "lens_kv": keys}))

    return run


def worth_splitting(spec: GraphSpec) -> bool:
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
    rows = s_q + band.high + (s_kv - s_q if band.per_sequence_offset else 0)
    pairs = rows * s_kv - min(rows, s_kv) * (2 * s_kv - min(rows, s_kv)) / 2
    if band.low is not None:
        pairs = min(pairs, min(rows, s_kv) * (band.high - band.low + _TILE))
    return pairs + 3 * _COPY_COST * rows < s_q * s_kv


_TILE = 128
_COPY_COST = 128  # a pass over one row of one tensor takes about as long as this many of its keys


def _part(spec: GraphSpec, rows: range, keys: range) -> GraphSpec:
    band = spec.band.shifted(rows.start - keys.start).within(len(rows), len(keys))
    return spec.viewed(s_q=len(rows), s_kv=len(keys), band=band)


def _views(spec: GraphSpec, args: GraphArgs, rows: range, keys: range) -> GraphArgs:
    def cut(tensor: Tensor, axis: int, span: range) -> Tensor:
        return tensor.narrow(axis, span.start, len(span))

    part: Tensors = {}
    for name in spec.operands:
        span = keys if name in KEY_SIDE else rows
        part[name] = cut(args[name], layouts.token_axis(spec.order), span)
    for name in args.present(("bias", "dbias")):
        assert spec.bias
        part[name] = cut(args[name] if spec.bias.one_row else cut(args[name], 2, rows), 3, keys)
    if spec.lse and len(rows) < spec.s_q:
        # cuDNN takes no strides for the LSE, and needs it on a 16-byte boundary.
        part["lse"] = cut(args["lse"], 2, rows).clone(memory_format=torch.contiguous_format)
    return args | part
