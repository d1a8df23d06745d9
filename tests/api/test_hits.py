"""A call that is like an earlier one takes its launch, and does just what a first call would."""

import dataclasses
import gc
import inspect
import logging
import random
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import cudnn_attn as ca
from cudnn_attn.compat import flash_attn, flash_attn_interface, flex_attention, sdpa
from cudnn_attn.plans import options, routing
from tests.support.cases import CAUSAL, NATIVE, Case, Inputs, check_forward, packed, padded, small
from tests.support.launches import Arena, NoRealTensors, empty_table, slow_work
from tests.support.stubs import stubbed_launches

STEP = {"s_q": 3, "s_kv": 96, "mask": CAUSAL, "inference": True}
CASES = {
    "dense": Case(s_q=200, mask=CAUSAL),
    "fused": Case(b=40, s_q=700),
    "split keys": Case(b=1, s_q=2000, s_kv=77),
    "lse": Case(dlse=True),
    "packed": packed([99, 3, 199], mask=CAUSAL),
    "bias": Case(bias="hq"),
    "packed bias": packed([99, 3, 199], bias="hq", maxima=True),
    "bool mask": Case(pattern="bool"),
    "mask": Case(pattern="causal_gap"),
    "score_mod": Case(score_mod="learned_positions"),
    "alibi and sinks": Case(alibi="usual", sink_logits=True),
    "decode": padded(None, [900, 40], s_q=1, s_kv=900, mask=CAUSAL, inference=True),
    "prefill": padded(None, [900, 400], s_q=200, s_kv=900, mask=CAUSAL, inference=True),
    "tree": padded(None, [70, 33], page_size=16, tree=3, alibi="h", **STEP),
    "fp8 cache": padded(None, [70, 33], page_size=16, fp8_cache=True, head_scales=True, **STEP),
    "mla": padded(None, [70, 33], page_size=16, hg=1, d=576, d_v=512, **STEP),
}
ON_CUDNN = ["dense", "lse", "packed", "bias", "bool mask", "alibi and sinks", "decode", "tree"]
ENGINES = [(x, name) for x in NATIVE for name in CASES] + [("cudnn", name) for name in ON_CUDNN]


@pytest.mark.parametrize(("engine", "name"), ENGINES)
def test_any_option_hits(engine, name, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "cudnn_attn.launches")
    first, second = (Inputs(CASES[name], "cpu") for _ in range(2))
    with stubbed_launches() as launched:
        monkeypatch.setenv("CUDNN_ATTN_ENGINES", engine)
        with NoRealTensors():
            first.run()
        wanted, launched[:] = launched.copy(), []
        with slow_work() as counts:
            second.run()
    assert not counts and launched == wanted
    if engine != "cudnn" and name != "score_mod":  # a function is traced in each call
        assert "runs on real tensors" not in caplog.text
    assert {record.hits for record in ca.cached_plans()} == {1}


@pytest.mark.gpu
@pytest.mark.parametrize(("engine", "name"), ENGINES)
def test_a_hit_is_right_on_its_own_tensors(engine, name, request, monkeypatch):
    if engine == "sm90":
        request.getfixturevalue("hopper")
    monkeypatch.setenv("CUDNN_ATTN_ENGINES", engine)
    first, second = (Inputs(CASES[name], "cuda") for _ in range(2))
    first.compare(first.run())
    with slow_work() as counts:
        got = second.run()
    second.compare(got)
    assert not counts


