"""The all_to_all strategy: each rank trades its tokens of all heads for all tokens of a few."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import cudnn_attn as ca

from ._layout import Runs, count, in_order, rows
from ._links import Link

Attend = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class _Trade:
    """Between `(b, own tokens, all heads, d)` and `(b, all tokens, own heads, d)`."""

    link: Link
    held: Sequence[Runs]
    heads: Sequence[range]  # of each rank; those of keys may overlap

    def to_heads(self, x: Tensor) -> Tensor:
        (b, _, _, d), mine = x.shape, len(self.heads[self.link.rank])
        shapes = [[(b, count(runs), mine, d)] for runs in self.held]
        parts = self.link.exchange([[rows(x, each, 2)] for each in self.heads], shapes, x)()
        pieces = [rows(parts[i][0], span, 1) for i, span in in_order(self.held)]
        return torch.cat(pieces or parts[0], 1)

    def to_tokens(self, x: Tensor) -> Tensor:
        """The adjoint of `to_heads`, so a head that went to several ranks is their sum."""
        (b, _, _, d), mine = x.shape, self.held[self.link.rank]
        sends: list[list[Tensor]] = [[] for _ in self.held]
        order = in_order(self.held)
        for (i, _), piece in zip(order, x.split([len(s) for _, s in order], 1), strict=False):
            sends[i].append(piece)
        shapes = [[(b, len(run), len(each), d) for run in mine] for each in self.heads]
        received = self.link.exchange(sends, shapes, x)()
        shape = b, count(mine), self.heads[-1].stop, d
        shared = count(self.heads) > shape[2]
        wide = torch.promote_types(x.dtype, torch.float32) if shared else x.dtype
        result = (x.new_zeros if shared else x.new_empty)(shape, dtype=wide)
        for heads, parts in zip(self.heads, received, strict=True):
            targets = rows(result, heads, 2).split([len(run) for run in mine], 1)
            for target, part in zip(targets, parts, strict=False):
                (target.add_ if shared else target.copy_)(part)
        return result.to(x.dtype)


class _Traded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[..., Tensor], back: Any) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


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
    queries, keys = _Trade(link, held[0], heads), _Trade(link, held[1], key_heads)
    q, k, v = (
        _Traded.apply(x, trade.to_heads, trade.to_tokens)
        for x, trade in ((q, queries), (k, keys), (v, keys))
    )
    mine, my_keys = heads[link.rank], key_heads[link.rank]
    if len(my_keys) > 1 and len(mine) != len(my_keys) * (h // hg):  # it has a part of some group
        picks = [head * hg // h - my_keys.start for head in mine]
        k, v = k[:, :, picks], v[:, :, picks]
    if mine:
        out, lse = attend(q, k, v, _for_heads(options, mine, h))
    else:
        out, lse = _no_heads(q, k, v, options)
    out = _Traded.apply(out, queries.to_tokens, queries.to_heads)
    if lse is not None:
        lse = _Traded.apply(lse.mT[..., None], queries.to_tokens, queries.to_heads)[..., 0].mT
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
