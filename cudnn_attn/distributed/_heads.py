"""The all_to_all strategy: each rank trades its tokens of all heads for all tokens of a few."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from ._derivatives import FirstOrder
from ._layout import Runs, count, rows
from ._links import Link, flat, shaped

Arriving = Callable[[], Tensor]  # waits for a transfer, and gives its result
Start = Callable[[Tensor], Arriving]
Attend = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class _Trade:
    """Between `(b, own tokens, all heads, d)` and `(b, all tokens, own heads, d)`."""

    link: Link
    held: tuple[Runs, ...]
    heads: Sequence[range]  # of each rank; those of keys may overlap

    @property
    def even(self) -> bool:
        """Each head goes to one rank, and each rank gets as many."""
        h = self.heads[-1].stop
        return count(self.heads) == h and h % self.link.size == 0

    def to_heads(self, x: Tensor) -> Arriving:
        (b, _, _, d), mine = x.shape, len(self.heads[self.link.rank])
        by_heads, by_tokens = self.counts(b * d)
        if self.even:
            data = _copy(x.unflatten(2, (self.link.size, mine)).permute(2, 1, 0, 3, 4))
        else:
            data = flat([rows(x, each, 2).transpose(0, 1) for each in self.heads], x)
        wait = self.link.exchange(data, by_heads, by_tokens)
        order = _orders(self.held, x.device)[0]
        return lambda: wait().view(len(order), b, mine, d).index_select(0, order).transpose(0, 1)

    def to_tokens(self, x: Tensor) -> Arriving:
        """The adjoint of `to_heads`, so a head that went to several ranks is their sum."""
        by_heads, by_tokens = self.counts(x.shape[0] * x.shape[3])
        data = x.transpose(0, 1).index_select(0, _orders(self.held, x.device)[1]).contiguous()
        wait = self.link.exchange(data, by_tokens, by_heads)
        return lambda: self._joined(wait(), x)

    def _joined(self, received: Tensor, x: Tensor) -> Tensor:
        (b, _, mine, d), tokens, h = x.shape, count(self.held[self.link.rank]), self.heads[-1].stop
        if self.even:
            parts = received.view(self.link.size, tokens, b, mine, d)
            return _copy(parts.permute(2, 1, 0, 3, 4)).view(b, tokens, h, d)
        total = x.new_zeros((b, tokens, h, d), dtype=x.dtype if x.itemsize > 2 else torch.float32)
        shapes = [(tokens, b, len(each), d) for each in self.heads]
        for each, part in zip(self.heads, shaped(received, shapes), strict=True):
            rows(total, each, 2).add_(part.transpose(0, 1).to(total.dtype))
        return total.to(x.dtype)

    def counts(self, row: int) -> tuple[list[int], list[int]]:
        """The elements of this rank's tokens for each rank's heads, and the other way round."""
        tokens, heads = count(self.held[self.link.rank]), len(self.heads[self.link.rank])
        by_heads = [row * tokens * len(each) for each in self.heads]
        return by_heads, [row * count(runs) * heads for runs in self.held]


@functools.lru_cache(maxsize=8)
def _orders(held: tuple[Runs, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows of the shards, laid end to end, in the order of their tokens; and the inverse."""
    runs = [run for each in held for run in each] or [range(0)]
    tokens = torch.cat([torch.arange(run.start, run.stop, device=device) for run in runs])
    order = tokens.argsort()
    return order, order.argsort()


def _copy(x: Tensor) -> Tensor:
    """Contiguous. PyTorch's strided copy reaches the memory's speed only on wide elements."""
    steps = (x.shape[-1], x.storage_offset(), *x.stride()[:-1])
    if x.numel() and x.stride(-1) == 1 and not any(step * x.itemsize % 16 for step in steps):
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
    held: tuple[Sequence[Runs], Sequence[Runs]],
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """`held` has the queries' and the keys' tokens on each rank. Any numbers of heads will do."""
    h, hg = q.shape[2], k.shape[2]
    heads = [range(h * i // link.size, h * (i + 1) // link.size) for i in range(link.size)]
    key_heads = [range(each.start * hg // h, -(-each.stop * hg // h)) for each in heads]
    key_heads = [keys if each else range(0) for keys, each in zip(key_heads, heads, strict=True)]
    queries, keys = _Trade(link, tuple(held[0]), heads), _Trade(link, tuple(held[1]), key_heads)
    to_heads = queries.to_heads, keys.to_heads, keys.to_heads
    to_tokens = queries.to_tokens, keys.to_tokens, keys.to_tokens
    q, k, v = _Traded.apply(to_heads, to_tokens, q, k, v)
    mine, my_keys = heads[link.rank], key_heads[link.rank]
    if len(my_keys) > 1 and len(mine) != len(my_keys) * (h // hg):  # it has a part of some group
        picks = [head * hg // h - my_keys.start for head in mine]
        k, v = k[:, :, picks], v[:, :, picks]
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
    out = nothing.expand(*q.shape[:3], v.shape[3]).to(options.get("out_dtype") or q.dtype)
    lse = nothing.float().expand(q.shape[0], 0, q.shape[1])
    return out, lse if options["return_lse"] else None
