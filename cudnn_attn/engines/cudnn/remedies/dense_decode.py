"""The remedy for one query over a dense cache whose length changes from call to call.

Only dense and paged graphs split a long row of keys across the GPU, and only a paged one takes
addresses at run time. So each key head of each batch entry becomes a sequence of one page, and
pages overlap freely, so that one can start anywhere. That is one launch, where split_kv.py has
three and takes five times as long on the host, which bounds such a step.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.args import CACHES, Tensors
from cudnn_attn.engines.cudnn.graph.spec import PAGE_STRIDE, GraphSpec
from cudnn_attn.engines.cudnn.kernels.dense_decode import LENGTHS, dense_pages
from cudnn_attn.engines.cudnn.kernels.pages import MOST_PAGES
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.engines.rewrites.operands import SMALLEST_SCALE
from cudnn_attn.engines.spec import GRID_LIMIT, Stride
from cudnn_attn.runtime.driver import DEFAULT_STREAM
from cudnn_attn.runtime.torch_private import current_stream

_kept_pages = functools.lru_cache(maxsize=16)(dense_pages)


def is_dense_decode(spec: GraphSpec) -> bool:
    plain = not (spec.ragged or spec.backward or spec.bias or spec.dropout or spec.needs_score_mod)
    plain = plain and spec.scale >= SMALLEST_SCALE and spec.dtype.itemsize == 2
    plain = plain and spec.h <= GRID_LIMIT
    multiples = spec.d, spec.d_v, spec.stride("k").token, spec.stride("v").token
    sizes_fit = all(n % 8 == 0 for n in multiples) and max(spec.d, spec.d_v) <= 256
    sizes_fit = sizes_fit and all(spec.stride(n).token >= spec.dims(n)[3] for n in CACHES)
    sizes_fit = sizes_fit and spec.s_kv.bit_count() == 1  # as a page's size must be
    return spec.flexible and spec.s_q == 1 and plain and sizes_fit and spec.order != "sbhd"


def run_as_pages(spec: GraphSpec, lower: Lower) -> Runner:
    """One query sees one range of keys, so its band is a slice and the graph needs no mask."""
    count, tokens = spec.b * spec.hg, spec.order.index("s")
    steps = {name: spec.stride(name).token for name in CACHES}
    paged = spec.replace(
        order="bhsd",
        b=count,
        h=spec.h // spec.hg,
        hg=1,
        band=Band(),
        flexible=False,
        page_size=spec.s_kv,
        strided=tuple(
            (name, Stride(PAGE_STRIDE, spec.dims(name)[3], steps[name], 1)) for name in CACHES
        ),
    )
    inner, band = lower(paged), spec.band if spec.band.bounded else None
    unpaged = functools.cache(lambda: lower(spec))  # for a cache too wide to number its pages

    def run(args: GraphArgs) -> None:
        q, k, v = args.q, args.k, args.v
        b, length, device = q.shape[0], k.shape[tokens], q.device
        if band:
            keys = band.shifted(length - 1 if band.per_sequence_offset else 0).live(1, length)[1]
            if not keys:
                return args.write_empty(backward=False)
            if len(keys) < length:
                length = len(keys)
                k, v = k.narrow(tokens, keys.start, length), v.narrow(tokens, keys.start, length)
        k, k_batch, k_head = _paged(k, tokens, steps["k"])
        v, v_batch, v_head = _paged(v, tokens, steps["v"])
        if b * max(k_batch, v_batch) + spec.hg * max(k_head, v_head) > MOST_PAGES:
            return unpaged()(args)
        row, strides = length % LENGTHS, (k_batch, k_head, v_batch, v_head)
        tables = _kept_pages if current_stream(device.index) == DEFAULT_STREAM else dense_pages
        k_pages, v_pages, ones, lengths = tables(device, count, b, spec.hg, length - row, strides)
        columns = {"k_pages": k_pages, "v_pages": v_pages, "lens_q": ones, "lens_kv": lengths[row]}
        staged = args.bind(columns)
        staged.q, staged.k, staged.v = q.contiguous(), k, v
        if b == spec.b:
            return inner(staged)
        # The results of the spare batch entries are dropped.
        staged.q = pad(staged.q, (0, 0, 0, 0, 0, 0, 0, spec.b - b)).contiguous()
        results: Tensors = {
            name: args[name].new_empty((spec.b, *args[name].shape[1:]))
            for name in args.present(("out", "lse"))
        }
        inner(staged | results)
        for name, result in results.items():
            args[name].copy_(result[:b])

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
