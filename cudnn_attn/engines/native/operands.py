"""The tensors that the kernels load in tiles. csrc/sm90/tma_tile.cuh uses their tensor maps."""

import ctypes
import functools
from typing import Any, cast

from cuda.bindings import driver
from torch import Tensor

from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.engines.native.counters import counters_of
from cudnn_attn.engines.native.params import Operand, Strides
from cudnn_attn.runtime.driver import checked, ensure_context
from cudnn_attn.runtime.launches import derived, fixed
from cudnn_attn.runtime.params import TensorMap

NO_OPERAND, NO_MAP = cast(Operand, b""), cast(TensorMap, b"")  # all zeros
UNIT, _BITS = 16, 30  # a box's offset counts units of bytes, in two coordinates of so many bits


def loadable(x: Tensor) -> Tensor:
    """The tensor, or a copy if its rows are not contiguous and 16-byte aligned."""
    fits = derived(_are_aligned, x.shape, x.stride(), x.element_size())
    return x if fits and not x.data_ptr() % UNIT else x.new_empty(x.shape).copy_(x)


def _are_aligned(shape: Shape, strides: Shape, size: int) -> bool:
    for n, step in zip(shape[:-1], strides, strict=False):
        if n > 1 and (not step or step * size % UNIT):
            return False
    return strides[-1] == 1


def strides_of(x: Tensor, order: str) -> Strides:
    """In `UNIT`s."""
    axes = zip(order.replace("t", "s"), x.shape, x.stride(), strict=True)
    each = UNIT // x.element_size()
    steps = {axis: step // each for axis, size, step in axes if axis != "d" and size > 1}
    return Strides(*(steps.get(axis, 1) for axis in "bsh"))


def mapped(address: int, d: int, strides: Strides, rows: int, index: int) -> Operand:
    """For TMA boxes of `rows` tokens and 64 columns, on GPU `index`."""
    made, origin = _tensor_map(*fixed((d, strides.token, rows)), index)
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
