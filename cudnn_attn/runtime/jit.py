"""Compiles CUDA C++ with NVRTC at first use, and launches it on PyTorch's current stream."""

import ctypes
import functools
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple

import torch
from cuda.bindings import driver

from cudnn_attn.runtime import store
from cudnn_attn.runtime.compiler import compile_cubin, nvrtc_version
from cudnn_attn.runtime.driver import checked, ensure_context, setting_up
from cudnn_attn.runtime.launches import assumed, in_memory, step, step_if
from cudnn_attn.runtime.params import Int32, P, assertions
from cudnn_attn.runtime.torch_private import current_device, current_stream

THREADS = 256  # in a CTA, unless a kernel asks for another number
LANGUAGE = ("--std=c++17", "--device-as-default-execution-space")

# Each source's entry points and their parameters. A source is compiled once for them all.
_entries: dict[Path, dict[str, type]] = {}


class LaunchConfig(NamedTuple):
    """A `CUlaunchConfig`."""

    grid_x: Int32
    grid_y: Int32
    grid_z: Int32
    block_x: Int32
    block_y: Int32
    block_z: Int32
    shared_bytes: Int32
    stream: int
    attributes: int
    attribute_count: Int32


class _Attribute(ctypes.Structure):
    """A `CUlaunchAttribute`."""

    _fields_ = ("id", ctypes.c_int64), ("value", ctypes.c_uint32 * 16)


class Kernel(Generic[P]):
    """An `extern "C"` entry point, whose one argument is a struct that matches `params`.

    Args:
        source: A `.cu` file. Its `#include "..."` lines are looked up from its own folder.
        params: A `NamedTuple`, as `runtime.params` describes. A mismatch fails the compile.
        arch: Such as "sm_90a". By default, that of the GPU that it is launched on.
        portable: On Hopper, it is assembled from the PTX for an A100, so that a test there runs
            no instruction that an A100 lacks.
        defines: Macros. `THREADS` is always one.
        shared_bytes: Of dynamic shared memory.
        prefers_smem: Asks for the smallest L1 cache, whatever its CTAs need.
        cluster: How many CTAs along the grid's first axis form a cluster.
    """

    def __init__(
        self,
        source: Path,
        entry: str,
        params: type[P],
        *,
        arch: str | None = None,
        portable: bool = False,
        defines: Mapping[str, int | str] | None = None,
        threads: int = THREADS,
        shared_bytes: int = 0,
        prefers_smem: bool = False,
        cluster: int = 1,
    ) -> None:
        self.source, self.entry, self.params, self.arch = source, entry, params, arch
        self.threads, self.shared_bytes, self.cluster = threads, shared_bytes, cluster
        self.portable, self.prefers_smem = portable, prefers_smem
        macros = {"THREADS": threads, **(defines or {})}
        self.macros = tuple(f"{name}={value}" for name, value in sorted(macros.items()))
        self._functions: dict[int, Any] = {}
        _entries.setdefault(source, {})[entry] = params

    def cubin(self, sm: int) -> bytes:
        """The machine code, from the disk store or else compiled. It needs no GPU."""
        ptx = "compute_80" if self.portable and sm == 90 else None
        return _cubin(self.source, self.arch or f"sm_{sm}", ptx, self.macros, self._assertions())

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
                    if self.prefers_smem:
                        share = kinds.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                        checked(driver.cuKernelSetAttribute(share, 100, kernel, gpu))
            self._functions[index] = ctypes.c_void_p(int(kernel))
        return self._functions[index]

    def launch(
        self,
        device: torch.device,
        params: P,
        blocks: int,
        blocks_y: int = 1,
        *,
        overlaps: bool = False,
    ) -> None:
        """An empty grid launches nothing. It can be recorded.

        One that `overlaps` may start before the stream's last kernel ends, and must itself wait
        for that with `griddepcontrol.wait`.
        """
        if not blocks:
            return
        index, attributes = device.index, _attributes(self.cluster, overlaps)
        sizes = blocks, blocks_y, 1, self.threads, 1, 1, self.shared_bytes
        stream = assumed(current_stream, index)
        config = LaunchConfig(*sizes, stream, ctypes.addressof(attributes), len(attributes))
        arguments = in_memory(config), self.load(index), ctypes.byref(in_memory(params)), None
        if index == assumed(current_device):
            status = step(launch_kernel(), *arguments)
            step_if(status, _recover, status, index, *arguments)
        else:
            step(_launch_on, index, *arguments)

    def _assertions(self) -> str:
        return "\n".join(assertions(*each) for each in _entries[self.source].items())


@functools.cache
def launch_kernel() -> Any:
    """`cuLaunchKernelEx` for ctypes, whose arguments can be made once for many calls."""
    address = checked(driver.cuGetProcAddress(b"cuLaunchKernelEx", 12000, 0))
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)


def _launch_on(index: int, *arguments: Any) -> None:
    with torch.cuda.device(index):
        _recover(launch_kernel()(*arguments), index, *arguments)


def _recover(status: int, index: int, *arguments: Any) -> None:
    if status == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
        ensure_context(index)
        status = launch_kernel()(*arguments)
    checked((driver.CUresult(status),))


@functools.cache
def _attributes(cluster: int, overlaps: bool) -> Any:
    names = driver.CUlaunchAttributeID
    found: list[Any] = []
    if cluster > 1:
        found.append((int(names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION), (cluster, 1, 1)))
    if overlaps:
        found.append((int(names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION), (1, 0, 0)))
    return (_Attribute * len(found))(*found)


@functools.cache
def _cubin(source: Path, arch: str, ptx: str | None, macros: tuple[str, ...], checks: str) -> bytes:
    code = f"{source.read_text()}\n{checks}\n"
    flags = {"arch": arch, "ptx": ptx, "macros": macros}
    texts = [code, *_included(source).values()]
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


def _included(source: Path) -> dict[Path, str]:
    """Every header that a source reads, directly or through another, with its text."""
    found, texts = [source], {}
    for file in found:
        texts[file] = file.read_text()
        for name in re.findall(r'^\s*#\s*include\s+"(.+)"', texts[file], re.MULTILINE):
            beside = file.parent / name
            header = Path(os.path.normpath(beside if beside.exists() else source.parent / name))
            found += [header] * (header not in found)
    return {header: texts[header] for header in found[1:]}


def _compile(source: Path, code: str, flags: dict[str, Any]) -> bytes:
    options = [*LANGUAGE, *(f"--define-macro={macro}" for macro in flags["macros"])]
    return compile_cubin(source, code, flags["arch"], options, flags["ptx"])[0]


@functools.cache
def _library(cubin: bytes) -> Any:
    return checked(driver.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))