def noise(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def column(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def size(r, most):
    return r.choice([1, 2, r.randint(1, 9), r.randint(1, most), r.randint(1, most)])


def dense_call(r, s_q=None):
    b, s_q = size(r, 5), s_q or size(r, 900)
    s_kv = r.choice([s_q, size(r, 900)])
    return {"q": noise(b, s_q, 4, 64), "k": noise(b, s_kv, 2, 64), "v": noise(b, s_kv, 2, 64)}


def biased_call(r):
    given = dense_call(r)
    rows = r.choice([1, given["q"].shape[1]])
    return given | {"bias": noise(1, r.choice([1, 4]), rows, given["k"].shape[1])}


def cache_call(r):
    given = dense_call(r, s_q=1)
    return {name: x.transpose(1, 2).contiguous() for name, x in given.items()} | {"layout": "bhsd"}


def packed_call(r):
    tokens, longest = size(r, 3000), r.choice([None, size(r, 900)])
    given = {name: noise(tokens, h, 128) for name, h in zip("qkv", (4, 2, 2), strict=True)}
    return given | {"seqs": ca.Packed(column(size(r, 40) + 1), max_len_q=longest)}


POOL = noise(8, 16, 2, 64)


def paged_call(r):
    b, longest = size(r, 70), r.choice([None, size(r, 300)])
    table, bounds = column(b, size(r, 500)), column(b + 1)
    seqs = ca.Paged(table, column(b), cu_seqlens_q=bounds, max_len_q=longest)
    return {"q": noise(r.choice([b, size(r, 900)]), 8, 64), "k": POOL, "v": POOL, "seqs": seqs}


def by_head(q, k, v, causal, bias=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return sdpa.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=True)


def spoilt(r, given):
    """With one tensor cut short or moved off its alignment, which is often an error."""
    leaves, tree = pytree.tree_flatten(given)
    i = r.choice([i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)])
    x, axis = leaves[i], r.randrange(leaves[i].dim())
    moved = x.new_empty(x.numel() + 1)[1:].view(x.shape)
    cut = 8 if x.shape[axis] in (64, 128) else 1  # an odd head size takes copies, at any address
    leaves[i] = r.choice([moved, x.narrow(axis, 0, x.shape[axis] - cut)])
    return pytree.tree_unflatten(leaves, tree)


@pytest.mark.parametrize(
    ("draw", "attend", "training"),
    [
        (dense_call, ca.attention, False),
        (dense_call, ca.attention, True),
        (biased_call, ca.attention, True),
        (biased_call, by_head, True),
        (cache_call, ca.attention, False),
        (packed_call, ca.attention, True),
        (paged_call, ca.attention, False),
    ],
)
def test_new_sizes_get_the_launches_and_the_errors_of_a_first_call(
    draw, attend, training, monkeypatch
):
    def outcome(given, dout):
        arena.reset(), sent.clear()
        try:
            out = attend(**given, causal=True)
            if training:
                leaves = [given[name] for name in "qkv"]
                torch.autograd.grad(out, leaves, dout[: out.numel()].view(out.shape))
        except ca.AttentionError as error:
            return str(error)
        return sent.copy(), arena.layouts, out.shape, out.stride(), out.data_ptr()

    r, sent, reused, dout = random.Random(0), [], 0, noise(2**22)
    with stubbed_launches(sent=sent), Arena().serving() as arena:
        monkeypatch.setenv("CUDNN_ATTN_ENGINES", "sm90")
        for _ in range(150):
            given = spoilt(r, draw(r)) if r.random() < 0.2 else draw(r)
            if attend is by_head and given["k"].shape[2] != given["v"].shape[2]:
                continue  # the adapter then repeats heads, in a copy at any address
            given |= {name: given[name].detach().requires_grad_(training) for name in "qkv"}
            with slow_work() as counts:
                got = outcome(given, dout)
            reused += not counts
            with empty_table():
                assert outcome(given, dout) == got
    assert reused >= 10


@pytest.mark.parametrize("engine", ["sm90", "cudnn"])
def test_a_growing_cache_and_a_new_token_count_are_hits(engine, flexible_only, monkeypatch):
    def step(n):
        ca.attention(noise(2, 4, 1, 64), noise(2, 2, n, 64), noise(2, 2, n, 64), layout="bhsd")
        seqs = ca.Paged(column(n // 30, 9), column(n // 30), cu_seqlens_q=column(n // 30 + 1))
        ca.attention(noise(n, 8, 64), POOL, POOL, seqs=seqs, causal=True)

    with stubbed_launches():
        monkeypatch.setenv("CUDNN_ATTN_ENGINES", engine)
        step(600), step(630)
        with slow_work() as counts:
            for n in range(631, 700):
                step(n)
    assert not counts["checked_options"] and ca.cache_info()[:2] == (140, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("h", "d_v"), [(4, 64), (4, 32), (64, 64)])
@pytest.mark.parametrize("memory", ["view", "by_token", "by_head", "odd_stride"])
def test_a_growing_cache_is_right(memory, h, d_v, hopper, flexible_only):
    def cache(x, keys):
        part = x[:, :keys]
        if memory == "odd_stride" and keys % 2:
            strides = part.stride(0) + 1, *part.stride()[1:]
            return x.new_empty_strided(part.shape, strides).copy_(part)
        if memory == "by_head":
            return part.transpose(1, 2).contiguous().transpose(1, 2)
        return part.contiguous() if memory == "by_token" else part

    q, k, v = (
        torch.randn(3, *sizes, dtype=torch.bfloat16, device="cuda")
        for sizes in ((1, h, 64), (2100, 2, 64), (2100, 2, d_v))
    )
    for keys in (1, 2, 3, 4, 1030, 1031, 2048, 2049, 2050, 1500, 2100, 2099):
        given = q, cache(k, keys), cache(v, keys)
        with slow_work() as counts:
            out = ca.attention(*given, causal=True, engine="sm90")
        check_forward(out, *given, causal=True)
    assert not counts


@pytest.mark.parametrize("kind", ["dense", "packed", "paged"])
def test_one_launch_is_right_for_many_sizes(kind, each_engine, flexible_only):
    r, hits = random.Random(1), 0
    for _ in range(8):
        lengths = [r.randint(130, 180) for _ in range(r.randint(3, 4))]
        case = {
            "dense": Case(b=len(lengths), s_q=lengths[0], mask=CAUSAL),
            "packed": packed(lengths, mask=CAUSAL, maxima=True),
            "paged": packed(lengths, [n + 9 for n in lengths], page_size=16, inference=True),
        }[kind]
        inputs = Inputs(case, each_engine.device)
        with slow_work() as counts:
            got = inputs.run()
        inputs.compare(got)
        hits += not counts["checked_options"]
    assert hits or each_engine.name == "torch"  # it keeps to exact plans


ADAPTERS = {
    "sdpa": lambda *x: by_head(*x, True, noise(64, 64).zero_().to(x[0].device)),
    "flash_attn": lambda *x: flash_attn.flash_attn_func(*x, causal=True),
    "flash_attn_interface": lambda *x: flash_attn_interface.flash_attn_func(*x, causal=True),
    "flex_attention": lambda *x: flex_attention.flex_attention(
        *(each.transpose(1, 2) for each in x), enable_gqa=True
    ),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_hits(name, device):
    with NoRealTensors():
        ADAPTERS[name](*small(device, grad=True)).sum().backward()
    with slow_work() as counts:
        ADAPTERS[name](*small(device, grad=True)).sum().backward()
    assert not counts


def test_the_sdpa_adapter_adds_one_autograd_node_and_keeps_the_memory_order(device):
    q, k, v = (x.transpose(1, 2).requires_grad_() for x in small(device))
    out = sdpa.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert [type(x).__name__ for x, _ in out.grad_fn.next_functions] == ["AccumulateGrad"] * 3
    gradients = torch.autograd.grad(out, (q, k, v), out, retain_graph=True)
    assert [x.stride() for x in (out, *gradients)] == [x.stride() for x in (q, q, k, v)]
    assert out.add_(1)._base is None


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compiled_sdpa_adapter_has_the_same_results(dynamic, device, fresh_compiler):
    def both_passes(attend):
        out = attend(*leaves, is_causal=True, enable_gqa=True)
        return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))

    leaves = [x.transpose(1, 2).requires_grad_() for x in small(device)]
    layer = torch.compile(sdpa.scaled_dot_product_attention, fullgraph=True, dynamic=dynamic)
    wanted = both_passes(sdpa.scaled_dot_product_attention)
    torch.testing.assert_close(both_passes(layer), wanted, check_stride=True)


def test_plans_appends_and_merges_hit(device):
    def step():
        q, k, v = small(device, s=4)
        caches, lens = small(device)[1:], torch.tensor([9, 20], device=device)
        ca.append_kv(*caches, k, v, ca.Padded(None, lens))
        plan = ca.plan_for(q, k, v)
        out, lse = plan.forward(q, k, v, out=torch.empty_like(q))
        plan.backward(q, q, k, v, out, lse, dq=torch.empty_like(q))
        ca.merge_(*ca.merge(out, lse, out, lse), out, lse)

    with NoRealTensors():
        step()
    with slow_work() as counts:
        step()
    assert not counts


def test_a_compiled_call_hits(device, fresh_compiler):
    layer = torch.compile(ca.attention, fullgraph=True)
    for _ in range(2):
        layer(*small(device, grad=True), causal=True).sum().backward()
    with slow_work() as counts:
        layer(*small(device, grad=True), causal=True).sum().backward()
    assert not counts["_miss"] and not counts["_run"]
    assert [record.hits for record in ca.cached_plans()] == [2, 2]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"causal": True}, {"causal": 1}),
        ({"sink_tokens": 1}, {"sink_tokens": True}),
        ({"window": (5, 0)}, {"window": (5.0, 0)}),
        ({"window": [5, 0]}, {"window": [5, 0, 0]}),
        ({"scale": np.float32(0.5)}, {"scale": np.float32("nan")}),
        ({"sm_margin": np.int64(0)}, {"sm_margin": np.int64(-1)}),
        ({"score_mod": lambda score, *_: score}, {"score_mod": lambda score: score}),
    ],
)
def test_a_hit_skips_no_check(good, bad):
    for _ in range(2):
        ca.attention(*small("cpu"), **good)
    with pytest.raises(ca.InvalidInputError, match=next(iter(bad))):
        ca.attention(*small("cpu"), **bad)


