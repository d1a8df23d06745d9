"""ALiBi's usual slopes."""

import functools

import torch
from torch import Tensor

from cudnn_attn.checks import values
from cudnn_attn.runtime.driver import apart
from cudnn_attn.runtime.launches import fixed, unrecorded
from cudnn_attn.runtime.torch_private import is_traced


def usual_slopes(h: int, *, device: torch.device | str | None = None) -> Tensor:
    """What `alibi_slopes=True` stands for, in fp32. A share of the heads needs its own part."""
    where = torch.get_default_device() if device is None else torch.device(device)
    return _computed(values.integer("h", h, 1), torch.float32, where)


def default_slopes(h: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a call in `dtype`. A GPU's are made once, since that takes three kernels."""
    if is_traced():
        return _computed(h, dtype, device)
    return unrecorded(_kept if device.type == "cuda" else _computed, fixed(h), dtype, device)


@functools.cache
def _kept(h: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Outside any CUDA graph's pool, and ready for any stream."""
    return apart(device.index, lambda: _computed(h, dtype, torch.device("cpu")).to(device))


def _computed(h: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Heads past the largest power of 2 go halfway between the others."""
    power = 1
    while 2 * power <= h:
        power *= 2
    head = torch.arange(
        1, h + 1, dtype=dtype if dtype is torch.float64 else torch.float32, device=device
    )
    if h > power:
        head = head.where(head <= power, head - (power + 0.5))
    return torch.exp2(head * (-8 / power))
