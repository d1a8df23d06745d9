"""The cudnn_intervals engine: the frontend's `cudnn.flex_attention`, for masks that are no band.

It takes each row's ranges of keys, and skips every tile that they miss. Its kernels are compiled
once for each head geometry, and serve any lengths and any mask. That module is experimental, so
nothing outside this package knows of it.
"""

import dataclasses
import functools

import torch

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor.resolved import FEW_RANGES, Resolved
from cudnn_attn.engines.base import Pass, Runner, Tensors, Variant
from cudnn_attn.engines.cudnn import engine as cudnn
from cudnn_attn.engines.cudnn.quirks import SCALE_SIGN, SINK_LOGITS
from cudnn_attn.engines.flex import frontend
from cudnn_attn.engines.flex.kernel import NAME, Kernel
from cudnn_attn.engines.flex.varlen import with_lengths
from cudnn_attn.engines.rewrites.heads import is_too_large
from cudnn_attn.engines.rewrites.operands import pad_heads
from cudnn_attn.engines.spec import Spec
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.runtime.target import Site

__all__ = ["NAME", "build", "is_compiled"]

_GPUS = (90, 100, 103)


def build(desc: Resolved, variant: Variant, site: Site, *, dry: bool) -> Pass:
    found, kernel = _lower(desc, variant, site)
    if dry:
        return found
    shared = kernel.set_up(
        torch.device(f"cuda:{site.index}"), not (desc.has_mask or desc.has_lengths)
    )
    if not desc.has_lengths:
        return dataclasses.replace(found, shared=shared)
    on_cudnn = functools.cache(lambda: cudnn.build(desc, variant, site).run)

    def run(tensors: Tensors) -> None:  # a capture cannot read the lengths back
        (on_cudnn() if torch.cuda.is_current_stream_capturing() else found.run)(tensors)

    return dataclasses.replace(found, shared=shared, run=run)


def is_compiled(desc: Resolved, variant: Variant, site: Site) -> bool:
    """Whether this process has the kernels, for whatever shape or mask it needed them."""
    try:
        kernel = _lower(desc, variant, site)[1]
    except UnsupportedError:
        return False
    return site.index is not None and kernel.is_compiled(torch.device("cuda", site.index))


def _lower(desc: Resolved, variant: Variant, site: Site) -> tuple[Pass, Kernel]:
    spec = Spec.of(desc, **variant._asdict())
    if reason := _refusal(desc, spec, site):
        raise UnsupportedError({NAME: reason})
    applied, kernels = [], []

    def lower(spec: Spec) -> Runner:
        for quirk in (SINK_LOGITS, SCALE_SIGN):
            if quirk.holds(spec, site):
                applied.append(str(quirk))
                return quirk.remedy(spec, lower)
        if (sizes := _head_sizes(spec)) != (spec.d, spec.d_v):
            applied.append("it takes only some head sizes: they are padded with zeros")
            return pad_heads(spec, lower, *sizes)
        kernels.append(Kernel(spec, desc.is_training, spec.h if desc.mask_h > 1 else 1))
        return with_lengths(kernels[0]) if spec.ragged else kernels[0]

    run, name = lower(spec), f"flex_attention_{variant.direction}_sm{site.sm}"
    workspace = _workspace_bytes(kernels[0].spec)
    return Pass(NAME, name, run, workspace, workarounds=tuple(applied)), kernels[0]


def _refusal(desc: Resolved, spec: Spec, site: Site) -> str | None:
    # Reading the lengths back is worth its wait only where cudnn needs gigabytes.
    reads_back = spec.deterministic and not (desc.has_mask or desc.b_kv or spec.band.sinks)
    lacks = {
        "lengths that only the GPU knows": desc.has_lengths and (desc.flexible or not reads_back),
        "softcap": desc.softcap,
        "ALiBi": desc.alibi_b,
        "bias": desc.has_bias,
        "dropout": desc.dropout_probability,
        str(desc.fwd_tensor_type): desc.dtype not in (torch.bfloat16, torch.float16),
        "head size over 256": max(desc.d, desc.d_v) > 256,
        "tensor of 2**31 elements": is_too_large(spec.but(flexible=False)),
        "empty batch": not (desc.b and desc.s_q and desc.s_kv),
    }
    if any(lacks.values()):
        return "takes no " + " and no ".join(name for name, present in lacks.items() if present)
    if site.sm not in _GPUS:
        return f"has no kernel for sm_{site.sm}"
    many = desc.mask_row_ranges > FEW_RANGES and desc.mask_key_edges
    if desc.has_mask and (many or not desc.mask_row_ranges):
        return f"a row may see more than {FEW_RANGES} ranges of keys"
    if not desc.has_mask:
        if desc.flexible:
            return "takes a band only at fixed lengths"
        if site.index is not None and torch.cuda.is_current_stream_capturing():
            return "cannot be set up during a CUDA graph capture"
    if not frontend.is_installed():
        return f"{frontend.NAME}, or a package that it needs, is not installed"
    return None


def _head_sizes(spec: Spec) -> tuple[int, int]:
    d, d_v = round_up(spec.d, 8), round_up(spec.d_v, 8)
    if max(d, d_v) <= 128:
        return d, d_v
    return (192, 128) if d <= 192 and d_v <= 128 else (256, 256)


def _workspace_bytes(spec: Spec) -> int:
    """A backward's fp32 accumulators, but for their padding to whole tiles."""
    rows, keys = spec.b * spec.s_q, spec.b * spec.s_kv
    rows, keys = (spec.tokens_q, spec.tokens_kv) if spec.packed else (rows, keys)
    for_keys = keys * spec.hg * (spec.d + spec.d_v) * (spec.h > spec.hg)
    return 4 * (rows * spec.h * (spec.d + 2) + for_keys) * spec.backward
