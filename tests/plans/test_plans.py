"""Plans used directly, and the cache that holds them."""

import dataclasses
import gc
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.engines import dispatch
from tests.support.cases import Case, Inputs, check_forward, packed, padded, poison, small

DESC = ca.FADescriptor(b=2, h=4, hg=2, s_q=64, s_kv=64, d=64, mask_type="causal")


def run_plan(inputs, desc, **buffers):
    plan = ca.plan_manager().get(desc, inputs.device)
    operands = inputs.q, inputs.k, inputs.v
    given = {"seqs": inputs.seqs, "bias": inputs.bias, "rng": inputs.rng}
    with poison():
        forward = {name: buffers.pop(name) for name in ("out", "lse") if name in buffers}
        out, lse = plan.forward(*operands, **given, **forward)
        dq, dk, dv = plan.backward(inputs.dout, *operands, out, lse, **given, **buffers)
    return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}


@pytest.mark.parametrize("mask_type", list(ca.MaskType))
def test_mask_types(mask_type, device):
    mask = {"causal": "causal" in mask_type}
    mask["align"] = "bottom_right" if "bottom_right" in mask_type else "top_left"
    fields = {"s_q": 100, "s_kv": 170, "mask": mask}
    case = padded([90, 31], [60, 170], **fields) if "padding" in mask_type else Case(**fields)
    inputs = Inputs(case, device)
    desc = dataclasses.replace(DESC, s_q=100, s_kv=170, mask_type=mask_type)
    inputs.compare(run_plan(inputs, desc))


def test_pre_scale_bias_and_its_gradient(device):
    inputs = Inputs(Case(s_q=64, bias="hq", mask={"causal": True}), device)
    dbias = torch.empty_like(inputs.bias)
    got = run_plan(inputs, dataclasses.replace(DESC, bias_type="pre_scale_bias"), dbias=dbias)
    inputs.compare(got | {"dbias": dbias}, pre_scale=True)


def test_a_packed_plan_takes_smaller_batches(device):
    changes = {"b": 8, "s_q": 256, "s_kv": 256, "mask_type": "causal_bottom_right"}
    desc = dataclasses.replace(DESC, layout="thd_thd_thd", **changes)
    for lengths in ([70, 200, 1], [256] * 8, [5]):
        inputs = Inputs(packed(lengths, mask={"causal": True}), device)
        inputs.compare(run_plan(inputs, desc))
    assert ca.cache_info().size == 1


@pytest.mark.parametrize("strided", [False, True])
def test_results_go_to_the_given_buffers(strided, device):
    inputs = Inputs(Case(s_q=64, mask={"causal": True}), device)
    likes = {"out": inputs.q, "dq": inputs.q, "dk": inputs.k, "dv": inputs.v}
    likes["lse"] = torch.zeros(2, 4, 64, device=device)
    buffers = {
        name: like.new_zeros(*like.shape, 1 + strided)[..., -1] for name, like in likes.items()
    }
    got = run_plan(inputs, DESC, **buffers)
    assert all(got[name] is buffer for name, buffer in buffers.items())
    inputs.compare(got)


def test_the_output_may_overwrite_an_input(device):
    q, k, v = small(device, hg=4)
    original = v.clone()
    ca.plan_manager().get(dataclasses.replace(DESC, hg=4), device).forward(q, k, v, out=v)
    check_forward(v, q, k, original, causal=True)


def test_lse_comes_back_when_training_or_passed_and_nothing_is_recorded(device):
    q, k, v = small(device, grad=True)
    out, lse = ca.plan_manager().get(DESC, device).forward(q, k, v)
    assert not out.requires_grad and not lse.requires_grad
    plan = ca.plan_manager().get(dataclasses.replace(DESC, is_training=False), device)
    assert plan.forward(q, k, v)[1] is None
    torch.testing.assert_close(plan.forward(q, k, v, lse=torch.empty_like(lse))[1], lse)
    with pytest.raises(ca.InvalidInputError, match="is_training"):
        plan.backward(out, q, k, v, out, lse)


