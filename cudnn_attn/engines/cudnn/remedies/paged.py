"""Remedies for a ragged graph over a paged cache."""

import torch

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.args import Name
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.kernels.pages import stage_pages
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner

_TILE = 256


def check_pages(spec: GraphSpec, lower: Lower) -> Runner:
    if not (spec.bias or spec.mask):  # so that every tile of keys has all its entries
        spec = spec.viewed(s_kv=round_up(spec.s_kv, _TILE))
    inner = lower(spec)
    shape = spec.b, spec.s_kv // spec.page_size
    size = spec.kv_dtype.itemsize * spec.spare_pages
    page_bytes = spec.stride("k").batch * size, spec.stride("v").batch * size

    def run(args: GraphArgs) -> None:
        pools = list(zip((args.k, args.v), page_bytes, strict=True))
        info = args.batch(spec.order)
        k, v = stage_pages(pools, spec.key_order, info, spec.band, args.ragged, shape)
        inner((args | {"k": k.base, "v": v.base}).bind({"k_pages": k.table, "v_pages": v.table}))

    return run


def shape_for_frontend(spec: GraphSpec, lower: Lower) -> Runner:
    """The frontend's own kernels read shapes and dtypes, where the backend's read addresses."""
    inner = lower(spec)
    b, width = spec.b, spec.s_kv // spec.page_size
    axes = [spec.key_order.index(axis) for axis in "bhsd"]

    def as_declared(pool: torch.Tensor, name: Name) -> torch.Tensor:
        """It tells HND from NHD by the stride of heads, which is arbitrary with one key head."""
        return pool.as_strided([pool.shape[axis] for axis in axes], spec.stride(name))

    def run(args: GraphArgs) -> None:
        bound = args.bound
        shaped = {"k": as_declared(args.k, "k"), "v": as_declared(args.v, "v")}
        shaped |= {"q": args.q.flatten(0, -3), "out": args.out.flatten(0, -3)}
        shaped |= {name: bound[name].view(b, 1, width, 1) for name in ("k_pages", "v_pages")}
        shaped |= {name: bound[name].view(torch.int32)[:b] for name in ("lens_q", "lens_kv")}
        shaped |= {name: x[: b + 1] for name, x in bound.items() if name.endswith("_offsets")}
        if spec.lse:
            shaped["lse"] = args["lse"].view(-1, spec.h)
        inner(args.bind(shaped))

    return run
