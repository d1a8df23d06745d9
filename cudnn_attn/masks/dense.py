"""How a mask that has no ranges becomes a bias, or stays apart from one."""

import math

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.mask_tiles import TILE
from cudnn_attn.masks.bits import PackedMask
from cudnn_attn.masks.forms import Form
from cudnn_attn.masks.functions import of_scores
from cudnn_attn.masks.mask import Mask
from cudnn_attn.masks.tiled import Tiled
from cudnn_attn.runtime.launches import stop_recording
from cudnn_attn.runtime.torch_private import is_traced


def has_ranges(mask: object) -> bool:
    """A single row or column is as small as its ranges, and cuDNN misreads operands of one."""
    return isinstance(mask, Mask) and min(mask._form.shape[2:]) > 1


def as_dense(mask: object) -> Tensor:
    if isinstance(mask, Mask | PackedMask):
        stop_recording()
    if not is_traced() and isinstance(mask, Mask) and mask.device.type == "cuda":
        for x in mask._form:  # it may be freed in flight
            if isinstance(x, Tensor):
                x.record_stream(torch.cuda.current_stream(mask.device))
    if isinstance(mask, Mask | PackedMask):
        return mask.to_dense()
    if not isinstance(mask, Tensor):
        raise invalid("mask", type(mask).__name__, "a bool tensor or one of ca.masks")
    if tensor_checks.plain_tensor("mask", mask).dtype is not torch.bool:
        raise invalid("mask", f"{mask.dtype} (an additive mask goes in bias)", "dtype torch.bool")
    return mask


def unexpanded(x: Tensor) -> Tensor:
    """With an expanded batch or head axis back at size 1, so that it need not be written out."""
    for axis in (0, 1):
        if x.stride(axis) == 0 and x.shape[axis] > 1:
            x = x.narrow(axis, 0, 1)
    return x


def of_keys(visible: Tensor, rows: int) -> Form:
    """A mask of one row, for this many."""
    row = of_scores(unexpanded(visible), None)
    index = row.index.expand(-1, -1, -(-rows // TILE), -1).contiguous()
    return Tiled(index, row.patterns, rows, row.keys, True)


def hide(visible: Tensor, bias: Tensor | None, h: int, dtype: torch.dtype) -> Tensor:
    """The bias, or zeros in `dtype`, with -inf wherever a key is not visible."""
    visible = unexpanded(visible)
    if 1 < visible.shape[1] < h:
        visible = visible.repeat_interleave(h // visible.shape[1], 1)
    return torch.where(
        visible, visible.new_zeros((), dtype=dtype) if bias is None else bias, -math.inf
    )
