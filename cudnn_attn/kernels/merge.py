"""Launches the kernels of merge.cu."""

import math

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.runtime.jit import THREADS, launch_on, load

_FILE = "merge.cu"
_ROWS_PER_BLOCK = THREADS // 8


def load_kernels(index: int) -> None:
    for name in ("join_parts", "sink_terms"):
        load(_FILE, name, index)


def join_parts(
    out: Tensor, lse: Tensor, other: Tensor | None, other_lse: Tensor, order: str
) -> None:
    """Merges another part into `out` and `lse`. With no `other`, that part's values are 0.

    The outputs are contiguous and aligned, `out` may be fp32, and `other_lse` broadcasts.
    """
    shape, wide = _output(out if other is None else other), out.dtype is torch.float32
    words = (*shape, wide, out.data_ptr(), 0 if other is None else other.data_ptr())
    words += _statistic(lse, order) + _statistic(other_lse.expand_as(lse), order)
    launch_on(out.device, _FILE, "join_parts", -(-shape[0] // _ROWS_PER_BLOCK), words)


def sink_gradient(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, sinks: Tensor, order: str
) -> Tensor:
    """The gradient of the sink logits, whichever engine gave `out` and `lse`."""
    dout, out, lse, logits = (x.detach() for x in (dout, out, lse, sinks[:, None]))
    if out.is_cuda and out.element_size() == 2:
        dout, out = layouts.as_plain(dout), layouts.as_plain(out)
        shape, terms, logits = _output(out), lse.new_empty(lse.shape), logits.float().expand_as(lse)
        words = (*shape, out.data_ptr(), dout.data_ptr())
        for statistic in (terms, lse, dlse, logits):
            words += (0, 0, 0, 0) if statistic is None else _statistic(statistic, order)
        launch_on(out.device, _FILE, "sink_terms", -(-shape[0] // _ROWS_PER_BLOCK), words)
    else:
        dtype = torch.promote_types(out.dtype, torch.float32)
        pull = layouts.as_bhsd(out.to(dtype) * dout, order).sum(-1).view(lse.shape)
        push = 0 if dlse is None else dlse.detach()
        terms = ((logits.to(dtype) - lse).exp() * (push - pull)).where(lse != -math.inf, 0)
    return terms.sum(1 if order == "thd" else (0, 2)).to(sinks.dtype)


def _output(out: Tensor) -> tuple[int, ...]:
    return math.prod(out.shape[:-1]), *out.shape[-3:], out.dtype is torch.bfloat16


def _statistic(statistic: Tensor, order: str) -> tuple[int, ...]:
    strides = dict(zip(layouts.lse_axes(order), statistic.stride(), strict=True))
    return statistic.data_ptr(), *(strides.get(axis, 0) for axis in order[:-1].rjust(3))
