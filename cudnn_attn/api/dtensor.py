"""`attention` on `DTensor`s. Each rank attends to its own sequences and heads."""

import dataclasses
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api import call as calls
from cudnn_attn.api.dropout import draw_rng, for_share
from cudnn_attn.descriptor import layouts
from cudnn_attn.errors import invalid
from cudnn_attn.masks import Mask, PackedMask, TopKMask, TreeMask
from cudnn_attn.plans.alibi import default_slopes
from cudnn_attn.sequences import Padded, Paged, columns

# It is slow to import, and none of its tensors exists until it has been.
_MODULE = "torch.distributed.tensor"


def is_among(*values: object) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and any(isinstance(x, module.DTensor) for x in values)


def attend_locally(
    attend: Callable[..., Any], q: Any, k: Any, v: Any, options: dict[str, Any]
) -> Any:
    """The other inputs are `DTensor`s too, or else whole and the same on every rank."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not is_among(x):
            raise invalid(name, type(x).__name__, "a DTensor, like the others of q, k and v")
    for name in ("out", "score_mod", "max_scores", "q_rope"):
        if options[name] is not None:
            raise invalid(name, type(options[name]).__name__, "None, since q is a DTensor")
    seqs, layout = options["seqs"], options["layout"]
    order = calls.order_of(layout, seqs)
    keys_in = calls.parse_order(layout) if isinstance(seqs, Paged) else order
    for name, x, axes in (("q", q, order), ("k", k, keys_in), ("v", v, keys_in)):
        if x.dim() != len(axes):
            raise invalid(name, f"shape {tuple(x.shape)}", f"the axes ({', '.join(axes)})")
    shares = _Shares(q, order)
    if "b" in shares.axes and not (seqs is None or _is_by_row(seqs)):
        expected = "None or a Padded with no kv_batch_index, since q is sharded over its batch"
        raise invalid("seqs", type(seqs).__name__, expected)
    local = {"q": shares.part("q", q, order)}
    for name, x in (("k", k), ("v", v)):
        local[name] = shares.part(name, shares.enough_heads(name, x, keys_in), keys_in)
    results = attend(**local, **options | _local_inputs(shares, options))
    if not options["return_lse"]:
        return shares.whole(results, order)
    return shares.whole(results[0], order), shares.whole(results[1], layouts.lse_axes(order))


def _is_by_row(seqs: object) -> bool:
    return isinstance(seqs, Padded) and seqs.kv_batch_index is None


def _local_inputs(shares: "_Shares", given: dict[str, Any]) -> dict[str, Any]:
    local: dict[str, Any] = {}
    slopes, mask, seqs = given["alibi_slopes"], given["mask"], given["seqs"]
    if slopes is True:
        slopes = default_slopes(shares.sizes["h"], shares.dtype, shares.device)
    if isinstance(mask, Mask):
        local["mask"] = shares.part_of_mask(mask)
    elif isinstance(mask, TreeMask):
        local["mask"] = TreeMask(shares.part("mask", mask.visible, "bqk", broadcasts=True))
    elif isinstance(mask, TopKMask):
        indices, axes = mask.indices, "bhqk" if mask.indices.dim() == 4 else "thk"
        indices = shares.enough_heads("indices", indices, axes) if indices.shape[1] > 1 else indices
        local["mask"] = TopKMask(shares.part("indices", indices, axes, broadcasts=True))
    elif mask is not None:
        mask = mask.to_dense() if isinstance(mask, PackedMask) else mask
        if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[1] > 1:
            mask = shares.enough_heads("mask", mask, "bhqk")
    for name, x, axes in (
        ("mask", mask, "bhqk"),
        ("bias", given["bias"], "bhqk"),
        ("alibi_slopes", slopes, "bh"),
        ("sink_logits", given["sink_logits"], "h"),
    ):
        if isinstance(x, Tensor) and 0 < x.dim() <= len(axes):  # the local call refuses any other
            local[name] = shares.part(name, x, axes[-x.dim() :], broadcasts=name != "sink_logits")
    if seqs is not None:
        axis = "b" if _is_by_row(seqs) else "-"
        parts = {name: shares.part(f"seqs.{name}", x, axis) for name, x in columns(seqs).items()}
        local["seqs"] = dataclasses.replace(seqs, **parts)
    if given["dropout_p"]:
        rng = given["rng"]
        rng = draw_rng(shares.device) if rng is None else rng
        if isinstance(rng, Tensor):  # each share has its own mask, and replicas have the same
            local["rng"] = for_share(shares.part("rng", rng, "-"), shares.number())
    return local


class _Shares:
    """How q is divided. `axes` has "b" or "h" for each axis of the mesh, or "" for replicas."""

    def __init__(self, q: Any, order: str) -> None:
        self.library, self.mesh = sys.modules[_MODULE], q.device_mesh
        self.dtype, self.device = q.dtype, q.device
        self.sizes = dict(zip(order, q.shape, strict=True))
        self.axes = [order[each.dim] if each.is_shard() else "" for each in q.placements]
        if list(q.placements) != self.placements(order) or not set(self.axes) <= {"b", "h", ""}:
            expected = (
                "one that is replicated, or sharded over its batch or heads"
                " (context_parallel_attention takes shards of a sequence)"
            )
            raise invalid("q", f"placements {q.placements}", expected)
        if self.sizes["h"] % self.count("h"):
            raise invalid("q", f"{self.sizes['h']} heads", f"a multiple of {self.count('h')} ranks")

    def count(self, axis: str) -> int:
        return math.prod([self.mesh.size(i) for i, each in enumerate(self.axes) if each == axis])

    def number(self) -> int:
        number = 0
        for i, axis in enumerate(self.axes):
            number = number * self.mesh.size(i) + (self.mesh.get_local_rank(i) if axis else 0)
        return number

    def placements(self, axes: str) -> list[Any]:
        return [
            self.library.Shard(axes.index(axis))
            if axis and axis in axes
            else self.library.Replicate()
            for axis in self.axes
        ]

    def enough_heads(self, name: str, x: Any, axes: str) -> Any:
        """Key heads are repeated until every rank has whole ones."""
        axis, ranks = axes.index("h"), self.count("h")
        times = ranks // math.gcd(x.shape[axis], ranks)
        if times == 1:
            return x
        if is_among(x) and any(each.is_shard(axis) for each in x.placements):
            expected = f"a multiple of {ranks} ranks, or heads that are replicated"
            raise invalid(name, f"{x.shape[axis]} heads", expected)
        shape = (*x.shape[: axis + 1], times, *x.shape[axis + 1 :])
        return x.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)

    def part(self, name: str, x: Any, axes: str, broadcasts: bool = False) -> Tensor:
        """Where ranks hold the same part but do different work, its gradient is their sum."""
        if broadcasts:
            axes = "".join("-" if n == 1 else axis for axis, n in zip(axes, x.shape, strict=True))
        wanted = self.placements(axes)
        if not is_among(x):
            if not (x.requires_grad or any(each.is_shard() for each in wanted)):
                return x  # type: ignore[no-any-return]
            x = self.library.DTensor.from_local(x, self.mesh, self.placements(""))
        if x.device_mesh != self.mesh:
            raise invalid(name, x.device_mesh, f"q's mesh, {self.mesh}")
        if any(a != b and not a.is_replicate() for a, b in zip(x.placements, wanted, strict=True)):
            expected = f"placements {tuple(wanted)} like q's, or replicas"
            raise invalid(name, f"placements {x.placements}", expected)
        summed = [
            self.library.Partial() if axis and each.is_replicate() else each
            for axis, each in zip(self.axes, wanted, strict=True)
        ]
        x = (
            x
            if list(x.placements) == wanted and summed == wanted
            else x.redistribute(placements=wanted)
        )
        return x.to_local(grad_placements=summed)  # type: ignore[no-any-return]

    def part_of_mask(self, mask: Mask) -> Mask:
        for position, axis in enumerate("bh"):
            size, ranks = mask.shape[position], self.count(axis)
            if size > 1 and ranks > 1:
                times = ranks // math.gcd(size, ranks) if axis == "h" else 1
                indices = [i // times for i in range(size * times)]
                for i in (i for i, each in enumerate(self.axes) if each == axis):
                    step = -(-len(indices) // self.mesh.size(i))
                    indices = indices[step * self.mesh.get_local_rank(i) :][:step]
                mask = mask.select(position, indices or [0])
        return mask

    def whole(self, local: Tensor, axes: str) -> Any:
        shape = [self.sizes[a] if a in "bh" else n for a, n in zip(axes, local.shape, strict=True)]
        return self.library.DTensor.from_local(
            local,
            self.mesh,
            self.placements(axes),
            shape=torch.Size(shape),
            stride=layouts.contiguous_strides(shape),
        )
