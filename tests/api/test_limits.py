"""Sizes beyond CUDA's limits, memory from anywhere, and builds that leave nothing behind."""

import dataclasses
import gc
import weakref

import cudnn
import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.engines.cudnn import cache
from cudnn_attn.engines.cudnn.kernels import pages
from tests.support import formula
from tests.support.cases import CAUSAL, Inputs, check, check_forward, padded, sample, small
from tests.support.programs import python
from tests.support.stubs import stubbed_launches


def batched_formula(q, k, v):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v)


def check_batch(attend, tensors):
    dout = torch.randn_like(tensors[0])

    def results(attend, dtype):
        leaves = [x.detach().to(dtype).requires_grad_(x.requires_grad) for x in tensors]
        out = attend(*leaves)
        return out, *(torch.autograd.grad(out, leaves, dout.to(dtype)) if out.requires_grad else ())

    got, rough = (results(each, dout.dtype) for each in (attend, batched_formula))
    exact = results(batched_formula, torch.float64)
    for name, *each in zip(("out", "dq", "dk", "dv"), got, exact, rough, strict=False):
        formula.assert_close(name, *each, dout.dtype)
    assert {record.engine for record in ca.cached_plans()} == {"cudnn"}


@pytest.mark.gpu
@pytest.mark.parametrize(("b", "h", "hg"), [(65536, 1, 1), (70001, 2, 1), (1, 65536, 65536)])
def test_more_than_a_grid_holds(b, h, hg):
    check_batch(ca.attention, small("cuda", b=b, s=4, h=h, hg=hg, grad=True))


@pytest.mark.gpu
@pytest.mark.parametrize("b", sample([16385, 66000], 1))
def test_a_flexible_plan_rounds_to_no_limit(b, flexible_only):
    check_batch(ca.attention, small("cuda", b=b, s=10, h=1, hg=1, grad=True))


@pytest.mark.gpu
def test_many_packed_sequences(flexible_only):
    seqs = ca.Packed.from_lengths([10] * 20000, device="cuda")

    def attend(*tensors):
        return ca.attention(*(x.flatten(0, 1) for x in tensors), seqs=seqs).view_as(tensors[0])

    check_batch(attend, small("cuda", b=20000, s=10, h=1, hg=1, grad=True))


@pytest.mark.gpu
def test_many_packed_sequences_over_a_cache(flexible_only):
    b, (q, k, v) = 4097, small("cuda", b=4097, s=10, h=1, hg=1, s_kv=16)
    seqs = ca.Packed(*(torch.arange(b + 1, device="cuda") * n for n in (10, 16)))
    out = ca.attention(*(x.flatten(0, 1) for x in (q, k, v)), causal=True, seqs=seqs).view_as(q)
    check_forward(*(x[:: b // 8] for x in (out, q, k, v)), causal=True)


@pytest.mark.gpu
def test_decode_with_many_key_heads(flexible_only):
    check_batch(ca.attention, small("cuda", b=1025, s=1, h=32, hg=32, s_kv=9))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [True, False])
def test_decode_over_a_view_that_spans_34_gib(lengths, much_memory, flexible_only):
    q, k, v = small("cuda", s=1, s_kv=300)
    memory = k.new_empty(17 * 2**30 + 2 * k.numel())
    strides = (17 * 2**30, *k.stride()[1:])
    far = [
        memory.as_strided(k.shape, strides, i * k.numel()).copy_(x) for i, x in enumerate((k, v))
    ]
    seqs = ca.Padded(None, torch.tensor([300, 300], device="cuda")) if lengths else None
    check_forward(ca.attention(q, *far, seqs=seqs), q, k, v)


@pytest.mark.parametrize("layout", ["bshd_bshd_bshd", "sbhd_sbhd_sbhd"])
def test_a_pool_that_is_too_far_from_its_spare_pages(layout, device, monkeypatch):
    monkeypatch.setattr(pages, "MOST_PAGES", 0)
    case = padded(None, [30, 71], s_q=20, s_kv=80, page_size=16, mask=CAUSAL, layout=layout)
    if device == "cuda":
        return check(case, device)
    with stubbed_launches() as launched:
        Inputs(case, device).run()
    assert "stage_pages" in launched


FOREIGN_POOL = """
import torch, cudnn_attn as ca
from cuda.bindings import driver as d
from cudnn_attn.runtime.driver import checked
from tests.support.cases import check_forward, small
q, k, v = small("cuda", b=1, s=20, h=1, hg=1, d=8, s_kv=32)
kind, size = d.CUmemAllocationProp(), 2**21
kind.type = d.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
kind.location.type = d.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
at = checked(d.cuMemAddressReserve(size, 0, 2**42, 0))
checked(d.cuMemMap(at, size, 0, checked(d.cuMemCreate(size, kind, 0)), 0))
access = d.CUmemAccessDesc()
access.location = kind.location
access.flags = d.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
checked(d.cuMemSetAccess(at, size, [access], 1))
class Memory:
    __cuda_array_interface__ = dict(shape=(512,), typestr="<i2", data=(int(at), False), version=3)
pools = torch.as_tensor(Memory(), device="cuda").view(q.dtype).view(2, 2, 16, 1, 8)
pools.copy_(torch.stack([k, v]).view_as(pools))
seqs = ca.Paged(torch.tensor([[0, 1]], device="cuda"), torch.tensor([30], device="cuda"))
check_forward(ca.attention(q, *pools, seqs=seqs), q, k[:, :30], v[:, :30])
print("right")
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "setting", sample(["expandable_segments:True", "backend:cudaMallocAsync"], 1)
)
def test_a_pool_from_another_allocator(setting, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    assert python("-c", FOREIGN_POOL) == "right\n"


def test_a_build_keeps_none_of_the_callers_objects(device):
    def caller():
        held = torch.zeros(1)
        if device == "cuda":
            ca.attention(*small(device, s=61, grad=True)).sum().backward()
        desc = ca.FADescriptor(b=1, h=2, s_q=61, s_kv=61, d=512)
        ca.explain(desc, target="h100" if device == "cpu" else None)
        return weakref.ref(held)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()


def test_a_failure_inside_the_frontend_is_a_refusal(monkeypatch):
    def fail(*_):
        raise RuntimeError("something broke")

    monkeypatch.setattr(cudnn.pygraph, "validate", fail)
    cache._first_kernel.cache_clear()
    desc = ca.FADescriptor(b=1, h=2, s_q=61, s_kv=61, d=64)
    answer = ca.explain(desc, target="h100").forward
    assert answer.engine == "torch" and "something broke" in answer.refusals["cudnn"]
    with pytest.raises(ca.UnsupportedError, match="something broke"):
        ca.explain(dataclasses.replace(desc, engine="cudnn"), target="h100")
