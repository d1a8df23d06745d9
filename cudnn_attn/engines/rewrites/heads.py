"""The remedy that runs a backward a few heads at a time."""

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.base import Runner, Tensors
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import KEY_SIDE, Spec
from cudnn_attn.errors import UnsupportedError

LIMIT = 2**31  # elements


def is_too_large(spec: Spec) -> bool:
    if spec.by_tokens:
        return _elements(spec, spec.tokens_q, spec.tokens_kv) >= LIMIT
    return _elements(spec, spec.b * spec.s_q, spec.b * spec.s_kv) >= LIMIT


def _elements(spec: Spec, tokens_q: int, tokens_kv: int) -> int:
    """Of the largest tensor; in the workspace, key gradients have a row for each query head."""
    return max(tokens_q, tokens_kv) * spec.h * max(spec.d, spec.d_v)


def split_heads(spec: Spec, lower: Lower) -> Runner:
    """Only a call that is itself too large is split, since a plan may have room to spare."""
    group = spec.h // spec.hg
    counts = (n for n in range(spec.h, 0, -1) if not spec.h % n and not (n % group and group % n))
    h = next((n for n in counts if not is_too_large(spec.but(h=n))), 1)
    bias = spec.bias and spec.bias._replace(h=min(spec.bias.h, h))
    mask = spec.mask and spec.mask._replace(h=min(spec.mask.h, h))
    part = spec.but(h=h, hg=max(h // group, 1), bias=bias, mask=mask, strided=())
    whole, few = lower(spec), lower(part)
    # Each tensor's axis of heads, how many one launch takes, and how many query heads share one.
    axes = {
        name: (spec.order.index("h"), *((part.hg, group) if name in KEY_SIDE else (h, 1)))
        for name in spec.operands
    }
    axes["lse"] = (layouts.lse_axes(spec.order).index("h"), h, 1)
    if spec.bias and bias:
        for name in ("bias", "dbias") if spec.dbias else ("bias",):
            axes[name] = (1, bias.h, spec.h // spec.bias.h)
    results = axes.keys() & (*spec.results, "dbias")

    def run(tensors: Tensors) -> None:
        tokens = (tensors["dq"].numel() // spec.h, tensors["dk"].numel() // spec.hg)
        if _elements(spec, tokens[0] // spec.d, tokens[1] // spec.d) < LIMIT:
            return whole(tensors)
        if spec.dropout:  # its mask follows the number of heads in the graph
            raise UnsupportedError({"cudnn": "dropout in a backward of 2**31 elements or more"})
        for name in results:
            tensors[name].zero_()
        for first in range(0, spec.h, h):
            add_part(tensors, first)

    def add_part(tensors: Tensors, first: int) -> None:
        views, plain = {}, {}
        for name, (axis, size, sharing) in axes.items():
            views[name] = view = tensors[name].narrow(axis, first // sharing, size)
            plain[name] = view.new_empty(view.shape)
            if name not in results:
                plain[name].copy_(view)
        few(tensors | plain | {"heads": slice(first, first + h)})
        for name in results:
            views[name].add_(plain[name])

    return run
