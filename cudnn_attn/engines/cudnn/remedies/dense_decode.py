"""The remedy for one query over a dense cache whose length changes from call to call.

Only dense and paged graphs split a long row of keys across the GPU, and only a paged one takes
addresses at run time. So each key head of each batch entry becomes a sequence of one page, and
pages overlap freely, so that one can start anywhere.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.base import Runner, Tensors, write_empty
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import PAGE_STRIDE, Spec, Stride
from cudnn_attn.kernels.dense_decode import LENGTHS, dense_pages
from cudnn_attn.runtime.jit import DEFAULT_STREAM, current_stream

_kept_pages = functools.lru_cache(maxsize=16)(dense_pages)


def is_dense_decode(spec: Spec) -> bool:
    plain = not (spec.ragged or spec.backward or spec.bias or spec.dropout or spec.written)
    plain = plain and spec.scale > 0 and spec.dtype.itemsize == 2
    multiples = spec.d, spec.d_v, spec.stride("k").token, spec.stride("v").token
    sizes_fit = all(n % 8 == 0 for n in multiples) and max(spec.d, spec.d_v) <= 256
    sizes_fit = sizes_fit and all(spec.stride(n).token >= spec.dims(n)[3] for n in "kv")
    sizes_fit = sizes_fit and spec.s_kv.bit_count() == 1  # as a page's size must be
    return spec.flexible and spec.s_q == 1 and plain and sizes_fit and spec.order != "sbhd"


def run_as_pages(spec: Spec, lower: Lower) -> Runner:
    """One query sees one range of keys, so its band is a slice and the graph needs no mask."""
    count, tokens = spec.b * spec.hg, spec.order.index("s")
    steps = {name: spec.stride(name).token for name in "kv"}
    paged = spec.but(
        order="bhsd",
        b=count,
        h=spec.h // spec.hg,
        hg=1,
        band=Band(),
        flexible=False,
        page_size=spec.s_kv,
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
        k, k_batch, k_head = _paged(k, tokens, steps["k"])
        v, v_batch, v_head = _paged(v, tokens, steps["v"])
        row, strides = length % LENGTHS, (k_batch, k_head, v_batch, v_head)
        tables = _kept_pages if current_stream(index) == DEFAULT_STREAM else dense_pages
        k_pages, v_pages, ones, lengths = tables(index, count, b, spec.hg, length - row, strides)
        staged = tensors | {
            "q": q.contiguous(),
            "k": k,
            "v": v,
            "k_pages": k_pages,
            "v_pages": v_pages,
            "lens_q": ones,
            "lens_kv": lengths[row],
        }
        if b == spec.b:
            return inner(staged)
        # The results of the spare batch entries are dropped.
        staged["q"] = pad(staged["q"], (0, 0, 0, 0, 0, 0, 0, spec.b - b)).contiguous()
        results = tensors.keys() & ("out", "lse")
        for name in results:
            staged[name] = tensors[name].new_empty((spec.b, *tensors[name].shape[1:]))
        inner(staged)
        for name in results:
            tensors[name].copy_(staged[name][:b])

    return run


def _paged(x: Tensor, tokens: int, step: int) -> tuple[Tensor, int, int]:
    """It or a copy, with tokens `step` apart; and its batch and head strides, in pages."""
    strides, heads = x.stride(), 3 - tokens
    if strides[tokens] != step or strides[3] != 1 or (strides[0] | strides[heads]) % PAGE_STRIDE:
        length, h, d = x.shape[tokens], x.shape[heads], x.shape[3]
        head = d if h * d <= step else length * step  # between the tokens, if there is room
        batch = max(h * head, length * step)
        strides = (batch, step, head, 1) if tokens == 1 else (batch, head, step, 1)
        x = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
    return x, strides[0] // PAGE_STRIDE, strides[heads] // PAGE_STRIDE
