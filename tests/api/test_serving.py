"""Paged caches, and decode steps over every kind of cache."""

import dataclasses
import math
import random

import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import (
    CAUSAL,
    Case,
    Inputs,
    check,
    check_forward,
    packed,
    padded,
    poison,
    reported,
    sample,
    small,
)
from tests.support.graphs import compiled
from tests.support.stubs import stubbed_launches

SINKS = {"window": (300, 0), "sink_tokens": 4}
LENS = [2500, 1, 333, 0, 17]


def decode(s_q=1, lens=LENS, **fields):
    return padded(None, lens, s_q=s_q, s_kv=2560, **{"mask": CAUSAL} | fields)


def mixed(**fields):
    return packed([1, 130, 4, 0, 5], [700, 333, 290, 50, 3], spare=3, **{"mask": CAUSAL} | fields)


CASES = {
    "decode": decode(page_size=16),
    "speculative_sinks": decode(4, page_size=16, mask=SINKS, softcap=1.7, sink_logits=True),
    "mixed_sinks": mixed(page_size=16, mask=SINKS | {"window": (40, 0)}, softcap=1.7),
    "pages_of_1": mixed(page_size=1),
    "pages_of_256": mixed(page_size=256),
    "tree": padded(
        None, [90, 40], s_q=8, s_kv=96, page_size=16, pattern="bits", pattern_axes="b", mask=CAUSAL
    ),
    "packed_cache": packed([1, 1, 1, 0], [2500, 0, 333, 9], spare=2, maxima=True, mask=CAUSAL),
    "one_long_sequence": decode(lens=[2560], page_size=4),
    "drafts_in_shares": decode(37, page_size=16, h=8, mask=SINKS),
    "packed_shares": packed([20, 1, 64], [2500, 9, 40], maxima=True, inference=True, mask=CAUSAL),
    "head_major_drafts": Case(
        s_q=9, s_kv=2100, layout="bhsd_bhsd_bhsd", inference=True, mask=CAUSAL
    ),
    # Only `make test-all` runs those below.
    "many_sequences": decode(lens=[i % 7 * 40 for i in range(300)], page_size=8, h=2, hg=1, d=16),
    "like_lengths": decode(lens=[2500, 2400, 2560], page_size=2),
    "unmasked_prefill": decode(70, page_size=16, mask={}),
    "pages_of_2": mixed(page_size=2),
    "pages_of_4": mixed(page_size=4, d=128, dtype=torch.float16),
    "large_pages": decode(2, page_size=1024, mask={"window": (1500, 0)}),
    "bhsd": decode(3, page_size=16, layout="bhsd_bhsd_bhsd", mask={"window": (2, 1)}),
    "bhsd_prefill": decode(70, page_size=16, layout="bhsd_bhsd_bhsd"),
    "sbhd_prefill": decode(70, page_size=512, layout="sbhd_sbhd_sbhd"),
    "exact_plan": mixed(page_size=16, deterministic=True, maxima=True),
    "alibi": decode(page_size=16, alibi="usual"),
    "alibi_mixed": mixed(page_size=16, alibi="bh"),
    "mask": decode(20, lens=[2560, 99], page_size=16, pattern="one_range"),
    "offset": decode(20, page_size=16, mask={"window": (5, 3), "align": 20}),
    "bias": decode(20, lens=[2560, 99], page_size=16, bias="bq"),
    "head_sizes": decode(2, page_size=16, d=192, d_v=136, h=8, hg=1, scale=-0.1),
    "odd_head_size": mixed(page_size=16, d=36),
    "negative_logits": decode(2, page_size=16, logit=-120),
    "left_padded_cache": Case(
        s_q=5,
        s_kv=900,
        spans_q=[(1, 3), (0, 5)],
        spans_kv=[(77, 800), (3, 9)],
        kv_batch_index=[2, 0],
        mask=SINKS,
    ),
    "dense_speculative": Case(s_q=4, s_kv=1100, mask=CAUSAL),
    "fp8_decode": decode(
        page_size=16, d=128, fp8_cache=True, mask={"window": (300, 0)}, sink_logits=True
    ),
    "fp8_small_pages": decode(page_size=4, fp8_cache=True),
    "fp8_cache_sbhd": decode(
        s_q=2, page_size=16, fp8_cache=True, layout="sbhd_sbhd_sbhd", deterministic=True
    ),
    "fp8_dense_cache": decode(fp8_cache=True),
}


