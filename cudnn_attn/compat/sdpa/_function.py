"""The call, on strided and on jagged tensors."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca
from cudnn_attn.api.attention import attention_by_head
from cudnn_attn.runtime.launches import entry_point

from .._arguments import invalid, renaming, tensor


@entry_point
@renaming(q="query", k="key", v="value", mask="attn_mask", bias="attn_mask", causal="is_causal")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`(..., h, s_q, d)` over `(..., hg, s_kv, d)`. Leading axes and `attn_mask` broadcast.

    A bool mask is True where visible, and a float one is added to the scores. `is_causal` is
    aligned top-left. Grouped heads need `enable_gqa`.
    """
    given = {"query": query, "key": key, "value": value}
    for name, x in given.items():
        if tensor(name, x).dim() < 2 or (x.is_nested and x.layout is not torch.jagged):
            got = "a strided nested tensor" if x.is_nested else f"shape {tuple(x.shape)}"
            raise invalid(name, got, "shape (..., tokens, d), strided or jagged")
        if x.is_nested != query.is_nested:
            raise invalid(name, x.layout, f"layout {query.layout}, like query")
    if not isinstance(enable_gqa, bool):
        raise invalid("enable_gqa", repr(enable_gqa), "True or False")
    drops_all = dropout_p == 1
    options = {"causal": is_causal, "align": "top_left", "scale": scale}
    options["dropout_p"] = 0.0 if drops_all else dropout_p
    if not query.is_nested:
        out = _strided(query, key, value, attn_mask, enable_gqa, options)
    elif attn_mask is None:
        out = _jagged(given, enable_gqa, options)
    else:
        raise invalid("attn_mask", "a mask", "None with nested tensors")
    return out * 0 if drops_all else out


def _strided(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool, options: dict[str, Any]
) -> Tensor:
    axes, batch = max(q.dim(), k.dim(), v.dim()), q.shape[:-3]
    if axes != 4 or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        q, k, v = (_with_axes(x, max(axes, 4)) for x in (q, k, v))
        q, k, v = _agreeing_heads(q, k, v, -3, grouped)
        batch = _common_batch(q, k, v)
        q, k, v = (_one_batch(x, batch) for x in (q, k, v))
    if mask is not None:
        options = options | _mask(mask, (*batch, *q.shape[1:3], k.shape[2]), axes, options)
    out = attention_by_head(q, k, v, False, **options)
    return out if axes == 4 else out.view((*batch, *out.shape[1:])[-axes:])  # type: ignore[no-any-return]


def _common_batch(q: Tensor, k: Tensor, v: Tensor) -> torch.Size:
    batch = q.shape[:-3]
    for name, x in (("key", k), ("value", v)):
        if x.shape[:-3] != batch:
            if any(1 != m != n != 1 for m, n in zip(batch, x.shape, strict=False)):
                expected = f"leading axes that broadcast with {tuple(batch)}"
                raise invalid(name, f"shape {tuple(x.shape)}", expected)
            batch = torch.broadcast_shapes(batch, x.shape[:-3])
    return batch


