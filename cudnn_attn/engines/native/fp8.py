"""A forward in eight bits: which passes take it, and how wide inputs become its operands."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import E4M3
from cudnn_attn.engines.args import INPUTS, Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.native.architecture import CSRC
from cudnn_attn.engines.native.operands import NO_OPERAND, loadable
from cudnn_attn.engines.native.params import (
    OPEN,
    UNSPLIT,
    Addresses,
    Extras,
    Fp8Scales,
    Params,
    Problem,
    Quantizing,
    Tiling,
)
from cudnn_attn.engines.native.problem import LONGEST, Sizes, WorkTiles, list_bytes, schedule
from cudnn_attn.engines.native.serving.scope import has_odd_heads, serves
from cudnn_attn.engines.rewrites.fp8 import Quantised, write_output
from cudnn_attn.engines.rewrites.operands import SMALLEST_SCALE
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.casts import DTYPES, recast
from cudnn_attn.kernels.structs import Rows, address
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.launches import derived, recorded, step


def has_kernel(spec: Spec) -> bool:
    """Whether Hopper's forward of this pass multiplies in eight bits."""
    fits = not spec.bias if serves(spec) else max(spec.d, spec.d_v) <= 256
    lacks = spec.batch_invariant or has_odd_heads(spec)
    return spec.fp8 and fits and not lacks and spec.scale >= SMALLEST_SCALE


def chooses_format(args: Args) -> bool:
    """Whether the caller has left it to us how q, k and v are stored."""
    scales: Any = args.scales
    is_wide = args.q.dtype is args.k.dtype is args.v.dtype is not E4M3
    return is_wide and scales.q is None and scales.k is None and scales.v is None


def around(spec: Spec, inner: Runner[Args], quantizes: bool) -> Runner[Args]:
    """`inner` writes bf16. It reads e4m3, or if it `quantizes` what `chooses_format` finds."""

    def is_ready(args: Args) -> bool:
        is_stored = args.q.dtype is args.k.dtype is args.v.dtype is E4M3
        return is_stored or (quantizes and chooses_format(args))

    def convert(args: Args) -> None:
        given, out = args.copy(), args.out
        if not is_ready(args):
            found = Quantised.of(spec, args)
            given |= found.stored
            scales: Any = {name: found.scale[name] for name in INPUTS}
            given.scales = dataclasses.replace(found.given, **scales)
        if out.dtype is not torch.bfloat16:
            given.out = out.new_empty(out.shape, dtype=torch.bfloat16)
        inner(given)
        write_output(given.out, out, given.scales)

    @recorded
    def run(args: Args) -> None:
        scales: Any = args.scales
        is_direct = is_ready(args) and args.out.dtype is torch.bfloat16 and scales.amax is None
        step(inner if is_direct else convert, args)

    return run


@functools.cache
def quantizers(d: int, block: int) -> list[Kernel[Quantizing]]:
    """Of q and of k, for a class of head sizes and the keys in a KV block."""
    source, defines = CSRC / "sm90/fwd/quantize.cu", {"ELEMENT": "bf16", "HEAD_DIM": d}
    return [
        Kernel(source, f"quantize_{side}", Quantizing, defines=defines, threads=4 * block)  # type: ignore[arg-type]
        for side in ("queries", "keys")
    ]


def operands(
    spec: Spec,
    args: Args,
    tile: tuple[int, int],
    known: tuple[Problem, Addresses],
    held: list[Tensor],
) -> tuple[list[Tensor], Fp8Scales]:
    """q and k in eight bits, and v in bf16. `tile` is the shape of the kernel's KV blocks."""
    (block, d), sizes = tile, Sizes.of(args.batch(spec.order))
    q, k = loadable(args.q), loadable(args.k)
    v = loadable(args.v) if args.v.dtype is torch.bfloat16 else recast(args.v, torch.bfloat16)
    if not chooses_format(args):
        return [q, k, v], Fp8Scales(*(address(getattr(args.scales, name)) for name in INPUTS))
    sides, size = derived(_sides, sizes, block, spec.h, spec.hg)
    stored = [x.new_empty((*x.shape[:-1], d), dtype=torch.int8) for x in (q, k)]
    floats = [x.new_empty((*x.shape[:-1], n), dtype=torch.float32) for x, n in ((q, 2), (k, 1))]
    workspace = None if args.seqlens is None else q.new_empty((size,), dtype=torch.int8)
    held += [x for x in (q, k, *floats, workspace) if x is not None]
    scales = Fp8Scales(of_rows=floats[0].data_ptr(), of_blocks=floats[1].data_ptr())
    rows = [Rows.of(x, spec.order) for x in (q, k, *stored)]
    lists = schedule(args.seqlens, sides, address(workspace))
    for kernel, side, tiles in zip(quantizers(d, block), sides, lists, strict=True):
        work = side.tiling, tiles, UNSPLIT, 0, OPEN, Extras(scales=scales)
        common = Params._make((*[NO_OPERAND] * 5, *known, *work))
        params = Quantizing._make((common, *rows, DTYPES.index(q.dtype)))
        kernel.launch(q.device, params, side.total)
    return [*stored, v], scales


def _sides(sizes: Sizes, block: int, h: int, hg: int) -> tuple[tuple[WorkTiles, WorkTiles], int]:
    """With one L2 section, CTAs that run together take the heads of the same tokens."""
    queries, keys = (
        WorkTiles.of(sizes, by_keys, Tiling(block, heads, 1, 1, LONGEST, LONGEST, LONGEST))
        for by_keys, heads in ((False, h), (True, hg))
    )
    return (queries, keys), list_bytes(sizes, [queries, keys])
