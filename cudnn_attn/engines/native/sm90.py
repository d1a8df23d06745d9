"""Hopper: persistent, warp-specialised kernels on `wgmma` and TMA."""

from torch import Tensor

from cudnn_attn.engines.native.architecture import CSRC, Architecture, Macros, tile_macros
from cudnn_attn.engines.native.heuristics import HeadClass, Tiles, smallest_class
from cudnn_attn.engines.native.operands import NO_OPERAND, UNIT, mapped, strides_of
from cudnn_attn.engines.native.params import Cache, Operand, Params, ServingParams, Strides
from cudnn_attn.engines.native.serving.kernels import Variant
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.params import P

# See csrc/sm90/fwd/mainloop_wide.cuh. A fifth stage fits, but measured slower.
_IN_CHUNKS = Tiles(64, 4, 1)

HEAD_CLASSES = (
    HeadClass(
        64,
        64,
        forward=Tiles(128, 3, 2, warpgroups=3, registers=160),
        dq=Tiles(128, 3, 2),
        dkv=Tiles(64, 4, 2),
        fused=Tiles(128, 2, 1, registers=240),
        orders_dq=True,
        fused_from=500,
        masked_fused_from=500,
        tangent=Tiles(128, 2, 2),
    ),
    HeadClass(
        128,
        128,
        forward=Tiles(128, 3, 1),
        dq=Tiles(64, 4, 1),
        dkv=Tiles(64, 3, 2, registers=240),
        fused=Tiles(64, 3, 1, registers=240),
        fused_from=768,
        masked_fused_from=900,
        tangent=Tiles(64, 2, 1, registers=240),
    ),
    HeadClass(
        192,
        128,
        forward=Tiles(128, 2, 1),
        dq=Tiles(64, 3, 1),
        dkv=Tiles(64, 3, 1),
        tangent=Tiles(32, 3, 1),
    ),
    HeadClass(
        256,
        256,
        forward=Tiles(80, 2, 1),
        dq=Tiles(48, 2, 1),
        dkv=Tiles(64, 2, 1),
        tangent=Tiles(16, 3, 1),
    ),
    HeadClass(512, 512, forward=_IN_CHUNKS, dq=Tiles(16, 3, 1), dkv=Tiles(16, 2, 1)),
)

# On short sequences, small CTAs waste less of a tile, and one's mainloop overlaps the prologue or
# epilogue of another on its SM. But they would spread over the SMs that `sm_margin` keeps free.
_WITH_NO_MARGIN = {
    64: HEAD_CLASSES[0]._replace(
        short_forward=Tiles(64, 3, 2, warpgroups=1, registers=136, ctas_per_sm=3),
        dq=Tiles(64, 2, 2, warpgroups=1, registers=136, ctas_per_sm=3),
        dkv=Tiles(64, 4, 2, warpgroups=1, ctas_per_sm=2),
    ),
    128: HEAD_CLASSES[1]._replace(short_forward=Tiles(64, 2, 2, warpgroups=1, ctas_per_sm=2)),
}

# The forward's and the dQ kernel's, with smaller blocks, whose fp32 bias fits in registers.
_WITH_A_WIDE_TABLE = {
    64: (Tiles(64, 4, 2), Tiles(64, 4, 2)),
    128: (Tiles(64, 4, 1), Tiles(32, 4, 1)),
    192: (Tiles(64, 3, 1), Tiles(64, 3, 1)),
    256: (Tiles(32, 4, 1), Tiles(32, 3, 1)),
    512: (_IN_CHUNKS._replace(block=32), HEAD_CLASSES[-1].dq),
}
# Small CTAs stay small, and take more registers.
_SMALL_DQ_WITH_A_WIDE_TABLE = Tiles(64, 4, 2, warpgroups=1, ctas_per_sm=2)

# With the QK GEMM in eight bits, two consumers leave the tensor cores waiting for the softmax.
_PLAIN_IN_EIGHT_BITS = {128: Tiles(80, 4, 1, warpgroups=3, registers=160)}

# By `CacheClass.d`, the keys in a serving step's KV blocks: with several consumers, and with one.
_SERVING_BLOCKS = {64: (128, 128), 128: (128, 64), 192: (128, 32), 256: (64, 0)}
_MOST_STAGES, _FP8_STAGES = 4, 3
_LOADING_WARPS = 4  # of the serving kernel's producer
_SMEM_KIB = 228  # of an SM. CUDA reserves 1 KiB for each CTA

