"""The tile configs, and the heuristics that choose a kernel and a schedule from a call's shapes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from cudnn_attn.descriptor.band import Band


class Tiles(NamedTuple):
    """A kernel's config. Its work tile stays in smem while blocks of the other side stream past."""

    block: int  # tokens
    stages: int  # blocks in smem
    tile_stages: int  # work tiles in smem
    warpgroups: int = 2  # that compute
    registers: int = 232  # of a consumer's thread on `sm90`; the producer gets the rest
    ctas_per_sm: int = 1
    v_stages: int = 0  # in eight bits: blocks of V in smem before they are transposed
    transposed_stages: int = 0  # and after
    cluster: int = 1  # CTAs that share the loads of K and V


class HeadClass(NamedTuple):
    """The kernels for head sizes up to `d` and `d_v`."""

    d: int
    d_v: int
    forward: Tiles
    dq: Tiles
    dkv: Tiles
    fused: Tiles | None = None
    orders_dq: bool = False  # whether a deterministic fused backward beats the split one
    fused_from: int = 0  # keys that a query sees on average
    masked_fused_from: int = 0  # keys in the tiles that it sees; with 0, the GPU does not choose
    short_forward: Tiles | None = None  # with a smaller Q tile
    tangent: Tiles | None = None  # of the forward-mode derivative
    used_columns: int | None = None  # the GEMMs skip the others, which are zero

    @property
    def is_wide(self) -> bool:
        """Whether dk and dv together are too much for one consumer's registers."""
        return self.d > 128

    @property
    def forwards(self) -> list[Tiles]:
        return [self.forward, self.short_forward] if self.short_forward else [self.forward]

    @property
    def slices(self) -> int:
        """How many consumers share the columns of one accumulator."""
        return 2 if self.d > 256 else 1

    @property
    def macros(self) -> dict[str, int | str]:
        used = {"USED_COLUMNS": self.used_columns} if self.used_columns else {}
        return {"HEAD_DIM": self.d, "HEAD_DIM_V": self.d_v, **used}


# Head sizes below their class's, with kernels of their own.
_USED_COLUMNS = {64: (32,), 128: (80, 96), 256: (160, 192)}

# Work tiles per SM in an L2 section, and in the last one. See csrc/schedule/work_tile.cuh.
_SECTION, _LAST_SECTION = 0.5, 3.0

SHOWN_BY_A_BIAS = 0.75  # a guess at the share of keys, since a bias of one row often hides padding
WITH_DROPOUT = 0.6  # at head size 64, what a key then counts for toward the fused backward
WITH_ORDERED_DQ = 0.4  # likewise, under a causal mask
_SHORT = 768  # queries, at head sizes up to 64
_VERY_SHORT = 64  # queries on average, at larger ones


def smallest_class(classes: Iterable[HeadClass], d: int, d_v: int) -> HeadClass | None:
    found = next((each for each in classes if d <= each.d and d_v <= each.d_v), None)
    enough = [n for n in _USED_COLUMNS.get(found.d, ()) if n >= max(d, d_v)] if found else []
    return found._replace(used_columns=enough[0]) if found and enough else found


def forward_tiles(heads: HeadClass, band: Band, queries: int, mean: float) -> Tiles:
    """Large tiles keep the tensor cores busier, but waste more at an edge of the band.

    `queries` is the length of a token's sequence, and `mean` that of a sequence.
    """
    if band.low is not None and band.high is not None:
        queries = min(queries, band.high - band.low)
    is_short = queries <= _SHORT * (4 if band.bounded else 1)
    is_short = is_short if heads.d == 64 else mean <= _VERY_SHORT
    return heads.short_forward if heads.short_forward and is_short else heads.forward


def prefers_fused(heads: HeadClass, band: Band, keys: float, load: float) -> bool:
    """The fused backward does 5 GEMMs a tile, and the split one 7.

    But its dQ accumulator costs as much as several hundred keys. `load` is queries x heads per SM.
    """
    seen = keys / 2 if band.bounded else keys
    if band.low is not None and band.high is not None:
        seen = min(seen, band.high - band.low)
    if load < 512:
        seen /= 2  # its preprocessing is exposed
    return seen >= heads.fused_from


class Order(NamedTuple):
    """The last fields of a `Tiling`, which order its work tiles."""

    section_tiles: int
    last_section_tiles: int
    falling_tiles: int = 2**31 - 1

    @staticmethod
    def usual(sms: int) -> "Order":
        return Order(math.ceil(_SECTION * sms), math.ceil(_LAST_SECTION * sms))


def fused_order(
    band: Band, tiles: int | None, count: int, group: int, sms: int
) -> tuple[int, Order]:
    """How many heads of a GQA group the mainloop interleaves, and the order of `count` work tiles.

    A dense sequence has `tiles` KV tiles. They all read the same Q and add to the same dQ, which
    stay in L2 only if the CTAs reach them at about the same time. That matters most with GQA.
    """
    usual = Order.usual(sms)
    alike = usual._replace(last_section_tiles=usual.section_tiles)  # equal tiles leave no tail
    if not band.bounded:
        return group, alike
    if band.low is not None and band.high is not None:
        if not band.sinks:
            return 1, alike._replace(falling_tiles=0)
        # Every query sees the sink tokens, so the last section must outlast their tiles.
        waves = (tiles or 0) // (max(band.high - band.low, 0) // 128 + 1)
        return 1, Order(usual.section_tiles, max(usual.last_section_tiles, waves * sms), 0)
    if group == 1 or band.high is None:
        return group, usual
    if tiles is None:  # varlen: with many work tiles, the short sequences fill the tail
        return group, Order(1, 1) if count >= 8 * sms else usual._replace(falling_tiles=sms)
    if tiles < 24:
        return group, Order(sms // 4 + 1, 2 * sms, sms)
    # A section is two work tiles per SM. The long ones descend together from the last query. As
    # they end, the shortest first, the others ascend from their diagonals, and so stay in step.
    size = max(2 * sms // tiles, 1)
    return group, Order(size * tiles, (size + count // tiles % size) * tiles, sms)


def masked_order(sms: int) -> Order:
    """For a fused backward under a mask. Splits fill its tail, and few heads at once suit L2."""
    usual = Order.usual(sms)
    return usual._replace(last_section_tiles=usual.last_section_tiles // 2)


def ordered_dq(band: Band, group: int, sms: int) -> Order:
    """For a deterministic fused backward, whose KV tiles take turns at each block of dQ.

    All descend, and the sections are so large that a tile starts well after the one before it.
    """
    usual, size = Order.usual(sms), (8 if band.bounded else 2) * sms // group
    return Order(max(size, usual.section_tiles), max(size, usual.last_section_tiles))
