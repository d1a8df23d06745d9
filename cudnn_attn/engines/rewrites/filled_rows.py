"""Gives the right gradients to a row that a large finite fill, such as -1e9, covers whole.

In fp32 such a row's LSE equals the fill, so a backward would give each of its keys a weight of 1.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.args import Args, Tensors
from cudnn_attn.engines.base import A, Runner
from cudnn_attn.engines.rewrites.base import Kind, Quirk
from cudnn_attn.engines.spec import Spec
from cudnn_attn.functions.program import without_gradients
from cudnn_attn.kernels.mask_tiles import MaskSource
from cudnn_attn.kernels.programs import NO_PROGRAM, ProgramParams, defines_of
from cudnn_attn.kernels.ragged import span_table
from cudnn_attn.kernels.structs import CSRC, BandParams, Rows, SeqlenParams, address
from cudnn_attn.masks.info import source_on_gpu
from cudnn_attn.runtime.jit import THREADS, Kernel
from cudnn_attn.runtime.launches import recordable, step

_FORMATS = torch.bfloat16, torch.float16, torch.float32


class _Totals(NamedTuple):
    q: Rows
    k: Rows
    dout: Rows
    lse: Rows
    dlse: Rows
    bias: Rows
    q_step: int
    k_step: int
    bias_step: int
    format: int
    bias_format: int
    batches: int
    heads: int
    group: int
    d: int
    d_v: int
    band: BandParams
    seqs: SeqlenParams
    starts_q: int
    lens_q: int
    starts_kv: int
    lens_kv: int
    slopes: int
    slopes_stride: int
    origin: int
    scale: float
    bias_scale: float
    softcap: float
    caps_weights: bool
    mask: MaskSource
    program: ProgramParams


@functools.lru_cache(maxsize=256)
def row_totals(score_mod: str) -> Kernel[_Totals]:
    defines = defines_of(without_gradients(score_mod), False) if score_mod else {}
    return Kernel(CSRC / "row_totals.cu", "row_totals", _Totals, defines=defines)


def has_lost_its_sum(lse: Tensor, top: Tensor) -> Tensor:
    """From a row's LSE and its largest score. An LSE over other keys too is left as it is."""
    return (lse.abs() > 2**16) & ((top - lse).abs() <= 32 + lse.abs() * 2**-20) & lse.isfinite()


def may_have_filled_rows(spec: Spec) -> bool:
    return bool(spec.backward and (spec.bias or spec.score_mod) and not spec.fp8)


def renormalised(spec: Spec, inner: Runner[A], caps_weights: bool = False) -> Runner[A]:
    """`inner` gets copies of dout and the LSE, with those rows rewritten."""

    @recordable
    def run(args: A) -> None:
        copies: Tensors = {
            name: args[name].clone() for name in args.present(("dout", "lse", "dlse"))
        }
        _launch(spec, args := args | copies, caps_weights)
        step(inner, args)

    return run


def _launch(spec: Spec, args: Args, caps_weights: bool) -> None:
    info, order, lse_axes = args.batch(spec.order), spec.order, layouts.lse_axes(spec.order)
    held: list[Tensor] = []  # until the launch
    bias, spans, program = args.bias if spec.bias else None, (0,) * 4, NO_PROGRAM
    if bias is not None:
        bias = bias if bias.dtype in _FORMATS else bias.float()
        bias = bias.as_strided(bias.shape, layouts.broadcast_strides(bias))
    if args.score_mod is not None:
        program = ProgramParams.of(args.score_mod, Fault.SCORE_MOD, held)
    if args.seqlens is not None:
        memory, table = span_table(info, (), Band(), info.b)
        held.append(memory)
        spans = table.starts_q, table.lens_q, table.begin_kv, table.lens_kv
    slopes = args["alibi_slopes"].float().contiguous() if spec.slopes_b else None
    fields = (
        *(Rows.of(args[name], order) for name in ("q", "k", "dout")),
        Rows.of(args["lse"], lse_axes),
        Rows() if args.dlse is None else Rows.of(args.dlse, lse_axes),
        Rows() if bias is None else Rows.of(bias, "bhsd"),
        *(0 if x is None else x.stride(-1) * x.element_size() for x in (args.q, args.k, bias)),
        *(0 if x is None else _FORMATS.index(x.dtype) for x in (args.q, bias)),
        *(1 if spec.packed else info.b, spec.h, spec.h // spec.hg, spec.d, spec.d_v),
        *(BandParams.of(spec.band), SeqlenParams.of(info), *spans),
        address(slopes),
        spec.h if slopes is not None and slopes.numel() > spec.h else 0,
        spec.band.origin or 0,
        *(spec.scale, spec.scale if spec.bias and spec.bias.pre_scale else 1.0, spec.softcap),
        caps_weights,
        MaskSource() if args.mask is None else source_on_gpu(args.mask, spec.h, held),
        program,
    )
    blocks = -(-args["lse"].numel() // THREADS)
    row_totals(spec.score_mod).launch(info.device, _Totals._make(fields), blocks)


def filled_rows(caps_weights: bool) -> Quirk[Any, Any]:
    return Quirk(
        "a row that a fill such as -1e9 covers whole gets gradients that are many times too large",
        "its dout is divided by the sum that its LSE has lost",
        kind=Kind.WRONG,
        applies=may_have_filled_rows,
        remedy=lambda spec, lower: renormalised(spec, lower(spec), caps_weights),
        kernels=(row_totals(""),),
        test="filled_rows",
    )
