"""Merging two partial results by their LSEs, and the gradient of sink logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.kernels.structs import CSRC, address
from cudnn_attn.runtime.jit import THREADS, Kernel
from cudnn_attn.runtime.launches import recorded, step

_ROWS_PER_BLOCK = THREADS // 8


class _Output(NamedTuple):
    rows: int
    middle: int
    inner: int
    d: int
    bf16: bool

    @staticmethod
    def of(out: Tensor) -> "_Output":
        middle, inner, d = out.shape[-3:]
        return _Output(math.prod(out.shape[:-1]), middle, inner, d, out.dtype is torch.bfloat16)


class _Statistic(NamedTuple):
    data: int = 0
    outer: int = 0
    middle: int = 0
    inner: int = 0

    @staticmethod
    def of(x: Tensor | None, order: str) -> "_Statistic":
        """It broadcasts to the shape of an LSE."""
        if x is None:
            return _Statistic()
        each = zip(layouts.lse_axes(order)[::-1], x.shape[::-1], x.stride()[::-1], strict=False)
        strides = {axis: stride for axis, size, stride in each if size > 1}
        return _Statistic(x.data_ptr(), *(strides.get(axis, 0) for axis in order[:-1].rjust(3)))


class _Merge(NamedTuple):
    o: _Output
    wide: bool
    out: int
    other: int
    lse: _Statistic
    other_lse: _Statistic


class _SinkTerms(NamedTuple):
    o: _Output
    out: int
    dout: int
    terms: _Statistic
    lse: _Statistic
    dlse: _Statistic
    sinks: _Statistic


MERGE_STATES = Kernel(CSRC / "merge.cu", "merge_states", _Merge)
SINK_TERMS = Kernel(CSRC / "merge.cu", "sink_terms", _SinkTerms)


@recorded
def merge_states(
    out: Tensor, lse: Tensor, other: Tensor | None, other_lse: Tensor, order: str
) -> None:
    """Merges another part into `out` and `lse`. With no `other`, that part's values are 0.

    The outputs are contiguous and aligned, `out` may be fp32, and `other_lse` broadcasts.
    """
    params = _Merge(
        o=_Output.of(out if other is None else other),
        wide=out.dtype is torch.float32,
        out=out.data_ptr(),
        other=address(other),
        lse=_Statistic.of(lse, order),
        other_lse=_Statistic.of(other_lse, order),
    )
    MERGE_STATES.launch(out.device, params, -(-params.o.rows // _ROWS_PER_BLOCK))


def merged_in_pytorch(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, order: str
) -> tuple[Tensor, Tensor]:
    top = torch.maximum(lse_a, lse_b).detach()
    hidden = top == -math.inf
    top = top.masked_fill(hidden, 0)
    weight_a, weight_b = (lse_a - top).exp(), (lse_b - top).exp()
    total = (weight_a + weight_b).masked_fill(hidden, 1)
    axes = [layouts.lse_axes(order).index(axis) for axis in order[:-1]]

    def part(out: Tensor, weight: Tensor) -> Tensor:
        share = (weight / total).permute(axes)[..., None]
        return out.masked_fill(share == 0, 0) * share

    out = part(out_a, weight_a) + part(out_b, weight_b)
    return out.to(out_a.dtype).contiguous(), (top + total.log()).masked_fill(hidden, -math.inf)


def sink_gradient(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, sinks: Tensor, order: str
) -> Tensor:
    """The gradient of the sink logits, whichever engine gave `out` and `lse`."""
    dout, out, lse, sinks = (x.detach().resolve_neg() for x in (dout, out, lse, sinks))
    dlse = None if dlse is None else dlse.detach().resolve_neg()
    find = _sink_terms if out.is_cuda and out.element_size() == 2 else _sink_terms_in_pytorch
    terms = step(find, dout, dlse, out, lse, sinks, order)
    return step(_sum_by_head, terms, order, sinks.dtype)


@recorded
def _sink_terms(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, sinks: Tensor, order: str
) -> Tensor:
    dout, out, terms = layouts.as_plain(dout), layouts.as_plain(out), lse.new_empty(lse.shape)
    logits = sinks.float()
    logits = logits.as_strided((logits.shape[0], 1), (logits.stride(0), 0))
    statistics = (_Statistic.of(x, order) for x in (terms, lse, dlse, logits))
    params = _SinkTerms(_Output.of(out), out.data_ptr(), dout.data_ptr(), *statistics)
    SINK_TERMS.launch(out.device, params, -(-params.o.rows // _ROWS_PER_BLOCK))
    return terms


def _sink_terms_in_pytorch(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, sinks: Tensor, order: str
) -> Tensor:
    dtype = torch.promote_types(out.dtype, torch.float32)
    delta = layouts.as_bhsd(out.to(dtype) * dout, order).sum(-1).view(lse.shape)
    delta = delta if dlse is None else delta - dlse
    return ((sinks[:, None].to(dtype) - lse).exp() * -delta).where(lse != -math.inf, 0)


def _sum_by_head(terms: Tensor, order: str, dtype: torch.dtype) -> Tensor:
    return terms.sum(1 if order == "thd" else (0, 2)).to(dtype)
