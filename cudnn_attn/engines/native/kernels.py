"""The instantiations of the kernels."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from cudnn_attn.checks.tensors import widened
from cudnn_attn.engines.native.architecture import CSRC, Architecture, tile_macros
from cudnn_attn.engines.native.heuristics import HeadClass, Tiles
from cudnn_attn.engines.native.params import KeyBias, Listings, Params, TangentParams
from cudnn_attn.engines.spec import Spec
from cudnn_attn.functions.derivative import derivative
from cudnn_attn.functions.program import without_gradients
from cudnn_attn.kernels.programs import defines_of
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.params import P

ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
SCORE_FLAGS = "softcap", "alibi", "mask", "table", "wide_bias", "score_mod", "max_scores"

SCHEDULE = Kernel(CSRC / "schedule/schedule.cu", "schedule", Listings, defines={"ELEMENT": "bf16"})


class Variant(NamedTuple):
    """All that a kernel is compiled for. Every other option, and every size, comes at run time."""

    arch: Architecture
    heads: HeadClass
    dtype: torch.dtype
    softcap: bool = False
    alibi: bool = False
    bias: bool = False  # of one row
    mask: bool = False
    table: bool = False  # a bias with every row
    dbias: bool = False
    dropout: bool = False
    wide_bias: bool = False  # in fp32
    max_scores: bool = False
    fp8: bool = False  # a forward in eight bits
    score_mod: str = ""
    checks_indices: bool = False  # of the score_mod. A call's sizes choose it, for a forward
    int8: bool = False  # of q and k. A call's dtypes and scales choose it

    @staticmethod
    def of(spec: Spec, arch: Architecture) -> "Variant":
        table, wide = has_table(spec), has_wide_bias(spec)
        has_margin = spec.descriptor.sm_margin > 0
        heads = arch.head_class(spec.d, spec.d_v, has_margin, is_block_sparse(spec), table and wide)
        assert heads is not None
        flags = spec.softcap, spec.slopes_b, spec.bias and not table, spec.mask, table, spec.dbias
        options = [*map(bool, (*flags, spec.dropout, wide, spec.max_scores))]
        if spec.fp8:
            heads = arch.in_eight_bits(heads, not (any(options) or spec.score_mod))
        if spec.h // spec.hg % 2 == 0 and group_shares_tiles(spec) and not has_margin:
            heads = arch.in_pairs(heads)
        rest = spec.fp8, spec.score_mod, False, False
        return Variant._make((arch, heads, widened(spec.dtype), *options, *rest))


def has_table(spec: Spec) -> bool:
    return spec.bias is not None and not spec.bias.one_row


def has_wide_bias(spec: Spec) -> bool:
    """Whether the kernels read it in fp32, as they do any bias that is not in q's dtype."""
    return spec.bias is not None and spec.bias.dtype != widened(spec.dtype)


def is_block_sparse(spec: Spec) -> bool:
    """Whether the kernels skip tiles by a map. See csrc/schedule/block_sparse.cuh."""
    return spec.mask is not None or has_table(spec)


def group_shares_tiles(spec: Spec) -> bool:
    """Whether all the heads of a group skip the same tiles."""
    by_head = (spec.mask, spec.bias if has_table(spec) else None)
    return all(x is None or x.h <= spec.hg for x in by_head)


class BackwardKernels(NamedTuple):
    """The kernels of the fused or the split backward."""

    first: Kernel[Params]  # the dQ kernel, or what prepares the fused backward
    dkv: Kernel[Params]
    last: Kernel[Params] | None = None

    @property
    def all(self) -> list[Kernel[Params]]:
        return [kernel for kernel in self if kernel]


@functools.cache
def forward(variant: Variant, tiles: Tiles) -> Kernel[Params]:
    own = {"IS_FP8": 1, "IS_INT8": int(variant.int8)} if variant.fp8 else {}
    own |= {"FEEDS_BACKWARD": int(not variant.fp8), "ALIGNS_BLOCKS": int(variant.int8)}
    return _training("forward", Params, variant, tiles, **own)


@functools.cache
def tangent(variant: Variant) -> Kernel[TangentParams]:
    tiles = variant.heads.tangent
    assert tiles is not None
    return _training("tangent", TangentParams, variant, tiles, STATS_ROWS=64)


