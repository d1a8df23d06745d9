"""Top-k keys on our kernels, which know nothing of them: as pages of one token, or as a `Mask`."""

import dataclasses
import math
from typing import NamedTuple

from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.buckets import FEW_QUERIES
from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.engines.args import Args, Name, Tensors
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native.operands import loadable
from cudnn_attn.engines.native.problem import LONGEST
from cudnn_attn.engines.native.serving.scope import has_odd_heads, serves
from cudnn_attn.engines.rewrites.base import Kind, Lower, Quirk
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.top_k import (
    LIST_ROWS,
    LIST_UNIT,
    MARK_TILES,
    RowSteps,
    list_rows,
    mark_tiles,
)
from cudnn_attn.masks.info import MaskInfo
from cudnn_attn.masks.ranges import MaskKey
from cudnn_attn.masks.tiled import Tiled
from cudnn_attn.masks.trees import lengths_for
from cudnn_attn.runtime.launches import derived, recorded, step
from cudnn_attn.scales import is_by_token
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

_WIDE_GROUP = 16  # query heads for each key head, which fill a warp's rows


def gathers(spec: Spec) -> bool:
    """A gather serves one query, and so pays only for a wide group, a cache or few queries.

    It loses the keys' positions, and with indices for each key head also the heads' numbers.
    """
    needs_positions = spec.bias or spec.slopes_b or spec.score_mod
    needs_heads = spec.top_k_h > 1 and (spec.sink_logits or spec.has_scales)
    if needs_positions or needs_heads or has_odd_heads(spec) or (spec.fp8 and not spec.page_size):
        return False
    is_cache = spec.page_size or spec.has_scales or spec.batch_invariant or spec.d > 512
    pays = is_cache or spec.h // spec.hg >= _WIDE_GROUP or spec.s_q <= FEW_QUERIES
    return bool(pays) and serves(_as_pages(spec))


def rewritten(spec: Spec) -> Spec:
    """What the kernels get in place of a pass."""
    if not spec.top_k:
        return spec
    return _as_pages(spec) if gathers(spec) else _as_mask(spec)


