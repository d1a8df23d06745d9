"""The instantiations of the kernels."""

import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cudnn_attn.engines.native.heuristics import HeadClass, Tiles, head_class
from cudnn_attn.engines.native.params import KeyBias, Listings, Params, Sums
from cudnn_attn.engines.spec import Spec
from cudnn_attn.functions.derivative import derivative
from cudnn_attn.functions.program import without_gradients
from cudnn_attn.kernels.programs import defines_of
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.params import P

CSRC = Path(__file__).with_name("csrc")
ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
_SMEM_KIB = 228  # of an SM. CUDA reserves 1 KiB for each CTA

SCHEDULE = Kernel(CSRC / "schedule/schedule.cu", "schedule", Listings, defines={"ELEMENT": "bf16"})
_INIT_FUSED = Kernel(
    CSRC / "sm90/bwd/init_fused.cu", "init_fused", Params, defines={"ELEMENT": "bf16"}
)


class Variant(NamedTuple):
    """All that a kernel is compiled for. Every other option, and every size, comes at run time."""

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
    def of(spec: Spec) -> "Variant":
        table = has_table(spec)
        heads = head_class(spec.d, spec.d_v, spec.descriptor.sm_margin > 0, is_block_sparse(spec))
        assert heads is not None
        options = spec.softcap, spec.slopes_b, spec.bias and not table, spec.mask, table, spec.dbias
        return Variant._make((heads, spec.dtype, *map(bool, options), spec.score_mod, False))


def has_table(spec: Spec) -> bool:
    return spec.bias is not None and not spec.bias.one_row


def is_block_sparse(spec: Spec) -> bool:
    """Whether the kernels skip tiles by a map. See csrc/schedule/block_sparse.cuh."""
    return spec.mask is not None or has_table(spec)


class BackwardKernels(NamedTuple):
    """The kernels of the fused or the split backward."""

    first: Kernel[Params]  # the dQ kernel, or `init_fused`
    dkv: Kernel[Params]


@functools.cache
def forward(variant: Variant, tiles: Tiles) -> Kernel[Params]:
    return _training("fwd/forward", variant, tiles, FEEDS_BACKWARD=1)


@functools.cache
def split_backward(variant: Variant) -> BackwardKernels:
    heads, own = variant.heads, {"STATS_ROWS": 64, "IS_FUSED": 0}
    dq = _training("bwd/backward_dq", variant, heads.dq, **own)
    dkv = _training("bwd/backward_dkv" + "_wide" * heads.is_wide, variant, heads.dkv, **own)
    return BackwardKernels(dq, dkv)


@functools.cache
def fused(variant: Variant) -> BackwardKernels:
    tiles = variant.heads.fused
    assert tiles is not None
    dkv = _training("bwd/backward_dkv", variant, tiles, STATS_ROWS=tiles.block, IS_FUSED=1)
    return BackwardKernels(_INIT_FUSED, dkv)


@functools.cache
def sum_splits(dtype: torch.dtype) -> Kernel[Sums]:
    return Kernel(
        CSRC / "common/sum_splits.cu", "sum_splits", Sums, defines={"ELEMENT": ELEMENTS[dtype]}
    )


@functools.cache
def find_keys(dtype: torch.dtype) -> Kernel[KeyBias]:
    defines = {"ELEMENT": ELEMENTS[dtype]}
    return Kernel(CSRC / "schedule/find_keys.cu", "find_keys", KeyBias, defines=defines)


def load(kernels: Iterable[Kernel[Any]], index: int) -> bool:
    """Compiles them side by side. Returns whether all were loaded already."""
    missing = [kernel for kernel in kernels if not kernel.is_loaded(index)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda kernel: kernel.cubin(90), missing))
    for kernel in missing:
        kernel.load(index)
    return not missing


def shared_bytes(tiles: Tiles) -> int:
    return 1024 * (_SMEM_KIB // tiles.ctas_per_sm - 1)


def persistent(path: str, params: type[P], tiles: Tiles, own: Mapping[str, int | str]) -> Kernel[P]:
    """The warp-specialised kernel in csrc/sm90/`path`.cu, with macros of its own."""
    defines = {"BLOCK": tiles.block, "STAGES": tiles.stages, "TILE_STAGES": tiles.tile_stages}
    defines |= {"WARPGROUPS": tiles.warpgroups, "SMEM_BYTES": shared_bytes(tiles)}
    defines |= {"CONSUMER_REGISTERS": tiles.registers, "CTAS_PER_SM": tiles.ctas_per_sm}
    return Kernel(
        source := CSRC / f"sm90/{path}.cu",
        source.stem,
        params,
        arch="sm_90a",
        defines={**defines, **own},
        threads=128 * (tiles.warpgroups + 1),
        shared_bytes=shared_bytes(tiles),
    )


def _training(path: str, variant: Variant, tiles: Tiles, **own: int) -> Kernel[Params]:
    flags = ("softcap", "alibi", "bias", "mask", "table", "score_mod")
    defines: dict[str, int | str] = {"ELEMENT": ELEMENTS[variant.dtype], **own}
    defines |= {"HEAD_DIM": variant.heads.d, "HEAD_DIM_V": variant.heads.d_v}
    defines |= {f"HAS_{flag.upper()}": int(bool(getattr(variant, flag))) for flag in flags}
    defines |= {"USED_COLUMNS": used} if (used := variant.heads.used_columns) else {}
    program = variant.score_mod
    if path == "bwd/backward_dq":  # only it computes the gradients of a bias and captured tensors
        sites = len(derivative(program).by_loads) if program else 0
        defines |= {"HAS_DBIAS": int(variant.dbias), "SITES": sites}
    else:
        program = without_gradients(program)
    defines |= defines_of(program, variant.checks_indices) if program else {}
    return persistent(path, Params, tiles, defines)
