"""The instantiations of the serving kernels."""

import functools
from typing import Any, NamedTuple

import torch

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.native.heuristics import Tiles
from cudnn_attn.engines.native.kernels import CSRC, ELEMENTS, persistent, shared_bytes
from cudnn_attn.engines.native.params import ServingParams, SplitListing
from cudnn_attn.engines.spec import Spec
from cudnn_attn.runtime.jit import Kernel

SCHEDULE_SPLITS = Kernel(
    CSRC / "kv/schedule_splits.cu", "schedule_splits", SplitListing, defines={"ELEMENT": "bf16"}
)


class CacheClass(NamedTuple):
    """The kernels for head sizes up to `d` and `d_v`, and the keys in their KV blocks."""

    d: int
    d_v: int
    wide: int  # for two consumers
    narrow: int = 0  # for one consumer, with two CTAs on an SM


CACHE_CLASSES = (
    CacheClass(64, 64, 128, 128),
    CacheClass(128, 128, 128, 64),
    CacheClass(192, 128, 128, 32),
    CacheClass(256, 256, 64),
    CacheClass(576, 512, 32),
)


def cache_class(d: int, d_v: int) -> CacheClass | None:
    return next((each for each in CACHE_CLASSES if d <= each.d and d_v <= each.d_v), None)


