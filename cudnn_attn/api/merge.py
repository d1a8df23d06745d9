"""`merge`: attention over two sets of keys, from the attention over each."""

import torch
from torch import Tensor

from cudnn_attn.api.call import parse_order
from cudnn_attn.checks.tensors import FLOATS, floats, has_memory, plain_tensor, tensor
from cudnn_attn.descriptor import layouts
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.merge import merge_states, merged_in_pytorch
from cudnn_attn.plans.call_checks import writable
from cudnn_attn.runtime.launches import entry_point, step
from cudnn_attn.runtime.torch_private import is_traced, is_transformed


def _check(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, layout: str, in_place: bool
) -> str:
    """Returns the order of the outputs' axes."""
    out_a, order = plain_tensor("out_a", out_a), parse_order(layout)
    if out_a.dim() == 3 and order == "bshd":
        order = "thd"
    if out_a.dim() != len(order) or not out_a.is_floating_point():
        got = f"{out_a.dtype} of shape {tuple(out_a.shape)}"
        raise invalid("out_a", got, f"a floating-point tensor in layout {layout!r}")
    narrower = in_place and out_a.dtype is torch.float32 and floats("out_b", out_b).itemsize == 2
    tensor("out_b", out_b, out_a.shape, out_b.dtype if narrower else out_a.dtype, out_a.device)
    shape = layouts.lse_shape(order, out_a.shape)
    precise = plain_tensor("lse_a", lse_a).dtype is torch.float64
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        tensor(name, lse, shape, torch.float64 if precise else torch.float32, out_a.device)
    return order


@entry_point
def merge(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, layout: str = "bshd"
) -> tuple[Tensor, Tensor]:
    """Joins the `(out, lse)` of the same queries over two disjoint sets of keys, differentiably.

    The outputs follow `layout`, or are packed, `(tokens, h, d)`. A row that sees no key in either
    part has output 0, LSE -inf and zero gradients.
    """
    order = _check(out_a, lse_a, out_b, lse_b, layout, in_place=False)
    parts = out_a, lse_a, out_b, lse_b
    learns = torch.is_grad_enabled() and any(x.requires_grad for x in parts)
    if learns or is_traced() or not _has_kernel(out_a, lse_a, out_b):
        return step(merged_in_pytorch, *parts, order)
    out, lse = (x.clone(memory_format=torch.contiguous_format) for x in (out_a, lse_a))
    merge_states(out, lse, layouts.as_plain(out_b), lse_b.resolve_neg(), order)
    return out, lse


def _has_kernel(out_a: Tensor, lse_a: Tensor, out_b: Tensor) -> bool:
    fits = out_a.is_cuda and out_b.dtype in FLOATS[:2] and lse_a.dtype is torch.float32
    return fits and has_memory(out_a)


@entry_point
def merge_(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, layout: str = "bshd"
) -> None:
    """`merge` into `out_a` and `lse_a`, in one kernel and outside autograd.

    `out_a` may be fp32 beside a narrower `out_b`, to sum many parts with no loss.
    """
    order = _check(out_a, lse_a, out_b, lse_b, layout, in_place=True)
    given = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    for name, x in given.items():
        if x.requires_grad and torch.is_grad_enabled():
            raise invalid(name, "one that requires a gradient", "a tensor outside autograd")
    compiling = torch.compiler.is_compiling()
    for name in () if compiling else ("out_a", "lse_a"):
        writable(name, given[name], ())
    fused = _has_kernel(out_a, lse_a, out_b) and not (compiling or is_transformed())
    if fused and not lse_a.is_neg() and layouts.is_plain(out_a):
        merge_states(out_a, lse_a, layouts.as_plain(out_b), lse_b.resolve_neg(), order)
        step(torch.autograd.graph.increment_version, (out_a, lse_a))
    else:
        step(_into_first, out_a, lse_a, out_b, lse_b, order)


def _into_first(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, order: str) -> None:
    out, lse = merged_in_pytorch(out_a, lse_a, out_b.to(out_a.dtype), lse_b, order)
    out_a.copy_(out)
    lse_a.copy_(lse)
