"""What a launch is told of a mask, a bias table and a score_mod."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.sm90.kernels import has_table
from cudnn_attn.engines.sm90.params import NO_EXTRAS, Extras
from cudnn_attn.engines.sm90.problem import REMEMBERED_CALLS, broadcast_strides, group_shares_tiles
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.mask_tiles import Planes, TileMap, map_bias
from cudnn_attn.kernels.programs import ProgramParams
from cudnn_attn.runtime.params import packed

# Gives the arguments as the kernels can read them, and adds the tensors that it makes to the list.
Prepare = Callable[[Args, list[Tensor]], tuple[Args, Extras]]


_packed = functools.lru_cache(maxsize=REMEMBERED_CALLS)(packed)


def preparer(spec: Spec) -> Prepare:
    """With `spec.dbias`, `dbias` becomes fp32 zeros, with longer rows than the bias."""
    is_table, blank = has_table(spec), Extras(group_shares_tiles=group_shares_tiles(spec))
    if not (spec.mask or is_table or spec.score_mod):
        return lambda args, held: (args, NO_EXTRAS)

    def prepare(args: Args, held: list[Tensor]) -> tuple[Args, Extras]:
        extras = blank
        if args.mask is not None:
            source, tiles = args.mask.on_gpu(spec.h)
            extras = extras._replace(mask=source, mask_tiles=tiles)
        if is_table:
            args = args | {"bias": (bias := _in_aligned_pairs(args["bias"]))}
            held.append(words := map_bias(bias))
            tiles = TileMap.at(words.data_ptr(), Planes.of(bias.shape, spec.h))
            extras = extras._replace(bias_tiles=tiles)
        if spec.dbias:  # whole sectors of memory take the fewest atomic operations
            shape = (*bias.shape[:3], round_up(bias.shape[3], 8))
            args.dbias = sums = bias.new_zeros(shape, dtype=torch.float32)
            extras = extras._replace(
                dbias=sums.data_ptr(), dbias_strides=broadcast_strides(sums, 2)
            )
        if args.score_mod is not None:
            extras = extras._replace(program=ProgramParams.of(args.score_mod, held, args.dcaptured))
        return args, _packed(extras)

    return prepare


def _in_aligned_pairs(bias: Tensor) -> Tensor:
    keys = bias.shape[3]
    steps = (keys, bias.data_ptr() // 2, *broadcast_strides(bias, 2))
    if bias.stride(3) == 1 and not any(step % 2 for step in steps):
        return bias
    return pad(bias, (0, keys % 2)).contiguous()
