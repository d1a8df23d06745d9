"""The ring strategy: keys and values visit the ranks whose queries see them, and parts are merged.

Tensors here are `(tokens, heads, d)`. Each step's transfer runs under the step before it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from ._derivatives import FirstOrder
from ._layout import Runs, local, rows
from ._links import Link, flat, shaped
from ._schedule import Block, RingStep, Schedule
from ._sums import Sum

Parts = list[tuple[Tensor, Tensor]]  # keys and values, or their gradients, for each run


class Ring:
    """One call on one rank. It keeps the forward's plans for the backward."""

    def __init__(
        self, link: Link, plan: Schedule, band: dict[str, Any], options: dict[str, Any]
    ) -> None:
        """`band` holds for the diagonal, and `options` for every block."""
        self.link, self.schedule, self.band, self.options = link, plan, band, options
        self.blocks = plan.own + [block for step in plan.steps for block in step.blocks]
        self.launches: list[tuple[ca.Plan, dict[str, Any]]] = []

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        visits = self.visits(k, v)
        if self.schedule.diagonal:
            seqs = _packed(tuple(self.schedule.diagonal), q.device)
            out, lse = self.launch(q, k, v, self.band | {"seqs": seqs})
        else:
            out = q.new_zeros((*q.shape[:2], v.shape[2]))
            lse = q.new_full((q.shape[1], len(q)), -math.inf, dtype=torch.float32)
        total = Sum(out, [block.rows for block in self.blocks])
        for step, parts in visits:
            for block in step.blocks:
                mine = rows(q, block.rows)[None]
                part, part_lse = self.launch(mine, *_keys_of(block, parts), block.band)
                ca.merge_(total.at(block.rows), rows(lse, block.rows, 1), part[0], part_lse[0])
        out = total.finish()
        if sinks is not None:  # one more part, with no value
            ca.merge_(out, lse, torch.zeros_like(out), sinks)
        return out, lse

    def launch(
        self, q: Tensor, k: Tensor, v: Tensor, band: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        options = self.options | band
        if options.get("rng") is not None:  # each block has its own dropout mask
            options["rng"] = options["rng"] + len(self.launches)
        plan = ca.plan_for(q, k, v, return_lse=True, **options)
        inputs = {name: options.get(name) for name in ("seqs", "alibi_slopes", "rng")}
        self.launches.append((plan, inputs))
        shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])
        lse = q.new_empty(shape, dtype=torch.float32)
        return plan.forward(q, k, v, lse=lse, **inputs)[0], lse

    def backward(
        self,
        dout: Tensor,
        dlse: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
    ) -> list[Tensor]:
        launches, steps, visits = iter(self.launches), self.schedule.steps, self.visits(k, v)
        if self.schedule.diagonal:
            plan, inputs = next(launches)
            first = plan.backward(dout, q, k, v, out, lse, dlse=dlse, **inputs)
        else:
            first = (q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape))
        coming = [block.keys for block in self.schedule.own] + [x for s in steps for x in s.sent]
        dq = Sum(first[0], [block.rows for block in self.blocks])
        dk, dv = Sum(first[1], coming), Sum(first[2], coming)

        def differentiate(block: Block, parts: Parts) -> list[Tensor]:
            (plan, inputs), span = next(launches), block.rows
            its_dout, its_q, its_out = (rows(x, span)[None] for x in (dout, q, out))
            keys, its_lse = _keys_of(block, parts), rows(lse, span, 1)[None]
            its_dlse = None if dlse is None else rows(dlse, span, 1)[None]
            found = plan.backward(its_dout, its_q, *keys, its_out, its_lse, dlse=its_dlse, **inputs)
            dq.at(span).add_(found[0][0])
            return [x[0] for x in found[1:]]

        def add(spans: Sequence[range], gradients: Sequence[Sequence[Tensor]]) -> None:
            for span, (for_k, for_v) in zip(spans, gradients, strict=True):
                dk.at(span).add_(for_k)
                dv.at(span).add_(for_v)

        returning: tuple[Runs, Callable[[], Parts]] = (), list
        for step, parts in visits:
            found = [differentiate(block, parts) for block in step.blocks]
            add(returning[0], returning[1]())
            if step.distance:
                gradients = _by_run(step, found, parts)
                returning = step.sent, self.send(-step.distance, gradients, step.sent, k, v)
            else:
                add([block.keys for block in step.blocks], found)
        add(returning[0], returning[1]())
        return [each.finish() for each in (dq, dk, dv)]

    def visits(self, k: Tensor, v: Tensor) -> Iterator[tuple[RingStep, Parts]]:
        """The rank's own keys, and then each step's. The first transfer starts at once."""

        def start(step: RingStep) -> Callable[[], Parts]:
            mine = [(rows(k, run), rows(v, run)) for run in step.sent]
            return self.send(step.distance, mine, step.received, k, v)

        def arrivals(pending: Any) -> Iterator[tuple[RingStep, Parts]]:
            yield RingStep(0, (), (), self.schedule.own), [(k, v)]
            for step, following in itertools.zip_longest(steps, steps[1:]):
                parts, pending = pending(), following and start(following)
                yield step, parts

        steps = self.schedule.steps
        return arrivals(start(steps[0]) if steps else None)

    def send(
        self, distance: int, parts: Parts, coming: Runs, k: Tensor, v: Tensor
    ) -> Callable[[], Parts]:
        link = self.link
        to, source = (link.rank + distance) % link.size, (link.rank - distance) % link.size
        shapes = [(len(run), *x.shape[1:]) for run in coming for x in (k, v)]
        data = flat([x for pair in parts for x in pair], k)
        going, arriving = [0] * link.size, [0] * link.size
        going[to], arriving[source] = len(data), sum(map(math.prod, shapes))
        wait = link.exchange(data, going, arriving)

        def received() -> Parts:
            tensors = shaped(wait(), shapes)
            return list(zip(tensors[::2], tensors[1::2], strict=True))

        return received


