"""Ranks tell one another their sizes, and make sure that they were asked the same."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from ._layout import read
from ._links import Link, gather, place


def fact(value: Any, free_axis: int | None = None) -> str:
    """What must be the same about an argument on every rank."""
    if isinstance(value, Tensor):
        shape = ["n" if axis == free_axis else str(size) for axis, size in enumerate(value.shape)]
        trained = " that requires a gradient" * (value.requires_grad and torch.is_grad_enabled())
        return f"{value.dtype} of shape ({', '.join(shape)}) on {value.device.type}{trained}"
    if isinstance(value, ca.masks.Mask):
        return f"a Mask of shape {tuple(value.shape)} on {value.device.type}"
    if dataclasses.is_dataclass(value):
        given = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        by_value = isinstance(value, ca.Packed)  # its values decide who holds which token
        fields = (
            f"{name}={read(x) if by_value and isinstance(x, Tensor) else fact(x)}"
            for name, x in given
            if x is not None
        )
        return f"{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(fact, value))})"
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


@functools.lru_cache(maxsize=64)
def _digested(*facts: tuple[str, str]) -> tuple[bytes, int]:
    text = json.dumps(dict(facts)).encode()
    return text, int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())


def agree(
    links: Sequence[Link], facts: dict[str, str], sizes: Sequence[int], beside: object
) -> list[tuple[int, ...]]:
    """Each of `sizes` on every rank. If their facts differ, they all raise the same error."""
    (text, digest), count = _digested(*facts.items()), place(links)[1]
    device = links[0].nearest_device(beside)
    # Always four numbers, so that ranks that make different calls still meet.
    mine = torch.tensor([digest, len(text), *sizes, 0][:4], device=device)
    rows = gather(links, mine, [4] * count).view(count, 4).tolist()
    digests, lengths, *columns = zip(*rows, strict=True)
    if len(set(digests)) == 1:
        return columns[: len(sizes)]
    mine = torch.tensor(list(text), dtype=torch.uint8, device=device)
    texts = gather(links, mine, lengths).split(list(lengths))
    everyones = [json.loads(bytes(each.tolist())) for each in texts]
    name, rank = next(
        (name, rank)
        for name in dict.fromkeys(name for each in everyones for name in each)
        for rank, theirs in enumerate(everyones)
        if theirs.get(name) != everyones[0].get(name)
    )
    first, other = (everyones[i].get(name, "none")[:300] for i in (0, rank))
    message = f"expected the same on every rank, got {first} on rank 0 and {other} on rank {rank}"
    raise ca.InvalidInputError(f"{name}: {message}")