class Variant(NamedTuple):
    """All that the kernel is compiled for. The last two are chosen for each call."""

    heads: CacheClass
    dtype: torch.dtype
    softcap: bool = False
    alibi: bool = False
    tree: bool = False
    fp8: bool = False
    depths: bool = False  # the tree meets a window or ALiBi
    invariant: bool = False
    narrow: bool = False
    v_in_k: bool = False

    @staticmethod
    def of(spec: Spec) -> "Variant":
        heads = cache_class(spec.d, spec.d_v)
        assert heads is not None
        # Small CTAs would spread over all SMs, and a call's sizes choose them.
        if spec.descriptor.sm_margin or spec.batch_invariant:
            heads = heads._replace(narrow=0)
        options = spec.softcap, spec.slopes_b, spec.tree_drafts, spec.has_scales
        depths = spec.tree_drafts and (spec.band.low is not None or spec.slopes_b)
        return Variant(heads, spec.dtype, *map(bool, (*options, depths, spec.batch_invariant)))

    @property
    def is_sliced(self) -> bool:
        """Whether the two consumers take the same rows, and half of the columns each."""
        return self.heads.d > 256

    @property
    def rows(self) -> int:
        return 64 if self.narrow or self.is_sliced else 128

    @property
    def tiles(self) -> Tiles:
        """With as many stages as smem holds, less those that an FP8 cache needs."""
        heads = self.heads
        # The FP8 conversion needs more producer registers, where the consumers can spare them.
        fewer = 16 * (self.fp8 and heads.d <= 192)
        tiles = Tiles(heads.wide, 0, 1, registers=224 - fewer)
        if self.fp8 and heads.d == 192:  # its own stages leave no room for such blocks
            tiles = tiles._replace(block=64)
        if self.narrow:
            tiles = Tiles(heads.narrow, 0, 1, 1, registers=200 - fewer, ctas_per_sm=2)
        if self.v_in_k and not self.fp8:  # there is room for blocks twice as large
            tiles = tiles._replace(block=2 * tiles.block)
        room = self._room(tiles) - self.fp8 * _FP8_STAGES * tiles.block * heads.d
        stages = room // self._stage_bytes(tiles)
        return tiles._replace(stages=min(max(stages, 2), _MOST_STAGES))

    @property
    def box(self) -> int:
        """The rows that one of the producer's warps loads by TMA at a time."""
        return min(self.tiles.block // _LOADING_WARPS, 16)

    @property
    def fp8_stages(self) -> int:
        tiles = self.tiles
        room = self._room(tiles) - tiles.stages * self._stage_bytes(tiles)
        return self.fp8 * min(room // (tiles.block * self.heads.d), 2 * _FP8_STAGES)

    def _room(self, tiles: Tiles) -> int:
        return shared_bytes(tiles) - 1024 - 2 * self.rows * self.heads.d  # less barriers and q

    def _stage_bytes(self, tiles: Tiles) -> int:
        return 2 * tiles.block * (self.heads.d + self.heads.d_v * (not self.v_in_k))

    @property
    def decode_tiles(self) -> "DecodeTiles":
        """A row of an smem tile is a multiple of 128 bytes."""
        d, d_v = (round_up(n, 128) if self.fp8 else n for n in (self.heads.d, self.heads.d_v))
        key_bytes = (d + d_v) * (1 if self.fp8 else 2)
        block = 32 if 32 * key_bytes <= _DECODE_PIPELINE else 16
        return DecodeTiles(d, d_v, block, _DECODE_PIPELINE // (block * key_bytes))

    @property
    def kernels(self) -> list[Kernel[Any]]:
        """All that some call may launch."""
        forms = [self, *[self._replace(narrow=True)] * bool(self.heads.narrow)]
        forms += [self._replace(v_in_k=True)] * self.is_sliced
        few_rows = [] if self.is_sliced else [decode(self)]
        return [SCHEDULE_SPLITS, merge(self.dtype), *map(forward, forms), *few_rows]

    @property
    def defines(self) -> dict[str, int | str]:
        flags = {"SOFTCAP": self.softcap, "ALIBI": self.alibi, "BIAS": False}
        flags |= {"SCALES": self.fp8, "TREE": self.tree, "DEPTHS": self.depths}
        # Only a batch-invariant pass may be a training forward.
        defines: dict[str, int | str] = {"ELEMENT": ELEMENTS[self.dtype]}
        defines |= {"FEEDS_BACKWARD": int(self.invariant)}
        return defines | {f"HAS_{n}": int(x) for n, x in flags.items()}


class DecodeTiles(NamedTuple):
    """Those of csrc/decode/decode.cu, in which each warp has its own pipeline."""

    d: int
    d_v: int
    block: int
    stages: int
    rows: int = 16
    warps: int = 4
    ctas_per_sm: int = 2
    tile_overhead: int = 2
    most_sequences: int = 1024


_DECODE_PIPELINE = 20 * 1024  # bytes at most; more in flight measured slower
MERGE_CTAS_PER_SM = 4
_MOST_STAGES, _FP8_STAGES = 4, 3
_LOADING_WARPS = 4  # of the forward's producer


@functools.cache
def forward(variant: Variant) -> Kernel[ServingParams]:
    defines = variant.defines | {
        "HEAD_DIM": variant.heads.d,
        "HEAD_DIM_V": variant.heads.d_v,
        "FP8_STAGES": variant.fp8_stages,
        "V_IN_K": int(variant.v_in_k),
        "LOADING_WARPS": _LOADING_WARPS,
        "BOX": variant.box,
    }
    return persistent("serving/serving", ServingParams, variant.tiles, defines)


@functools.cache
def decode(variant: Variant) -> Kernel[ServingParams]:
    tiles = variant.decode_tiles
    size = 1024 * (228 // tiles.ctas_per_sm - 2)  # CUDA keeps 1 KiB, and the scans have another
    defines = variant.defines | {"HEAD_DIM": tiles.d, "HEAD_DIM_V": tiles.d_v}
    defines |= {name.upper(): getattr(tiles, name) for name in ("block", "stages", "ctas_per_sm")}
    defines |= {"TILE_OVERHEAD": tiles.tile_overhead, "MOST_SEQUENCES": tiles.most_sequences}
    defines |= {"LOADING_WARPS": 1, "WARPGROUPS": 1}
    return Kernel(
        CSRC / "decode/decode.cu",
        "decode",
        ServingParams,
        arch="sm_90a",
        defines=defines | {"SMEM_BYTES": size},
        threads=32 * tiles.warps,
        shared_bytes=size,
    )


@functools.cache
def merge(dtype: torch.dtype) -> Kernel[ServingParams]:
    defines: dict[str, int | str] = {"ELEMENT": ELEMENTS[dtype], "CTAS_PER_SM": MERGE_CTAS_PER_SM}
    return Kernel(CSRC / "kv/merge_splits.cu", "merge_splits", ServingParams, defines=defines)
