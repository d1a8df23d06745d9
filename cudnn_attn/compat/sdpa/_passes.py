"""A forward and a backward from aten's arguments, each in one launch.

A result's axes lie in memory as those of its input do. aten's meta kernels promise that, and
compiled code relies on it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cudnn_attn as ca
from cudnn_attn.runtime.launches import derived, entry_point, step

from .._flash_options import score_options
from .._varlen_batch import batch_of

Arguments = dict[str, Any]
FLASH, CUDNN = "bshd", "bhsd"  # each family of operators goes by the axes of its dense batch


def run(which: Callable[[str, Arguments], Any], axes: str, given: Arguments) -> Any:
    """Arguments that we reject count as unsupported: PyTorch takes a few, and has its own errors.

    What else a pass raises is about values, maybe an earlier call's, and must reach the user.
    """
    if given.get("attn_bias") is not None:
        given["attn_bias"] = _plain_bias(given["attn_bias"], given["key"].shape[2])
    try:
        return which(axes, given)
    except ca.InvalidInputError:
        try:
            _Call.of(axes, given).plan(which is backward)
        except ca.InvalidInputError as error:
            raise ca.UnsupportedError({"cudnn_attn": str(error)}) from None
        raise


@entry_point
def forward(axes: str, given: Arguments) -> tuple[Tensor, Tensor]:
    call, buffer = _Call.of(axes, given), given.get("out")
    q, k, v = call.operands
    into = None if buffer is None else call.inward(buffer)
    out, lse = ca.attention(q, k, v, out=into, return_lse=True, **call.options, **call.inputs)
    return call.outward(out, given["query"]) if buffer is None else buffer, lse


@entry_point
def backward(axes: str, given: Arguments) -> tuple[Tensor, ...]:
    call = _Call.of(axes, given)
    tensors = call.inward(given["grad_out"]), *call.operands, call.inward(given["out"])
    dlse = given.get("grad_logsumexp")
    found = call.plan(True).backward(*tensors, given["logsumexp"], dlse=dlse, **call.inputs)
    return tuple(map(call.outward, found, (given["query"], given["key"], given["value"])))


class _Call(NamedTuple):
    axes: str  # of the operator's tensors. Those of ours are `options["layout"]`
    operands: tuple[Tensor, Tensor, Tensor]
    options: Arguments
    inputs: Arguments  # the tensors that a plan takes besides

    @staticmethod
    def of(axes: str, given: Arguments) -> "_Call":
        q, k, v = given["query"], given["key"], given["value"]
        window = given.get("window_size_left"), given.get("window_size_right")
        options = score_options(given.get("scale"), given.get("is_causal", False), window, 0, None)
        is_top_left = axes == CUDNN and given.get("seqused_k") is None
        options["align"] = "top_left" if is_top_left else "bottom_right"
        options["batch_invariant"] = given.get("num_splits") == 1
        inputs: Arguments = {"bias": given.get("attn_bias")}
        if given["cum_seq_q"] is None:  # under one query, a cache is read in its own order
            layout = _order_in_memory(q if q.shape[axes.index("s")] > 1 else k, axes)
        else:
            names = "cum_seq_q", "cum_seq_k", "max_q", "max_k", "seqused_k", "block_table"
            batch: list[Any] = [given.get(name) for name in names]
            k, v, inputs["seqs"] = batch_of(k, v, *batch)
            axes = layout = "bshd"
        q, k, v = (_permuted(x, axes, layout) for x in (q, k, v))
        return _Call(axes, (q, k, v), options | {"layout": layout}, inputs)

    def plan(self, is_training: bool) -> ca.Plan:
        q, k, v = self.operands
        return ca.plan_for(q, k, v, is_training=is_training, **self.options, **self.inputs)

    def inward(self, x: Tensor) -> Tensor:
        return _permuted(x, self.axes, self.options["layout"])

    def outward(self, result: Tensor, like: Tensor) -> Tensor:
        x = _permuted(result, self.options["layout"], self.axes)
        fits = derived(_is_in_order, x.shape, x.stride(), like.stride())
        return x if fits else step(_copy_in_order, x, like)


def _permuted(x: Tensor, axes: str, wanted: str) -> Tensor:
    return (x if axes == wanted else x.permute([*map(axes.index, wanted)])).detach()


def _order_in_memory(x: Tensor, axes: str) -> str:
    """The layout in which results that lie as `x` does are contiguous, and so need no copy."""
    b, s, h = (x.stride(axes.index(axis)) for axis in "bsh")
    if h > s and x.shape[axes.index("h")] > 1:
        return "bhsd"
    return "sbhd" if s > b and x.shape[0] > 1 else "bshd"


def _is_in_order(shape: tuple[int, ...], strides: tuple[int, ...], like: tuple[int, ...]) -> bool:
    """Whether the axes that `strides` orders from the innermost out are in that order in `like`."""
    steps = [step for _, step, n in sorted(zip(strides, like, shape, strict=True)) if n > 1]
    return all(inner < outer for inner, outer in zip([0, *steps], steps, strict=False))


def _copy_in_order(x: Tensor, like: Tensor) -> Tensor:
    if x.shape == like.shape:
        return torch.empty_like(like).copy_(x)
    order = sorted(range(x.dim()), key=like.stride, reverse=True)
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _plain_bias(bias: Tensor, keys: int) -> Tensor:
    """As a plan takes it: with four axes, of which only the last may be expanded."""
    bias = bias.detach()[(None,) * (4 - bias.dim())]
    bias = bias[tuple(slice(None if step else 1) for step in bias.stride()[:3])]
    return bias.expand(*bias.shape[:-1], keys) if bias.shape[-1] == 1 else bias
