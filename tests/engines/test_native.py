"""The `sm90` and `sm80` engines, by name. test_differential.py combines their options at random."""

import contextlib
import dataclasses
import math
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver

import cudnn_attn as ca
from cudnn_attn.engines.native import heuristics, sm90
from cudnn_attn.engines.native.counters import counters_of
from cudnn_attn.engines.native.splits import KvTiles, Splits
from cudnn_attn.runtime.driver import checked
from tests.support.cases import (
    CAUSAL,
    Case,
    Inputs,
    check,
    check_forward,
    instantiations,
    packed,
    padded,
    poison,
    reported,
    sample,
    small,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["two kernels", "one pass"])
def way(request, monkeypatch):
    monkeypatch.setattr(heuristics, "prefers_fused", lambda *_: request.param == "one pass")


def on_engine(case, engine):
    """`sm80` keeps a margin by a green context, which has at least 8 SMs."""
    most = torch.cuda.get_device_properties().multi_processor_count - (8 if engine == "sm80" else 1)
    return dataclasses.replace(case, engine=engine, sm_margin=min(case.sm_margin, most))


def run(case, engine):
    check(on_engine(case, engine), "cuda")


def each_way(inputs, engine, monkeypatch):
    """Runs every kernel of a case's instantiation."""
    case, ways = inputs.case, [(False, 0), (True, 0)]
    if engine == "sm90":  # with no margin, short rows get the kernels that share an SM
        monkeypatch.setattr(heuristics, "_VERY_SHORT", 10**6)
        ways = [(False, 100), *[(True, 100), (False, 0)] * (case.d <= 128)]
    for fused, margin in ways:
        ca.clear_cache()
        monkeypatch.setattr(heuristics, "prefers_fused", lambda *_, chosen=fused: chosen)
        inputs.case = dataclasses.replace(case, engine=engine, sm_margin=margin)
        inputs.compare(inputs.run())
        assert {record.engine for record in ca.cached_plans()} == {engine}


OPTIONS = {"c": {"softcap": 1.7}, "a": {"alibi": "bh"}, "b": {"bias": "bh", "bias_grad": False}}
INSTANTIATIONS = instantiations(sm90.HEAD_CLASSES, OPTIONS)

# Products leave out the columns that these head sizes leave empty.
NARROWER = {64: [(24, 32)], 128: [(80, 72), (88, 96)], 256: [(160, 136), (168, 192)]}
INSTANTIATIONS |= {
    name.replace(str(fields["d"]), str(d)): fields | {"d": d, "d_v": d_v}
    for name, fields in INSTANTIATIONS.items()
    for d, d_v in NARROWER.get(fields["d"], ())
}
INSTANTIATIONS |= {
    f"{name}dropout": fields | {"dropout_p": 0.2}
    for name, fields in INSTANTIATIONS.items()
    if name.endswith(("-bfloat16-", "-float16-cab"))
}


@pytest.mark.parametrize("name", sample(INSTANTIATIONS, 2 * len(sm90.HEAD_CLASSES)))
def test_each_instantiation(name, monkeypatch, native):
    """Over several KV blocks and work tiles, with a window, and values whose mean is not 0."""
    band = {"window": (400, 0), "sink_tokens": 5}
    case = packed([700, 1, 0, 129, 257], [900, 64, 9, 129, 200], mask=band, stale=True, spare=5)
    inputs = Inputs(dataclasses.replace(case, **INSTANTIATIONS[name]), "cuda")
    inputs.v += 1
    each_way(inputs, native, monkeypatch)