@functools.cache
def split_backward(variant: Variant) -> BackwardKernels:
    heads, own = variant.heads, {"STATS_ROWS": stats_rows(variant.heads.dkv), "IS_FUSED": 0}
    dq = _training("backward_dq", Params, variant, heads.dq, **own)
    dkv = _training("backward_dkv", Params, variant, heads.dkv, **own)
    return BackwardKernels(dq, dkv)


@functools.cache
def fused(variant: Variant, is_ordered: bool = False) -> BackwardKernels:
    tiles = variant.heads.fused
    assert tiles is not None
    own = {"STATS_ROWS": stats_rows(tiles), "IS_FUSED": 1, "IS_ORDERED": int(is_ordered)}
    dkv = _training("backward_dkv", Params, variant, tiles, **own)
    first, last = _around_fused(variant.arch, variant.heads, variant.dtype)
    return BackwardKernels(first, dkv, last)


def backward(variant: Variant, is_fused: bool, is_deterministic: bool) -> BackwardKernels:
    return fused(variant, is_deterministic) if is_fused else split_backward(variant)


def stats_rows(dkv: Tiles) -> int:
    """Each sequence's row statistics are padded to a multiple of this."""
    return max(dkv.block, 64)


@functools.cache
def _around_fused(
    arch: Architecture, heads: HeadClass, dtype: torch.dtype
) -> tuple[Kernel[Params], Kernel[Params] | None]:
    return arch.around_fused(heads, ELEMENTS[dtype])


class SplittingKernels(NamedTuple):
    """Those before and after a dK/dV kernel whose work tiles may be split."""

    split_tiles: Kernel[Params]
    sum_splits: Kernel[Params]


def splitting(variant: Variant) -> SplittingKernels:
    return _splitting(variant.dtype, variant.heads.slices, variant.mask, variant.table)


@functools.cache
def _splitting(dtype: torch.dtype, slices: int, mask: bool, table: bool) -> SplittingKernels:
    """They take the sizes of tiles at run time, so the widest head size of each kind serves all."""

    def kernel(path: str, element: str, mask: bool = False, table: bool = False) -> Kernel[Params]:
        defines = tile_macros(Tiles(64, 1, 1), 0)
        defines |= {"HEAD_DIM": 256 * slices, "ELEMENT": element}
        defines |= dict.fromkeys(("HAS_DROPOUT", "HAS_SCORE_MOD", "ALIGNS_BLOCKS", "IS_FUSED"), 0)
        defines |= {"HAS_MASK": int(mask), "HAS_TABLE": int(table)}
        return Kernel(source := CSRC / path, source.stem, Params, defines=defines, threads=1024)

    return SplittingKernels(
        kernel("schedule/split_tiles.cu", "bf16", mask, table),
        kernel("common/sum_splits.cu", ELEMENTS[dtype]),
    )


@functools.cache
def find_keys(dtype: torch.dtype, wide_bias: bool = False) -> Kernel[KeyBias]:
    defines: dict[str, int | str] = {
        "ELEMENT": ELEMENTS[widened(dtype)],
        "HAS_WIDE_BIAS": int(wide_bias),
    }
    return Kernel(CSRC / "schedule/find_keys.cu", "find_keys", KeyBias, defines=defines)


def load(kernels: Iterable[Kernel[Any]], sm: int, index: int) -> bool:
    """Compiles them side by side. Returns whether all were loaded already."""
    missing = [kernel for kernel in kernels if not kernel.is_loaded(index)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda kernel: kernel.cubin(sm), missing))
    for kernel in missing:
        kernel.load(index)
    return not missing


def flag_macros(variant: object, *flags: str) -> dict[str, int | str]:
    return {f"HAS_{flag.upper()}": int(bool(getattr(variant, flag))) for flag in flags}


def _training(entry: str, params: type[P], variant: Variant, tiles: Tiles, **own: int) -> Kernel[P]:
    defines = flag_macros(variant, *SCORE_FLAGS, "bias", "dropout") | variant.heads.macros
    defines |= {"ELEMENT": ELEMENTS[variant.dtype], "ALIGNS_BLOCKS": 0, **own}
    program = variant.score_mod
    if entry == "backward_dq":  # only it computes the gradients of a bias and captured tensors
        sites = len(derivative(program).by_loads) if program else 0
        defines |= {"HAS_DBIAS": int(variant.dbias), "SITES": sites}
    else:
        program = without_gradients(program)
    defines |= defines_of(program, variant.checks_indices) if program else {}
    entry += "_wide" * (entry == "backward_dkv" and variant.heads.is_wide)
    return variant.arch.training_kernel(entry, params, variant.heads, tiles, defines)
