"""Calls into the CUDA driver."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from cuda.bindings import driver

from cudnn_attn.errors import AttentionError

# Device memory is kept between calls only for this stream. On any other, a graph capture or its
# warm-up may be under way, and then the memory belongs to that graph's pool.
DEFAULT_STREAM = 0

SET_UP_THREAD = "cudnn_attn set-up"

T = TypeVar("T")


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise AttentionError(f"a CUDA call failed with {status.name}")
    return values[0] if values else None


def capture_number(stream: int) -> int | None:
    """What tells a stream's capture of a CUDA graph from every other, if one is under way."""
    if stream == DEFAULT_STREAM or not torch.cuda.is_current_stream_capturing():
        return None
    return int(driver.cuStreamGetCaptureInfo(stream)[2])


def ensure_context(index: int) -> None:
    """A new thread has no context until its first call into the CUDA runtime."""
    if not int(checked(driver.cuCtxGetCurrent())):
        checked(driver.cuCtxSetCurrent(primary_context(index)))


@functools.cache
def primary_context(index: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))


def apart(index: int | None, work: Callable[[], T]) -> T:
    """Does set-up work for a GPU on a thread of its own, and waits for it.

    The frontend keeps exceptions in reference cycles. On the caller's thread, they would keep its
    frames, and all the objects in them, until the next garbage collection. That thread may also be
    allocating from a CUDA graph's pool.
    """

    def on_gpu() -> T:
        if index is None:
            return work()
        with setting_up(index):
            ensure_context(index)
            return work()

    with ThreadPoolExecutor(1, SET_UP_THREAD) as thread:
        return thread.submit(on_gpu).result()


@contextlib.contextmanager
def setting_up(index: int) -> Iterator[None]:
    """Makes a GPU current, and permits the calls that load code even during a graph capture."""
    exchange = driver.cuThreadExchangeStreamCaptureMode
    with torch.cuda.device(index):
        mode = checked(exchange(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            yield
        finally:
            checked(exchange(mode))
