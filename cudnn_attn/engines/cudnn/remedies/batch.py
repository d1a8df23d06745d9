"""The remedy that runs a graph on a part of its batch at a time."""

import torch
from torch import Tensor

from cudnn_attn.descriptor.buckets import BATCH_PART
from cudnn_attn.engines.args import KEY_SIDE
from cudnn_attn.engines.cudnn.graph.sdpa import edge_name
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.engines.cudnn.remedies.operands import for_part


def split_batch(spec: GraphSpec, lower: Lower) -> Runner:
    """A graph reads only addresses, so a part's tensors are the whole batch's, further on."""
    graphs = {b: lower(_part(spec, b)) for b in (BATCH_PART, spec.b % BATCH_PART) if b}
    steps = _bytes_per_entry(spec)
    shared_dbias = spec.dbias and "dbias" not in steps

    def run(args: GraphArgs) -> None:
        given = args.by_name()
        ragged = {name: 8 for name in args.bound if name.endswith("_offsets")}
        for first in range(0, spec.b, BATCH_PART):
            part = {n: _further(given[n], first * step) for n, step in (steps | ragged).items()}
            if spec.dropout:
                part["seed"] = for_part(args.bound["seed"], first)
            if shared_dbias:
                part["dbias"] = torch.zeros_like(args["dbias"])
            graphs[min(BATCH_PART, spec.b - first)](args.bind(part))
            if shared_dbias:
                args["dbias"].add_(part["dbias"])

    return run


def _part(spec: GraphSpec, b: int) -> GraphSpec:
    bias = spec.bias and spec.bias._replace(b=min(spec.bias.b, b))
    edges = spec.edges and spec.edges._replace(b=min(spec.edges.b, b))
    return spec.viewed(b=b, bias=bias, edges=edges, slopes_b=min(spec.slopes_b, b))


def _bytes_per_entry(spec: GraphSpec) -> dict[str, int]:
    """Of each tensor of the graph that has a batch axis, but for the ragged offsets."""
    steps: dict[str, int] = {}
    for name in () if spec.ragged else spec.operands:
        if not (spec.page_size and name in KEY_SIDE):
            steps[name] = spec.stride(name).batch * spec.dtype.itemsize
    if spec.lse and (spec.dense_lse or not spec.ragged):
        steps["lse"] = spec.h * spec.declared_rows * 4
    if spec.ragged or spec.page_size:
        steps |= {"lens_q": 4, "lens_kv": 4}
    if spec.page_size:
        steps |= dict.fromkeys(("k_pages", "v_pages"), spec.s_kv // spec.page_size * 4)
    if spec.reads_shifts:
        steps["shifts"] = 4
    if spec.slopes_b > 1:
        steps["alibi_slopes"] = spec.h * 4
    if spec.bias and spec.bias.b > 1:
        row = spec.bias.h * spec.s_kv
        steps["bias"] = row * (1 if spec.bias.one_row else spec.s_q) * spec.bias.dtype.itemsize
        if spec.dbias:
            steps["dbias"] = row * spec.declared_rows * spec.dtype.itemsize
    if (edges := spec.edges) and edges.b > 1:
        lines = edges.h * (spec.s_q if edges.by_row else spec.s_kv)
        steps |= {edge_name(i): lines * 4 for i in range(edges.count)}
    return steps


def _further(x: object, count: int) -> Tensor:
    """A tensor that starts so many bytes after this one."""
    assert isinstance(x, Tensor)
    return x.as_strided((1,), (1,), int(x.storage_offset()) + count // x.element_size())
