"""Decides whether a backward's KV tiles are split, and in a dense batch also how.

csrc/schedule/split_tiles.cu lists the splits. Work is counted in Q blocks of one head.
"""

from math import ceil
from typing import NamedTuple

from cudnn_attn.descriptor.band import Band

_BLOCK = 64  # queries. A split's range is an even number of blocks
_SHORTEST_TO_MEASURE = 40
_SHORTEST_SPLIT, _SHORTEST_EVEN_SPLIT = 16, 8
_MOST_TO_SPLIT = 2**15  # KV tiles, which one CTA must list
_SLOTS, _EVEN_SLOTS = 3, 4  # for partials of dK and dV, for each resident CTA
# What else takes time, in blocks: a tile's prologue and epilogue, the store and the sum of a
# split's partials, and the two kernels that list and sum the splits.
_TILE, _STORE, _SUM, _LAUNCHES = 2, 2, 2.5, 8
_UNEVEN = 1.05  # the last CTA's work over the mean


class Splits(NamedTuple):
    """The last fields of `QSplits`. With no slots, no tile is split."""

    slots: int = 0
    whole_tiles: int = 0  # which come first
    of_heads: int = 1  # of each other tile. With 0, the GPU goes by each tile's real size
    of_queries: int = 1


class KvTiles(NamedTuple):
    """What the host knows of a backward's KV tiles."""

    total: int
    tokens: int
    units: int  # key heads, times any slices
    group: int
    sequences: int
    resident: int  # CTAs

    def measured_splits(self, band: Band, queries: int, is_sparse: bool, sms: int) -> Splits:
        """For tiles whose sizes only the GPU knows: slots, if one may leave it idle for long."""
        total, resident = self.total, self.resident
        if band.low is not None and band.high is not None and not band.sinks:
            queries = min(queries, band.high - band.low + self.tokens)
        longest = queries * self.group / _BLOCK
        if is_sparse or band.sinks:  # a few tiles may have all of a sequence's work
            may_idle = 2 * self.sequences * self.units < resident
        else:  # a long sequence's first tile may be the longest by far
            may_idle = total * self.units < resident * sms / 3
        may_idle = may_idle or total < 2 * resident
        if not may_idle or longest < _SHORTEST_TO_MEASURE or total > _MOST_TO_SPLIT:
            return Splits()
        slots = min(_SLOTS * resident, 2 * total * ceil(longest / _SHORTEST_SPLIT))
        return Splits(slots, of_heads=0)

    def even_splits(self, band: Band, rows: int, keys: int) -> Splits:
        """For a dense batch: the same split of each tile after the full waves of the longest.

        That keeps the longest first, and lets the number of splits fit a whole number of waves.
        """
        resident, group, copies = self.resident, self.group, self.sequences * self.units
        if not 0 < self.total < 4 * resident:
            return Splits()
        sizes = sorted(_blocks_of_tiles(band, rows, keys, self.tokens), reverse=True)
        whole = copies * sizes.count(longest := sizes[0]) // resident * resident
        if not (rest := self.total - whole):
            return Splits()
        work = (copies * sum(sizes) - whole * longest) * group

        def time(splits: Splits) -> float:
            each = splits.of_heads * splits.of_queries
            overhead = _TILE + _STORE * (each > 1)
            least = _UNEVEN * (work + rest * each * overhead) / resident
            # Of the first n * resident + 1 splits, some CTA takes n + 1.
            for n, first in enumerate(range(0, rest * each, resident)):
                blocks = sizes[(whole + first // each) // copies]
                blocks = min(2 * ceil(blocks / 2 / splits.of_queries), blocks)
                blocks *= ceil(group / splits.of_heads)
                least = max(least, (n + 1) * (blocks + overhead))
            return least + (_LAUNCHES + _SUM * splits.slots / resident) * (each > 1)

        candidates = [Splits()]
        divisions = sorted({ceil(group / heads) for heads in range(1, group + 1)}, reverse=True)
        for waves in range(1, _EVEN_SLOTS + 1):
            most = min(waves * resident // rest, longest * group // _SHORTEST_EVEN_SPLIT)
            for of_heads in (n for n in divisions if n <= most):
                of_queries = min(most // of_heads, ceil(longest / 2))
                slots = rest * of_heads * of_queries
                candidates.append(Splits(slots, whole, of_heads, of_queries))
        return min(candidates, key=time)


def _blocks_of_tiles(band: Band, rows: int, keys: int, tokens: int) -> list[int]:
    """How many Q blocks of one head see each KV tile of a sequence."""
    band = band.fixed(rows, keys)
    seen = (
        band.shifted(-start).live(rows, min(tokens, keys - start))[0]
        for start in range(0, keys, tokens)
    )
    return [ceil(queries.stop / _BLOCK) - queries.start // _BLOCK for queries in seen]
