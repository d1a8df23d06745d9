"""The kernel params of sink logits, ALiBi slopes, a bias, a mask, a score_mod and the like."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.native import kernels
from cudnn_attn.engines.native.params import Extras, KeyBias, Strides
from cudnn_attn.engines.native.problem import Sizes
from cudnn_attn.engines.spec import Spec
from cudnn_attn.functions.intervals import stays_in_range
from cudnn_attn.kernels.dropout import DropoutParams
from cudnn_attn.kernels.mask_tiles import Planes, TileMap, map_bias
from cudnn_attn.kernels.programs import ProgramParams
from cudnn_attn.kernels.structs import address
from cudnn_attn.masks.info import on_gpu
from cudnn_attn.runtime.launches import assumed, derived

_SHARERS, _SPREAD = 64, 2**18  # the fewest sequences for each copy, and the most numbers in all


class ScoreParams(NamedTuple):
    tensors: tuple[Any, ...]  # `Addresses` from the sink logits to the shown keys
    extras: Extras
    dbias: Tensor | None  # the fp32 accumulator, with padded rows. A shared bias may have several


def score_params(
    spec: Spec, args: Args, b: int, held: list[Tensor], serving: bool = False
) -> ScoreParams:
    """Also launches the kernels that find what a bias hides. `held` gets the temporaries."""
    given, bias = (args.sink_logits, args.alibi_slopes), args.bias
    sinks, slopes = (x if x is None else x.float().contiguous() for x in given)
    stride = 0 if slopes is None or slopes.numel() == slopes.shape[-1] else slopes.shape[-1]
    extras = Extras(
        group_shares_tiles=kernels.group_shares_tiles(spec), max_scores=address(args.max_scores)
    )
    strides, found, shown, sums = Strides(), None, None, None
    if args.score_mod is not None:
        program = ProgramParams.of(args.score_mod, Fault.SCORE_MOD, held, args.dcaptured)
        extras = extras._replace(program=program)
    if spec.dropout:
        held.append(rng := args["rng"].contiguous())
        extras = extras._replace(dropout=DropoutParams.of(spec.dropout, rng))
    if args.mask is not None:
        source, tiles = on_gpu(args.mask, spec.h, held)
        extras = extras._replace(mask=source, mask_tiles=tiles)
    if bias is not None:
        is_table, is_wide = kernels.has_table(spec), kernels.has_wide_bias(spec)
        bias = bias.float() if is_wide else bias
        bias = _in_aligned_pairs(bias) if is_table or serving else bias
        strides = _broadcast_strides(bias, 2 if is_table or serving else 3)
        if is_table and not serving:
            found = map_bias(bias)
            tiles = TileMap.at(found.data_ptr(), Planes.of(bias.shape, spec.h), is_mask=False)
            extras = extras._replace(bias_tiles=tiles)
        if not is_table and (bias.shape[1] == 1 or not bias.stride(1)):
            shown = bias.new_empty((b, 2), dtype=torch.int32)
            along = _broadcast_strides(bias, 3)
            row = KeyBias(shown.data_ptr(), bias.data_ptr(), along, bias.shape[3])
            kernels.find_keys(spec.dtype, is_wide).launch(bias.device, row, b)
        if spec.dbias:  # rows of whole 32-byte sectors take the fewest atomics
            plane = *bias.shape[1:3], round_up(bias.shape[3], 8)
            is_shared = bias.shape[0] == 1
            entries = derived(_copies, b, math.prod(plane)) if is_shared else bias.shape[0]
            sums = bias.new_zeros((entries, *plane), dtype=torch.float32)
            extras = extras._replace(
                dbias=sums.data_ptr(),
                dbias_strides=_broadcast_strides(sums, 2),
                dbias_entries=entries - 1 if is_shared else -1,
            )
    held += [x for x in (sinks, slopes, bias, found, shown) if x is not None]
    tensors = address(sinks), address(slopes), stride, address(bias), strides, address(shown)
    return ScoreParams(tensors, extras, sums)


def _copies(b: int, size: int) -> int:
    """Of a small gradient that many sequences add to, whose few cache lines would hold up L2."""
    return 1 << max(min(b // _SHARERS, _SPREAD // size), 1).bit_length() - 1


def may_stray(spec: Spec, args: Args, sizes: Sizes) -> bool:
    """Whether a forward must check the indices of its score_mod."""
    bounds = sizes.b, spec.h, sizes.rows, sizes.keys
    return args.score_mod is not None and not assumed(stays_in_range, args.score_mod, bounds)


def _broadcast_strides(table: Tensor, token_axis: int) -> Strides:
    steps = layouts.broadcast_strides(table)
    return Strides(batch=steps[0], token=steps[token_axis], head=steps[1])


def _in_aligned_pairs(bias: Tensor) -> Tensor:
    (*planes, keys), (to_entry, to_head, to_row, _) = bias.shape, layouts.broadcast_strides(bias)
    is_odd = bool(keys % 2)
    steps = to_entry | to_head | to_row
    if bias.stride(3) == 1 and not (
        is_odd or steps % 2 or bias.data_ptr() % (2 * bias.element_size())
    ):
        return bias
    padded = (bias.new_zeros if is_odd else bias.new_empty)((*planes, keys + is_odd))
    padded.narrow(3, 0, keys).copy_(bias)
    return padded
