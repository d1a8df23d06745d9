"""The JIT. Only the last test needs a GPU."""

import ctypes
import importlib
import multiprocessing
import pkgutil
import re
import struct
import time
from typing import Annotated, NamedTuple
from unittest import mock

import pytest
import torch
from cuda.bindings import driver, nvrtc

import cudnn_attn as ca
from cudnn_attn import kernels
from cudnn_attn.engines.cudnn import kernels as cudnn_kernels
from cudnn_attn.engines.rewrites.filled_rows import row_totals
from cudnn_attn.kernels.mask_tiles import pattern_kernels
from cudnn_attn.kernels.structs import CSRC
from cudnn_attn.runtime import jit
from cudnn_attn.runtime.params import Int32
from tests.support.programs import python

KERNELS = {
    value.entry: value
    for package in (kernels, cudnn_kernels)
    for module in pkgutil.iter_modules(package.__path__)
    for value in vars(importlib.import_module(f"{package.__name__}.{module.name}")).values()
    if isinstance(value, jit.Kernel)
} | {kernel.entry: kernel for kernel in (*pattern_kernels(None), row_totals(""))}
HEADER = "struct Pair { int first; float second; };\n"
SOURCE = """
#include "parts/outer.cuh"
struct Params { float *out; Pair pairs[2]; };
extern __shared__ float memory[];

// The two blocks of a cluster write the far end of each other's shared memory.
extern "C" __global__ void __launch_bounds__(THREADS) swap(const Params p) {
  asm volatile("wgmma.fence.sync.aligned;");  // only sm_90a has it
  const Pair mine = p.pairs[blockIdx.x % 2];
  __cluster_barrier_arrive(), __cluster_barrier_wait();
  *(float *)__cluster_map_shared_rank(memory + LAST, 1 - blockIdx.x % 2) = mine.first + mine.second;
  __cluster_barrier_arrive(), __cluster_barrier_wait();
  p.out[blockIdx.x] = memory[LAST];
}
"""


class Pair(NamedTuple):
    first: Int32
    second: float


class Params(NamedTuple):
    out: int
    pairs: Annotated[tuple[Pair, ...], 2]


def hopper_kernel(folder, header=HEADER, params=Params, last=40_000):
    (folder / "parts").mkdir(exist_ok=True)
    (folder / "parts" / "outer.cuh").write_text('#include "inner.cuh"\n')
    (folder / "parts" / "inner.cuh").write_text(header)
    (folder / "swap.cu").write_text(SOURCE)
    sizes = {"threads": 128, "shared_bytes": 4 * last + 4, "cluster": 2}
    return jit.Kernel(
        folder / "swap.cu", "swap", params, arch="sm_90a", defines={"LAST": last}, **sizes
    )


@pytest.mark.parametrize(
    "sm", [90, *(pytest.param(sm, marks=pytest.mark.exhaustive) for sm in (75, 80, 100, 120))]
)
def test_our_kernels_compile_and_match_their_structs(sm):
    files = *CSRC.glob("*.cu"), *cudnn_kernels.CSRC.glob("*.cu")
    sources = "".join(file.read_text() for file in files)
    assert sources and set(re.findall(r"__global__ .* (\w+)\(const", sources)) == set(KERNELS)
    for name, kernel in KERNELS.items():
        assert name.encode() in kernel.cubin(sm)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("struct Pair { float second; int first; };", r"puts pairs\[0\].first elsewhere"),
        ("struct Pair { short first; float second; };", r"puts pairs\[0\].first elsewhere"),
        ("struct Pair { int first; float second; long long third; };", "sizes differ"),
    ],
)
def test_a_struct_that_differs_does_not_compile(header, message, tmp_path):
    with pytest.raises(ca.AttentionError, match=message):
        hopper_kernel(tmp_path, header).cubin(90)


def test_cuda_bindings_is_enough_to_compile():
    """cuda-core refuses all but the newest cuda-bindings, and torch brings its own."""
    script = """
import sys
sys.modules["cuda.core"] = None
from cudnn_attn.kernels.merge import MERGE_STATES
print(MERGE_STATES.cubin(80)[1:4].decode())
"""
    assert python("-c", script).split() == ["ELF"]


