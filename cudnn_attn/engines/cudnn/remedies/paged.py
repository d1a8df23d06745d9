"""Remedies for a ragged graph over a paged cache."""

import torch

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.base import Runner, Tensors
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.pages import stage_pages
from cudnn_attn.kernels.structs import Rows
from cudnn_attn.sequences.spans import Extent

_TILE = 256


def check_pages(spec: Spec, lower: Lower) -> Runner:
    if not (spec.bias or spec.mask):  # so that every tile of keys has all its entries
        spec = spec.viewed(s_kv=round_up(spec.s_kv, _TILE))
    inner = lower(spec)
    shape = spec.b, spec.s_kv // spec.page_size
    size = spec.kv_dtype.itemsize * spec.spare_pages
    page_bytes = {name: spec.stride(name).batch * size for name in "kv"}

    def run(tensors: Tensors) -> None:
        pools = {n: (Rows(tensors[n], spec.key_order), page_bytes[n]) for n in "kv"}
        extent = Extent.of(tensors["q"], tensors["k"], tensors["sides"], spec.order)
        inner(tensors | stage_pages(pools, tensors["sides"], extent, tensors["lens_kv"], shape))

    return run


def shape_for_frontend(spec: Spec, lower: Lower) -> Runner:
    """The frontend's own kernels read shapes and dtypes, where the backend's read addresses."""
    inner = lower(spec)
    b, width = spec.b, spec.s_kv // spec.page_size
    axes = [spec.key_order.index(axis) for axis in "bhsd"]

    def run(tensors: Tensors) -> None:
        shaped = {name: tensors[name].permute(axes) for name in "kv"}
        shaped |= {name: tensors[name].flatten(0, -3) for name in ("q", "out")}
        shaped |= {f"{n}_pages": tensors[f"{n}_pages"].view(b, 1, width, 1) for n in "kv"}
        shaped |= {name: tensors[name].view(torch.int32)[:b] for name in ("lens_q", "lens_kv")}
        shaped |= {name: x[: b + 1] for name, x in tensors.items() if name.endswith("_offsets")}
        if spec.lse:
            shaped["lse"] = tensors["lse"].view(-1, spec.h)
        inner(tensors | shaped)

    return run