def _keys_of(block: Block, parts: Parts) -> tuple[Tensor, Tensor]:
    first, runs = block.keys.start, iter(parts)
    k, v = next(runs)
    while first >= len(k):
        first, (k, v) = first - len(k), next(runs)
    return k[None, first : first + len(block.keys)], v[None, first : first + len(block.keys)]


def _by_run(step: RingStep, found: list[list[Tensor]], parts: Parts) -> Parts:
    """The blocks' gradients of the keys and values, in the form in which those came."""
    spans = [block.keys for block in step.blocks]
    if spans == [local(step.received, run) for run in step.received]:
        return [(for_k, for_v) for for_k, for_v in found]
    sums = [(torch.zeros_like(k), torch.zeros_like(v)) for k, v in parts]
    for block, gradients in zip(step.blocks, found, strict=True):
        for target, gradient in zip(_keys_of(block, sums), gradients, strict=True):
            target.add_(gradient)
    return sums


@functools.lru_cache(maxsize=16)
def _packed(pieces: tuple[tuple[int, int], ...], device: torch.device) -> ca.Packed:
    starts, lens = zip(*pieces, strict=True)
    with torch.inference_mode(False):
        table = torch.tensor([*starts, starts[-1] + lens[-1], *lens], device=device)
    longest = -(-max(lens) // 128) * 128
    return ca.Packed(table[: -len(lens)], used_q=table[-len(lens) :], max_len_q=longest)


class AroundRing(FirstOrder):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring
    ) -> tuple[Tensor, Tensor]:
        out, lse = ring.forward(q, k, v, sinks)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.ring = ring
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def gradients(ctx: Any, *tensors: Any) -> tuple[Tensor | None, ...]:
        dout, dlse, q, k, v, out, lse, sinks = tensors
        dout, dsink = torch.zeros_like(out) if dout is None else dout.contiguous(), None
        if ctx.needs_input_grad[3]:
            wide = torch.promote_types(out.dtype, torch.float32)
            push = (0 if dlse is None else dlse) - (out.to(wide) * dout).sum(-1).T
            dsink = ((sinks - lse).exp() * push).where(lse != -math.inf, 0).float()
        return *ctx.ring.backward(dout, dlse, q, k, v, out, lse), dsink, None
