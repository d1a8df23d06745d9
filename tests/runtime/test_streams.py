"""Streams that share a handle."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver

import cudnn_attn as ca
from cudnn_attn.runtime.driver import checked
from tests.support.cases import small

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def green_context():
    device, kind = checked(driver.cuDeviceGet(0)), driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(driver.cuDeviceGetDevResource(device, kind))
    part = checked(driver.cuDevSmResourceSplitByCount(1, whole, 0, 48))
    description = checked(driver.cuDevResourceGenerateDesc(part, 1))
    flag = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = checked(driver.cuGreenCtxCreate(description, device, flag))
    checked(driver.cuCtxPushCurrent(checked(driver.cuCtxFromGreenCtx(green))))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent())


def per_thread_stream():
    return torch.cuda.stream(torch.cuda.ExternalStream(2))


@pytest.mark.parametrize("engine", ["sm90", "cudnn"])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("inside", [per_thread_stream, green_context])
def test_two_threads_keep_out_of_each_others_way(inside, is_padded, engine, hopper):
    margin = 70 if engine == "sm90" and inside is per_thread_stream else 0
    calls = []
    for length in (4096, 3000):
        seqs = ca.Padded(torch.tensor([length, 99], device="cuda")) if is_padded else None
        options = {"seqs": seqs, "causal": True, "sm_margin": margin, "engine": engine}
        tensors = small("cuda", s=4096, h=16, hg=4)
        calls.append((tensors, options, ca.attention(*tensors, **options)))
    torch.cuda.synchronize()
    together = threading.Barrier(2, timeout=60)

    def run(tensors, options, wanted):
        torch.cuda.synchronize()
        with inside():
            outs = [ca.attention(*tensors, **options)]
            together.wait()
            outs += [ca.attention(*tensors, **options) for _ in range(20)]
            torch.cuda.current_stream().synchronize()
        together.wait()
        return outs

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(run, *zip(*calls, strict=True)))
    for outs, (*_, wanted) in zip(found, calls, strict=True):
        assert all(torch.equal(out, wanted) for out in outs)
