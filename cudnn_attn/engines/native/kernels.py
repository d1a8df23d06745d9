"""The instantiations of the kernels."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from cudnn_attn.engines.native.architecture import CSRC, Architecture
from cudnn_attn.engines.native.heuristics import HeadClass, Tiles
from cudnn_attn.engines.native.params import KeyBias, Listings, Params, Sums
from cudnn_attn.engines.spec import Spec
from cudnn_attn.functions.derivative import derivative
from cudnn_attn.functions.program import without_gradients
from cudnn_attn.kernels.programs import defines_of
from cudnn_attn.runtime.jit import Kernel

ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}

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
    score_mod: str = ""
    checks_indices: bool = False  # of the score_mod. A call's sizes choose it, for a forward

    @staticmethod
    def of(spec: Spec, arch: Architecture) -> "Variant":
        table = has_table(spec)
        heads = arch.head_class(
            spec.d, spec.d_v, spec.descriptor.sm_margin > 0, is_block_sparse(spec)
        )
        assert heads is not None
        options = spec.softcap, spec.slopes_b, spec.bias and not table, spec.mask, table, spec.dbias
        return Variant._make((arch, heads, spec.dtype, *map(bool, options), spec.score_mod, False))


def has_table(spec: Spec) -> bool:
    return spec.bias is not None and not spec.bias.one_row


def is_block_sparse(spec: Spec) -> bool:
    """Whether the kernels skip tiles by a map. See csrc/schedule/block_sparse.cuh."""
    return spec.mask is not None or has_table(spec)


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
    return _training("forward", variant, tiles, FEEDS_BACKWARD=1)


@functools.cache
def split_backward(variant: Variant) -> BackwardKernels:
    heads, own = variant.heads, {"STATS_ROWS": stats_rows(variant.heads.dkv), "IS_FUSED": 0}
    dq = _training("backward_dq", variant, heads.dq, **own)
    dkv = _training("backward_dkv", variant, heads.dkv, **own)
    return BackwardKernels(dq, dkv)


@functools.cache
def fused(variant: Variant) -> BackwardKernels:
    tiles = variant.heads.fused
    assert tiles is not None
    dkv = _training("backward_dkv", variant, tiles, STATS_ROWS=stats_rows(tiles), IS_FUSED=1)
    first, last = _around_fused(variant.arch, variant.heads, variant.dtype)
    return BackwardKernels(first, dkv, last)


def stats_rows(dkv: Tiles) -> int:
    """Each sequence's row statistics are padded to a multiple of this."""
    return max(dkv.block, 64)


@functools.cache
def _around_fused(
    arch: Architecture, heads: HeadClass, dtype: torch.dtype
) -> tuple[Kernel[Params], Kernel[Params] | None]:
    return arch.around_fused(heads, ELEMENTS[dtype])


@functools.cache
def sum_splits(dtype: torch.dtype) -> Kernel[Sums]:
    return Kernel(
        CSRC / "common/sum_splits.cu", "sum_splits", Sums, defines={"ELEMENT": ELEMENTS[dtype]}
    )


@functools.cache
def find_keys(dtype: torch.dtype) -> Kernel[KeyBias]:
    defines = {"ELEMENT": ELEMENTS[dtype]}
    return Kernel(CSRC / "schedule/find_keys.cu", "find_keys", KeyBias, defines=defines)


def load(kernels: Iterable[Kernel[Any]], sm: int, index: int) -> bool:
    """Compiles them side by side. Returns whether all were loaded already."""
    missing = [kernel for kernel in kernels if not kernel.is_loaded(index)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda kernel: kernel.cubin(sm), missing))
    for kernel in missing:
        kernel.load(index)
    return not missing


def _training(entry: str, variant: Variant, tiles: Tiles, **own: int) -> Kernel[Params]:
    flags = ("softcap", "alibi", "bias", "mask", "table", "score_mod")
    defines: dict[str, int | str] = {"ELEMENT": ELEMENTS[variant.dtype], **own}
    defines |= variant.heads.macros
    defines |= {f"HAS_{flag.upper()}": int(bool(getattr(variant, flag))) for flag in flags}
    program = variant.score_mod
    if entry == "backward_dq":  # only it computes the gradients of a bias and captured tensors
        sites = len(derivative(program).by_loads) if program else 0
        defines |= {"HAS_DBIAS": int(variant.dbias), "SITES": sites}
    else:
        program = without_gradients(program)
    defines |= defines_of(program, variant.checks_indices) if program else {}
    entry += "_wide" * (entry == "backward_dkv" and variant.heads.is_wide)
    return variant.arch.training_kernel(entry, variant.heads, tiles, defines)