def test_an_nvrtc_that_does_not_load_is_named(tmp_path, monkeypatch):
    missing = RuntimeError("Failed to dlopen libnvrtc.so.12")
    monkeypatch.setattr(nvrtc, "nvrtcVersion", mock.Mock(side_effect=missing))
    with pytest.raises(ca.AttentionError, match=r"NVRTC did not load.*libnvrtc\.so\.12"):
        hopper_kernel(tmp_path).cubin(90)


def test_the_key_holds_every_header_and_define(tmp_path):
    counts = []
    for options in ({}, {}, {"header": HEADER + "// more"}, {"last": 9}):
        jit._cubin.cache_clear()
        assert b"swap" in hopper_kernel(tmp_path, **options).cubin(90)
        counts.append(len(ca.stored_plans()))
    assert counts == [1, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_ranks_compile_once(tmp_path, monkeypatch):
    fork, kernel, compile_ = (
        multiprocessing.get_context("fork"),
        hopper_kernel(tmp_path),
        jit._compile,
    )
    together, compiles, results = fork.Barrier(8), fork.Value("i"), fork.Queue()

    def counted(*arguments):
        with compiles.get_lock():
            compiles.value += 1
        time.sleep(0.2)  # so that every other rank has found the store empty by now
        return compile_(*arguments)

    def rank():
        together.wait(60)
        results.put(kernel.cubin(90))

    monkeypatch.setattr(jit, "_compile", counted)
    ranks = [fork.Process(target=rank, daemon=True) for _ in range(8)]
    for each in ranks:
        each.start()
    cubins = {results.get(timeout=120) for _ in ranks}
    for each in ranks:
        each.join()
    assert len(cubins) == compiles.value == 1


def test_a_launch_reaches_the_driver_whole(tmp_path, monkeypatch):
    """Also on a thread that has no context yet, and with the driver's failures."""
    result, calls = driver.CUresult, []
    answers = [result.CUDA_ERROR_INVALID_CONTEXT, result.CUDA_SUCCESS, result.CUDA_ERROR_UNKNOWN]

    def launch(config, function, params, extra):
        seen = driver.CUlaunchConfig(_ptr=ctypes.cast(config, ctypes.c_void_p).value)
        first = driver.CUlaunchAttribute(
            _ptr=struct.unpack_from("q", ctypes.string_at(config, 48), 40)[0]
        )
        attributes = [(first.id, first.value.clusterDim.x)] * seen.numAttrs
        sizes = seen.gridDimX, seen.gridDimY, seen.blockDimX, seen.sharedMemBytes, int(seen.hStream)
        calls.append((function, sizes, attributes, ctypes.string_at(params._obj, 24)))
        return int(answers.pop(0))

    kernel, params = hopper_kernel(tmp_path), Params(9, (Pair(1, 0.5),))
    monkeypatch.setattr(jit, "launch_kernel", lambda: launch)
    monkeypatch.setattr(kernel, "load", lambda index: f"on GPU {index}")
    monkeypatch.setattr(jit, "current_device", lambda: 3)
    monkeypatch.setattr(jit, "ensure_context", calls.append)
    monkeypatch.setattr(jit, "current_stream", lambda index: 77)
    kernel.launch(torch.device("cuda", 3), params, 4, 5)
    cluster = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 2
    wanted = "on GPU 3", (4, 5, 128, 160_004, 77), [cluster], struct.pack("qif8x", 9, 1, 0.5)
    assert calls == [wanted, 3, wanted]
    with pytest.raises(ca.AttentionError, match="CUDA_ERROR_UNKNOWN"):
        kernel.launch(torch.device("cuda", 3), params, 4, 5)


@pytest.mark.gpu
def test_clusters_and_dynamic_shared_memory(tmp_path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    out = torch.zeros(4, device="cuda")
    params = Params(out.data_ptr(), (Pair(1, 0.5), Pair(7, 0.25)))
    hopper_kernel(tmp_path).launch(out.device, params, 4)
    assert out.tolist() == [7.25, 1.5, 7.25, 1.5]
