"""Ampere and later: kernels on `mma.sync`, `ldmatrix` and `cp.async`.

Where CTAs are meant to share an SM, at least two fit in the 100 KiB of smem of an RTX card's.
"""

from torch import Tensor

from cudnn_attn.engines.native.architecture import CSRC, Architecture, Macros, tile_macros
from cudnn_attn.engines.native.heuristics import HeadClass, Tiles, smallest_class
from cudnn_attn.engines.native.operands import NO_MAP, NO_OPERAND, strides_of
from cudnn_attn.engines.native.params import Cache, Operand, Params, ServingParams
from cudnn_attn.engines.native.serving.kernels import Variant
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.params import P

# `tile_stages` counts a work tile's operands in smem. See `Resident` in csrc/sm80/gemm.cuh.
HEAD_CLASSES = (
    HeadClass(
        64,
        64,
        forward=Tiles(64, 2, 0, warpgroups=1, ctas_per_sm=3),
        dq=Tiles(64, 2, 0, warpgroups=1, ctas_per_sm=3),
        dkv=Tiles(64, 2, 0, warpgroups=1, ctas_per_sm=2),
        fused=Tiles(64, 2, 1),
        fused_from=384,
        tangent=Tiles(32, 2, 0, warpgroups=1, ctas_per_sm=2),
    ),
    HeadClass(
        128,
        128,
        forward=Tiles(32, 2, 0, warpgroups=1, ctas_per_sm=3),
        dq=Tiles(32, 2, 1, warpgroups=1, ctas_per_sm=3),
        dkv=Tiles(32, 2, 1, warpgroups=1, ctas_per_sm=2),
        fused=Tiles(32, 2, 1),
        fused_from=384,
        tangent=Tiles(32, 2, 0),
    ),
    HeadClass(
        256,
        256,
        forward=Tiles(32, 2, 0),
        dq=Tiles(16, 2, 1),
        dkv=Tiles(32, 2, 0),
        fused=Tiles(16, 2, 1),
        fused_from=384,
        tangent=Tiles(16, 2, 1, warpgroups=1),
    ),
    HeadClass(512, 512, forward=Tiles(16, 1, 1), dq=Tiles(16, 1, 1), dkv=Tiles(16, 2, 0)),
)

# By `CacheClass.d`.
_SERVING = {
    64: Tiles(64, 2, 0, warpgroups=1, ctas_per_sm=3),
    128: Tiles(32, 2, 0, warpgroups=1, ctas_per_sm=3),
    192: Tiles(32, 2, 0, warpgroups=1, ctas_per_sm=2),
    256: Tiles(32, 2, 0),
    512: Tiles(16, 2, 0),
    576: Tiles(16, 2, 0),
}
_SHARES = 4  # warps that take the same rows, at head sizes over 256
_SPARE = 256  # bytes of padding in a `SharedStorage`


class Sm80(Architecture):
    name, gpus = "sm80", range(80, 130)
    is_persistent, is_portable = False, True
    decode_pipeline = 16 * 1024
    most_smem_kib = 97  # the scans take 1 more
    decode_sequences = 512  # so that two CTAs fit on an A100's SM

    def head_class(
        self,
        d: int,
        d_v: int,
        has_margin: bool = False,
        is_block_sparse: bool = False,
        has_wide_table: bool = False,
    ) -> HeadClass | None:
        return smallest_class(HEAD_CLASSES, d, d_v)

    def training_kernel(
        self, entry: str, params: type[P], heads: HeadClass, tiles: Tiles, macros: Macros
    ) -> Kernel[P]:
        is_dkv = entry.startswith("backward_dkv")
        sharers = 2 if entry == "backward_dkv_wide" else heads.slices
        rows = 64 * tiles.warpgroups // sharers  # of a work tile
        streamed = (4 if entry == "tangent" else 2) * tiles.stages * tiles.block
        size = 2 * heads.d * (tiles.tile_stages * rows + streamed) + _SPARE
        if is_dkv:  # the row statistics, P in fp32 between the warpgroups, and two stages of dS
            size += tiles.block * (16 + 4 * rows * (heads.is_wide + int(macros["IS_FUSED"])))
        return _kernel(entry, entry, params, tiles, size, macros)

    def around_fused(self, heads: HeadClass, element: str) -> tuple[Kernel[Params], Kernel[Params]]:
        macros: Macros = {**heads.macros, "ELEMENT": element, "STATS_ROWS": 64}
        before, after = (
            _kernel("fused_processing", entry, Params, heads.dq, 0, macros)
            for entry in ("preprocess", "postprocess")
        )
        return before, after

    def operand(self, x: Tensor, order: str, rows: int, index: int) -> Operand:
        return Operand(NO_MAP, strides_of(x, order), x.data_ptr())

    def serving_tiles(self, variant: Variant) -> tuple[int, Tiles]:
        tiles = _SERVING[variant.heads.d]
        tiles = tiles._replace(block=tiles.block * (1 + variant.v_in_k), stages=2 - variant.fp8)
        return 64 * tiles.warpgroups // _shares(variant), tiles

    def serving_kernel(self, variant: Variant) -> Kernel[ServingParams]:
        tiles, shares = variant.tiles, _shares(variant)
        fp8_bytes = variant.fp8 * (2 - variant.v_in_k) * variant.heads.d
        scores = 4 * 64 * tiles.warpgroups * (shares > 1)
        size = tiles.block * (2 * tiles.stages * variant.columns + fp8_bytes + scores) + _SPARE
        own = {"SHARES": shares, "LOADING_WARPS": min(tiles.block // 8, 4 * tiles.warpgroups)}
        return _kernel("serving", "serving", ServingParams, tiles, size, variant.macros | own)

    def cache_operand(self, variant: Variant, cache: Cache, d: int, index: int) -> Operand:
        return NO_OPERAND


SM80 = Sm80()


def _shares(variant: Variant) -> int:
    return _SHARES if variant.is_sliced else 1


def _kernel(
    name: str, entry: str, params: type[P], tiles: Tiles, size: int, macros: Macros
) -> Kernel[P]:
    return Kernel(
        CSRC / f"sm80/{name}.cu",
        entry,
        params,
        portable=True,
        defines={**tile_macros(tiles, size), **macros},
        threads=128 * tiles.warpgroups,
        shared_bytes=size,
    )