def _mask(mask: Any, scores: tuple[int, ...], axes: int, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments that stand for it. `scores` is their shape, of which the caller has `axes`."""
    # That module is slow to import, and none of its objects exists until it has been.
    biases = sys.modules.get("torch.nn.attention.bias")
    if biases is not None and isinstance(mask, biases.CausalBias):
        if options["causal"]:
            raise invalid("is_causal", True, "False, since attn_mask is a CausalBias")
        if (mask.seq_len_q, mask.seq_len_kv) != scores[-2:]:
            got = f"one for {(mask.seq_len_q, mask.seq_len_kv)}"
            raise invalid("attn_mask", got, f"a CausalBias for the lengths {scores[-2:]}")
        lower = mask.variant == biases.CausalVariant.LOWER_RIGHT
        return {"causal": True, "align": "bottom_right" if lower else "top_left"}
    if tensor("attn_mask", mask).is_nested:
        raise invalid("attn_mask", "a nested tensor", "a strided one")
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > axes or any(1 != got != size for got, size in sizes):
        expected = f"a shape that broadcasts to {scores[-axes:]}"
        raise invalid("attn_mask", f"shape {tuple(mask.shape)}", expected)
    mask = _with_axes(mask, len(scores))
    shared = all(size == 1 for size in mask.shape[:-3])
    mask = _one_batch(mask, mask.shape[:-3] if shared else scores[:-3])
    mask = mask if mask.shape[-1] == scores[-1] else mask.expand(-1, -1, -1, scores[-1])
    return {"mask" if mask.dtype is torch.bool else "bias": mask}


def _jagged(given: dict[str, Any], grouped: bool, options: dict[str, Any]) -> Tensor:
    query, key, value = given.values()
    ragged = query._ragged_idx
    for name, x in given.items():
        if x.dim() != query.dim() or x.dim() not in (3, 4) or x._ragged_idx != ragged:
            expected = "shape (b, h, ragged, d) or (b, ragged, d), like the other two"
            raise invalid(name, f"shape {tuple(x.shape)}", expected)
    if ragged == query.dim() - 1:
        raise invalid("query", f"shape {tuple(query.shape)}", "a head size that is not ragged")
    if value.shape[ragged] != key.shape[ragged]:
        raise invalid("value", f"shape {tuple(value.shape)}", f"key's {tuple(key.shape)} lengths")
    q, k, v = (x.transpose(1, ragged).values() for x in given.values())
    if ragged < query.dim() - 2:  # then the ragged axis is one more batch axis
        if key.shape[ragged] != query.shape[ragged]:
            expected = (
                f"query's {tuple(query.shape)} lengths, as the ragged axis is not the tokens'"
            )
            raise invalid("key", f"shape {tuple(key.shape)}", expected)
        out = _strided(q, k, v, None, grouped, options)
    else:
        sides = {"used_q": query.lengths()}
        if key.shape[ragged] != query.shape[ragged]:
            sides |= {"cu_seqlens_kv": key.offsets(), "used_kv": key.lengths()}
        q, k, v = (x if x.dim() == 3 else x[:, None] for x in (q, k, v))
        seqs = ca.Packed(query.offsets(), **sides)
        out = ca.attention(*_agreeing_heads(q, k, v, -2, grouped), seqs=seqs, **options)
        out = out if query.dim() == 4 else out.squeeze(1)
    known = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    nested = torch.nested.nested_tensor_from_jagged(out, query.offsets(), query.lengths(), **known)
    return nested.transpose(1, ragged)


def _agreeing_heads(
    q: Tensor, k: Tensor, v: Tensor, axis: int, grouped: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """A single head broadcasts, and keys and values may be grouped differently."""
    h, hk, hv = q.shape[axis], k.shape[axis], v.shape[axis]
    h = max(hk, hv) if h == 1 and not grouped else h
    for name, heads in (("key", hk), ("value", hv)):
        if 1 != heads != h and not (grouped and heads and h % heads == 0):
            expected = f"a divisor of {h}" if grouped else f"1 or {h}, unless enable_gqa is True"
            raise invalid(name, f"{heads} heads", expected)
    hg = hk if hk == hv else math.lcm(hk, hv)
    q, k, v = (
        x if x.shape[axis] == n else x.repeat_interleave(n // x.shape[axis], axis)
        for x, n in ((q, h), (k, hg), (v, hg))
    )
    return q, k, v


def _with_axes(x: Tensor, count: int) -> Tensor:
    return x if x.dim() == count else _with_axes(x.unsqueeze(0), count)


def _one_batch(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    x = x if x.shape[:-3] == batch else x.expand(*batch, -1, -1, -1)
    return x if x.dim() == 4 else x.flatten(0, -4)
