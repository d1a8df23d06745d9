"""A call's inputs besides q, k and v."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from cudnn_attn.functions.program import Traced
from cudnn_attn.masks import Mask, PackedMask, TopKMask, TreeMask
from cudnn_attn.masks.forms import Form
from cudnn_attn.scales import Scales
from cudnn_attn.sequences import Seqs

AnyMask = Mask | PackedMask | TopKMask | TreeMask | Tensor
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]


class Inputs(NamedTuple):
    seqs: Seqs | None = None
    bias: Tensor | None = None
    rng: Tensor | None = None
    mask: Form | None = None
    alibi_slopes: Tensor | None = None
    sink_logits: Tensor | None = None
    scales: Scales | None = None
    score_mod: Traced | None = None
    max_scores: Tensor | None = None  # the one that a forward writes
    tree: Tensor | None = None
    indices: Tensor | None = None
    q_rope: Tensor | None = None


# Of `attention` and of a `Plan`. A tree or the indices of top-k keys come as the mask.
ARGUMENTS = Inputs._fields[:-3]
