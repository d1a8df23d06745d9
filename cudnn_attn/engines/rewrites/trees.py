"""A tree of drafts, for an engine that takes it only as a bias."""

from typing import Any

from cudnn_attn.checks.tensors import widened
from cudnn_attn.engines.base import A, Runner
from cudnn_attn.engines.rewrites.base import Kind, Lower, Quirk, S
from cudnn_attn.engines.spec import Bias
from cudnn_attn.masks import trees


def join_bias(spec: S, lower: Lower[S, A]) -> Runner[A]:
    own = spec.bias or Bias(1, 1, False, widened(spec.dtype), False)
    inner = lower(spec.replace(tree_drafts=0, bias=own._replace(b=spec.b, one_row=spec.s_q == 1)))
    lengths = None if spec.flexible else (spec.s_q, spec.s_kv)

    def run(args: A) -> None:
        bias = trees.as_bias(args["tree"], args.batch(spec.order), args.bias, own.dtype, lengths)
        inner(args | {"bias": bias})

    return run


TREE_AS_BIAS: Quirk[Any, Any] = Quirk(
    "it takes no tree of drafts",
    "that becomes a bias with an entry for each score",
    kind=Kind.REFUSED,
    applies=lambda s: s.tree_drafts,
    remedy=join_bias,
    test="tree",
)