def _as_pages(spec: Spec) -> Spec:
    """`batch_invariant` also selects the softmax whose roundings a backward can rely on."""
    heads, keys = spec.top_k_h, round_up(spec.top_k, LIST_UNIT)
    tokens = spec.tokens_q if spec.by_tokens else spec.b * spec.s_q
    b = min(tokens, (LONGEST - 1) // spec.h) * heads  # a flexible plan may declare more
    return spec.replace(
        order="bshd",
        b=b,
        h=spec.h // heads,
        hg=spec.hg // heads,
        s_q=1,
        s_kv=keys,
        band=Band(),
        top_k=0,
        batch_invariant=spec.batch_invariant or spec.descriptor.is_training,
        ragged=True,
        tokens_q=b,
        tokens_kv=b * keys,
        b_kv=0,
        page_size=1,
        strided=(),
    )


def _as_mask(spec: Spec) -> Spec:
    return spec.replace(top_k=0, mask=MaskKey(spec.b, spec.top_k_h, 0, 0, False))


def run_as_pages(spec: Spec, lower: Lower[Spec, Args]) -> Runner[Args]:
    """A sequence for each query and each head of the indices, whose page table lists its keys."""
    inner, heads = lower(_as_pages(spec)), spec.top_k_h
    lse_in = layouts.lse_axes(spec.order)
    orders: dict[Name, str] = {"out": spec.order, "lse": lse_in, "max_scores": lse_in}

    @recorded
    def run(args: Args) -> None:
        steps, numbering = _with_pools(args, spec.key_order, heads > 1)
        lists = list_rows(args["indices"], args.batch(spec.order), spec.band, numbering, True)
        count, width = lists.rows.shape
        steps.seqlens = SeqlenInfo(
            *(count, 1, width, steps.k.shape[0], False, False, args.q.device),
            lens_q=lists.queries,
            lens_kv=lists.lengths,
            page_table=lists.rows,
            page_size=1,
        )
        steps.q = _one_query_each(args.q, spec.order, heads)
        if args.q_rope is not None:
            steps.q_rope = _one_query_each(args.q_rope, spec.order, heads)
        staged: Tensors = {}
        for name in args.present(orders):
            result = layouts.by_token(args[name], orders[name])
            if not result.is_contiguous():
                fresh = result.new_empty(result.shape)
                result = staged[name] = fresh.copy_(result) if name == "max_scores" else fresh
            shape = (
                count,
                *((1, spec.h // heads, spec.d_v) if name == "out" else (spec.h // heads, 1)),
            )
            setattr(steps, name, result.as_strided(shape, layouts.contiguous_strides(shape)))
        step(inner, steps)
        for name, result in staged.items():
            args[name].copy_(layouts.from_by_token(result, orders[name]))

    return run


def _one_query_each(q: Tensor, order: str, heads: int) -> Tensor:
    q = q if order == "thd" else layouts.by_token(q, order).flatten(0, 1)
    tokens, h, d = q.shape
    if heads > 1 and q.stride(0) != h * q.stride(1):
        q = q.contiguous()
    along = q.stride(0) if heads == 1 else h // heads * q.stride(1)
    return q.as_strided((tokens * heads, 1, h // heads, d), (along, along, *q.stride()[1:]))


class _Numbering(NamedTuple):
    """Of a cache's rows, so that row `n` starts `n * unit` elements after the first."""

    steps: RowSteps
    rows: int
    unit: int


def _numbering(shape: Shape, strides: Shape, by_head: bool) -> _Numbering:
    """For a tensor whose first axes are entries, tokens and heads."""
    sizes = *shape[:2], shape[2] if by_head else 1
    moves = [stride * (size > 1) for size, stride in zip(sizes, strides, strict=False)]
    unit = math.gcd(*moves) or 1
    steps = RowSteps._make(move // unit for move in moves)
    return _Numbering(steps, 1 + sum((n - 1) * x for n, x in zip(sizes, steps, strict=True)), unit)


def _with_pools(args: Args, order: str, by_head: bool) -> tuple[Args, RowSteps]:
    """k, v and any scales for each token as pools with pages of one token, which share a table.

    They are views, unless the tensors' strides are not in the same proportions.
    """
    tensors = {name: layouts.by_token(loadable(getattr(args, name)), order) for name in "kv"}
    tensors = {name: x.unsqueeze(0) if order == "thd" else x for name, x in tensors.items()}
    for name in "kv":
        if is_by_token(scale := getattr(args.scales, name, None)):
            tensors[f"scale_{name}"] = scale  # type: ignore[assignment]

    def numberings() -> list[_Numbering]:
        return [derived(_numbering, x.shape, x.stride(), by_head) for x in tensors.values()]

    found = numberings()
    if any(each.steps != found[0].steps for each in found):
        tensors = {name: x.contiguous() for name, x in tensors.items()}
        found = numberings()
    pools = {
        name: x.as_strided(
            (rows, 1, 1 if by_head else x.shape[2], *x.shape[3:]), (unit, unit, *x.stride()[2:])
        )
        for (name, x), (_, rows, unit) in zip(tensors.items(), found, strict=True)
    }
    changed = args | {"k": pools.pop("k"), "v": pools.pop("v")}
    if pools and args.scales is not None:
        k, v = (pools.get(f"scale_{name}", getattr(args.scales, name)) for name in "kv")
        changed.scales = dataclasses.replace(args.scales, k=k, v=v)
    return changed, found[0].steps


def run_as_mask(spec: Spec, lower: Lower[Spec, Args]) -> Runner[Args]:
    inner, is_forward = lower(_as_mask(spec)), spec.kind.direction == "forward"

    @recorded
    def run(args: Args) -> None:
        info, masked = args.batch(spec.order), args.copy()
        rows, keys = lengths_for(info, args.bias)
        if info.packed_q:
            masked.seqlens = info = info.bounded(rows, keys := max(keys, 1))
        tiles = mark_tiles(args["indices"], info, spec.band, rows, keys, is_forward)
        masked.mask = MaskInfo(Tiled(*tiles, rows, keys, True))
        step(inner, masked)

    return run


TOP_K_AS_PAGES: Quirk[Spec, Args] = Quirk(
    "each query has its own top-k keys",
    "they are gathered as pages of one token",
    kind=Kind.REFUSED,
    applies=lambda s: s.top_k and gathers(s),
    remedy=run_as_pages,
    kernels=(LIST_ROWS,),
    test="top_k",
)
TOP_K_AS_MASK: Quirk[Spec, Args] = Quirk(
    "this pass gathers no top-k keys",
    "they become a tiled mask, with a bit for each score",
    kind=Kind.REFUSED,
    applies=lambda s: s.top_k,
    remedy=run_as_mask,
    kernels=(MARK_TILES,),
    test="top_k",
)