@pytest.mark.parametrize("name", sample(CASES, 11))
def test_case(name, device):
    check(CASES[name], device)


@pytest.mark.parametrize("fields", [{}, {"fp8_cache": True, "token_scales": True}, {"tree": 3}])
@pytest.mark.parametrize("engine", [None, "reference"])
def test_pages_of_any_size(fields, engine, device, all_engines, lenient):
    check(decode(3, lens=[700, 99], page_size=12, engine=engine, **fields), device, "sm90")


@pytest.mark.parametrize("mode", ["inference", "training", "autocast", "compiled"])
def test_q_rope_is_the_rest_of_q(mode, device, fresh_compiler):
    q, k, v = small(device, dtype=torch.float32 if mode == "autocast" else torch.bfloat16)
    parts = [x.clone().requires_grad_(mode == "training") for x in q.split([48, 16], -1)]
    attend = compiled(ca.attention, device) if mode == "compiled" else ca.attention
    with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
        out, whole = (
            attend(parts[0], k, v, q_rope=parts[1]),
            ca.attention(torch.cat(parts, -1), k, v),
        )
        assert torch.equal(out, whole) and ca.cache_info().size <= 1 + (mode == "compiled")
        assert ca.describe(parts[0], k, v, q_rope=parts[1]) == ca.describe(
            torch.cat(parts, -1), k, v
        )
    if mode == "training":
        got, wanted = (torch.autograd.grad(x, parts, out.detach()) for x in (out, whole))
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.driver), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_one_key_head_of_an_fp8_pool_may_have_any_stride(layout, device, flexible_only):
    case = decode(2, page_size=16, fp8_cache=True, hg=1, layout="_".join([layout] * 3))
    inputs = Inputs(case, device)
    given = inputs.for_inference() | {"engine": "cudnn"}
    for name, stride in (("k", 16), ("v", 2**20)):
        strides = [
            stride if axis == "h" else n
            for axis, n in zip(layout, given[name].stride(), strict=True)
        ]
        given[name] = given[name].as_strided(given[name].shape, strides)
    if device == "cuda":
        return inputs.compare({"out": ca.attention(**given)})
    with stubbed_launches() as launched:
        ca.attention(**given)
    assert "graph" in launched and ca.cached_plans()[0].kernel.startswith("sdpa_fwd")


@pytest.mark.parametrize("target", ["a100", "h100"])
@pytest.mark.parametrize("s_q", [5, 9, 64])
def test_many_queries_over_a_long_cache_are_split(s_q, target):
    desc = ca.FADescriptor(b=1, h=64, hg=4, s_q=s_q, s_kv=16384, d=128, is_training=False)
    assert any("split-KV" in text for text in ca.explain(desc, target=target).forward.workarounds)


@pytest.mark.parametrize("seed", sample(range(24), 4))
def test_random_step(seed, device):
    draw = random.Random(seed)
    most, b = draw.choice([1, 2, 4, 8, 40]), draw.randint(1, 6)
    lens_q = [most, *(draw.randint(0, most) for _ in range(b - 1))]
    lens_kv = [1500, *(draw.choice([0, 1, 5, draw.randint(0, 1500)]) for _ in range(b - 1))]
    mask = {
        "causal": draw.random() < 0.7,
        "window": draw.choice([None, (0, 0), (2, 1), (37, None), (700, 3)]),
        "sink_tokens": draw.choice([0, 0, 3, 50]),
        "align": draw.choice(["bottom_right"] * 3 + ["top_left", 600, -2]),
    }
    size = draw.choice([None, 1, 16, 16, 64])
    check(packed(lens_q, lens_kv, page_size=size, maxima=True, mask=mask), device)


