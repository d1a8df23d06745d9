"""Runs a call on an operator: whole where that takes its mask, and else some rows at a time."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import GRADIENTS, INPUTS, Args, Name
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.spec import Spec
from cudnn_attn.engines.tiles import Sums, Tiles, tiled
from cudnn_attn.engines.torch.operators import Block, Operator, Results

_MOST_SCORES = 2**26  # that a block holds in memory
_MOST_ROWS = 1024  # in a block, when smaller ones can skip more keys


def whole(spec: Spec, operator: Operator) -> Runner[Args]:
    def run(args: Args) -> None:
        def view(name: Name) -> Tensor:
            return layouts.as_bhsd(args[name], spec.order)

        def keep(name: Name, found: Tensor) -> None:
            args.take(name, found.permute(*map("bhsd".index, spec.order)))

        q, k, v = map(view, INPUTS)
        block = Block(q, k, v, args.bias, spec.band)
        if not spec.backward:
            out, lse = operator.forward(spec, block)
            keep("out", out)
            if args.lse is not None:
                args.lse.copy_(lse[..., 0])
            return
        lse = args["lse"][..., None]
        lse = lse if args.bias is None else _for_backward(lse)
        found = operator.backward(spec, block, Results(view("out"), lse, view("dout")))
        for name, gradient in zip(GRADIENTS, found[:3], strict=True):
            keep(name, gradient)
        if spec.dbias and found.dscores is not None:
            args["dbias"].copy_(found.dscores.sum_to_size(args["dbias"].shape))

    return run


def in_blocks(spec: Spec, operator: Operator, holds_scores: bool) -> Runner[Args]:
    """`holds_scores` tells whether the operator writes the scores of each head to memory."""
    by_head = spec.dbias or spec.slopes_b or any(x and x.h > 1 for x in (spec.bias, spec.mask))
    heads = spec.h if holds_scores or by_head or spec.top_k_h > 1 else 1
    compute = _backward if spec.backward else _forward
    return tiled(spec, functools.partial(compute, operator, heads))


def _forward(operator: Operator, heads: int, call: Tiles) -> None:
    call.args.write_empty(backward=False)
    for rows, keys in _blocks(call, heads):
        lse = call.lse_before_keys(rows)
        if keys is not None:
            out, of_keys = operator.forward(call.spec, _block(call, rows, keys))
            lse = torch.logaddexp(lse, of_keys) if call.spec.sink_logits else of_keys
            if call.spec.sink_logits:
                out = out * (of_keys - _for_backward(lse)).exp()
            call.view("out")[:, :, rows] = out.where(call.live[:, None, rows, None], 0)
        if call.args.lse is not None:
            call.args.lse[..., rows] = lse[..., 0]


def _backward(operator: Operator, heads: int, call: Tiles) -> None:
    spec, sums = call.spec, Sums(call)
    call.view("dq").zero_()
    for rows, keys in _blocks(call, heads):
        if keys is None:
            continue
        out, dout = (call.row_tile(x, rows) for x in (call.view("out"), call.view("dout")))
        lse, dlse = call.row_tile(call.statistic("lse"), rows), None
        if spec.dlse:
            dlse = call.row_tile(call.statistic("dlse"), rows).where(lse != -math.inf, 0)
        results = Results(out, _for_backward(lse), dout, dlse)
        found = operator.backward(spec, _block(call, rows, keys), results)
        call.view("dq")[:, :, rows] = found.dq.where(call.live[:, None, rows, None], 0)
        sums.dk[:, :, keys] += found.dk
        sums.dv[:, :, keys] += found.dv
        if spec.dbias and found.dscores is not None:
            sums.add_to_bias(rows, keys, found.dscores)
    sums.write()


def _blocks(call: Tiles, heads: int) -> Iterator[tuple[slice, slice | None]]:
    """Each block's rows and the span of their keys. Only several blocks read lengths back."""
    spec, rows, keys = call.spec, call.info.rows, call.info.keys
    size = max(_MOST_SCORES // (len(call.q) * heads * keys) // 32, 1) * 32
    if spec.band.bounded or spec.packed or spec.mask:
        size = min(size, _MOST_ROWS)
    if size >= rows and not call.uniform:
        yield slice(0, rows), slice(0, keys)
        return
    for tile, ranges in call.rows_with_keys(size):
        yield tile, slice(ranges[0][0], ranges[-1][1]) if ranges else None


def _block(call: Tiles, rows: slice, keys: slice) -> Block:
    spec, added = call.spec, call.added(rows, keys)
    if spec.band.bounded or not call.uniform:
        added = call.q.new_zeros((), dtype=call.dtype) if added is None else added
        added = added.where(call.visible(rows, keys), -math.inf)
    k, v = call.key_tile(call.k, keys), call.key_tile(call.v, keys)
    kept = call.kept(rows, keys) if spec.dropout else None
    return Block(call.row_tile(call.q, rows), k, v, added, kept=kept)


def _for_backward(lse: Tensor) -> Tensor:
    """With +inf for -inf, which makes every weight of that row exactly 0."""
    return lse.where(lse != -math.inf, math.inf)
