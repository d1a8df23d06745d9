"""Scaled casts to and from FP8, on a GPU in one kernel and elsewhere in PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import E4M3, E5M2
from cudnn_attn.descriptor import layouts
from cudnn_attn.kernels.structs import CSRC, address
from cudnn_attn.runtime.jit import THREADS, Kernel

DTYPES = (torch.bfloat16, torch.float16, torch.float32, E4M3, E5M2)  # as in numbers.cuh
LEAST_SCALE = 2.0**-60
_PER_BLOCK = THREADS * 16


class _Cast(NamedTuple):
    to: int
    source: int
    to_scale: int
    from_scale: int
    amax: int
    count: int  # type: ignore[assignment]
    to_dtype: int
    from_dtype: int


RECAST = Kernel(CSRC / "casts.cu", "recast", _Cast)


def has_kernel(device: torch.device, *dtypes: torch.dtype) -> bool:
    return device.type == "cuda" and all(dtype in DTYPES for dtype in dtypes)


def recast(
    x: Tensor,
    dtype: torch.dtype,
    *,
    from_scale: Tensor | None = None,
    to_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x * from_scale` in `dtype`, contiguous. An FP8 result is over `to_scale`, and saturates.

    A scale that is no scalar broadcasts.
    """
    out = x.new_empty(x.shape, dtype=dtype) if out is None else out
    are_scalars = all(scale is None or not scale.dim() for scale in (from_scale, to_scale))
    if are_scalars and has_kernel(x.device, x.dtype, dtype):
        _launch(x, out, from_scale, to_scale, None)
        return out
    wide = x.double() if dtype is torch.float64 else x.float()
    wide = wide if from_scale is None else wide * from_scale
    if dtype.itemsize == 1:
        most = torch.finfo(dtype).max
        wide = (wide if to_scale is None else wide * to_scale.reciprocal()).clamp(-most, most)
    return out.copy_(wide)


def largest(x: Tensor) -> Tensor:
    """The largest finite magnitude, in fp32."""
    amax = x.new_zeros((), dtype=torch.float32)
    if has_kernel(x.device, x.dtype):
        _launch(x, None, None, None, amax)
        return amax
    return x.float().nan_to_num(0, 0, 0).abs().max() if x.numel() else amax


def fitting_scale(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The scale that puts the largest magnitude at the end of an FP8 dtype's range."""
    return (largest(x) / torch.finfo(dtype).max).clamp_(min=LEAST_SCALE)


def _launch(
    x: Tensor,
    out: Tensor | None,
    from_scale: Tensor | None,
    to_scale: Tensor | None,
    amax: Tensor | None,
) -> None:
    x = layouts.as_plain(x)
    params = _Cast(
        to=address(out),
        source=x.data_ptr(),
        to_scale=address(to_scale),
        from_scale=address(from_scale),
        amax=address(amax),
        count=x.numel(),
        to_dtype=DTYPES.index(torch.bfloat16 if out is None else out.dtype),
        from_dtype=DTYPES.index(x.dtype),
    )
    RECAST.launch(x.device, params, -(-x.numel() // _PER_BLOCK))
