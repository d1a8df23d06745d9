"""Calls into the CUDA driver."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver

from cudnn_attn.errors import AttentionError

# Device memory is kept between calls only for this stream. On any other, a graph capture or its
# warm-up may be under way, and then the memory belongs to that graph's pool.
DEFAULT_STREAM = 0


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise AttentionError(f"a CUDA call failed with {status.name}")
    return values[0] if values else None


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
