"""Runs a ragged backward on a graph that declares little more than the call has.

The small kernels around it launch CTAs for every declared token of every declared sequence. A
dropout mask follows the declared sizes, so a forward with dropout declares the same.
"""

import functools

from cudnn_attn.checks.values import next_power_of_2
from cudnn_attn.engines import maxima
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.errors import invalid
from cudnn_attn.sequences.lengths import is_capturing
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

_CHEAP_ROWS = 2**18  # declared tokens times heads, whose CTAs take about 40 microseconds


def may_declare_too_much(spec: GraphSpec) -> bool:
    """A bias or a mask bounds the lengths already."""
    is_involved = spec.backward or spec.dropout or (spec.packed and spec.descriptor.is_training)
    is_large = spec.b * max(spec.s_q, spec.s_kv) * spec.h > _CHEAP_ROWS
    return bool(is_involved and spec.by_tokens and is_large and not (spec.bias or spec.mask))


def declare_less(spec: GraphSpec, lower: Lower) -> Runner:
    @functools.cache
    def declaring(b: int, s_q: int, s_kv: int) -> Runner:
        slopes_b = b if spec.slopes_b > 1 else spec.slopes_b
        return lower(spec.replace(b=b, s_q=s_q, s_kv=s_kv, slopes_b=slopes_b))

    whole, guess = declaring(spec.b, spec.s_q, spec.s_kv), maxima.Guess()

    def is_worth_reading(info: SeqlenInfo) -> bool:
        is_large = info.b * max(info.rows, info.keys) * spec.h > _CHEAP_ROWS
        return is_large and maxima.lacks_maxima(info)

    def run(args: GraphArgs) -> None:
        reads = is_worth_reading(info := args.batch(spec.order))
        if reads and spec.dropout and is_capturing(info.device):
            expected = "a length with dropout, as none can be read back during a graph capture"
            raise invalid("max_len_q" if info.max_len_q is None else "max_len_kv", None, expected)
        is_guessed = reads and not spec.backward
        if is_guessed and spec.dropout:  # a side may have a hint, and that must be reported
            info = info.bounded(info.longest_q, info.longest_kv)
        b = min(next_power_of_2(max(info.b, 4)), spec.b)
        least = max(_CHEAP_ROWS // (2 * b * spec.h), 128)

        def rounded(s_q: int, s_kv: int) -> maxima.Bounds:
            s_q, s_kv = (next_power_of_2(max(size, least)) for size in (s_q, s_kv))
            return min(s_q, spec.s_q), min(s_kv, spec.s_kv)

        def launch(bounds: maxima.Bounds) -> None:
            limited = info.on_trial(*bounds) if is_guessed else info.bounded(*bounds)
            declaring(b, *bounds)(args.with_seqlens(limited) if info.packed_q else args)

        if not (spec.backward or spec.dropout):
            if reads:
                maxima.start_reading(info)
            whole(args)
        elif is_guessed:
            guess.run(info, rounded, launch)
        else:
            launch(rounded(*maxima.longest(info) if reads else (info.longest_q, info.longest_kv)))

    return run
