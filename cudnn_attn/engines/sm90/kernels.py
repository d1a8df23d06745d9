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
from cudnn_attn.kernels.programs import statements
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.params import P

CSRC = Path(__file__).with_name("csrc")
ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
_SHARED_KIB = 228  # of a multiprocessor. CUDA keeps one for each block

SCHEDULE = Kernel(CSRC / "schedule.cu", "schedule", Listings, defines={"ELEMENT": "bf16"})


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

    @staticmethod
    def of(spec: Spec) -> "Variant":
        table = has_table(spec)
        heads = head_class(spec.d, spec.d_v, spec.descriptor.sm_margin > 0, walks(spec))
        assert heads is not None
        options = spec.softcap, spec.slopes_b, spec.bias and not table, spec.mask, table, spec.dbias
        return Variant._make((heads, spec.dtype, *map(bool, options), spec.score_mod))


def has_table(spec: Spec) -> bool:
    return spec.bias is not None and not spec.bias.one_row


def walks(spec: Spec) -> bool:
    """Whether the kernels follow a map of tiles. See csrc/walk.cuh."""
    return spec.mask is not None or has_table(spec)


class BackwardKernels(NamedTuple):
    """One way to run a backward, in the order of the launches."""

    tiles: Tiles  # of `dkv`
    find_statistics: Kernel[Params] | None
    dq: Kernel[Params] | None
    dkv: Kernel[Params]
    round_dq: Kernel[Params] | None

    @property
    def all(self) -> list[Kernel[Params]]:
        return [kernel for kernel in self[1:] if kernel]


@functools.cache
def forward(variant: Variant, tiles: Tiles) -> Kernel[Params]:
    return _training("forward", variant, tiles)


@functools.cache
def two_kernels(variant: Variant) -> BackwardKernels:
    heads, rows = variant.heads, 64
    own = {"STATISTIC_ROWS": rows, "FINDS_STATISTICS": int(not heads.is_wide), "ONE_PASS": 0}
    find = _helper("find_statistics", heads, variant.dtype, rows) if heads.is_wide else None
    dq = _training("backward_dq", variant, heads.dq, **own)
    dkv = _training("backward_dkv" + "_wide" * heads.is_wide, variant, heads.dkv, **own)
    return BackwardKernels(heads.dkv, find, dq, dkv, None)


@functools.cache
def one_pass(variant: Variant) -> BackwardKernels:
    heads, tiles = variant.heads, variant.heads.one_pass
    assert tiles is not None
    find, round_dq = (
        _helper(name, heads, variant.dtype, tiles.block) for name in ("find_statistics", "round_dq")
    )
    dkv = _training("backward_dkv", variant, tiles, STATISTIC_ROWS=tiles.block, ONE_PASS=1)
    return BackwardKernels(tiles, find, None, dkv, round_dq)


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
    defines = _common(variant.heads, variant.dtype) | own
    defines |= {f"HAS_{flag.upper()}": int(bool(getattr(variant, flag))) for flag in flags}
    defines |= {"USED_COLUMNS": used} if (used := variant.heads.used_columns) else {}
    program = variant.score_mod
    if name == "backward_dq":  # it alone finds the gradients of a bias and of captured tensors
        sites = len(derivative(program).by_loads) if program else 0
        defines |= {"HAS_DBIAS": int(variant.dbias), "SITES": sites}
    else:
        program = without_gradients(program)
    defines |= {"PROGRAM": statements(program)} if program else {}
    return persistent(name, Params, tiles, defines)


@functools.cache
def _helper(name: str, heads: HeadClass, dtype: torch.dtype, rows: int) -> Kernel[Params]:
    defines = _common(heads, dtype) | {
        "STATISTIC_ROWS": rows,
        "BLOCK": rows,
        "WARPGROUPS": 2,
    }
    return Kernel(CSRC / f"{name}.cu", name, Params, defines=defines)


def _common(heads: HeadClass, dtype: torch.dtype) -> dict[str, int | str]:
    return {"ELEMENT": ELEMENTS[dtype], "HEAD_SIZE": heads.d, "HEAD_SIZE_V": heads.d_v}
