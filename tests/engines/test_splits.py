"""The host's choice of splits for a dense backward's KV tiles."""

import random

import pytest

from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.native.splits import KvTiles, Splits

CAUSAL, FULL = Band(high=0), Band()


def chosen(band, b, h, hg, rows, keys, tokens=128, resident=132):
    tiles = KvTiles(b * hg * -(-keys // tokens), tokens, hg, h // hg, b, resident)
    return tiles, tiles.even_splits(band, rows, keys)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        pytest.param((CAUSAL, 1, 8, 1, 4096, 4096), Splits(256, 0, 8, 1), id="long beside short"),
        pytest.param((FULL, 4, 10, 10, 4096, 77, 64, 264), Splits(240, 0, 1, 3), id="one wave"),
        pytest.param((FULL, 1, 1, 1, 8192, 143 * 128), Splits(132, 132, 1, 12), id="last wave"),
        pytest.param((FULL, 1, 8, 8, 4096, 4096), Splits(), id="two full waves"),
        pytest.param((CAUSAL, 2, 32, 8, 8192, 8192), Splits(), id="many waves"),
        pytest.param((CAUSAL, 1, 2, 1, 256, 256), Splits(), id="too short"),
    ],
)
def test_the_splits_fill_the_waves(call, expected):
    assert chosen(*call)[1] == expected


def test_the_slots_hold_every_split():
    """The listing kernel would otherwise never end."""
    draw = random.Random(0)
    for _ in range(500):
        band = Band(*(draw.choice([None, sign * draw.randrange(-500, 3000)]) for sign in (-1, 1)))
        b, hg, group = draw.randint(0, 3), draw.randint(1, 4), draw.choice([1, 2, 7, 71])
        rows, keys = (int(2 ** draw.uniform(-1, 14)) for _ in range(2))
        tiles, found = chosen(band, b, hg * group, hg, rows, keys, resident=draw.choice([1, 132]))
        needed = (tiles.total - found.whole_tiles) * found.of_heads * found.of_queries
        assert found == Splits() or 0 < needed <= found.slots <= 4 * tiles.resident
        assert 1 <= found.of_heads <= group
