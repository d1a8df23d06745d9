"""Checks that the functions which make masks share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cudnn_attn.checks import values
from cudnn_attn.checks.values import Device
from cudnn_attn.errors import invalid
from cudnn_attn.sequences.lengths import INT32_MAX


def length(name: str, value: object) -> int:
    size = values.integer(name, value, 1)
    if size > INT32_MAX // 2:
        raise invalid(name, size, f"a length of at most {INT32_MAX // 2}")
    return size


def per_axis(name: str, value: object, axes: int) -> list[int]:
    given = list(value) if isinstance(value, Sequence) else [value] * axes
    if len(given) != axes:
        raise invalid(name, repr(value), f"one size, or {axes}")
    return [values.integer(name, size, 1) for size in given]


def device(given: Device, lengths: object = None) -> torch.device:
    """With its index. By default it is that of `lengths`, if that is a tensor."""
    if given is None and isinstance(lengths, Tensor):
        return lengths.device
    try:
        where = None if given is None else torch.device(given)
    except (RuntimeError, TypeError):
        raise invalid("device", repr(given), "a device such as 'cuda:0' or 'cpu'") from None
    return torch.empty(0, device=where).device