def test_a_packed_cache_with_no_maxima_in_inference(device):
    inputs = Inputs(mixed(), device)
    with poison():
        inputs.compare({"out": ca.attention(**inputs.for_inference())})


def test_shared_prefix_pages_and_a_pool_by_head(device):
    q, k, v = small(device, b=3, s=20, s_kv=16)
    k, v = (x[:2].transpose(1, 2).contiguous() for x in (k, v))  # two pages, for three sequences
    table, lens = torch.tensor([[1, 0], [1, 1], [1, 0]], device=device), [32, 21, 25]
    bounds = torch.tensor([0, 20, 40, 60], device=device)
    seqs = ca.Paged(table, torch.tensor(lens, device=device), cu_seqlens_q=bounds)
    out = ca.attention(q.flatten(0, 1), k, v, seqs=seqs, causal=True, layout="bhsd").view(q.shape)
    for i, length in enumerate(lens):
        own = (x.transpose(1, 2)[table[i]].flatten(0, 1)[None, :length] for x in (k, v))
        check_forward(out[i : i + 1], q[i : i + 1], *own, causal=True)


@pytest.mark.parametrize("case", [decode(3, lens=[99, 5], page_size=16), mixed(page_size=16)])
def test_gradients_reach_the_pool(case, device):
    inputs = Inputs(case, device)
    given = inputs.for_inference()
    out = ca.attention(**given | {name: given[name].requires_grad_() for name in "qkv"})
    dq, dk, _ = torch.autograd.grad(out, [given[name] for name in "qkv"], inputs.dout)
    inputs.compare({"out": out, "dq": dq})
    assert not dk[given["k"].isnan()].any() and dk.any()


@pytest.mark.gpu
@pytest.mark.parametrize("s_q", [1, 70])
def test_bad_pages_and_lengths_stay_in_bounds(s_q):
    q, k, v = small("cuda", b=2, s=s_q, s_kv=16)
    table = torch.tensor([[0, 2**31 - 1], [-7, 1]], dtype=torch.int32, device="cuda")
    seqs = ca.Paged(table, torch.tensor([10**9, 20], device="cuda"))
    with reported("^(lens_kv|page_table)", "cuda"):
        out = ca.attention(q, k, v, seqs=seqs)
    for i, length in enumerate([32, 20]):
        check_forward(
            out[i : i + 1], q[i : i + 1], *(x.flatten(0, 1)[None, :length] for x in (k, v))
        )


def overwrite(old, new):
    for name in "qkv":
        old[name].copy_(new[name])
    for name in ("page_table", "lens_kv", "cu_seqlens_q"):
        if getattr(old["seqs"], name) is not None:
            getattr(old["seqs"], name).copy_(getattr(new["seqs"], name))


