"""The table of defaults. A pass runs on the first choice that holds and that takes it.

No rule puts a compile of several seconds on one shape: the kernels of `cudnn_intervals` serve every
length. docs/engines.md lists the rows, and a test keeps that list true.
"""

from collections.abc import Callable
from typing import NamedTuple

from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.resolved import Resolved
from cudnn_attn.engines.base import Choice, Variant
from cudnn_attn.engines.cudnn import engine as cudnn
from cudnn_attn.engines.flex import engine as intervals
from cudnn_attn.runtime.target import Site

INTERVALS, COMPOSITE = Choice(intervals.NAME), Choice(cudnn.NAME, composite=True)
_LONG = 1024  # queries
_MANY_SCORES = 2**28  # with fewer, the interval engine's host time shows
_LARGE_WORKSPACE = 2**30  # bytes


class Rule(NamedTuple):
    reason: str
    choice: Choice
    holds: Callable[[Resolved, Variant, Site], object]


def _scores(desc: Resolved) -> int:
    return desc.b * desc.h * desc.s_q * desc.s_kv


def _is_long_and_fixed(desc: Resolved) -> bool:
    return desc.s_q >= _LONG and not desc.flexible


def _gains_on_intervals(desc: Resolved, variant: Variant, site: Site) -> bool:
    """A deterministic result must not depend on what the process did before."""
    fits = site.sm == 90 and not (desc.has_lengths or desc.deterministic)
    large = _is_long_and_fixed(desc) and _scores(desc) >= _MANY_SCORES
    gains = variant.backward or desc.s_kv >= 4096
    return fits and large and gains and intervals.is_compiled(desc, variant, site)


def _gains_as_composite(desc: Resolved, variant: Variant, site: Site) -> bool:
    plain = not (variant.backward or desc.has_bias) and max(desc.d, desc.d_v) <= 256
    return plain and site.sm == 90 and site.version < 92500


RULES = (
    Rule("only it skips a mask's hidden tiles", INTERVALS, lambda d, v, s: d.has_mask),
    Rule(
        "it runs a long window and its sink tokens in one launch",
        INTERVALS,
        lambda d, v, s: Band.of(d).sinks and _is_long_and_fixed(d),
    ),
    Rule(
        "a deterministic backward would take over 1 GiB on cudnn",
        INTERVALS,
        lambda d, v, s: v.backward and d.deterministic and 2 * _scores(d) > _LARGE_WORKSPACE,
    ),
    Rule("it is faster on a large batch, and is compiled already", INTERVALS, _gains_on_intervals),
    Rule(
        "below cuDNN 9.25, a composite forward is up to 8% faster", COMPOSITE, _gains_as_composite
    ),
    Rule("it builds quickly, and takes the most", cudnn.PLAIN, lambda d, v, s: True),
)
