"""Gives a stream of its own to a call whose stream shares its handle with others.

The handle of the per-thread stream names another stream in each thread, and that of the default
stream another in each green context. PyTorch's allocator and our tile counters go by the handle, so
calls on two such streams would run at once on the same workspace.
"""

import contextlib
from collections.abc import Iterator

import torch
from cuda.bindings import driver

from cudnn_attn.runtime.driver import checked, ensure_context, primary_context
from cudnn_attn.runtime.launches import assumed, stop_recording
from cudnn_attn.runtime.torch_private import current_device, current_stream

_PER_THREAD = 2  # CU_STREAM_PER_THREAD. Smaller handles are the default stream's

_stand_ins: dict[tuple[int, int], torch.cuda.Stream | None] = {}  # by GPU and stream id


def stand_in(device: torch.device) -> torch.cuda.Stream | None:
    """For the device's current stream. None if that needs none, and then it can be recorded."""
    if device.type != "cuda" or (handle := assumed(current_stream, device.index)) > _PER_THREAD:
        return None
    if driver.cuStreamGetId(handle)[0]:
        ensure_context(current_device())
    key = device.index, checked(assumed(driver.cuStreamGetId, handle))
    stream = _stand_ins[key] if key in _stand_ins else _stand_ins.setdefault(key, _new(key[0]))
    if stream is not None:
        stop_recording()
    return stream


def _new(index: int) -> torch.cuda.Stream | None:
    """It is never destroyed, since the allocator keeps blocks for it."""
    is_primary = int(checked(driver.cuCtxGetCurrent())) == int(primary_context(current_device()))
    if is_primary and current_stream(index) != _PER_THREAD:
        return None
    with torch.cuda.device(index):
        made = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(int(made), index)


@contextlib.contextmanager
def forked(stream: torch.cuda.Stream) -> Iterator[None]:
    """Runs on `stream`, in order with what comes before and after on the current one."""
    caller = torch.cuda.current_stream(stream.device)
    stream.wait_stream(caller)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        caller.wait_stream(stream)
