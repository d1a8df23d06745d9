"""The instantiations of the kernels."""

import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cudnn_attn.engines.sm90.heuristics import HeadClass, Tiles, head_class
from cudnn_attn.engines.sm90.params import KeyBias, Listings, Params, Sums
from cudnn_attn.engines.spec import Spec
from cudnn_attn.functions.derivative import derivative
from cudnn_attn.functions.program import without_gradients
from cudnn_attn.kernels.programs import defines_of
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.params import P

CSRC = Path(__file__).with_name("csrc")
ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
_SHARED_KIB = 228  # of a multiprocessor. CUDA keeps one for each block

SCHEDULE = Kernel(CSRC / "schedule.cu", "schedule", Listings, defines={"ELEMENT": "bf16"})
_START_ONE_PASS = Kernel(
    CSRC / "start_one_pass.cu", "start_one_pass", Params, defines={"ELEMENT": "bf16"}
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
        heads = head_class(spec.d, spec.d_v, spec.descriptor.sm_margin > 0, walks(spec))
        assert heads is not None
        options = spec.softcap, spec.slopes_b, spec.bias and not table, spec.mask, table, spec.dbias
        return Variant._make((heads, spec.dtype, *map(bool, options), spec.score_mod, False))


def has_table(spec: Spec) -> bool:
    return spec.bias is not None and not spec.bias.one_row


def walks(spec: Spec) -> bool:
    """Whether the kernels follow a map of tiles. See csrc/walk.cuh."""
    return spec.mask is not None or has_table(spec)


class BackwardKernels(NamedTuple):
    """One way to run a backward."""

    first: Kernel[Params]  # for dq, or what one pass starts with
    dkv: Kernel[Params]


@functools.cache
def forward(variant: Variant, tiles: Tiles) -> Kernel[Params]:
    return _training("forward", variant, tiles, FEEDS_BACKWARD=1)


@functools.cache
def two_kernels(variant: Variant) -> BackwardKernels:
    heads, own = variant.heads, {"STATISTIC_ROWS": 64, "ONE_PASS": 0}
    dq = _training("backward_dq", variant, heads.dq, **own)
    dkv = _training("backward_dkv" + "_wide" * heads.is_wide, variant, heads.dkv, **own)
    return BackwardKernels(dq, dkv)


@functools.cache
def one_pass(variant: Variant) -> BackwardKernels:
    tiles = variant.heads.one_pass
    assert tiles is not None
    dkv = _training("backward_dkv", variant, tiles, STATISTIC_ROWS=tiles.block, ONE_PASS=1)
    return BackwardKernels(_START_ONE_PASS, dkv)


@functools.cache
def sum_splits(dtype: torch.dtype) -> Kernel[Sums]:
    return Kernel(CSRC / "sum_splits.cu", "sum_splits", Sums, defines={"ELEMENT": ELEMENTS[dtype]})


@functools.cache
def find_keys(dtype: torch.dtype) -> Kernel[KeyBias]:
    defines = {"ELEMENT": ELEMENTS[dtype]}
    return Kernel(CSRC / "find_keys.cu", "find_keys", KeyBias, defines=defines)


def load(kernels: Iterable[Kernel[Any]], index: int) -> bool:
    """Compiles them side by side. Returns whether all were loaded already."""
    missing = [kernel for kernel in kernels if not kernel.is_loaded(index)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda kernel: kernel.cubin(90), missing))
    for kernel in missing:
        kernel.load(index)
    return not missing


def shared_bytes(tiles: Tiles) -> int:
    return 1024 * (_SHARED_KIB // tiles.residents - 1)


def persistent(name: str, params: type[P], tiles: Tiles, own: Mapping[str, int | str]) -> Kernel[P]:
    """A kernel with the roles of csrc/roles.cuh, and macros of its own."""
    defines = {"BLOCK": tiles.block, "STAGES": tiles.stages, "ITEM_STAGES": tiles.item_stages}
    defines |= {"WARPGROUPS": tiles.warpgroups, "SHARED_BYTES": shared_bytes(tiles)}
    defines |= {"CONSUMER_REGISTERS": tiles.registers, "RESIDENTS": tiles.residents}
    return Kernel(
        CSRC / f"{name}.cu",
        name,
        params,
        arch="sm_90a",
        defines={**defines, **own},
        threads=128 * (tiles.warpgroups + 1),
        shared_bytes=shared_bytes(tiles),
    )


def _training(name: str, variant: Variant, tiles: Tiles, **own: int) -> Kernel[Params]:
    flags = ("softcap", "alibi", "bias", "mask", "table", "score_mod")
    defines: dict[str, int | str] = {"ELEMENT": ELEMENTS[variant.dtype], **own}
    defines |= {"HEAD_SIZE": variant.heads.d, "HEAD_SIZE_V": variant.heads.d_v}
    defines |= {f"HAS_{flag.upper()}": int(bool(getattr(variant, flag))) for flag in flags}
    defines |= {"USED_COLUMNS": used} if (used := variant.heads.used_columns) else {}
    program = variant.score_mod
    if name == "backward_dq":  # it alone finds the gradients of a bias and of captured tensors
        sites = len(derivative(program).by_loads) if program else 0
        defines |= {"HAS_DBIAS": int(variant.dbias), "SITES": sites}
    else:
        program = without_gradients(program)
    defines |= defines_of(program, variant.checks_indices) if program else {}
    return persistent(name, Params, tiles, defines)
