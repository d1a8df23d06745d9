"""Compiles the `.cu` files of this folder, and launches their kernels on PyTorch's stream."""

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from ..errors import AttentionError

THREADS = 256

# The public way to the current stream builds a Python object, which takes several microseconds.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise AttentionError(f"a CUDA call failed with {status.name}")
    return values[0] if values else None


def compile_cubin(file: str, sm: int) -> bytes:
    """Machine code for one compute capability. This needs no GPU."""
    source = resources.files(__package__).joinpath(file).read_bytes()
    program = _checked(nvrtc.nvrtcCreateProgram(source, file.encode(), 0, [], []))
    try:
        options = [b"--gpu-architecture=sm_%d" % sm, b"--std=c++17", b"-DTHREADS=%d" % THREADS]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if int(status):
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise AttentionError(f"{file} did not compile for sm_{sm}:\n{log.decode()}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _library(file: str, sm: int) -> Any:
    return _checked(driver.cuLibraryLoadData(compile_cubin(file, sm), [], [], 0, [], [], 0))


@functools.cache
def _function(file: str, name: str, index: int) -> Any:
    major, minor = torch.cuda.get_device_capability(index)
    kernel = _checked(driver.cuLibraryGetKernel(_library(file, 10 * major + minor), name.encode()))
    return driver.CUfunction(int(kernel))


def launch(file: str, name: str, index: int, grid: tuple[int, int], words: Sequence[int]) -> None:
    """Runs a kernel, whose one argument is a struct of 64-bit `words`, on the current GPU."""
    argument = array("q", words)
    pointer = ctypes.c_void_p(argument.buffer_info()[0])
    function, stream = _function(file, name, index), current_stream(index)
    call = (function, *grid, 1, THREADS, 1, 1, 0, stream, ctypes.addressof(pointer), 0)
    result = driver.cuLaunchKernel(*call)
    if result[0] == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
        # A new thread has no context until its first call into the CUDA runtime.
        _checked(driver.cuCtxSetCurrent(_primary_context(index)))
        result = driver.cuLaunchKernel(*call)
    _checked(result)


@functools.cache
def _primary_context(index: int) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