_INIT_FUSED = Kernel(
    CSRC / "sm90/bwd/init_fused.cu", "init_fused", Params, defines={"ELEMENT": "bf16"}
)


class Sm90(Architecture):
    name, gpus = "sm90", range(90, 91)
    is_persistent, is_portable, has_fp8 = True, False, True
    decode_pipeline = 20 * 1024  # more measured slower
    most_smem_kib = _SMEM_KIB - 1
    decode_sequences = 1024

    def head_class(
        self,
        d: int,
        d_v: int,
        has_margin: bool = False,
        is_block_sparse: bool = False,
        has_wide_table: bool = False,
    ) -> HeadClass | None:
        classes = [x if has_margin else _WITH_NO_MARGIN.get(x.d, x) for x in HEAD_CLASSES]
        found = smallest_class(classes, d, d_v)
        if found and has_wide_table and found.d in _WITH_A_WIDE_TABLE:
            forward, dq = _WITH_A_WIDE_TABLE[found.d]
            if found.dq.warpgroups == 1:
                dq = found.dq if found.used_columns else _SMALL_DQ_WITH_A_WIDE_TABLE
            short = found.short_forward and _WITH_NO_MARGIN[128].short_forward
            return found._replace(forward=forward, dq=dq, short_forward=short)
        if found and is_block_sparse and found.d == 64:  # 192 rows would straddle a mask's blocks
            return found._replace(forward=Tiles(128, 3, 2))
        if found and is_block_sparse and found.d == 256:
            return found._replace(forward=Tiles(64, 2, 1), dq=Tiles(32, 3, 1))
        return found

    def in_eight_bits(self, heads: HeadClass, is_plain: bool) -> HeadClass:
        tiles = _PLAIN_IN_EIGHT_BITS.get(heads.d, heads.forward) if is_plain else heads.forward
        return heads._replace(forward=tiles, used_columns=None)

    def in_pairs(self, heads: HeadClass) -> HeadClass:
        """At head size 512 a CTA has only 64 rows, so a cluster of two shares its loads."""
        return heads._replace(forward=heads.forward._replace(cluster=heads.slices))

    def training_kernel(
        self, entry: str, params: type[P], heads: HeadClass, tiles: Tiles, macros: Macros
    ) -> Kernel[P]:
        folder = "bwd" if entry.startswith("backward") else "fwd"
        return _persistent(f"{folder}/{entry}", params, tiles, macros)

    def around_fused(self, heads: HeadClass, element: str) -> tuple[Kernel[Params], None]:
        return _INIT_FUSED, None

    def operand(self, x: Tensor, order: str, rows: int, index: int) -> Operand:
        columns = x.shape[-1] * x.element_size() // 2
        return mapped(x.data_ptr(), columns, strides_of(x, order), rows, index)

    def serving_tiles(self, variant: Variant) -> tuple[int, Tiles]:
        """With as many stages as smem holds, less those that an FP8 cache needs."""
        if variant.fp8_queries:
            tiles = _fp8_serving_tiles(variant)
            return 64 if variant.is_sliced else 64 * tiles.warpgroups, tiles
        if variant.is_sliced:
            return 16 if variant.narrow else 64, _sliced_tiles(variant)
        d, fp8, (wide, narrow) = variant.heads.d, variant.fp8, _SERVING_BLOCKS[variant.heads.d]
        # The FP8 conversion needs more producer registers, where the consumers can spare them.
        fewer = 16 * (fp8 and d <= 192)
        tiles = Tiles(wide, 0, 1, registers=224 - fewer)
        if fp8 and d == 192:  # its own stages leave no room for such blocks
            tiles = tiles._replace(block=64)
        if d == 64 and variant.is_plain:  # its softmax is as slow as its GEMMs
            block, registers = (64, 152) if variant.short_band else (128, 160)
            tiles = Tiles(block, 0, 1, warpgroups=3, registers=registers)
        if variant.narrow:
            tiles = Tiles(narrow, 0, 1, 1, registers=200 - fewer, ctas_per_sm=2)
        if variant.wide_bias:  # it takes as many registers as a block's scores
            tiles = tiles._replace(block=max(tiles.block // 2, 32))
        rows = 64 * tiles.warpgroups
        room = _room(variant, rows, tiles) - fp8 * _FP8_STAGES * tiles.block * d
        stages = room // (2 * tiles.block * variant.columns)
        return rows, tiles._replace(stages=min(max(stages, 2), _MOST_STAGES))

    def serving_kernel(self, variant: Variant) -> Kernel[ServingParams]:
        tiles = variant.tiles
        room = (
            _room(variant, variant.rows, tiles) - 2 * tiles.stages * tiles.block * variant.columns
        )
        is_staged = variant.widens and not variant.v_in_k
        fp8_stages = is_staged * min(room // (tiles.block * variant.heads.d), 2 * _FP8_STAGES)
        own = {"FP8_STAGES": fp8_stages, "LOADING_WARPS": _LOADING_WARPS, "BOX": _box(tiles)}
        # The producer holds a block in its registers. With 16 rows, no consumer has any to spare.
        if variant.widens and variant.v_in_k and not variant.narrow:
            own["SPARED_REGISTERS"] = 32
        own["HAS_SCALES"] = int(variant.widens)
        own["FEW_ROWS"] = int(variant.narrow and variant.is_sliced)
        return _persistent("serving/serving", ServingParams, tiles, variant.macros | own)

    def cache_operand(self, variant: Variant, cache: Cache, d: int, index: int) -> Operand:
        if variant.widens:
            return NO_OPERAND
        strides = Strides(token=cache.token_step * cache.unit // UNIT or 1)
        return mapped(0, d // (1 + variant.fp8), strides, _box(variant.tiles), index)


SM90 = Sm90()


def _sliced_tiles(variant: Variant) -> Tiles:
    """Q takes a third of smem."""
    if variant.v_in_k:
        over_fp8 = 176 if variant.narrow else 208  # the producer holds a block in the rest
        return Tiles(64, 2, 1, registers=over_fp8 if variant.fp8 else 224)
    if variant.fp8 or variant.heads.d > 512:
        return Tiles(32, 2, 1, registers=224)
    return _IN_CHUNKS._replace(block=32 if variant.wide_bias else 64, registers=224)


def _fp8_serving_tiles(variant: Variant) -> Tiles:
    """K has a stage more than the untransposed V, or the pipelines would deadlock."""
    d = variant.heads.d
    if variant.is_sliced:
        return Tiles(64, 2 + variant.v_in_k, 1, registers=224, v_stages=1, transposed_stages=2)
    tiles = Tiles(128, 3, 1, registers=224, v_stages=1 if d == 256 else 2, transposed_stages=2)
    if variant.narrow:
        return tiles._replace(warpgroups=1, registers=200, ctas_per_sm=2, v_stages=1)
    if d <= 128 and variant.is_plain:
        return tiles._replace(warpgroups=3, registers=152, transposed_stages=3)
    return tiles


def _shared_bytes(tiles: Tiles) -> int:
    return 1024 * (_SMEM_KIB // tiles.ctas_per_sm - 1)


def _room(variant: Variant, rows: int, tiles: Tiles) -> int:
    """The smem that the barriers and Q leave."""
    return _shared_bytes(tiles) - 1024 - 2 * rows * variant.heads.d


def _box(tiles: Tiles) -> int:
    """The rows that one of the producer's warps loads by TMA at a time."""
    return min(tiles.block // _LOADING_WARPS, 16)


def _persistent(path: str, params: type[P], tiles: Tiles, own: Macros) -> Kernel[P]:
    """The kernel in csrc/sm90/`path`.cu."""
    macros = tile_macros(tiles, _shared_bytes(tiles))
    macros |= {"CONSUMER_REGISTERS": tiles.registers, "CLUSTER": tiles.cluster}
    if tiles.transposed_stages:
        macros |= {"V_STAGES": tiles.v_stages, "TRANSPOSED_STAGES": tiles.transposed_stages}
    return Kernel(
        source := CSRC / f"sm90/{path}.cu",
        source.stem,
        params,
        arch="sm_90a",
        defines={**macros, **own},
        threads=128 * (tiles.warpgroups + 1),
        shared_bytes=_shared_bytes(tiles),
        cluster=tiles.cluster,
    )