def test_an_option_that_keeps_changing_is_never_stale():
    (q, k, v), window = small("cpu"), [0, 0]
    for window[0] in (3, 9, 20, 9, 3):
        scale = np.float32(1 / window[0])
        out = ca.attention(q, k, v, window=window, scale=scale)
        check_forward(out, q, k, v, window=tuple(window), scale=float(scale))


def test_the_modes_that_a_call_reads_are_never_stale():
    q, k, v = (x.float() for x in small("cpu"))
    q.requires_grad_()
    for _ in range(2):
        assert ca.attention(q, k, v).grad_fn
        with torch.no_grad():
            assert not ca.attention(q, k, v).grad_fn
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                assert ca.attention(q, k, v).dtype is dtype
    torch.use_deterministic_algorithms(True)
    try:
        ca.attention(q, k, v)
    finally:
        torch.use_deterministic_algorithms(False)
    assert sum(record.descriptor.deterministic for record in ca.cached_plans()) == 1


def test_a_tracer_sees_the_operator_of_a_call_that_has_a_launch():
    given = small("cpu")
    ca.attention(*given), ca.attention(*given)
    with FlopCounterMode(display=False) as counter:
        ca.attention(*given)
    assert counter.get_total_flops()
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        traced = torch.jit.trace(lambda *x: ca.attention(*x), tuple(given), check_trace=False)
        assert "cudnn_attn::attend" in str(traced.graph)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(given[0], given[0])
        assert forward_ad.unpack_dual(ca.attention(dual, *given[1:])).tangent is not None


