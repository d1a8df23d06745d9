"""Making a mask's patterns, and the map of a mask's or a bias's tiles. See csrc/mask_source.cuh."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.kernels.programs import NO_PROGRAM, ProgramParams, defines_of
from cudnn_attn.kernels.structs import CSRC, Rows, address
from cudnn_attn.runtime.jit import THREADS, Kernel
from cudnn_attn.runtime.launches import empty, step
from cudnn_attn.runtime.params import Int32

TILE, WORDS = 64, 128  # tokens on a side, and 32-bit words in a pattern
SAMPLE = 31  # a map counts the shown ones among one in so many tiles
_SMALL = 2**16  # tiles. Room for a pattern for each of them takes 32 MiB
_LARGEST_TABLE = 2**18
# Strips of 128 queries. With fewer no strip is long, and with more their order matters to L2.
_SORTED = range(32, THREADS + 1)

_HIDDEN = {torch.bfloat16: 0xFF80FF80, torch.float16: 0xFC00FC00, torch.float32: 0xFF800000}


class Planes(NamedTuple):
    batch: Int32 = 0
    heads: Int32 = 0
    group: Int32 = 0
    rows: Int32 = 0
    keys: Int32 = 0

    @staticmethod
    def of(shape: Sequence[int], query_heads: int = 0) -> "Planes":
        b, h, rows, keys = shape
        return Planes(b, h, max(query_heads // h, 1), rows, keys)


class MaskSource(NamedTuple):
    data: int = 0
    patterns: int = 0
    planes: Planes = Planes()
    width: Int32 = 0
    by_row: Int32 = 0
    causal: Int32 = 0


class TileMap(NamedTuple):
    words: int = 0
    sampled: int = 0
    longest_first: int = 0
    planes: Planes = Planes()

    @staticmethod
    def at(address: int, planes: Planes, is_mask: bool = True) -> "TileMap":
        size = _sorted_words(planes) if is_mask else 0
        return TileMap(address + 8 + 8 * size, address, address + 8 if size else 0, planes)


class _MaskTiles(NamedTuple):
    map: TileMap
    mask: MaskSource


class _BiasTiles(NamedTuple):
    map: TileMap
    bias: Rows
    hidden: int
    is_wide: bool


class _Patterns(NamedTuple):
    index: int  # type: ignore[assignment]
    patterns: int
    owners: int
    known: int
    table_size: int
    planes: Planes
    either: Int32
    a: MaskSource
    b: MaskSource
    program: ProgramParams


MAP_MASK = Kernel(CSRC / "tile_map.cu", "map_mask", _MaskTiles)
SORT_STRIPS = Kernel(CSRC / "tile_map.cu", "sort_strips", TileMap)
MAP_BIAS = Kernel(CSRC / "tile_map.cu", "map_bias", _BiasTiles)


def tiles_of(shape: Sequence[int]) -> tuple[int, int, int, int]:
    b, h, rows, keys = shape
    return b, h, -(-rows // TILE), -(-keys // TILE)


def _blocks(shape: Sequence[int]) -> int:
    return -(-math.prod(tiles_of(shape)) * 32 // THREADS)


def _sorted_words(planes: Planes) -> int:
    strips = planes.rows // (2 * TILE)
    is_sorted = _SORTED.start <= strips < _SORTED.stop
    return (planes.batch * planes.heads * strips + 1) // 2 if is_sorted else 0


def _empty_map(shape: Sequence[int], device: torch.device, more: int = 0) -> Tensor:
    b, h, down, over = tiles_of(shape)
    words = down * ((over + 63) // 32) + over * ((down + 63) // 32)
    step(Tensor.zero_, made := empty((1 + more + b * h * words,), torch.int64, device))
    return made


def map_mask(mask: MaskSource, shape: Sequence[int], device: torch.device) -> Tensor:
    words = _empty_map(shape, device, size := _sorted_words(planes := Planes.of(shape)))
    tiles = TileMap.at(words.data_ptr(), planes)
    MAP_MASK.launch(device, _MaskTiles(tiles, mask), _blocks(shape))
    if size:
        SORT_STRIPS.launch(device, tiles, planes.batch * planes.heads)
    return words


def map_bias(bias: Tensor) -> Tensor:
    """The bias has 16 or 32 bits, and its rows can be read in aligned pairs."""
    words = _empty_map(bias.shape, bias.device)
    tiles = TileMap.at(words.data_ptr(), Planes.of(bias.shape), is_mask=False)
    params = _BiasTiles(tiles, Rows.of(bias, "bhsd"), _HIDDEN[bias.dtype], bias.element_size() == 4)
    MAP_BIAS.launch(bias.device, params, _blocks(bias.shape))
    return words


@functools.lru_cache(maxsize=256)
def pattern_kernels(program: str | None) -> list[Kernel[_Patterns]]:
    defines: dict[str, str] = {}
    if program is not None:  # 32 copies of fp64's long functions take half a minute to compile
        defines = defines_of(program, True) | {"UNROLLED": "1" if ":double" in program else "32"}
    entries = "every_pattern", "number_patterns", "store_patterns"
    return [Kernel(CSRC / "patterns.cu", entry, _Patterns, defines=defines) for entry in entries]


def find_patterns(
    shape: Sequence[int],
    device: torch.device,
    may_read_back: bool,
    *,
    program: tuple[str | None, ProgramParams] = (None, NO_PROGRAM),
    masks: tuple[bool, MaskSource, MaskSource] = (False, MaskSource(), MaskSource()),
    known: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The index and the patterns of a function, or of two masks: of either if the flag is set.

    For a large mask the number of patterns is read back, if it may be. Else each tile gets room.
    `known` is int8, and shaped like the index. A tile is not looked at if it has 0 or 1 there.
    """
    index = empty(tiles_of(shape), torch.int32, device)
    every, number, store = pattern_kernels(program[0])
    known = None if known is None else known.contiguous()
    params = _Patterns(
        index.data_ptr(), 0, 0, address(known), 0, Planes.of(shape), *masks, program[1]
    )
    count, last = index.numel(), every
    if may_read_back:
        size = min(2 * count, _LARGEST_TABLE)
        owners, last = index.new_zeros((size + 1,)), store
        params = params._replace(owners=owners.data_ptr(), table_size=size)
        number.launch(device, params, _blocks(shape))
        count = int(owners[size]) if count > _SMALL else count
    patterns = index.new_empty((2 + count, WORDS))
    last.launch(device, params._replace(patterns=patterns.data_ptr()), _blocks(shape))
    return index, patterns