CASES = {
    "dense": Case(b=3, s_q=1100, h=6, hg=6, d=128, mask=CAUSAL),
    "three_heads_in_a_group": Case(s_q=1100, h=6, hg=2, mask=CAUSAL),
    "split_rows": Case(b=1, s_q=2100, s_kv=77, h=2, hg=1),
    "split_rows_packed": packed([1500, 900], [77, 200], h=2, hg=1, spare=9, d=128),
    "split_rows_wide": Case(b=1, s_q=1300, h=2, hg=1, d=320, mask=CAUSAL),
    "split_rows_by_heads": packed([700, 9, 260], h=7, hg=1, mask=CAUSAL, spare=3, dlse=True),
    "split_rows_of_sinks": Case(s_q=1300, h=3, hg=1, mask={"window": (70, 0), "sink_tokens": 4}),
    "many_sequences": packed([i * 7 % 23 for i in range(700)], mask=CAUSAL, spare=40),
    "many_sequences_128": packed([i * 7 % 90 for i in range(200)], mask=CAUSAL, d=128),
    "gaps": dataclasses.replace(packed([99, 199]), spans_q=[(4, 60), (90, 100)]),
    "left_padded": Case(spans_q=[(30, 98), (0, 128)], mask=CAUSAL, layout="sbhd_sbhd_sbhd"),
    "no_keys": padded([4, 4], [0, 8], sink_logits=True, dlse=True),
    "fused": Case(hg=4, layout="bs3hd", mask=CAUSAL),
    "fused_packed": packed([70, 130], layout="thd_th2d"),
    "negative_logits": Case(s_q=77, logit=-120),
    "negative_scale": Case(scale=-0.125),
    "tiny_scale": Case(s_q=77, scale=1e-38, mask=CAUSAL),
    "odd_strides": Case(spare_columns=1),
    "hidden_keys": Case(bias="b", hidden_rows=True, bias_grad=False),
    "blind_rows": Case(s_q=300, s_kv=72, mask=CAUSAL),
    "one_token": Case(s_q=1, s_kv=1),
    "learned_key_bias": Case(s_q=150, bias="h", mask={"window": (33, 0)}),
    "key_bias_in_fp32": Case(bias="b", hidden_rows=True, bias_grad=False, bias_dtype=torch.float32),
    "max_scores": padded([150, 9], [70, 150], s_q=150, mask=CAUSAL, max_scores=True),
    "negative_max_scores": Case(s_q=77, logit=-120, max_scores=True, sink_logits=True),
    "dropout": Case(s_q=200, dropout_p=0.3, dlse=True, sink_logits=True),
    "dropout_in_a_window": packed(
        [150, 1, 65], [333, 64, 65], mask={"window": (41, 0)}, stale=True, dropout_p=0.1, d=128
    ),
    "dropout_with_hidden_keys": Case(bias="b", hidden_rows=True, bias_grad=False, dropout_p=0.1),
} | {f"{d}/{d_v}": Case(s_q=200, d=d, d_v=d_v, mask=CAUSAL) for d, d_v in (
    (8, 8), (35, 60), (80, 80), (64, 128), (160, 96), (160, 160), (192, 192), (72, 200), (264, 40)
)}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_case(name, way, native):
    run(CASES[name], native)


@pytest.mark.parametrize("d", [64, 256, 512])
def test_dropout_draws_what_the_reference_does(d, lenient, native):
    inputs = Inputs(packed([150, 3, 70], [90, 200, 70], d=d, dropout_p=0.4), "cuda")
    inputs.case = dataclasses.replace(inputs.case, engine=native)
    got = inputs.run()
    inputs.case = dataclasses.replace(inputs.case, engine="reference")  # which gives the mask
    inputs.compare(got)


@pytest.mark.parametrize(
    "fields",
    [{"d": 192, "d_v": 128, "dropout_p": 0.5}, {"dropout_p": 0.5}, {"d": 128, "softcap": 9.0}],
    ids=["dropout_192", "dropout_64", "softcap_128"],
)
def test_no_stage_is_reloaded_while_it_is_read(fields, native):
    """Such a race is rare. With values whose mean is 2, another block's delta spoils dk."""
    case = Case(b=1, h=2, hg=1, s_q=2767, deterministic=True, engine=native, **fields)
    inputs = Inputs(case, "cuda")
    inputs.v = inputs.v + 2
    first = inputs.run()
    inputs.check_repeats(first, 200)
    inputs.compare(first)


UNEVEN = [900, 1, 0, 130, 1300, 257, 40], [1100, 300, 200, 0, 1300, 129, 700]
ORDERS = {
    "alike": Case(b=3, s_q=700, s_kv=1100),
    "no_groups": Case(s_q=1100, hg=4, mask=CAUSAL),
    "few_tiles": Case(b=3, s_q=1500, h=6, mask=CAUSAL),
    "two_waves": Case(b=1, s_q=3100, h=6, hg=3, mask=CAUSAL),
    "two_waves_more_keys": Case(b=1, s_q=2000, s_kv=3100, h=6, hg=3, mask=CAUSAL),
    "left_edge": Case(s_q=1500, mask={"window": (300, None)}),
    "window": Case(s_q=1500, h=6, mask={"window": (600, 100)}),
    "window_and_sinks": Case(s_q=1500, mask={"window": (600, 0), "sink_tokens": 5}),
    "packed": packed(*UNEVEN, mask=CAUSAL, spare=5),
    "packed_many_items": packed(*UNEVEN, h=16, hg=8, mask=CAUSAL, dlse=True),
    "padded": padded(*UNEVEN, s_q=1300, mask=CAUSAL),
    # Its work tiles end at once, long before its rows are preprocessed.
    "no_keys": packed([9000, 700], [0, 700], h=8, hg=8),
}


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("name", ORDERS)
def test_the_fused_backward_in_each_order(name, d, monkeypatch, native):
    """On so few CTAs that each takes several work tiles, and preprocesses for the others."""
    monkeypatch.setattr(heuristics, "prefers_fused", lambda *_: True)
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    for sms in (26, 1):
        run(dataclasses.replace(ORDERS[name], d=d, sm_margin=multiprocessors - sms), native)


