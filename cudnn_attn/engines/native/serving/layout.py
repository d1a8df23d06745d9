"""Chooses a serving step's kernels for one call's sizes, and lays out their workspace."""

import itertools
from typing import Literal, NamedTuple

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.native.params import SplitRule
from cudnn_attn.engines.native.problem import LONGEST, Sizes
from cudnn_attn.engines.native.serving.kernels import Variant
from cudnn_attn.engines.spec import Spec
from cudnn_attn.errors import UnsupportedError

_ENTRY_BYTES = 48  # of a `SplitSequence`
MOST_INLINE = 128  # sequences, which an `InlineSchedule` reads 32 at a time
_MOST_COMBINED = 2**16  # numbers


class ServingLayout(NamedTuple):
    # decode.cu; or serving.cu, with its `InlineSchedule` or after schedule_splits.cu
    way: Literal["decode", "small", "listed"]
    narrow: bool  # of the `Variant`
    rule: SplitRule
    entries: int  # for each key head: tiles and their splits at most, or a decode's ranges
    partials: int  # results for each key head, at most
    partial_rows: int
    starts: tuple[int, ...]  # offsets of the workspace's parts, and of its end


def layout_of(spec: Spec, variant: Variant, sizes: Sizes, longest: int, sms: int) -> ServingLayout:
    """No sequence has more than `longest` queries."""
    group = spec.h // spec.hg
    if sizes.rows * group >= LONGEST:
        raise UnsupportedError({variant.arch.name: "takes no 2**29 queries and heads of a group"})
    if found := _decode(spec, variant, sizes, longest, sms):
        return found
    rows = min(sizes.typical(sizes.rows), longest) * group
    narrow = variant.has_narrow_form and rows <= variant._replace(narrow=True).rows
    return _split(spec, variant._replace(narrow=narrow), sizes, longest, sms)


def _decode(
    spec: Spec, variant: Variant, sizes: Sizes, longest: int, sms: int
) -> ServingLayout | None:
    tiles, group = variant.decode_tiles, spec.h // spec.hg
    if tiles is None or (longest if sizes.mean(sizes.rows) > 1 else 1) * group > tiles.rows:
        return None
    key_blocks = -(-_widest(spec, sizes, longest) // tiles.block) + bool(spec.band.sinks)
    each = -(-key_blocks // tiles.teams) + tiles.tile_overhead
    steps = sizes.most_tiles(sizes.rows * group, tiles.rows) * each - tiles.tile_overhead
    # Small CTAs would spread over the SMs that a margin keeps free.
    slots = sms * (1 if spec.descriptor.sm_margin else tiles.ctas_per_sm)
    ranges, rows = min(slots // spec.hg, steps), min(tiles.rows, longest * group)
    fits = ranges and sizes.b <= tiles.most_sequences and steps < LONGEST
    # One CTA combines all of a sequence's partial results, where merge_splits.cu has the whole GPU.
    is_combine_bound = ranges * rows * spec.d_v >= _MOST_COMBINED * sizes.b * (
        1 + variant.is_sliced
    )
    may_split = variant.is_sliced or (variant.arch.is_persistent and not variant.widens)
    if (is_combine_bound and may_split) or not fits:
        return None
    rule = SplitRule(tiles.rows, group, spec.hg, 0, 0, ranges, 0, 0)
    partials = 2 * ranges * (ranges > 1)
    starts = _starts(spec, [0] * 6, 8 * ranges * spec.hg, partials * rows)
    return ServingLayout("decode", False, rule, ranges, partials, rows, starts)


def _split(spec: Spec, variant: Variant, sizes: Sizes, longest: int, sms: int) -> ServingLayout:
    tiles, group = variant.tiles, spec.h // spec.hg
    rows, slots = min(variant.rows, longest * group), sms * tiles.ctas_per_sm
    widest, shortest = _widest(spec, sizes, rows), 2 if rows <= 16 else 4
    # If each sequence's own tiles fill the GPU, none can leave it waiting.
    own_tiles = 0 if sizes.packed and sizes.b > 1 else sizes.rows * group // variant.rows
    if spec.batch_invariant or own_tiles * spec.hg >= slots:
        shortest = LONGEST // tiles.block
    whole = sizes.most_tiles(sizes.rows * group, variant.rows)
    likely = min(whole, sizes.b * -(-longest * group // variant.rows))  # `longest` is a hint
    is_small = sizes.b <= MOST_INLINE and max(2 * likely, whole) * spec.hg <= slots
    most_splits = -(-widest // (tiles.block * shortest))
    # A `SplitRule` makes no split shorter than this many of them allow.
    most = min(4 * slots // spec.hg, 2 * whole * most_splits) + 1
    rule = SplitRule(variant.rows, group, spec.hg, tiles.block, widest, slots, shortest, most)
    partials = (most + 1) * (most_splits > 1)
    entries = whole + partials
    if is_small:  # the rule then makes no more work tiles than there are slots
        entries = min(slots // spec.hg, whole * max(most_splits, 1))
        partials = entries * (most_splits > 1)
    lists = [16, 32, 4 * sizes.b, 4 * sizes.b, _ENTRY_BYTES * entries, _ENTRY_BYTES * partials]
    starts = _starts(spec, lists, 0, partials * rows)
    way: Literal["small", "listed"] = "small" if is_small else "listed"
    return ServingLayout(way, variant.narrow, rule, entries, partials, rows, starts)


def _widest(spec: Spec, sizes: Sizes, queries: int) -> int:
    """How many keys so many queries of one sequence can see."""
    band = spec.band
    if band.low is None or band.high is None:
        return sizes.keys
    return min(sizes.keys, max(band.high - band.low, 0) + band.sinks + queries)


def _starts(spec: Spec, lists: list[int], flags: int, partial_rows: int) -> tuple[int, ...]:
    lses = 4 * partial_rows * spec.hg
    parts = 0, *lists, flags, lses, lses * spec.d_v
    return tuple(itertools.accumulate(round_up(part, 128) for part in parts))
