"""The table of defaults. A pass runs on the engine of the first row that holds, if that takes it.

No rule puts a compile on one shape: our own kernels and those of `cudnn_intervals` serve every
length. docs/gpus.md has the outcome for each GPU, and a test keeps that table true.
"""

from collections.abc import Callable
from typing import NamedTuple

from cudnn_attn.descriptor.buckets import is_decode_step
from cudnn_attn.engines.base import Engine
from cudnn_attn.engines.native.serving.scope import may_decode, serves
from cudnn_attn.engines.registry import CUDNN, FLEX, REFERENCE, SM80, SM90, TORCH
from cudnn_attn.engines.spec import Spec
from cudnn_attn.runtime import settings
from cudnn_attn.runtime.target import Target

_LONG = 1024  # queries
_SMALL_PAGE = 4  # tokens
_LARGE_WORKSPACE = 2**30  # bytes


class Rule(NamedTuple):
    reason: str
    engine: Engine
    holds: Callable[[Spec, Target], object]


def _suits_sm90(spec: Spec) -> bool:
    """Only cudnn splits the keys of one query that has a bias.

    With sink logits its splits round the output three times, which training should not pay.
    """
    is_split = may_decode(spec) and (spec.s_q == 1 or not spec.bias)
    is_split = is_split and not (spec.sink_logits and spec.descriptor.is_training)
    return serves(spec) or spec.fp8 or not (spec.has_scales or is_split)


def _is_slow_on_cudnn(spec: Spec) -> bool:
    """Off Hopper, cudnn widens an FP8 cache at each call, and takes a tree as a bias.

    Its decode splits no keys in a mixed step or with ALiBi, and has no kernel of its own for head
    sizes over 256. Its prefill is half as fast on small pages. Over pages, a bias, a mask or a
    score_mod takes it many times as long.
    """
    is_mixed = not is_decode_step(spec.b, spec.s_q, spec.s_kv)
    is_slow = is_mixed or spec.slopes_b or spec.d > 256
    is_slow = is_slow if may_decode(spec) else 0 < spec.page_size <= _SMALL_PAGE
    has_terms = spec.page_size and (spec.bias or spec.mask or spec.score_mod)
    is_fp8_cache = spec.has_scales and (spec.page_size or not spec.fp8)
    return serves(spec) and bool(is_fp8_cache or spec.tree_drafts or is_slow or has_terms)


# cudnn draws a dropout mask of its own. So with dropout, no rule that comes ahead of it may depend
# on the pass or on the grad mode.
RULES = (
    Rule("its dropout is the same on any plan", SM90, lambda s, t: t.sm == 90 and s.dropout),
    Rule(
        "it draws one dropout mask, whether or not a captured tensor gets a gradient",
        SM80,
        lambda s, t: t.sm not in (0, 90) and s.dropout and s.score_mod,
    ),
    Rule("the frontend has a kernel that gathers in a backward", CUDNN, lambda s, t: s.kind.v_in_k),
    Rule(
        "it gathers top-k keys, or makes tiles of them", SM90, lambda s, t: t.sm == 90 and s.top_k
    ),
    Rule(
        "it gathers top-k keys, or makes tiles of them",
        SM80,
        lambda s, t: t.sm not in (0, 90) and s.top_k,
    ),
    Rule(
        "it skips a mask's empty tiles, and compiles a score_mod into its kernels",
        SM90,
        lambda s, t: t.sm == 90 and (s.mask or s.score_mod),
    ),
    Rule(
        "it skips a mask's empty tiles, and compiles a score_mod into its kernels",
        SM80,
        lambda s, t: t.sm // 10 in (8, 12) and (s.mask or s.score_mod),
    ),
    Rule("it skips a mask's empty tiles, which cudnn does not", FLEX, lambda s, t: s.mask),
    Rule(
        "it repeats bit for bit with no large workspace, on a plan for any shape",
        SM90,
        lambda s, t: t.sm == 90 and s.descriptor.deterministic and s.descriptor.is_training,
    ),
    Rule("our own kernels measure faster", SM90, lambda s, t: t.sm == 90 and _suits_sm90(s)),
    Rule(
        "cudnn is slow on this serving step",
        SM80,
        lambda s, t: t.sm not in (0, 90) and _is_slow_on_cudnn(s),
    ),
    Rule(
        "it runs a long window and its sink tokens in one launch",
        FLEX,
        lambda s, t: s.band.sinks and s.s_q >= _LONG and not s.flexible,
    ),
    Rule(
        "a deterministic backward would take over 1 GiB on cudnn",
        FLEX,
        lambda s, t: s.deterministic and 2 * s.scores > _LARGE_WORKSPACE,
    ),
    Rule("it builds quickly, and takes the most", CUDNN, lambda s, t: True),
    Rule("it takes some of what cudnn refuses", SM90, lambda s, t: t.sm == 90),
    Rule("it takes some of what cudnn refuses", SM80, lambda s, t: t.sm >= 80),
    Rule(
        "CUDNN_ATTN_ENGINES leaves out cudnn",
        FLEX,
        lambda s, t: CUDNN.name not in settings.engines(),
    ),
    Rule(
        "PyTorch's own kernels take what cudnn refuses",
        TORCH,
        lambda s, t: t.sm or REFERENCE.name not in settings.engines(),
    ),
    Rule("it takes whatever the others refuse", REFERENCE, lambda s, t: True),
)