@pytest.mark.parametrize("name", [name for name, x in ORDERS.items() if "window" not in x.mask])
def test_the_fused_backward_can_repeat_its_bits(name, monkeypatch, hopper):
    monkeypatch.setattr(heuristics, "prefers_fused", lambda *_: True)
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    inputs = Inputs(dataclasses.replace(ORDERS[name], deterministic=True, engine="sm90"), "cuda")
    for sms in (multiprocessors, 5):
        inputs.case = dataclasses.replace(inputs.case, sm_margin=multiprocessors - sms)
        inputs.compare(first := inputs.run())
        inputs.check_repeats(first, 10)
    assert all("one pass" in r.kernel for r in ca.cached_plans() if r.direction == "backward")


def test_split_tiles_repeat_their_bits_among_many_sequences(way, native):
    """The sequences' order decides the splits, and several warps sort these."""
    lengths = [600 + i * 37 % 90 if i % 9 == 0 else 5 for i in range(300)]
    inputs = Inputs(
        packed(lengths, h=5, hg=1, mask=CAUSAL, deterministic=True, engine=native), "cuda"
    )
    inputs.compare(first := inputs.run())
    inputs.check_repeats(first, 50)


@pytest.mark.parametrize("slots", [1, 7, 40])
def test_the_splits_keep_to_their_slots(slots, way, monkeypatch, native):
    monkeypatch.setattr(KvTiles, "measured_splits", lambda *_: Splits(slots, of_heads=0))
    run(CASES["split_rows_by_heads"], native)


EVENLY_SPLIT = {  # with the whole tiles, and the splits over heads and over queries
    "both_ways": (Case(b=1, s_q=700, h=5, hg=1, mask=CAUSAL), (0, 2, 3)),
    "last_wave": (Case(s_q=400, s_kv=200, h=4, hg=2, d=128), (3, 1, 2)),
    "unseen_tiles": (Case(b=1, s_q=300, s_kv=900, h=3, hg=1, mask={"window": (200, 0)}), (1, 3, 9)),
    "hidden_keys": (Case(s_q=300, bias="b", hidden_rows=True, bias_grad=False), (0, 2, 2)),
}


def evenly_split(name, monkeypatch):
    case, (whole, of_heads, of_queries) = EVENLY_SPLIT[name]

    def given(tiles, *_):
        return Splits((tiles.total - whole) * of_heads * of_queries, whole, of_heads, of_queries)

    monkeypatch.setattr(KvTiles, "even_splits", given)
    return case


@pytest.mark.parametrize("name", EVENLY_SPLIT)
def test_even_splits(name, way, monkeypatch, native):
    run(evenly_split(name, monkeypatch), native)


@pytest.mark.parametrize("group", [3, 4])
def test_many_work_tiles_at_head_size_512(group, hopper):
    """A cluster's two CTAs take two heads of an even group."""
    run(packed([1500, 1, 0, 64, 129, 700] * 4, h=2 * group, d=512, mask=CAUSAL, spare=5), "sm90")


