"""The all_to_all strategy: each rank trades its tokens of all heads for all tokens of a few."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from ._derivatives import FirstOrder
from ._layout import Held, Runs, count, rows
from ._links import Link, flat, shaped

Arriving = Callable[[], Tensor]  # waits for a transfer, and gives its result
Shuffle = Callable[[Tensor, tuple[int, ...]], Tensor]  # reorders tokens of such a shape
Start = Callable[[Tensor], Arriving]
Attend = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class _Trade:
    """Between `(b, own tokens, all heads, d)` and `(b, all tokens, own heads, d)`, on one rank.

    Packed tensors have no batch axis.
    """

    heads: Sequence[range]  # of each rank; those of keys may overlap
    even: bool  # each head goes to one rank, and each rank gets as many
    own_heads: int
    own_tokens: int
    by_heads: Sequence[int]  # the rows of this rank's tokens for each rank's heads
    by_tokens: Sequence[int]  # and the other way round
    ordered: Shuffle  # from the shards, laid end to end, to the order of their tokens
    dealt: Shuffle

    @staticmethod
    def of(rank: int, held: Sequence[Runs], heads: Sequence[range]) -> "_Trade":
        h, mine, tokens = heads[-1].stop, len(heads[rank]), count(held[rank])
        even = count(heads) == h and h % len(heads) == 0
        rows = [tokens * len(each) for each in heads], [count(runs) * mine for runs in held]
        runs = [run for each in held for run in each] or [range(0)]
        ordered = sorted(runs, key=lambda run: run.start)
        return _Trade(
            heads, even, mine, tokens, *rows, _shuffle(runs, ordered), _shuffle(ordered, runs)
        )

    def to_heads(self, link: Link, x: Tensor) -> Arriving:
        (*batch, tokens, _, d), mine = x.shape, self.own_heads
        if self.even:
            data = _in_order(x, (math.prod(batch), tokens, link.size, mine, d))
        else:
            data = flat([_swapped(rows(x, each, -2)) for each in self.heads], x)
        wait = link.exchange(data, self.by_heads, self.by_tokens, math.prod(batch) * d)
        return lambda: _swapped(self.ordered(wait(), (*batch, mine, d)))

    def to_tokens(self, link: Link, x: Tensor) -> Arriving:
        """The adjoint of `to_heads`, so a head that went to several ranks is their sum."""
        *batch, _, mine, d = x.shape
        data = self.dealt(_contiguous(_swapped(x)), (*batch, mine, d))
        wait = link.exchange(data, self.by_tokens, self.by_heads, math.prod(batch) * d)
        return lambda: self._joined(wait(), x)

    def _joined(self, received: Tensor, x: Tensor) -> Tensor:
        (*batch, _, mine, d), tokens, h = x.shape, self.own_tokens, self.heads[-1].stop
        if self.even:
            parts = len(self.heads), tokens, math.prod(batch), mine, d
            return _in_order(received, parts).view(*batch, tokens, h, d)
        wide = x.dtype if x.itemsize > 2 else torch.float32
        total = x.new_zeros((*batch, tokens, h, d), dtype=wide)
        shapes = [(tokens, *batch, len(each), d) for each in self.heads]
        for each, part in zip(self.heads, shaped(received, shapes), strict=True):
            rows(total, each, -2).add_(_swapped(part).to(wide))
        return total.to(x.dtype)


def _swapped(x: Tensor) -> Tensor:
    """Its batch and its tokens, unless it is packed."""
    return x.transpose(0, 1) if x.dim() == 4 else x


def _in_order(x: Tensor, parts: tuple[int, ...]) -> Tensor:
    """Between (batch, tokens, ranks, heads, d) and (ranks, tokens, batch, heads, d)."""
    return _contiguous(x.view(parts).transpose(0, 2))


@functools.lru_cache(maxsize=16)
def _trades(rank: int, held: Held, h: int, hg: int) -> tuple[_Trade, _Trade]:
    """Of the queries and of the keys."""
    size = len(held[0])
    heads = [range(h * i // size, h * (i + 1) // size) for i in range(size)]
    of_keys = [range(each.start * hg // h, -(-each.stop * hg // h)) for each in heads]
    of_keys = [keys if each else range(0) for keys, each in zip(of_keys, heads, strict=True)]
    return _Trade.of(rank, held[0], heads), _Trade.of(rank, held[1], of_keys)


def _shuffle(runs: list[range], wanted: list[range]) -> Shuffle:
    """Runs are few and long, and `index_select` takes a block of threads for each token."""
    sizes, picks = list(map(len, runs)), list(map(runs.index, wanted))

    def shuffled(x: Tensor, token: tuple[int, ...]) -> Tensor:
        parts = x.view(sum(sizes), *token).split_with_sizes(sizes)
        return torch.cat([parts[i] for i in picks])

    return shuffled


def _contiguous(x: Tensor) -> Tensor:
    """PyTorch's strided copy reaches the memory's speed only on wide elements."""
    if x.is_contiguous():
        return x
    steps = (x.shape[-1], x.storage_offset(), *x.stride()[:-1])
    if x.stride(-1) == 1 and not any(step * x.itemsize % 16 for step in steps):
        return x.view(torch.complex128).clone(memory_format=torch.contiguous_format).view(x.dtype)
    return x.contiguous()


class _Traded(FirstOrder):
    """All transfers start before any is waited for, so that they run under one another's copies."""

    @staticmethod
    def forward(
        ctx: Any, there: Sequence[Start], back: Sequence[Start], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.back = back
        pending = [start(x) for start, x in zip(there, tensors, strict=True)]
        results = tuple(pending.pop(0)() for _ in tensors)
        each = zip(results, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*(x for x, is_trained in each if not is_trained))
        return results

    @staticmethod
    def gradients(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        each = zip(ctx.needs_input_grad[2:], ctx.back, incoming, strict=True)
        pending = [start(x) if wanted else lambda: None for wanted, start, x in each]
        return None, None, *(pending.pop(0)() for _ in incoming)


def over_heads(
    link: Link,
    held: Held,
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Any numbers of heads will do."""
    h, hg = q.shape[-2], k.shape[-2]
    queries, keys = _trades(link.rank, held, h, hg)
    to_heads = [functools.partial(trade.to_heads, link) for trade in (queries, keys, keys)]
    to_tokens = [functools.partial(trade.to_tokens, link) for trade in (queries, keys, keys)]
    q, k, v = _Traded.apply(to_heads, to_tokens, q, k, v)
    mine, my_keys = queries.heads[link.rank], keys.heads[link.rank]
    if len(my_keys) > 1 and len(mine) != len(my_keys) * (h // hg):  # it has a part of some group
        picks = [head * hg // h - my_keys.start for head in mine]
        k, v = k[..., picks, :], v[..., picks, :]
    if mine:
        out, lse = attend(q, k, v, _for_heads(options, mine, h))
    else:
        out, lse = _no_heads(q, k, v, options)
    (out,) = _Traded.apply(to_tokens[:1], to_heads[:1], out)
    if lse is not None:
        lse = _Traded.apply(to_tokens[:1], to_heads[:1], lse.mT[..., None])[0].squeeze(-1).mT
    return out, lse


def _for_heads(options: dict[str, Any], mine: range, h: int) -> dict[str, Any]:
    options = dict(options)
    for name, axis in (("bias", 1), ("mask", 1), ("alibi_slopes", -1), ("sink_logits", 0)):
        x = options.get(name)
        if isinstance(x, Tensor | ca.masks.Mask) and x.shape[axis] > 1:
            picks = [head * x.shape[axis] // h for head in mine]
            if isinstance(x, ca.masks.Mask):
                options[name] = x.select(axis, picks)
            else:
                options[name] = rows(x, mine, axis) if x.shape[axis] == h else x[:, picks]
    return options


def _no_heads(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """Empty results that depend on every input, so that the backward makes the same trades."""
    trained = [x for x in (q, k, v, *options.values()) if isinstance(x, Tensor) and x.requires_grad]
    nothing = sum((x.flatten()[:0].sum() for x in trained), q.new_zeros((), dtype=torch.float32))
    out = nothing.expand(*q.shape[:-1], v.shape[-1]).to(options.get("out_dtype") or q.dtype)
    lse = nothing.float().expand(*q.shape[:-3], 0, q.shape[-3])
    return out, lse if options["return_lse"] else None
