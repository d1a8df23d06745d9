"""`shard` and `unshard`."""

import math

import torch
from torch import Tensor

import cudnn_attn as ca

from ..compat._arguments import invalid, tensor
from ._agreement import agree, fact
from ._layout import bounds_of, held_by, layout, local, rows
from ._links import Group, gather, links_of, place, shaped


def shard(
    x: Tensor, *, group: Group = None, dim: int = 1, seqs: ca.Packed | ca.Padded | None = None
) -> Tensor:
    """This rank's tokens of a whole tensor, in their order. It sends nothing.

    Args:
        x: Anything with an axis of tokens: ids, positions, labels or activations.
        group: A process group or a `DeviceMesh`; all ranks by default.
        dim: That axis.
        seqs: The `Packed` of the whole batch, if its tokens are packed.
    """
    _check(x, dim, seqs)
    (rank, size), tokens = place(links_of(group)), x.shape[dim]
    runs = layout(bounds_of(seqs, tokens), tokens, size)[rank]
    return torch.cat([rows(x, run, dim) for run in runs or [range(0)]], dim)


def unshard(
    x: Tensor, *, group: Group = None, dim: int = 1, seqs: ca.Packed | ca.Padded | None = None
) -> Tensor:
    """The whole tensor, on every rank, from the shards that `shard` gave for these arguments.

    A shard's gradient is its part of this rank's gradient, which suits a loss that all compute.
    """
    links = links_of(group)
    axis = dim % x.dim() if _is_axis(x, dim) else None
    facts = {"dim": fact(dim), "x": fact(x, axis), "seqs": fact(seqs)}
    (sizes,) = agree(links, facts, [0 if axis is None else x.shape[axis]], beside=x)
    _check(x, dim, seqs)
    held = held_by("x", sizes, seqs)
    shapes = [[size if i == axis else n for i, n in enumerate(x.shape)] for size in sizes]
    shards = shaped(gather(links, x.detach(), [math.prod(shape) for shape in shapes]), shapes)
    shards[place(links)[0]] = x
    places = sorted((run.start, i, local(runs, run)) for i, runs in enumerate(held) for run in runs)
    # Even an empty shard takes part, or its rank would stay out of the backward.
    return torch.cat([x.narrow(dim, 0, 0), *(rows(shards[i], at, dim) for _, i, at in places)], dim)


def _is_axis(x: object, dim: object) -> bool:
    return isinstance(x, Tensor) and type(dim) is int and -x.dim() <= dim < x.dim()


def _check(x: Tensor, dim: int, seqs: object) -> None:
    if not _is_axis(tensor("x", x), dim):
        raise invalid("dim", repr(dim), f"an axis of x, whose shape is {tuple(x.shape)}")
    if not isinstance(seqs, ca.Packed | ca.Padded | None):
        raise invalid("seqs", type(seqs).__name__, "None, a Padded or a Packed")