@pytest.mark.parametrize("band", [{}, {"window": (200, 0), "sink_tokens": 5}], ids=["full", "band"])
@pytest.mark.parametrize("d", [64, 128, 256])
def test_the_tiles_of_a_key_padding_mask_are_skipped(d, band, way, native):
    """A key that a bias hides must be finite, so NaN in one shows whether its tile was read."""
    shown = [(0, 640), (0, 130), (300, 640), (257, 383), (0, 0)]
    case = Case(b=5, s_q=640, d=d, mask=band, bias="b", bias_grad=False, engine=native)
    inputs = Inputs(case, "cuda")
    inputs.bias[1:3] = 0
    for row, (first, past) in zip(inputs.bias, shown, strict=True):
        row[..., :first] = row[..., past:] = -math.inf
    clean = inputs.k.clone(), inputs.v.clone()
    for x in (inputs.k, inputs.v):
        x[1, 256:] = x[3, 128:256] = x[3, 384:] = x[4] = math.nan
    got = inputs.run()
    inputs.k, inputs.v = clean
    inputs.compare(got)


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("hiding", [-1e9, -3e20, torch.finfo(torch.bfloat16).min])
def test_rows_that_see_only_a_finite_padding_bias_spoil_no_other(hiding, d, way, native):
    case = Case(s_q=200, d=d, mask=CAUSAL, bias="b", bias_grad=False, engine=native)
    inputs = Inputs(case, "cuda")
    inputs.bias[..., :70], inputs.dout[:, :70] = hiding, 0
    got = inputs.run()
    inputs.bias[..., :70] = -math.inf
    inputs.compare({name: got[name] for name in ("dq", "dk", "dv")})


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("step", [0.05, 0.2, 3.0])
def test_scores_that_keep_rising(step, d, native):
    """Keys are met from the last to the first, so the softmax's reference point falls behind."""
    inputs = Inputs(Case(b=1, s_q=1100, d=d, dtype=torch.float16, engine=native), "cuda")
    inputs.q[..., 0] = math.sqrt(d)
    inputs.k[..., 0] = -step * torch.arange(1100, device="cuda")[:, None]
    got = inputs.run()
    inputs.compare({name: got[name] for name in ("out", "lse", "dv")})


@pytest.mark.parametrize("d", [64, 128])
def test_nan_in_any_key_shows(d, native):
    q, k, v = small("cuda", b=16, s=1100, d=d)
    k[torch.arange(16), 512 + torch.arange(16)] = math.nan
    assert ca.attention(q, k, v, engine=native).isnan().all()


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_a_neighbours_nan_reaches_nothing(name, way, native):
    inputs = Inputs(packed([70, 2, 150], engine=native), "cuda")
    clean = inputs.run()
    getattr(inputs, name)[70:72] = math.nan
    got, others = inputs.run(), torch.arange(222, device="cuda") // 2 != 35
    for result in ("out", "dq", "dk", "dv"):
        torch.testing.assert_close(got[result][others], clean[result][others])
    assert got["dq"][70:72].isnan().all()


@pytest.mark.parametrize("d", [64, 128, 256])
def test_garbage_lengths_are_clamped(d, way, lenient, native):
    """docs/development.md has the command that runs this under compute-sanitizer."""
    tensors = small("cuda", b=5, s=150, d=d, grad=True)
    flat = [x.flatten(0, 1) for x in tensors]

    def garbage(count, most):
        values = torch.randint(-50, most, (count,), device="cuda")
        return values.where(torch.rand(count, device="cuda") < 0.8, values << 40)

    for _ in range(3):
        columns = ("starts_q", "starts_kv", "kv_batch_index")
        by_entry = ca.Padded(
            garbage(5, 200), garbage(5, 200), **{n: garbage(5, 90) for n in columns}
        )
        end_to_end = ca.Packed(garbage(9, 800), garbage(9, 800), used_kv=garbage(8, 300))
        for given, seqs in ((tensors, by_entry), (flat, end_to_end)):
            results = []
            for engine in (native, "reference"):
                with poison(), reported("expected", "cuda"):
                    out = ca.attention(*given, causal=True, seqs=seqs, engine=engine)
                    results.append((out, *torch.autograd.grad(out, given, out.detach())))
            for got, wanted in zip(*results, strict=True):
                assert (got - wanted).norm() <= 0.02 * wanted.norm() + 0.01


@pytest.mark.parametrize("d", [64, 128, 256])
def test_a_thousand_runs_give_the_same_bits(d, native):
    tensors = [x[0] for x in small("cuda", b=1, s=3000, d=d, grad=True)]
    seqs = ca.Packed.from_lengths([1700, 3, 297, 1000], device="cuda")

    def results():
        out = ca.attention(*tensors, causal=True, seqs=seqs, deterministic=True, engine=native)
        return torch.cat([out.detach(), *torch.autograd.grad(out, tensors, out.detach())], 1)

    first = results()
    assert not sum((results() != first).any() for _ in range(1000))


