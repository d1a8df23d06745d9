"""The instantiations of the serving kernels."""

import functools
from typing import Any, NamedTuple

import torch

from cudnn_attn.checks.tensors import widened
from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.native.architecture import CSRC, Architecture
from cudnn_attn.engines.native.heuristics import Tiles
from cudnn_attn.engines.native.kernels import ELEMENTS, SCORE_FLAGS, flag_macros, has_wide_bias
from cudnn_attn.engines.native.params import ServingParams, SplitListing
from cudnn_attn.engines.spec import Spec
from cudnn_attn.functions.program import without_gradients
from cudnn_attn.kernels.programs import defines_of
from cudnn_attn.runtime.jit import Kernel

# The second is for so many sequences that the first would loop over them, as with top-k keys.
SCHEDULE_SPLITS = tuple(
    Kernel(
        CSRC / "kv/schedule_splits.cu",
        "schedule_splits",
        SplitListing,
        defines={"ELEMENT": "bf16"},
        threads=threads,
    )
    for threads in (256, 1024)
)


class CacheClass(NamedTuple):
    """The kernels for head sizes up to `d` and `d_v`."""

    d: int
    d_v: int


CACHE_CLASSES = tuple(
    map(CacheClass._make, ((64, 64), (128, 128), (192, 128), (256, 256), (512, 512), (576, 512)))
)
MERGE_CTAS_PER_SM = 4
_SHORT_BAND = 256  # keys, of which large blocks would load too many more
ROPE_FROM = 512  # the kernels read the columns of q from this one on as a tensor of their own
_SMEM_KIB = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}  # of an SM; others have 100


def cache_class(d: int, d_v: int) -> CacheClass | None:
    return next((each for each in CACHE_CLASSES if d <= each.d and d_v <= each.d_v), None)


class Variant(NamedTuple):
    """All that the kernel is compiled for. The last three are chosen for each call."""

    arch: Architecture
    heads: CacheClass
    dtype: torch.dtype
    softcap: bool = False
    alibi: bool = False
    tree: bool = False
    fp8: bool = False  # the cache
    fp8_queries: bool = False
    depths: bool = False  # the tree meets a window or ALiBi
    invariant: bool = False
    mask: bool = False
    table: bool = False  # any bias
    wide_bias: bool = False
    max_scores: bool = False
    token_scales: bool = False
    may_narrow: bool = False
    short_band: bool = False
    has_bits_of_training: bool = False
    score_mod: str = ""
    smem_kib: int = 228  # of an SM
    narrow: bool = False  # one consumer, with two CTAs on an SM; in MLA, tiles of 16 rows
    v_in_k: bool = False
    checks_indices: bool = False  # of the score_mod

    @staticmethod
    def of(spec: Spec, arch: Architecture, sm: int) -> "Variant":
        heads = cache_class(spec.d, spec.d_v)
        assert heads is not None
        options = spec.softcap, spec.slopes_b, spec.tree_drafts, spec.has_scales, spec.fp8
        depths = spec.tree_drafts and (spec.band.low is not None or spec.slopes_b)
        # Small CTAs would spread over all SMs, and a call's sizes choose them.
        is_fixed = spec.descriptor.sm_margin or spec.batch_invariant
        is_small = heads.d <= (128 if spec.fp8 else 192)
        may_narrow = is_small or (heads.d > 256 and not spec.fp8)
        may_narrow = may_narrow and arch.is_persistent and not is_fixed
        low, high = spec.band.low, spec.band.high
        short_band = low is not None and high is not None and high - low < _SHORT_BAND
        short_band = short_band and heads.d == 64 and not spec.batch_invariant
        terms = spec.mask, spec.bias, has_wide_bias(spec), spec.max_scores, spec.token_scales
        # Top-k keys in training are `invariant` for their softmax alone.
        forms = may_narrow, short_band, spec.descriptor.batch_invariant and heads.d <= 512
        flags = map(bool, (*options, depths, spec.batch_invariant, *terms, *forms))
        rest = without_gradients(spec.score_mod), _SMEM_KIB.get(sm, 100), False, False, False
        return Variant._make((arch, heads, widened(spec.dtype), *flags, *rest))

    @property
    def is_sliced(self) -> bool:
        """Whether several warps take the same rows, and a share of the columns each."""
        return self.heads.d > 256

    @property
    def widens(self) -> bool:
        """Whether an FP8 cache is converted to fp16, since q has 16 bits."""
        return self.fp8 and not self.fp8_queries

    @property
    def is_plain(self) -> bool:
        """Whether no option takes registers."""
        terms = self.softcap, self.alibi, self.tree, self.mask, self.table, self.score_mod
        return not (self.widens or self.max_scores or any(terms))

    @property
    def may_find_v_in_k(self) -> bool:
        return self.is_sliced and not (self.token_scales or self.has_bits_of_training)

    @property
    def has_narrow_form(self) -> bool:
        return self.may_narrow and (self.v_in_k or not self.is_sliced)

    @property
    def columns(self) -> int:
        """That are loaded for each key."""
        return self.heads.d + self.heads.d_v * (not self.v_in_k)

    @property
    @functools.cache  # noqa: B019
    def rows(self) -> int:
        return self.arch.serving_tiles(self)[0]

    @property
    @functools.cache  # noqa: B019
    def tiles(self) -> Tiles:
        return self.arch.serving_tiles(self)[1]

    @property
    @functools.cache  # noqa: B019
    def decode_tiles(self) -> "DecodeTiles | None":
        """A row of an smem tile is a multiple of 128 bytes, which a short K and V may share."""
        if self.invariant or self.is_sliced:
            takes_teams = self.widens and not (self.invariant or self.has_narrow_form)
            return _in_teams(self) if takes_teams else None
        d, d_v = (round_up(n, 128) if self.fp8 and n > 64 else n for n in self.heads)
        key_bytes, most = (d + d_v) * (1 if self.fp8 else 2), self.arch.decode_pipeline
        block = 32 if 32 * key_bytes <= most else 16
        stages = most // (block * key_bytes)
        ctas = 2 if self.smem_kib > 100 else 1
        return DecodeTiles(d, d_v, block, stages, ctas, self.arch.decode_sequences)

    @property
    def kernels(self) -> list[Kernel[Any]]:
        """All that some call may launch."""
        forms = [self, *[self._replace(v_in_k=True)] * self.may_find_v_in_k]
        forms += [form._replace(narrow=True) for form in forms if form.has_narrow_form]
        few_rows = [decode(form) for form in forms if form.decode_tiles and not form.narrow]
        if self.heads.d == 64 and not self.invariant:  # a short step's plan may lack the window
            other = self._replace(short_band=not self.short_band)
            forms += [other] * (other.tiles != self.tiles)
        return [*SCHEDULE_SPLITS, merge(self.dtype), *map(forward, forms), *few_rows]

    @property
    def macros(self) -> dict[str, int | str]:
        macros = flag_macros(self, *SCORE_FLAGS, "tree", "depths", "token_scales")
        macros |= defines_of(self.score_mod, self.checks_indices) if self.score_mod else {}
        macros |= {"IS_FP8": 1, "IS_INT8": 0} if self.fp8_queries else {}
        return macros | {
            "ELEMENT": ELEMENTS[self.dtype],
            "HEAD_DIM": self.heads.d,
            "HEAD_DIM_V": self.heads.d_v,
            "V_IN_K": int(self.v_in_k),
            "HAS_SCALES": int(self.fp8),
            "HAS_BIAS": 0,
            "HAS_DROPOUT": 0,
            # A row then meets the same blocks in any step, and a block lies in a mask's tiles.
            "ALIGNS_BLOCKS": int(self.invariant or self.mask or self.table),
            "FEEDS_BACKWARD": int(self.invariant),  # no other pass may be a training forward
        }


