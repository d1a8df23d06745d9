"""A tree of drafts, for an engine that takes it only as a bias."""

import dataclasses
from typing import Any

import torch

from cudnn_attn.checks.tensors import widened
from cudnn_attn.engines.args import CACHES
from cudnn_attn.engines.base import A, Runner
from cudnn_attn.engines.rewrites.base import Kind, Lower, Quirk, S
from cudnn_attn.engines.spec import Bias
from cudnn_attn.kernels.ranges import check_lengths
from cudnn_attn.masks import trees


def join_bias(spec: S, lower: Lower[S, A]) -> Runner[A]:
    """The bias also takes over ALiBi and the window's left edge, which go by a draft's depth."""
    band, own = spec.band, spec.bias or Bias(1, 1, False, widened(spec.dtype), False)
    joined, scales_bias = own._replace(b=spec.b, one_row=spec.s_q == 1), False
    if spec.slopes_b:
        wide, scales_bias = torch.promote_types(own.dtype, torch.float32), own.pre_scale
        joined = joined._replace(h=spec.h, dtype=wide, pre_scale=False)
    low = None if band.low is None else band.low - trees.slack(spec.tree_drafts)
    wider = dataclasses.replace(band, low=low, origin=None).within(spec.s_q, spec.s_kv)
    plain = spec.replace(tree_drafts=0, bias=joined, slopes_b=0, band=wider)
    inner = lower(plain if low is None else plain.replace(b_kv=0).copied(*CACHES))

    def run(args: A) -> None:
        info, bias = args.batch(spec.order), args.bias
        lengths = trees.lengths_for(info, bias) if spec.flexible else (spec.s_q, spec.s_kv)
        if info.packed_q:
            check_lengths(info := info.bounded(*lengths))
            args = args.with_seqlens(info)
        drafts = trees.Drafts(args["tree"], info, band, *lengths)
        if low is not None:
            k, v, info = drafts.without_unseen_keys(args.k, args.v, spec.order)
            args = args | {"k": k, "v": v}
            args = args if args.seqlens is None else args.with_seqlens(info)
        if scales_bias and bias is not None:
            bias = bias.to(joined.dtype) * spec.scale
        inner(args | {"bias": drafts.as_bias(bias, args.alibi_slopes, own.dtype)})

    return run


TREE_AS_BIAS: Quirk[Any, Any] = Quirk(
    "it takes no tree of drafts",
    "that becomes a bias with an entry for each score",
    kind=Kind.REFUSED,
    applies=lambda s: s.tree_drafts,
    remedy=join_bias,
    test="tree",
)
