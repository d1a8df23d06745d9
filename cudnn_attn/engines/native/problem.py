"""The params that describe a call: its sizes, its options and its work tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.native import kernels
from cudnn_attn.engines.native.heuristics import Order
from cudnn_attn.engines.native.params import (
    Listing,
    Listings,
    Problem,
    Schedule,
    Strides,
    Tiling,
)
from cudnn_attn.engines.spec import Spec
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.structs import SeqlenParams
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

LONGEST = 2**29  # tokens, so that sums of positions and offsets fit in 32 bits


class Sizes(NamedTuple):
    """A call's own, which may be below those of its plan."""

    b: int
    rows: int
    keys: int
    packed: bool

    @staticmethod
    def of(info: SeqlenInfo) -> "Sizes":
        return Sizes(info.b, info.rows, info.keys, info.packed_q)

    def mean(self, length: int) -> float:
        """The mean seqlen, on the side whose tensors have this length."""
        return length / max(self.b, 1) if self.packed else length

    def typical(self, length: int) -> int:
        """The length of a token's sequence. Those of a packed batch are taken to vary widely."""
        return min(length, int(2 * self.mean(length)))

    def most_tiles(self, length: int, tokens: int) -> int:
        """A bound on the tiles of `tokens` tokens, on the side whose tensors have this length."""
        return length // tokens + self.b if self.packed else self.b * -(-length // tokens)


class WorkTiles(NamedTuple):
    """A kernel's Q tiles or KV tiles."""

    tiling: Tiling
    by_keys: bool
    tokens: int
    tiles: int  # of one head, at most
    total: int  # of all heads, at most
    may_split: bool = False

    @staticmethod
    def of(sizes: Sizes, by_keys: bool, tiling: Tiling) -> "WorkTiles":
        tiles = sizes.most_tiles(sizes.keys if by_keys else sizes.rows, tiling.tokens)
        return WorkTiles(tiling, by_keys, tiling.tokens, tiles, tiles * tiling.units)

    @staticmethod
    def of_queries(spec: Spec, sizes: Sizes, tiles: int, sms: int) -> "WorkTiles":
        """Of `tiles` x 64 rows. Packing heads of a GQA group wastes less at the diagonal."""
        heads = 1 if spec.h // spec.hg % tiles or not kernels.group_shares_tiles(spec) else tiles
        tiling = Tiling(64 * tiles // heads, spec.h // heads, heads, 1, *Order.usual(sms))
        return WorkTiles.of(sizes, False, tiling)


def problem_of(engine: str, spec: Spec, sizes: Sizes, stats_rows: int = 0) -> Problem:
    def strides(axes: str, tokens: int, heads: int, d: int = 1) -> Strides:
        shape = layouts.shape_in(axes, b=sizes.b, s=tokens, h=heads, d=d)
        steps = dict(zip(axes.replace("t", "s"), layouts.contiguous_strides(shape), strict=True))
        return Strides(steps.get("b", 0), steps["s"], steps["h"])

    if sizes.rows >= LONGEST or sizes.keys >= LONGEST:  # only a flexible plan finds out so late
        raise UnsupportedError({engine: "takes no 2**29 tokens"})
    band, order = spec.band, spec.order
    return Problem(
        out=strides(order, sizes.rows, spec.h, spec.d_v),
        lse=strides(layouts.lse_axes(order), sizes.rows, spec.h),
        dq=strides(order, sizes.rows, spec.h, spec.d),
        dk=strides(order, sizes.keys, spec.hg, spec.d),
        dv=strides(order, sizes.keys, spec.hg, spec.d_v),
        stats_rows=stats_rows,
        sequences=sizes.b,
        packed=sizes.packed,
        rows=sizes.rows,
        keys=sizes.keys,
        heads=spec.h,
        group=spec.h // spec.hg,
        d=spec.d,
        d_v=spec.d_v,
        low=-LONGEST if band.low is None else band.low,
        high=LONGEST if band.high is None else band.high,
        origin=band.origin or 0,
        sink_tokens=band.sinks,
        per_sequence_offset=band.per_sequence_offset,
        scale=spec.scale,
        softcap=spec.softcap,
        factor=(spec.softcap or spec.scale) / math.log(2),
        group_inverse=(2**31 - 1) // (spec.h // spec.hg),
    )


def list_bytes(sizes: Sizes, sides: Sequence[WorkTiles]) -> int:
    """The workspace of `schedule`."""
    return round_up(sum(16 + 2 * round_up(4 * sizes.b, 16) + 32 * x.tiles for x in sides), 128)


def schedule(info: SeqlenInfo | None, sides: Sequence[WorkTiles], at: int) -> list[Schedule]:
    """Launches the kernel that writes each side's varlen schedule, from address `at` on."""
    if info is None:
        return [Schedule()] * len(sides)
    column, listings, offset = round_up(4 * info.b, 16), [], 0
    for side in sides:
        starts = offset, offset + 16, offset + 16 + column, offset + 16 + 2 * column
        lists = Schedule(*(at + x for x in starts))
        listings.append(Listing(lists, side.by_keys, side.tokens, side.may_split))
        offset = starts[-1] + 32 * side.tiles
    params = Listings(tuple(listings), SeqlenParams.of(info))
    kernels.SCHEDULE.launch(info.device, params, len(sides))
    return [listing.schedule for listing in listings]
