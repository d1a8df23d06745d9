"""The remedy for one query over a dense cache whose length changes from call to call.

Only dense and paged graphs split a long row of keys across the GPU, and only a paged one takes
addresses at run time. So each key head of each batch entry becomes a sequence of one page, and
pages overlap freely, so that one can start anywhere.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...band import Band
from ...graph.spec import PAGE_STRIDE, Spec, Stride
from ...kernels.runtime import current_stream
from ...values import round_up
from ..base import Runner, Tensors, write_empty
from . import Lower

_LENGTHS_AT_ONCE = 256


def is_dense_decode(spec: Spec) -> bool:
    plain = not (spec.ragged or spec.backward or spec.bias or spec.dropout) and spec.scale > 0
    multiples = spec.d, spec.d_v, spec.stride("k").token, spec.stride("v").token
    sizes_fit = all(n and n % 8 == 0 for n in multiples) and max(spec.d, spec.d_v) <= 256
    return spec.flexible and spec.s_q == 1 and plain and sizes_fit and spec.order != "sbhd"


def run_as_pages(spec: Spec, lower: Lower) -> Runner:
    """One query sees one range of keys, so its band is a slice and the graph needs no mask."""
    count, heads, tokens = spec.b * spec.hg, spec.order.index("h"), spec.order.index("s")
    steps = {name: spec.stride(name).token for name in "kv"}
    paged = spec.but(
        order="bhsd",
        b=count,
        h=spec.h // spec.hg,
        hg=1,
        band=Band(),
        flexible=False,
        one_page=True,
        strided=tuple(
            (name, Stride(PAGE_STRIDE, spec.dims(name)[3], steps[name], 1)) for name in "kv"
        ),
    )
    inner, band = lower(paged), spec.band if spec.band.bounded else None

    def run(tensors: Tensors) -> None:
        q, k, v = tensors["q"], tensors["k"], tensors["v"]
        b, length, index = q.shape[0], k.shape[tokens], q.get_device()
        if band:
            keys = band.shifted(length - 1 if band.floating else 0).live(1, length)[1]
            if not keys:
                return write_empty(tensors, backward=False)
            if len(keys) < length:
                length = len(keys)
                k, v = k.narrow(tokens, keys.start, length), v.narrow(tokens, keys.start, length)
        # Tables are kept for the stream that filled them. A captured graph must own its own.
        stream = None if torch.cuda.is_current_stream_capturing() else current_stream(index)
        staged = {"q": q.contiguous(), "out": tensors["out"], "lse": tensors.get("lse")}
        for name, x in (("k", k), ("v", v)):
            strides = x.stride()
            if (strides[0] | strides[heads]) % 8 or (strides[tokens], strides[3]) != (
                steps[name],
                1,
            ):
                x = _with_token_stride(x, tokens, steps[name])
                strides = x.stride()
            where = (b, spec.b, spec.hg, strides[0], strides[heads], index)
            staged[name] = x
            staged[f"{name}_pages"] = (
                _pages(*where) if stream is None else _kept_pages(*where, stream)
            )
        batch = b * spec.hg, count, index
        if stream is None:
            staged["lens_q"], staged["lens_kv"] = (_lengths(n, 1, *batch)[0] for n in (1, length))
        else:
            row = length % _LENGTHS_AT_ONCE
            staged["lens_q"] = _kept_lengths(1, 1, *batch, stream)[0]
            staged["lens_kv"] = _kept_lengths(length - row, _LENGTHS_AT_ONCE, *batch, stream)[row]
        if b == spec.b:
            return inner(staged)
        # Spare batch entries see the last one's first key, and their results are dropped.
        staged["q"] = pad(staged["q"], (0, 0, 0, 0, 0, 0, 0, spec.b - b)).contiguous()
        results = tensors.keys() & ("out", "lse")
        for name in results:
            staged[name] = tensors[name].new_empty((spec.b, *tensors[name].shape[1:]))
        inner(staged)
        for name in results:
            tensors[name].copy_(staged[name][:b])

    return run


def _with_token_stride(x: Tensor, tokens: int, step: int) -> Tensor:
    """A copy whose tokens are `step` apart: with its heads between them, if there is room."""
    b, length, h, d = x.shape[0], x.shape[tokens], x.shape[3 - tokens], x.shape[3]
    strides = (
        [length * step, d, d, 1] if h * d <= step else [h * length * step, *[length * step] * 2, 1]
    )
    strides[tokens] = step
    return torch.empty_strided((b, *x.shape[1:]), strides, dtype=x.dtype, device=x.device).copy_(x)


def _pages(
    b: int, declared: int, hg: int, batch_stride: int, head_stride: int, index: int
) -> Tensor:
    if b == declared and (b == 1 or batch_stride == hg * head_stride) and head_stride:
        step = head_stride // PAGE_STRIDE  # one launch, for a cache that is copied as it grows
        return torch.arange(0, b * hg * step, step, dtype=torch.int32, device=index)
    sequence = torch.arange(declared * hg, device=index)
    starts = (sequence // hg).clamp(max=b - 1) * batch_stride + sequence % hg * head_stride
    return (starts // PAGE_STRIDE).int()


def _lengths(first: int, how_many: int, real: int, count: int, index: int) -> Sequence[Tensor]:
    """For each length from `first` on, a 16-byte aligned column: `real` of it, and then ones."""
    lengths = torch.arange(first, first + how_many, dtype=torch.int32, device=index)
    return (
        pad(lengths[:, None].expand(-1, real), (0, round_up(count, 4) - real), value=1)
        .contiguous()
        .unbind()
    )


@functools.lru_cache(maxsize=64)
def _kept_pages(*arguments_and_stream: int) -> Tensor:
    return _pages(*arguments_and_stream[:-1])


@functools.lru_cache(maxsize=16)
def _kept_lengths(*arguments_and_stream: int) -> Sequence[Tensor]:
    return _lengths(*arguments_and_stream[:-1])
