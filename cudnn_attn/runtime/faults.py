"""How a kernel reports a value that is out of range, so that the host raises with no wait.

The kernel clamps the value, and writes one word of pinned host memory. Each call reads that word
before it launches anything. `Fault` in kernels/csrc/common.cuh is the kernel's side.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator

import torch
from cuda.bindings import driver

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.errors import invalid
from cudnn_attn.runtime.driver import checked, ensure_context, setting_up
from cudnn_attn.runtime.launches import step_if
from cudnn_attn.sequences.lengths import refuse_capture

_FAULTS = list(Fault)
_LATE = ". A kernel of an earlier call found this, and that call's results are wrong"

_words: dict[int | None, ctypes.c_int64] = {}  # by GPU
_lock = threading.Lock()


@functools.cache
def reporter(device: torch.device, fault: Fault | None) -> int:
    """What a kernel's `Fault` holds: the address of the GPU's word, plus the fault's number."""
    if device.type != "cuda" or fault is None:
        return 0
    return ctypes.addressof(_word_of(device.index)) + 1 + _FAULTS.index(fault)


def _word_of(index: int) -> ctypes.c_int64:
    with _lock:
        if index not in _words:
            _words[index] = _pinned_word(index)
        return _words[index]


def _pinned_word(index: int) -> ctypes.c_int64:
    """It is 256-byte aligned, and never freed, since captured CUDA graphs keep its address."""
    flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
    with setting_up(index):
        ensure_context(index)
        memory = int(checked(driver.cuMemHostAlloc(512, flags)))
    word = ctypes.c_int64.from_address(memory + -memory % 256)
    word.value = 0
    return word


def raise_earlier(device: torch.device) -> None:
    """What a call does before it launches anything. It can be recorded."""
    if device.type == "cuda":
        step_if(_word_of(device.index), _raise_reported, device.index)


def _raise_reported(index: int | None, suffix: str = _LATE) -> None:
    """Raises, once, what a kernel on this GPU has reported."""
    if (word := _words.get(index)) is not None and (report := word.value):
        word.value = 0
        raise _FAULTS[(report & 0xFF) - 1].error(report >> 32, report >> 8 & 0xFFFFFF, suffix)


@contextlib.contextmanager
def checking_now(device: torch.device) -> Iterator[None]:
    """For `CUDNN_ATTN_CHECK=1`: waits for the kernels that are launched inside, and so raises."""
    refuse_capture("CUDNN_ATTN_CHECK", device, "0 while a CUDA graph is captured")
    yield
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
        _raise_reported(device.index, "")


def synchronize(device: torch.device | str | int | None = None) -> None:
    """Waits for a GPU, and raises if a kernel met a length, a page or an index out of range.

    Without this, the next call on that GPU after the kernel has run raises the error.

    Args:
        device: None is the current GPU. Nothing is ever pending on a CPU.

    Raises:
        InvalidInputError: It names the argument. The results of that kernel's call are wrong.
    """
    if device is None and not torch.cuda.is_initialized():
        return
    try:
        named = torch.device("cuda" if device is None else device)
    except (RuntimeError, TypeError):
        raise invalid("device", repr(device), "a device, its name or its number") from None
    if named.type == "cuda":
        torch.cuda.synchronize(named)
        _raise_reported(torch.cuda.current_device() if named.index is None else named.index)
