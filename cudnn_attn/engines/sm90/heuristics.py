"""The sizes of tiles, and the choices that are made anew for each call's shapes."""

import math
from typing import NamedTuple

from cudnn_attn.descriptor.band import Band


class Tiles(NamedTuple):
    """One kernel's. An item's tiles stay while `block` tokens of the other side stream past."""

    block: int
    stages: int  # blocks in shared memory
    item_stages: int  # items in shared memory
    warpgroups: int = 2  # consumers
    registers: int = 232  # of a consumer's thread; the producer gets the rest
    residents: int = 1  # blocks on a multiprocessor


class HeadClass(NamedTuple):
    """The kernels for head sizes up to `d` and `d_v`."""

    d: int
    d_v: int
    forward: Tiles
    dq: Tiles
    dkv: Tiles
    one_pass: Tiles | None = None
    short_forward: Tiles | None = None  # with fewer rows in an item
    used_columns: int | None = None  # if the head sizes leave the others empty

    @property
    def is_wide(self) -> bool:
        """Whether dk and dv together are too much for one consumer's registers."""
        return self.d > 128

    @property
    def forwards(self) -> list[Tiles]:
        return [self.forward, self.short_forward] if self.short_forward else [self.forward]

    @property
    def slices(self) -> int:
        """The parts that the columns of a result are cut into."""
        return 2 if self.d > 256 else 1


HEAD_CLASSES = (
    HeadClass(
        64,
        64,
        forward=Tiles(128, 3, 2, warpgroups=3, registers=160),
        dq=Tiles(128, 3, 2),
        dkv=Tiles(64, 4, 2),
        one_pass=Tiles(128, 2, 1, registers=240),
    ),
    HeadClass(
        128,
        128,
        forward=Tiles(128, 3, 1),
        dq=Tiles(64, 4, 1),
        dkv=Tiles(64, 3, 2, registers=240),
        one_pass=Tiles(64, 3, 1, registers=240),
    ),
    HeadClass(192, 128, forward=Tiles(128, 2, 1), dq=Tiles(64, 3, 1), dkv=Tiles(64, 3, 1)),
    HeadClass(256, 256, forward=Tiles(80, 2, 1), dq=Tiles(48, 2, 1), dkv=Tiles(64, 2, 1)),
    HeadClass(512, 512, forward=Tiles(32, 2, 1), dq=Tiles(16, 3, 1), dkv=Tiles(16, 2, 1)),
)

# On short sequences, small blocks that share a multiprocessor waste less of a tile, and one works
# while another starts or ends an item. They would spread over those that `sm_margin` keeps free.
_WITH_NO_MARGIN = {
    64: HEAD_CLASSES[0]._replace(
        short_forward=Tiles(64, 3, 2, warpgroups=1, registers=136, residents=3),
        dq=Tiles(64, 2, 2, warpgroups=1, registers=136, residents=3),
        dkv=Tiles(64, 4, 2, warpgroups=1, residents=2),
    ),
    128: HEAD_CLASSES[1]._replace(short_forward=Tiles(64, 2, 2, warpgroups=1, residents=2)),
}

# Head sizes below their class's, with kernels of their own.
_USED_COLUMNS = {64: (32,), 128: (80, 96), 256: (160, 192)}

# Items in a section of the work, and in the last one, for each multiprocessor. See csrc/work.cuh.
_SECTION, _LAST_SECTION = 0.5, 3.0

_ONE_PASS_FROM = {64: 500, 128: 768}  # keys that a query sees on average, by head size
ONE_PASS_UNDER_A_MASK_FROM = {64: 500, 128: 900}  # keys in the tiles that it sees
SHOWN_BY_A_BIAS = 0.75  # a guess at the share of keys, since a bias of one row often hides padding
_SHORT = 768  # queries, at head sizes up to 64
_VERY_SHORT = 64  # queries on average, at larger ones
_SHORTEST_SPLIT = 512  # queries, over all the heads of a group


