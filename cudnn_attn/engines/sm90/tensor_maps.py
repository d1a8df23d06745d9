"""TMA's descriptions of the tensors that the kernels load. csrc/tile.cuh says how they are used."""

import functools

from cuda.bindings import driver
from torch import Tensor

from cudnn_attn.runtime.driver import checked, ensure_context
from cudnn_attn.runtime.params import TensorMap

NO_MAP = TensorMap()
_ANY = 2**31  # the kernels keep to the real sizes, so a map serves every length and batch


def readable(x: Tensor) -> Tensor:
    """The tensor, or a copy if TMA cannot address it."""
    if x.data_ptr() % 16 == 0 and _has_readable_strides(x.shape, x.stride()):
        return x
    return x.new_empty(x.shape).copy_(x)


@functools.lru_cache(maxsize=1024)
def _has_readable_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    outer = zip(shape[:-1], strides[:-1], strict=True)
    return strides[-1] == 1 and all(
        n == 1 or (0 < step < 2**38 and step % 8 == 0) for n, step in outer
    )


def tensor_map(x: Tensor, order: str, rows: int) -> TensorMap:
    """For boxes of `rows` tokens and 64 columns of a `readable` tensor."""
    return _encode(x.data_ptr(), x.shape, x.stride(), order, rows, x.get_device())


@functools.lru_cache(maxsize=4096)  # the allocator hands out the same addresses at each step
def _encode(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    order: str,
    rows: int,
    index: int,
) -> TensorMap:
    axes = zip(order.replace("t", "s"), shape, strides, strict=True)
    steps = {axis: 2 * step for axis, size, step in axes if size > 1}
    token, head, batch = (steps.get(axis, 16) for axis in "shb")
    ensure_context(index)
    made = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            5,
            address - rows * token,
            [driver.cuuint64_t(n) for n in (shape[-1], rows, _ANY, _ANY, _ANY)],
            [driver.cuuint64_t(n) for n in (token, token, head, batch)],
            [driver.cuuint32_t(n) for n in (64, rows, 1, 1, 1)],
            [driver.cuuint32_t(1)] * 5,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return TensorMap.from_buffer_copy(TensorMap.from_address(made.getPtr()))