class DecodeTiles(NamedTuple):
    """Those of csrc/decode/decode.cu, in which each warp has its own pipeline."""

    d: int
    d_v: int
    block: int
    stages: int
    ctas_per_sm: int
    most_sequences: int
    warps: int = 4
    teams: int = 4  # see csrc/decode/team.cuh
    rows: int = 16
    tile_overhead: int = 2


def _in_teams(variant: Variant) -> DecodeTiles:
    """One CTA fills an SM, so that there are few partial results to combine."""
    teams = 2 if variant.arch.most_smem_kib > 200 else 1
    block, stages = 32, (3 if variant.v_in_k else 2) - (teams == 1)
    return DecodeTiles(*variant.heads, block, stages, 1, 512, 4 * teams, teams)


@functools.cache
def forward(variant: Variant) -> Kernel[ServingParams]:
    return variant.arch.serving_kernel(variant)


@functools.cache
def decode(variant: Variant) -> Kernel[ServingParams]:
    tiles = variant.decode_tiles
    assert tiles is not None
    # CUDA keeps 1 KiB for each CTA, and the scans have another.
    size = 1024 * min(variant.smem_kib // tiles.ctas_per_sm - 2, variant.arch.most_smem_kib)
    defines = variant.macros | {"HEAD_DIM": tiles.d, "HEAD_DIM_V": tiles.d_v}
    defines |= {name.upper(): getattr(tiles, name) for name in ("block", "stages", "ctas_per_sm")}
    defines |= {"TILE_OVERHEAD": tiles.tile_overhead, "MOST_SEQUENCES": tiles.most_sequences}
    defines |= {"LOADING_WARPS": 1, "WARPGROUPS": 1}
    return Kernel(
        CSRC / "decode/decode.cu",
        "decode",
        ServingParams,
        portable=variant.arch.is_portable,
        defines=defines | {"SMEM_BYTES": size},
        threads=32 * tiles.warps,
        shared_bytes=size,
        prefers_smem=True,  # a larger L1 cache measured slower
    )


@functools.cache
def merge(dtype: torch.dtype) -> Kernel[ServingParams]:
    defines: dict[str, int | str] = {"ELEMENT": ELEMENTS[dtype], "CTAS_PER_SM": MERGE_CTAS_PER_SM}
    return Kernel(CSRC / "kv/merge_splits.cu", "merge_splits", ServingParams, defines=defines)