STEPS = {
    "decode": (decode(page_size=16), decode(lens=[9, 2560, 0, 1000, 16], page_size=16)),
    "mixed": (
        mixed(page_size=16),
        packed([70, 1, 1, 68, 0], [99, 700, 1, 68, 5], spare=3, page_size=16, mask=CAUSAL),
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_captured_step_follows_lengths_and_tables(name, each_gpu_engine):
    first, second = (Inputs(case, "cuda") for case in STEPS[name])
    given = first.for_inference()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = ca.attention(**given, return_lse=True)
    overwrite(given, second.for_inference())
    graph.replay()
    second.compare({"out": out, "lse": lse})


@pytest.mark.parametrize("name", STEPS)
def test_compiled(name, each_engine, fresh_compiler):
    inputs = Inputs(STEPS[name][0], each_engine.device)
    step = compiled(ca.attention, each_engine.device, dynamic=True)
    inputs.compare({"out": step(**inputs.for_inference())})


def test_new_batches_share_one_plan(device):
    for lens_q in ([20, 1], [1, 1, 99], [64] * 5):
        inputs = Inputs(packed(lens_q, [300] * len(lens_q), page_size=16, mask=CAUSAL), device)
        given = inputs.for_inference()
        for name in "kv":
            given[name] = torch.nn.functional.pad(
                given[name], (0, 0) * 3 + (0, 99 - len(given[name])), value=math.nan
            )
        inputs.compare({"out": ca.attention(**given)})
    assert ca.cache_info().size == 1


def test_a_plan_from_a_written_descriptor(device):
    inputs = Inputs(decode(page_size=16), device)
    k, v, seqs = inputs.pool()
    sizes = {"b": 5, "h": 4, "hg": 2, "s_q": 1, "s_kv": 2560, "d": 64, "b_kv": len(k)}
    desc = ca.FADescriptor(**sizes, page_size=16, is_training=False)
    plan = ca.plan_manager().get(desc, device)
    inputs.compare({"out": plan.forward(inputs.q, k, v, seqs=seqs)[0]})
    assert "k_pages" in ca.build_graph(desc, target="h100").tensors
    with pytest.raises(ca.InvalidInputError, match=r"seqs.*a Paged"):
        plan.forward(inputs.q, k, v, seqs=inputs.seqs)
    with pytest.raises(ca.InvalidInputError, match=r"page_table.*160 entries"):
        plan.forward(inputs.q, k, v, seqs=ca.Paged(seqs.page_table.repeat(1, 2), seqs.lens_kv))
    for name, value in (
        ("is_training", True),
        ("s_kv", 2561),
        ("page_size", 7),
        ("dropout_probability", 0.1),
    ):
        with pytest.raises(ca.InvalidInputError, match=name):
            dataclasses.replace(desc, **{name: value})


@pytest.mark.gpu
@pytest.mark.thorough
@pytest.mark.parametrize("s_q", [1, 70])
def test_pages_past_2_to_the_31_elements(s_q, much_memory):
    q, k, v = small("cuda", b=1, s=s_q, s_kv=320)
    pool = q.new_empty(2**20 + 20, 2, 16, 2, 64)
    pool[-20:, 0], pool[-20:, 1] = k.view(20, 16, 2, 64), v.view(20, 16, 2, 64)
    seqs = ca.Paged(
        torch.arange(2**20, 2**20 + 20, device="cuda")[None], torch.tensor([315], device="cuda")
    )
    check_forward(ca.attention(q, *pool.unbind(1), seqs=seqs), q, k[:, :315], v[:, :315])


TABLE, TWO = torch.zeros(2, 3, dtype=torch.int32), torch.ones(2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("page_table.*shape", lambda q, k: ca.Paged(TWO, TWO)),
        ("page_table.*int32", lambda q, k: ca.Paged(TABLE.float(), TWO)),
        ("lens_kv.*2 sequences", lambda q, k: ca.Paged(TABLE, TWO[:1])),
        ("cu_seqlens_q.*2 sequences", lambda q, k: ca.Paged(TABLE, TWO, cu_seqlens_q=TWO)),
        ("max_len_q", lambda q, k: ca.Paged(TABLE, TWO, max_len_q=1)),
        (
            "k.*pages of 0",
            lambda q, k: ca.attention(q, k[:, :0], k[:, :0], seqs=ca.Paged(TABLE, TWO)),
        ),
        ("q_rope.*shape", lambda q, k: ca.attention(q[..., :48], k, k, q_rope=q[:1, ..., 48:])),
        ("q_rope.*dtype", lambda q, k: ca.attention(q[..., :48], k, k, q_rope=q[..., 48:].half())),
        ("k.*with q_rope", lambda q, k: ca.attention(q, k, k, q_rope=q)),
        ("k.*0 pages", lambda q, k: ca.attention(q, k[:0], k[:0], seqs=ca.Paged(TABLE, TWO))),
        ("k.*4 axes", lambda q, k: ca.attention(q, k[0], k[0], seqs=ca.Paged(TABLE, TWO))),
        (
            "page_table.*1 entries",
            lambda q, k: ca.attention(q[:1], k, k, seqs=ca.Paged(TABLE, TWO)),
        ),
        (
            "bias.*s_kv = 192",
            lambda q, k: ca.attention(
                q, k, k, seqs=ca.Paged(TABLE, TWO), bias=torch.zeros(1, 1, 64, 64)
            ),
        ),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises(ca.InvalidInputError, match=message):
        call(*small("cpu")[:2])