def head_class(d: int, d_v: int, has_margin: bool = False, walks: bool = False) -> HeadClass | None:
    """`walks` tells that blocks must fit the 64 x 64 tiles of a mask's or a bias's map."""
    found = next((each for each in HEAD_CLASSES if d <= each.d and d_v <= each.d_v), None)
    if found and not has_margin:
        found = _WITH_NO_MARGIN.get(found.d, found)
    if found and (enough := [n for n in _USED_COLUMNS.get(found.d, ()) if n >= max(d, d_v)]):
        found = found._replace(used_columns=enough[0])
    if found and walks and found.d == 64:  # 192 rows would straddle the blocks of a sparse mask
        return found._replace(forward=Tiles(128, 3, 2))
    if found and walks and found.d == 256:
        return found._replace(forward=Tiles(64, 2, 1), dq=Tiles(32, 3, 1))
    return found


def forward_tiles(heads: HeadClass, band: Band, queries: int, mean: float) -> Tiles:
    """Large tiles keep the tensor cores busier, but waste more at an edge of the band.

    `queries` is the length of a token's sequence, and `mean` that of a sequence.
    """
    if band.low is not None and band.high is not None:
        queries = min(queries, band.high - band.low)
    is_short = queries <= _SHORT * (4 if band.bounded else 1)
    is_short = is_short if heads.d == 64 else mean <= _VERY_SHORT
    return heads.short_forward if heads.short_forward and is_short else heads.forward


def prefers_one_pass(heads: HeadClass, band: Band, keys: float, group: int, load: float) -> bool:
    """It has five products for seven, but dq's sums cost as much as several hundred keys do.

    `load` counts the queries of all heads, for each multiprocessor.
    """
    seen = keys / 2 if band.bounded else keys
    if band.low is not None and band.high is not None:
        seen = min(seen, band.high - band.low)
    if heads.d == 64 and band.bounded and group > 4 and load < 3 * 128 * group:
        seen /= 2.5  # its few, long items end unevenly
    elif load < 512:
        seen /= 2  # it is slower to start
    return seen >= _ONE_PASS_FROM[heads.d]


class Order(NamedTuple):
    """The end of a `Tiling`: in which order the items run."""

    section_items: int
    last_section_items: int
    falling_items: int = 2**31 - 1

    @staticmethod
    def usual(blocks: int) -> "Order":
        return Order(math.ceil(_SECTION * blocks), math.ceil(_LAST_SECTION * blocks))


def one_pass_order(
    band: Band, tiles: int | None, items: int, group: int, blocks: int
) -> tuple[int, Order]:
    """How many heads take each step together, and the order. `tiles` is a dense sequence's.

    The items of a unit read the same queries and add to the same sums. Those stay in the L2 cache
    only if the items reach them at about the same time, which matters most for a group of heads.
    """
    usual = Order.usual(blocks)
    alike = usual._replace(last_section_items=usual.section_items)  # such items end together
    if not band.bounded:
        return group, alike
    if band.low is not None and band.high is not None:
        if not band.sinks:
            return 1, alike._replace(falling_items=0)
        # Every query sees the sink tokens, so the last section must outlast their items.
        waves = (tiles or 0) // (max(band.high - band.low, 0) // 128 + 1)
        return 1, Order(usual.section_items, max(usual.last_section_items, waves * blocks), 0)
    if group == 1 or band.high is None:
        return group, usual
    if tiles is None:  # with many items, those of the shorter sequences even out the end
        return group, Order(1, 1) if items >= 8 * blocks else usual._replace(falling_items=blocks)
    if tiles < 24:
        return group, Order(blocks // 4 + 1, 2 * blocks, blocks)
    # A section is two items for each block. The long ones start together at the last query. As they
    # end, the shortest first, the others start at their diagonals and so keep abreast.
    size = max(2 * blocks // tiles, 1)
    return group, Order(size * tiles, (size + items // tiles % size) * tiles, blocks)


def splits(items: int, queries: int, multiprocessors: int) -> int:
    """Into how many items each tile of keys is cut, when the tiles alone cannot fill the GPU."""
    if not items or items >= 1.5 * multiprocessors:
        return 1
    return max(min(2 * multiprocessors // items, queries // _SHORTEST_SPLIT), 1)