def test_a_new_exact_plan_takes_its_calls_from_a_flexible_one(monkeypatch):
    monkeypatch.setattr(routing, "EXACT_SHAPES", 0)
    calls = [small("cpu", s=s) for s in (20, 30, 40)]
    for given in calls:
        ca.attention(*given)
    ca.warm(ca.describe(*calls[2]))
    for given in calls:
        ca.attention(*given)
    assert {r.descriptor.flexible: r.hits for r in ca.cached_plans()} == {True: 4, False: 1}


def test_a_launch_keeps_nothing_of_its_call():
    gc.collect()
    gc.disable()
    try:
        q, k, v = small("cpu", grad=True)
        mask, table, lens = ca.masks.documents([20, 44]), torch.ones(64), torch.tensor([64, 9])
        given = {"mask": mask, "seqs": ca.Padded(lens)}
        out = ca.attention(q, k, v, **given, score_mod=lambda s, b, h, i, j, t=table: s + t[j])
        out.sum().backward()
        held = [weakref.ref(x) for x in (q, k, v, out, mask._form[0], table, lens)]
        del q, k, v, out, mask, table, lens, given
        assert not any(each() is not None for each in held)
    finally:
        gc.enable()


def test_a_subclass_of_tensor_gets_results_of_its_type(device):
    own = type("Own", (torch.Tensor,), {})
    for _ in range(2):
        q, k, v = small(device)
        out = ca.attention(q.as_subclass(own), k, v)
        assert type(out) is own
        check_forward(out.as_subclass(torch.Tensor), q, k, v)


def test_each_option_has_one_default_and_reaches_the_descriptor():
    given = inspect.signature(ca.attention).parameters
    defaults = {name: x.default for name, x in given.items()} | {"window": (None, None)}
    defaults |= {"has_max_scores": False, "bias_never_learns": False}  # these follow from tensors
    assert options.DEFAULTS.items() <= defaults.items()
    fields = {field.name for field in dataclasses.fields(ca.FADescriptor)}
    assert options.Options("bshd").descriptor_fields().keys() <= fields
