"""Compiles CUDA C++ with NVRTC at first use, and launches it on PyTorch's current stream."""

import ctypes
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, cast

import torch
from cuda.bindings import driver

from cudnn_attn.runtime import store
from cudnn_attn.runtime.compiler import compile_cubin, nvrtc_version
from cudnn_attn.runtime.driver import checked, ensure_context, setting_up
from cudnn_attn.runtime.params import P, assertions, packed
from cudnn_attn.runtime.torch_private import current_device, current_stream

THREADS = 256  # in a CTA, unless a kernel asks for another number
LANGUAGE = ("--std=c++17", "--device-as-default-execution-space")

# Each source's entry points and their parameters. A source is compiled once for them all.
_entries: dict[Path, dict[str, type]] = {}
_SUCCESS = driver.CUresult.CUDA_SUCCESS

Launcher = tuple[Callable[..., Any], tuple[Any, ...]]  # a driver call, and its first arguments


class Kernel(Generic[P]):
    """An `extern "C"` entry point, whose one argument is a struct that matches `params`.

    Args:
        source: A `.cu` file. Its `#include "..."` lines are looked up from its own folder.
        params: A `NamedTuple`, as `runtime.params` describes. A mismatch fails the compile.
        arch: Such as "sm_90a". By default, that of the GPU that it is launched on.
        defines: Macros. `THREADS` is always one.
        shared_bytes: Of dynamic shared memory.
        cluster: How many CTAs along the grid's first axis form a cluster.
    """

    def __init__(
        self,
        source: Path,
        entry: str,
        params: type[P],
        *,
        arch: str | None = None,
        defines: Mapping[str, int | str] | None = None,
        threads: int = THREADS,
        shared_bytes: int = 0,
        cluster: int = 1,
    ) -> None:
        self.source, self.entry, self.params, self.arch = source, entry, params, arch
        self.threads, self.shared_bytes, self.cluster = threads, shared_bytes, cluster
        macros = {"THREADS": threads, **(defines or {})}
        self.macros = tuple(f"{name}={value}" for name, value in sorted(macros.items()))
        self._functions: dict[int, Any] = {}
        _entries.setdefault(source, {})[entry] = params

    def cubin(self, sm: int) -> bytes:
        """The machine code, from the disk store or else compiled. It needs no GPU."""
        return _cubin(self.source, self.arch or f"sm_{sm}", self.macros, self._assertions())

    def is_loaded(self, index: int) -> bool:
        return index in self._functions

    def load(self, index: int) -> Any:
        """Gets it ready on a GPU, so that its first launch does not wait for the compiler."""
        if index not in self._functions:
            major, minor = torch.cuda.get_device_capability(index)
            with setting_up(index):
                library = _library(self.cubin(10 * major + minor))
                kernel = checked(driver.cuLibraryGetKernel(library, self.entry.encode()))
                if self.shared_bytes:
                    kinds, gpu = driver.CUfunction_attribute, checked(driver.cuDeviceGet(index))
                    limit = kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    checked(driver.cuKernelSetAttribute(limit, self.shared_bytes, kernel, gpu))
            self._functions[index] = driver.CUfunction(int(kernel))
        return self._functions[index]

    def launch(self, device: torch.device, params: P, blocks: int, blocks_y: int = 1) -> None:
        """An empty grid launches nothing."""
        if blocks:
            index, pointer = device.index, ctypes.c_char_p(cast(bytes, packed(params)))
            launchers = [self.launcher(index, blocks, blocks_y)]
            enqueue(launchers, ctypes.addressof(pointer), index, current_stream(index))

    def launcher(
        self, index: int, blocks: int, blocks_y: int = 1, *, overlaps: bool = False
    ) -> Launcher:
        """For at least one CTA on a GPU. `enqueue` can take it any number of times.

        One that `overlaps` may start before the stream's last kernel ends, and must itself wait
        for that with `griddepcontrol.wait`.
        """
        function = self.load(index)
        sizes = blocks, blocks_y, 1, self.threads, 1, 1, self.shared_bytes
        if self.cluster == 1 and not overlaps:
            return driver.cuLaunchKernel, (function, *sizes)
        return _launch_with_attributes, (function, (self.cluster, overlaps, *sizes))

    def _assertions(self) -> str:
        return "\n".join(assertions(*each) for each in _entries[self.source].items())


def enqueue(launchers: Iterable[Launcher], pointers: int, index: int, stream: int) -> None:
    """In order, on a stream of GPU `index`. `pointers` is an array with one to each struct."""
    if index != current_device():
        with torch.cuda.device(index):
            return enqueue(launchers, pointers, index, stream)
    for launch, first in launchers:
        (status,) = launch(*first, stream, pointers, 0)
        if status != _SUCCESS:
            if status == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
                ensure_context(index)
                (status,) = launch(*first, stream, pointers, 0)
            checked((status,))
        pointers += 8


def _launch_with_attributes(
    function: Any, settings: tuple[int, ...], stream: int, arguments: int, extra: int
) -> Any:
    return driver.cuLaunchKernelEx(_config(stream, *settings), function, arguments, extra)


@functools.lru_cache(maxsize=1024)
def _config(stream: int, blocks: int, overlaps: bool, *sizes: int) -> Any:
    cluster, overlap = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    names = driver.CUlaunchAttributeID
    cluster.id, shape = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim
    shape.x, shape.y, shape.z = blocks, 1, 1
    overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config, attributes = driver.CUlaunchConfig(), [cluster] * (blocks > 1) + [overlap] * overlaps
    config.gridDimX, config.gridDimY, config.gridDimZ = sizes[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = sizes[3:]
    config.attrs, config.numAttrs, config.hStream = attributes, len(attributes), stream
    return config


@functools.cache
def _cubin(source: Path, arch: str, macros: tuple[str, ...], checks: str) -> bytes:
    code = f"{source.read_text()}\n{checks}\n"
    flags = {"arch": arch, "macros": macros}
    texts = [code, *(path.read_text() for path in _included(source))]
    digest = hashlib.sha256(repr(texts).encode()).hexdigest()
    key = f"{source.name} {digest}; {LANGUAGE} {flags}; NVRTC {nvrtc_version()}"
    if entry := store.load(key):
        return entry.payload
    with store.locked(key):
        if entry := store.load(key):  # another process has compiled it meanwhile
            return entry.payload
        cubin = _compile(source, code, flags)
        about = {"problem": "helper kernels", "direction": "both", "kernel": source.name}
        store.save(key, about | {"site": arch}, cubin)
    return cubin


def _included(source: Path) -> list[Path]:
    """Every header that a source reads, directly or through another."""
    found = [source]
    for file in found:
        for name in re.findall(r'^\s*#\s*include\s+"(.+)"', file.read_text(), re.MULTILINE):
            beside = file.parent / name
            header = (beside if beside.exists() else source.parent / name).resolve()
            found += [header] * (header not in found)
    return found[1:]


def _compile(source: Path, code: str, flags: dict[str, Any]) -> bytes:
    options = [*LANGUAGE, *(f"--define-macro={macro}" for macro in flags["macros"])]
    return compile_cubin(source, code, flags["arch"], options)[0]


@functools.cache
def _library(cubin: bytes) -> Any:
    return checked(driver.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))
