"""A tree of drafts, for an engine that takes it only as a bias."""

import math
from typing import Any

from torch import Tensor

from cudnn_attn.checks.tensors import widened
from cudnn_attn.engines.base import A, Runner
from cudnn_attn.engines.rewrites.base import Kind, Lower, Quirk, S
from cudnn_attn.engines.spec import Bias
from cudnn_attn.masks import trees
from cudnn_attn.sequences.seqlen_info import SeqlenInfo


def join_bias(spec: S, lower: Lower[S, A]) -> Runner[A]:
    own = spec.bias or Bias(1, 1, False, widened(spec.dtype), False)
    inner = lower(spec.replace(tree_drafts=0, bias=own._replace(b=spec.b, one_row=spec.s_q == 1)))

    def lengths(info: SeqlenInfo, bias: Tensor | None) -> tuple[int, int]:
        if not spec.flexible:
            return spec.s_q, spec.s_kv
        rows, keys = (1, info.longest_kv) if bias is None else bias.shape[2:]
        return max(rows, info.longest_q), keys

    def run(args: A) -> None:
        info, bias = args.batch(spec.order), args.bias
        visible = trees.to_dense(args["tree"], info, *lengths(info, bias))
        bias = visible.new_zeros((), dtype=own.dtype) if bias is None else bias
        inner(args | {"bias": bias.where(visible, -math.inf)})

    return run


TREE_AS_BIAS: Quirk[Any, Any] = Quirk(
    "it takes no tree of drafts",
    "that becomes a bias with an entry for each score",
    kind=Kind.REFUSED,
    applies=lambda s: s.tree_drafts,
    remedy=join_bias,
    test="tree",
)
