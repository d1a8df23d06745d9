"""Where a serving step finds the rows of q, k and v."""

import math
from typing import NamedTuple

from torch import Tensor

from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.engines.native.operands import UNIT
from cudnn_attn.engines.native.params import Cache
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.structs import Rows
from cudnn_attn.runtime.launches import derived


class _Steps(NamedTuple):
    """In bytes."""

    page: int
    head: int
    token: int
    unit: int  # it divides the first and the last


def cache_of(engine: str, x: Tensor, order: str) -> Cache:
    page, head, token, unit = derived(_steps, engine, x.shape, x.stride(), x.element_size(), order)
    return Cache(x.data_ptr(), head, page // unit, unit, token // unit)


def _steps(engine: str, shape: Shape, strides: Shape, size: int, order: str) -> _Steps:
    steps, last = {"b": 0, "h": 0, "s": 0}, 0
    for axis, n, step in zip(order[:-1].replace("t", "s"), shape, strides, strict=False):
        steps[axis] = size * step * (n > 1)
        last += (n - 1) * steps[axis]
    unit = math.gcd(steps["b"], steps["s"])
    _check_reach(engine, last, unit := unit if 0 < unit < 2**31 else UNIT)
    return _Steps(steps["b"], steps["h"], steps["s"], unit)


def queries(engine: str, q: Tensor, order: str) -> Rows:
    last = sum((n - 1) * step for n, step in zip(q.shape, q.stride(), strict=True))
    _check_reach(engine, last * q.element_size(), UNIT)
    return Rows.of(q, order)


def _check_reach(engine: str, last: int, unit: int) -> None:
    """The kernels number a tensor's rows in 31 bits, which count such units of bytes."""
    if last >= 2**31 * unit:
        reason = f"takes no tensor with these strides that spans over {2 * unit} GiB"
        raise UnsupportedError({engine: reason})
