"""Compiles the `.cu` files of this folder, and launches their kernels on PyTorch's stream."""

import contextlib
import ctypes
import functools
import hashlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from cudnn_attn.errors import AttentionError
from cudnn_attn.runtime import store

THREADS = 256

# Device memory is kept between calls only for this stream. On any other, a graph capture or its
# warm-up may be under way, and then the memory belongs to that graph's pool.
DEFAULT_STREAM = 0

# The public way to the current stream builds a Python object, which takes several microseconds.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise AttentionError(f"a CUDA call failed with {status.name}")
    return values[0] if values else None


def _source(file: str) -> bytes:
    folder = resources.files("cudnn_attn.kernels") / "csrc"
    names = "common.cuh", "numbers.cuh", file
    return b"#line 1\n".join(folder.joinpath(name).read_bytes() for name in names)


def compile_cubin(file: str, sm: int) -> bytes:
    """Machine code for one compute capability. This needs no GPU."""
    program = checked(nvrtc.nvrtcCreateProgram(_source(file), file.encode(), 0, [], []))
    try:
        flags = b"-arch=sm_%d -std=c++17 -default-device -DTHREADS=%d" % (sm, THREADS)
        options = flags.split()
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if int(status):
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise AttentionError(f"{file} did not compile for sm_{sm}:\n{log.decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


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


@functools.cache
def _library(file: str, sm: int) -> Any:
    code = hashlib.sha256(_source(file)).hexdigest()
    key = f"{file} {code}, {THREADS} threads, sm_{sm}, CUDA {torch.version.cuda}"
    entry = store.load(key)
    cubin = entry.payload if entry else compile_cubin(file, sm)
    if not entry:
        about = {"problem": "helper kernels", "direction": "both", "kernel": file}
        store.save(key, about | {"site": f"sm_{sm}"}, cubin)
    return checked(driver.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))


@functools.cache
def _function(file: str, name: str, index: int) -> Any:
    major, minor = torch.cuda.get_device_capability(index)
    with setting_up(index):
        library = _library(file, 10 * major + minor)
        return driver.CUfunction(int(checked(driver.cuLibraryGetKernel(library, name.encode()))))


def load(file: str, name: str, index: int) -> None:
    """Gets a kernel ready, so that its first launch does not wait for the compiler."""
    _function(file, name, index)


def launch(file: str, name: str, index: int, grid: tuple[int, int], words: Sequence[int]) -> None:
    """Runs a kernel, whose one argument is a struct of 64-bit `words`, on the current GPU."""
    argument = array("q", words)
    pointer = ctypes.c_void_p(argument.buffer_info()[0])
    function, stream = _function(file, name, index), current_stream(index)
    call = (function, *grid, 1, THREADS, 1, 1, 0, stream, ctypes.addressof(pointer), 0)
    result = driver.cuLaunchKernel(*call)
    if result[0] == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
        # A new thread has no context until its first call into the CUDA runtime.
        checked(driver.cuCtxSetCurrent(_primary_context(index)))
        result = driver.cuLaunchKernel(*call)
    checked(result)


def launch_on(
    device: torch.device, file: str, name: str, blocks: int, words: Sequence[int]
) -> None:
    """The same for a row of blocks, which may be empty, on a GPU that need not be current."""
    if blocks:
        with torch.cuda.device(device):
            launch(file, name, device.index, (blocks, 1), words)


@functools.cache
def _primary_context(index: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
