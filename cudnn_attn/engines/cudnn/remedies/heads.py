"""The remedy that runs a backward a few heads at a time."""

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import KEY_SIDE, Name, Tensors
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.errors import UnsupportedError

LIMIT = 2**31  # elements


def is_too_large(spec: GraphSpec) -> bool:
    return spec.most_elements >= LIMIT


def split_heads(spec: GraphSpec, lower: Lower) -> Runner:
    """Only a call that is itself too large is split: a flexible plan also serves small ones."""
    group = spec.h // spec.hg
    counts = (n for n in range(spec.h, 0, -1) if not spec.h % n and not (n % group and group % n))
    h = next((n for n in counts if not is_too_large(spec.replace(h=n))), 1)
    bias = spec.bias and spec.bias._replace(h=min(spec.bias.h, h))
    edges = spec.edges and spec.edges._replace(h=min(spec.edges.h, h))
    part = spec.replace(h=h, hg=max(h // group, 1), bias=bias, edges=edges, strided=())
    whole, few = lower(spec), lower(part)
    # Each tensor's axis of heads, how many one launch takes, and how many query heads share one.
    axes: dict[Name, tuple[int, int, int]] = {
        name: (spec.order.index("h"), *((part.hg, group) if name in KEY_SIDE else (h, 1)))
        for name in spec.operands
    }
    axes["lse"] = (layouts.lse_axes(spec.order).index("h"), h, 1)
    if spec.bias and bias:
        axes["bias"] = (1, bias.h, spec.h // spec.bias.h)
        axes |= {"dbias": axes["bias"]} if spec.dbias else {}
    results = [name for name in axes if name in (*spec.results, "dbias")]

    def run(args: GraphArgs) -> None:
        rows = max(args["dq"].numel(), args["dk"].numel() * group) // spec.d
        if rows * max(spec.d, spec.d_v) < LIMIT:
            return whole(args)
        if spec.dropout:  # its mask follows the number of heads in the graph
            raise UnsupportedError({"cudnn": "dropout in a backward of 2**31 elements or more"})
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
        few(staged)
        for name in results:
            views[name].add_(plain[name])

    return run
