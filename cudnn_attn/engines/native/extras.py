"""The kernel params of sink logits, ALiBi slopes, a bias, a mask and a score_mod."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.native import kernels
from cudnn_attn.engines.native.operands import View
from cudnn_attn.engines.native.params import NO_EXTRAS, Extras, KeyBias, Strides
from cudnn_attn.engines.native.problem import group_shares_tiles
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.mask_tiles import MaskSource, Planes, TileMap, empty_map, map_bias
from cudnn_attn.kernels.programs import NO_PROGRAM, ProgramParams
from cudnn_attn.kernels.structs import address
from cudnn_attn.runtime.recordings import Launch


class ScoreLayout(NamedTuple):
    """What those params hold besides the addresses that differ from layer to layer."""

    slopes_stride: int
    bias: View | None
    mask: tuple[MaskSource, TileMap] | None
    program: ProgramParams


class ScoreParams(NamedTuple):
    tensors: tuple[Any, ...]  # `Addresses` from the sink logits to the shown keys
    extras: Extras
    before: list[Launch]


ADDRESSES = 5  # sink logits, slopes, the bias, its tile map or key range, and the dbias accumulator
_NONE = (0,) * ADDRESSES, None


def score_addresses(
    spec: Spec, args: Args, b: int, held: list[Tensor]
) -> tuple[tuple[int, ...], ScoreLayout | None]:
    """Appends its temporaries to `held`. With `spec.dbias`, the last is the fp32 accumulator."""
    sinks, slopes, bias = args.sink_logits, args.alibi_slopes, args.bias
    if sinks is slopes is bias is None and args.mask is args.score_mod is None:  # type: ignore[comparison-overlap]
        return _NONE
    sinks, slopes = (x if x is None else x.float().contiguous() for x in (sinks, slopes))
    stride = 0 if slopes is None or slopes.numel() == slopes.shape[-1] else slopes.shape[-1]
    program, found, sums = NO_PROGRAM, None, None
    if args.score_mod is not None:
        program = ProgramParams.of(args.score_mod, Fault.SCORE_MOD, held, args.dcaptured)
    if bias is not None and kernels.has_table(spec):
        bias = _in_aligned_pairs(bias)
        found = empty_map(bias.shape, bias.device)
        if spec.dbias:
            sums = bias.new_zeros(_sums_shape(bias.shape), dtype=torch.float32)
    elif bias is not None and (bias.shape[1] == 1 or not bias.stride(1)):
        found = bias.new_empty((b, 2), dtype=torch.int32)
    made = sinks, slopes, bias, found, sums
    held += [x for x in made if x is not None]
    view = None if bias is None else (bias.shape, bias.stride())
    mask = None if args.mask is None else args.mask.on_gpu(spec.h)
    return tuple(map(address, made)), ScoreLayout(stride, view, mask, program)


def score_params(
    spec: Spec, addresses: Sequence[int], given: ScoreLayout | None, b: int
) -> ScoreParams:
    """Builds the parameters of the bias, the mask and the score function."""
    if given is None:
        return ScoreParams((0, 0, 0, 0, Strides(), 0), NO_EXTRAS, [])
    sinks, slopes, bias, found, sums = addresses
    extras = Extras(group_shares_tiles=group_shares_tiles(spec), program=given.program)
    if given.mask is not None:
        extras = extras._replace(mask=given.mask[0], mask_tiles=given.mask[1])
    strides, shown, before = Strides(), 0, []
    if given.bias is not None and kernels.has_table(spec):
        shape, strides = given.bias[0], _broadcast_strides(given.bias, 2)
        before = [map_bias(found, bias, *given.bias, spec.dtype)]
        _, h, rows, keys = wide = _sums_shape(shape)
        of_sums = _broadcast_strides((wide, (h * rows * keys, rows * keys, keys, 1)), 2)
        tiles = TileMap.at(found, Planes.of(shape, spec.h))
        extras = extras._replace(bias_tiles=tiles, dbias=sums, dbias_strides=of_sums)
    elif given.bias is not None:
        strides, shown = _broadcast_strides(given.bias, 3), found
        row = KeyBias(found, bias, strides, given.bias[0][3])
        before = [Launch(kernels.find_keys(spec.dtype), row, b)] * bool(found)
    return ScoreParams((sinks, slopes, given.slopes_stride, bias, strides, shown), extras, before)


def _sums_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Rows are padded to 32-byte sectors, which take the fewest atomics."""
    return *shape[:3], round_up(shape[3], 8)


def _broadcast_strides(table: View, token_axis: int) -> Strides:
    steps = [step * (n > 1) for n, step in zip(*table, strict=True)]
    return Strides(batch=steps[0], token=steps[token_axis], head=steps[1])


def _in_aligned_pairs(bias: Tensor) -> Tensor:
    (b, h, rows, keys), (to_entry, to_head, to_row, to_key) = bias.shape, bias.stride()
    steps = to_entry * (b > 1) | to_head * (h > 1) | to_row * (rows > 1)
    if to_key == 1 and not (steps | keys | bias.data_ptr() // 2) % 2:
        return bias
    return pad(bias, (0, keys % 2)).contiguous()
