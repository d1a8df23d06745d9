"""Where a serving step finds the rows of q, k and v.

A dense cache has other sizes and strides at each step. So a call's launches are worked out only for
its `Form`, and the rest is added to them as addresses are.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.engines.native.operands import UNIT, View
from cudnn_attn.engines.spec import Spec, Stride
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.structs import Rows

# The head size, the bytes from token to token and in a `Cache.unit`, and how it is aligned.
Form = tuple[int, int, int, tuple[bool, ...]]


class Placed(NamedTuple):
    form: Form
    head_stride: int
    page_step: int


def placing(spec: Spec) -> Callable[[Shape, Shape], Placed]:
    """Gives a function of a cache's shape and strides."""
    size, order = spec.kv_dtype.itemsize, spec.key_order.replace("t", "s")
    pick, has_pages = operator.itemgetter(*map(order.find, "bhs")), "b" in order

    @functools.lru_cache(maxsize=256)
    def place(shape: Shape, strides: Shape) -> Placed:
        (pages, heads, tokens), (page, head, token) = pick(shape), pick(strides)
        page *= size * (has_pages and pages > 1)
        head *= size * (heads > 1)
        token *= size * (tokens > 1)
        unit = math.gcd(page, token)
        unit = unit if 0 < unit < 2**31 else UNIT
        _check_reach((pages - 1) * page + (heads - 1) * head + (tokens - 1) * token, unit)
        alignment = not page, not head, strides[-1] == 1, not (page | head) % UNIT
        return Placed((shape[-1], token, unit, alignment), head, page // unit)

    return place


def queries(at: int, view: View, order: str) -> Rows:
    _check_reach(2 * sum((n - 1) * step for n, step in zip(*view, strict=True)), UNIT)
    batch, head, token, _ = Stride.of(order, view[1])
    return Rows(at, 2 * batch, 2 * token, 2 * head)


def _check_reach(last: int, unit: int) -> None:
    """The kernels number a tensor's rows in 31 bits, which count such units of bytes."""
    if last >= 2**31 * unit:
        reason = f"takes no tensor with these strides that spans over {2 * unit} GiB"
        raise UnsupportedError({"sm90": reason})
