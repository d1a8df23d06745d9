"""The tensors that the kernels load by TMA. csrc/tile.cuh says how their maps are used."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver
from torch import Tensor

from cudnn_attn.engines.sm90.params import Operand, Strides
from cudnn_attn.runtime.driver import checked, ensure_context

Place = tuple[int, tuple[int, ...], tuple[int, ...]]  # a tensor's address, shape and strides

NO_OPERAND: Any = b""
_UNIT, _BITS = 16, 30  # a box's offset counts units of bytes, in two coordinates of so many bits


def places_of(
    tensors: Sequence[Tensor], copies: list[Tensor], element_bytes: int = 2
) -> tuple[Place, ...]:
    """Where each can be read 16 bytes at a time. That may be in a copy, which `copies` then holds.

    `element_bytes` is that of all but the first.
    """
    places = tuple([(x.data_ptr(), x.shape, x.stride()) for x in tensors])
    if not (unreadable := _unreadable(places, element_bytes)):
        return places
    moved = [x.new_empty(x.shape).copy_(x) if i in unreadable else x for i, x in enumerate(tensors)]
    copies += moved
    return tuple((x.data_ptr(), x.shape, x.stride()) for x in moved)


@functools.lru_cache(maxsize=4096)
def _unreadable(places: tuple[Place, ...], element_bytes: int) -> list[int]:
    return [i for i, x in enumerate(places) if not _is_aligned(*x, element_bytes if i else 2)]


def _is_aligned(address: int, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> bool:
    steps = [step * size for n, step in zip(shape[:-1], strides[:-1], strict=True) if n > 1]
    return strides[-1] == 1 and all(steps) and not any(n % _UNIT for n in (address, *steps))


def operand(place: Place, order: str, rows: int, index: int) -> Operand:
    """For boxes of `rows` tokens and 64 columns, on GPU `index`."""
    address, shape, strides = place
    axes = zip(order.replace("t", "s"), shape, strides, strict=True)
    steps = {axis: step // 8 for axis, size, step in axes if size > 1}
    batch, token, head = (steps.get(axis, 1) for axis in "bsh")
    made = _tensor_map(address, shape[-1], token, rows, index)
    return Operand(made, Strides(batch, token, head))


@functools.lru_cache(maxsize=4096)
def _tensor_map(address: int, d: int, token: int, rows: int, index: int) -> Any:
    ensure_context(index)
    made = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4,
        address,
        [driver.cuuint64_t(n) for n in (d, rows, 2**_BITS, 2**_BITS)],
        [driver.cuuint64_t(_UNIT * n) for n in (token, 1, 2**_BITS)],
        [driver.cuuint32_t(n) for n in (64, rows, 1, 1)],
        [driver.cuuint32_t(1)] * 4,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(made).getPtr(), 128)