def test_the_cache_is_a_bounded_lru_in_key_order(caplog):
    ca.set_cache_capacity(2)
    one, two, three = (dataclasses.replace(DESC, b=b) for b in (1, 2, 3))
    with caplog.at_level(logging.INFO, "cudnn_attn"):
        plans = [ca.plan_manager().get(desc, "cpu") for desc in (three, two, three, one)]
    assert plans[0] is plans[2]
    assert [(r.descriptor, r.hits) for r in ca.cached_plans()] == [(one, 0), (three, 1)]
    assert ca.cache_info() == (1, 3, 3, 1, 2, 2)
    assert [message.split()[0] for message in caplog.messages] == ["built"] * 3 + ["evicted"]
    assert plans[1].forward(*small("cpu"))[0].shape == (2, 64, 4, 64)
    assert "reference" in str(ca.cached_plans()) and "evictions" in str(ca.cache_info())
    ca.set_cache_capacity(0)
    assert ca.cache_info().size == 0 and ca.attention(*small("cpu")).shape == (2, 64, 4, 64)
    ca.clear_cache()
    assert ca.cache_info() == (0, 0, 0, 0, 0, 0)


def test_backward_plans_belong_to_the_forwards_thread(each_engine):
    q, k, v = small(each_engine.device, grad=True)
    for _ in range(3):
        out = ca.attention(q, k, v, causal=True)
        with ThreadPoolExecutor(1) as other:
            other.submit(out.sum().backward).result()
    records = ca.cached_plans()
    assert [(r.direction, r.hits) for r in records] == [("forward", 2), ("backward", 2)]
    assert {(r.descriptor, r.thread) for r in records} == {(DESC, "MainThread")}
    assert records == ca.cached_plans(all_threads=True)
    assert ca.cache_info()[:2] == (2, 1)


def test_each_thread_has_its_own_manager_until_it_ends(each_engine):
    q, k, v = small(each_engine.device)
    together, managers, handles = threading.Barrier(4, timeout=60), [], []

    def work(_):
        out = ca.attention(q, k, v, causal=True)
        managers.append(weakref.ref(ca.plan_manager()))
        if each_engine.name == "cudnn":
            handles.append(ca.plan_manager().handle().backend_handle)
        together.wait()
        sizes = ca.cache_info().size, ca.cache_info(all_threads=True).size
        together.wait()
        return out, sizes

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    for out, sizes in results:
        check_forward(out, q, k, v, causal=True)
        assert sizes == (1, 4)
    assert len(set(handles)) == len(handles)
    assert ca.cached_plans(all_threads=True) == []
    gc.collect()
    assert [manager() for manager in managers] == [None] * 4


@pytest.mark.gpu
def test_threads_share_one_built_graph():
    gc.collect()
    desc = dataclasses.replace(DESC, b=5)
    ca.warm(desc)
    with ThreadPoolExecutor(1) as other:
        info = other.submit(lambda: ca.warm(desc) and ca.cache_info()).result()
    assert (ca.cache_info().builds, info.builds, info.size) == (2, 0, 1)


def test_no_lock_is_held_across_a_build(monkeypatch):
    build, seen = dispatch.build, []

    def watched(*arguments):
        with ThreadPoolExecutor(1) as other:
            seen.append(other.submit(ca.cache_info, all_threads=True).result(timeout=30).misses)
        return build(*arguments)

    monkeypatch.setattr(dispatch, "build", watched)
    ca.warm(DESC, device="cpu")
    assert seen == [1, 1]


def test_launches_have_names_in_the_profiler(device):
    q, k, v = small(device, grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ca.attention(q, k, v, causal=True).sum().backward()
    engine = "cudnn" if device == "cuda" else "reference"
    wanted = {f"cudnn_attn.forward[{engine}]", f"cudnn_attn.backward[{engine}]"}
    assert wanted <= {event.name for event in profile.events()}


@pytest.mark.gpu
def test_fallback_is_an_error_when_strict_and_else_warns_once(monkeypatch):
    q, k, v = small("cuda", dtype=torch.float64)
    with pytest.raises(ca.UnsupportedError, match="float64") as caught:
        ca.attention(q, k, v)
    assert list(caught.value.reasons)[-4:] == ["cudnn", "sm80", "torch", "reference"]
    assert ca.cached_plans() == []  # and the failed build has left the cache usable

    monkeypatch.setenv("CUDNN_ATTN_STRICT", "0")
    monkeypatch.setattr(dispatch, "_warned", set())
    with pytest.warns(ca.FallbackWarning, match="float64") as warned:
        for causal in (False, True):
            check_forward(ca.attention(q, k, v, causal=causal), q, k, v, causal=causal)
    assert len(warned) == 1
    monkeypatch.setenv("CUDNN_ATTN_STRICT", "1")
    with pytest.raises(ca.UnsupportedError):
        ca.attention(q, k, v)


@pytest.mark.gpu
def test_each_pass_may_have_its_own_engine(lenient):
    inputs = Inputs(packed([70, 30], d=320, mask={"causal": True}), "cuda")
    inputs.compare(inputs.run())
    assert [record.engine for record in ca.cached_plans()] == ["cudnn", "torch"]
