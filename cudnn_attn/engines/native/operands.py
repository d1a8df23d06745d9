"""The tensors that the kernels load by TMA. csrc/sm90/tma_tile.cuh uses their tensor maps."""

import ctypes
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver
from torch import Tensor

from cudnn_attn.engines.native.counters import counters_of
from cudnn_attn.engines.native.params import Operand, Strides
from cudnn_attn.runtime.driver import checked, ensure_context

View = tuple[tuple[int, ...], tuple[int, ...]]  # a tensor's shape and strides

NO_OPERAND: Any = b""
UNIT, _BITS = 16, 30  # a box's offset counts units of bytes, in two coordinates of so many bits
_ADDRESS, _SHAPE, _STRIDES = Tensor.data_ptr, operator.attrgetter("shape"), Tensor.stride


def places_of(
    tensors: Sequence[Tensor], copies: list[Tensor], element_bytes: int = 2
) -> tuple[list[int], tuple[View, ...]]:
    """Their addresses and views. One that is not 16-byte aligned is copied, into `copies`.

    `element_bytes` is that of all but the first.
    """
    addresses = list(map(_ADDRESS, tensors))
    views = tuple(zip(map(_SHAPE, tensors), map(_STRIDES, tensors), strict=True))
    aligned = _are_aligned(views, element_bytes)
    if not math.gcd(*addresses) % UNIT and all(aligned):
        return addresses, views
    moved = [
        x if fits and not address % UNIT else x.new_empty(x.shape).copy_(x)
        for x, fits, address in zip(tensors, aligned, addresses, strict=True)
    ]
    copies += moved
    return [x.data_ptr() for x in moved], tuple((x.shape, x.stride()) for x in moved)


@functools.lru_cache(maxsize=1024)
def _are_aligned(views: tuple[View, ...], element_bytes: int) -> list[bool]:
    return [_is_aligned(*x, element_bytes if i else 2) for i, x in enumerate(views)]


def _is_aligned(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> bool:
    steps = [step * size for n, step in zip(shape[:-1], strides[:-1], strict=True) if n > 1]
    return strides[-1] == 1 and all(steps) and not any(n % UNIT for n in steps)


def operand(address: int, view: View, order: str, rows: int, index: int) -> Operand:
    """For boxes of `rows` tokens and 64 columns, on GPU `index`."""
    shape, strides = view
    axes = zip(order.replace("t", "s"), shape, strides, strict=True)
    steps = {axis: step // 8 for axis, size, step in axes if size > 1}
    return mapped(address, shape[-1], Strides(*(steps.get(x, 1) for x in "bsh")), rows, index)


def mapped(address: int, d: int, strides: Strides, rows: int, index: int) -> Operand:
    """An operand from its strides, in `UNIT`s."""
    made, origin = _tensor_map(d, strides.token, rows, index)
    return Operand(made, strides, address - origin)


@functools.lru_cache(maxsize=1024)
def _tensor_map(d: int, token: int, rows: int, index: int) -> tuple[Any, int]:
    """A tensor map and its base address. Its coordinates reach any tensor from that base.

    For a box that is wholly out of bounds, TMA touches that address. So it must be mapped, and
    beside a counter it would halve the speed on short sequences.
    """
    ensure_context(index)
    origin = counters_of(index).idle
    made = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4,
        origin,
        [driver.cuuint64_t(n) for n in (d, rows, 2**_BITS, 2**_BITS)],
        [driver.cuuint64_t(UNIT * n) for n in (token, 1, 2**_BITS)],
        [driver.cuuint32_t(n) for n in (64, rows, 1, 1)],
        [driver.cuuint32_t(1)] * 4,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(made).getPtr(), 128), origin