def test_streams_threads_and_graphs_at_once(native):
    """On `sm90`, each has more work tiles than CTAs, and so draws tickets."""
    q, k, v = (x[0] for x in small("cuda", b=1, s=9000, h=8))
    seqs = ca.Packed.from_lengths([5000, 300, 3700], device="cuda")
    margin = 100 * (native == "sm90")

    def attend():
        return ca.attention(q, k, v, causal=True, seqs=seqs, engine=native, sm_margin=margin)

    wanted, graphs = attend(), []
    for _ in range(2):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, attend()))
    torch.cuda.synchronize()

    def repeat(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            right = []
            for _ in range(20):
                if number < 2:
                    graphs[number][1].zero_()
                    graphs[number][0].replay()
                right.append(((graphs[number][1] if number < 2 else attend()) == wanted).all())
            return bool(torch.stack(right).all())

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(repeat, range(4)))


def test_the_fused_backward_needs_no_other_cta_to_start(monkeypatch, native):
    """Backwards on four streams take the SMs from one another."""
    monkeypatch.setattr(heuristics, "prefers_fused", lambda *_: True)
    q, k, v = small("cuda", b=4, s=2048, h=16, hg=8)
    plan = ca.plan_for(q, k, v, causal=True, engine=native)
    out, lse = plan.forward(q, k, v)
    wanted, found = plan.backward(q, q, k, v, out, lse)[0], []
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in range(4)]
    for stream in streams * 10:
        with torch.cuda.stream(stream):
            found.append(plan.backward(q, q, k, v, out, lse)[0])
    torch.cuda.synchronize()
    for dq in found:
        torch.testing.assert_close(dq, wanted, atol=1e-3, rtol=2**-7)


def test_no_new_shape_builds_or_waits(native):
    def step(length, b):
        tensors = [x[0] for x in small("cuda", b=1, s=length, grad=True)]
        seqs = ca.Packed(torch.arange(b + 1, device="cuda") * (length // b))
        for deterministic in (False, True):
            out = ca.attention(*tensors, seqs=seqs, deterministic=deterministic, engine=native)
            out.sum().backward()

    step(100, 1)
    builds = ca.cache_info().builds
    torch.cuda.set_sync_debug_mode("error")
    try:
        for length in range(200, 9000, 200):
            step(length, 1 + length % 7)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ca.cache_info().builds == builds and ca.cache_info().size < 20


@contextlib.contextmanager
def between_unmapped_pages(size=2**21):
    """bf16 memory whose neighbours on both sides fault when they are touched."""
    kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location = kind.location
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    at = int(checked(driver.cuMemAddressReserve(3 * size, 0, 0, 0))) + size
    handle = checked(driver.cuMemCreate(size, kind, 0))
    checked(driver.cuMemMap(at, size, 0, handle, 0))
    checked(driver.cuMemSetAccess(at, size, [access], 1))
    array = {"shape": (size // 2,), "typestr": "<i2", "data": (at, False), "version": 3}
    memory = types.SimpleNamespace(__cuda_array_interface__=array)
    yield torch.as_tensor(memory, device="cuda").view(torch.bfloat16)
    torch.cuda.synchronize()
    checked(driver.cuMemUnmap(at, size))
    checked(driver.cuMemRelease(handle))


@pytest.mark.parametrize("at_start", [True, False])
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_nothing_beside_a_tensor_is_touched(name, at_start, way, native):
    inputs = Inputs(packed([4, 150, 3], [7, 0, 140], d=40, mask=CAUSAL, engine=native), "cuda")
    x = getattr(inputs, name)
    with between_unmapped_pages() as memory:
        edge = memory[: x.numel()] if at_start else memory[-x.numel() :]
        setattr(inputs, name, edge.view_as(x).copy_(x))
        inputs.compare(inputs.run())


def test_it_is_the_default_and_can_be_tuned(hopper, all_engines, monkeypatch):
    monkeypatch.setenv("CUDNN_ATTN_ENGINES", "sm90")
    inputs = Inputs(Case(s_q=512, mask=CAUSAL), "cuda")
    answer = ca.tune(ca.describe(**inputs.leaves(), causal=True))
    timed = " ".join(x.kernel for x in answer.backward.timings if x.microseconds)
    assert "one pass" in timed and "two kernels" in timed
    monkeypatch.delenv("CUDNN_ATTN_ENGINES")
    check(Case(s_q=300, mask=CAUSAL), "cuda", "sm90")


def test_a_margin_that_leaves_nothing(native):
    with pytest.raises(ca.InvalidInputError, match="sm_margin"):
        ca.attention(*small("cuda"), sm_margin=500, engine=native)


def test_the_first_call_may_be_captured(native):
    counters_of.cache_clear()
    q, k, v = small("cuda", s=200, d=192, dtype=torch.float16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ca.attention(q, k, v, scale=0.1, engine=native)
    graph.replay()
    check_forward(out, q, k, v, scale=0.1)
