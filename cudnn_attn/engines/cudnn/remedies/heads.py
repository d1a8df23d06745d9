"""The remedy that runs a pass a few heads at a time."""

import functools

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import KEY_SIDE, Name, Tensors
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.engines.spec import GRID_LIMIT

LIMIT = 2**31  # elements


def is_too_large(spec: GraphSpec) -> bool:
    """A dropout mask follows the heads of its graph, so a forward with one is split as well."""
    if spec.dropout:  # an inference plan declares no token counts
        return spec.b * max(spec.s_q, spec.s_kv) * spec.h * max(spec.d, spec.d_v) >= LIMIT
    return spec.backward and spec.most_elements >= LIMIT


def split_heads(spec: GraphSpec, lower: Lower) -> Runner:
    """Each call is split by its own size, since a flexible plan also serves small ones."""
    group = spec.h // spec.hg
    counts = range(min(spec.h, GRID_LIMIT), 0, -1)
    even = [n for n in counts if not spec.h % n and not (n % group and group % n)]
    per_token = max(spec.d, spec.d_v) if spec.backward or spec.dropout else 0

    def heads_for(tokens: int) -> int:
        return next((n for n in even if tokens * n * per_token < LIMIT), 1)

    in_parts = functools.cache(lambda h: lower(spec) if h == spec.h else _in_parts(spec, lower, h))
    in_parts(heads_for(0 if spec.by_tokens else spec.b * max(spec.s_q, spec.s_kv)))

    def run(args: GraphArgs) -> None:
        tokens = max(args.q.numel() // spec.h, args.k.numel() // spec.hg) // spec.d
        in_parts(heads_for(tokens))(args)

    return run


def _in_parts(spec: GraphSpec, lower: Lower, h: int) -> Runner:
    group = spec.h // spec.hg
    bias = spec.bias and spec.bias._replace(h=min(spec.bias.h, h))
    edges = spec.edges and spec.edges._replace(h=min(spec.edges.h, h))
    part = spec.replace(h=h, hg=max(h // group, 1), bias=bias, edges=edges, strided=())
    inner = lower(part)
    # Each tensor's axis of heads, how many one launch takes, and how many query heads share one.
    axes: dict[Name, tuple[int, int, int]] = {
        name: (layouts.head_axis(spec.order), *((part.hg, group) if name in KEY_SIDE else (h, 1)))
        for name in spec.operands
    }
    if spec.lse:
        axes["lse"] = (layouts.lse_axes(spec.order).index("h"), h, 1)
    if spec.bias and bias:
        axes["bias"] = (1, bias.h, spec.h // spec.bias.h)
        axes |= {"dbias": axes["bias"]} if spec.dbias else {}
    written = (*spec.results, "dbias" if spec.backward else "lse")
    results = [name for name in axes if name in written]

    def run(args: GraphArgs) -> None:
        for name in results:
            args[name].zero_()
        for first in range(0, spec.h, h):
            add_part(args, first)

    def add_part(args: GraphArgs, first: int) -> None:
        views, plain = Tensors(), Tensors()
        for name, (axis, size, sharing) in axes.items():
            views[name] = view = args[name].narrow(axis, first // sharing, size)
            plain[name] = view.new_empty(view.shape)
            if name not in results:
                plain[name].copy_(view)
        staged = args | plain
        staged.first_head = first
        inner(staged)
        for name in results:
            views[name].add_(plain[name])

    return run
