"""Sinks, softcap, ALiBi and masks on the cudnn engine, against the dense formula."""

import dataclasses
import math
import random

import pytest
import torch
from cuda.bindings import driver

import cudnn_attn as ca
from cudnn_attn.engines.cudnn.remedies import heads
from cudnn_attn.engines.rewrites import sm_margin
from tests.api.test_attention import random_case
from tests.support.cases import CAUSAL, Case, Inputs, check, packed, padded, poison, sample, small

SINKS = {"window": (40, 0), "sink_tokens": 4}
CROSS = [100, 31, 0, 7], [60, 170, 5, 0]
CASES = {
    "softcap_unmasked": Case(s_q=100, s_kv=170, softcap=1.7, dtype=torch.float16),
    "softcap_packed_window": packed([70, 200], softcap=1.7, mask={"window": (40, 0)}),
    "softcap_packed_cross": packed(*CROSS, softcap=1.7, mask={"window": (40, 9)}),
    "softcap_decode": padded(None, [32, 128], s_q=1, s_kv=128, softcap=1.7, mask=CAUSAL),
    "softcap_saturated": Case(s_q=100, softcap=50.0, logit=-120),
    "alibi_both_sides": Case(s_q=100, s_kv=170, alibi="bh"),
    "sink_logits_dense": Case(s_q=170, s_kv=100, d=36, sink_logits=True, dlse=True, mask=CAUSAL),
    "sink_logits_decode": Case(s_q=1, s_kv=50, sink_logits=True, layout="bhsd_bhsd_bhsd"),
    "sink_tokens_packed_cross": packed(*CROSS, mask=SINKS),
    "sink_tokens_dropout": Case(dropout_p=0.25, mask=SINKS),
    "one_range_packed": packed([70, 130], pattern="one_range", pattern_axes="bg", mask=CAUSAL),
    "two_gaps_padded": padded([128, 70], [100, 128], pattern="two_gaps", pattern_axes="b"),
    "bool": Case(s_q=100, s_kv=170, pattern="bool", pattern_axes="bg"),
    "tree": padded(None, [90, 40], s_q=8, s_kv=90, pattern="bits", pattern_axes="b", mask=CAUSAL),
}
MORE_CASES = {
    "softcap_offset": Case(b=1, s_q=384, s_kv=640, softcap=1.7, mask=CAUSAL),
    "softcap_bias": Case(softcap=1.7, bias="hq", scale=-0.1),
    "softcap_dropout": Case(softcap=1.7, dropout_p=0.25, mask=CAUSAL),
    "softcap_d_256": Case(d=256, softcap=1.7, dlse=True, mask={"window": (40, 0)}),
    "alibi_offset_window": Case(b=1, s_q=1024, s_kv=1200, alibi="h", mask={"window": (100, 28)}),
    "alibi_negative_offset": Case(alibi="h", mask={"window": (30, 5), "align": -9}),
    "alibi_padded_both_sides": padded([128, 70], [100, 128], alibi="h"),
    "alibi_realigned": packed(
        [900, 5, 1500], [1000, 9, 1400], alibi="h", mask={"window": (64, 64)}
    ),
    "alibi_bias": Case(alibi="bh", bias="q", s_q=197),
    "sink_logits_padded": Case(
        spans_q=[(28, 90), (0, 50)], sink_logits=True, dlse=True, layout="sbhd_sb2hd"
    ),
    "sink_logits_nothing_seen": Case(
        sink_logits=True, dlse=True, mask={"causal": True, "align": -500}
    ),
    "sink_logits_dropout": Case(sink_logits=True, dropout_p=0.25, dtype=torch.float16),
    "one_sink_token": Case(s_q=100, s_kv=170, mask={"window": (9, 3), "sink_tokens": 1}),
    "sink_tokens_decode": Case(s_q=1, s_kv=300, mask=SINKS),
    "sink_tokens_padded_decode": padded(None, [3, 128], s_q=1, s_kv=128, mask=SINKS),
    "sink_tokens_all": padded(
        [128, 70], [100, 128], alibi="h", softcap=1.7, sink_logits=True, mask=SINKS
    ),
    "sink_tokens_bias": packed([70, 130], [99, 60], bias="hq", mask=SINKS),
    "eviction_cross": packed([70, 130], [130, 99], pattern="eviction", mask={"window": (60, 9)}),
    "causal_mask_floating_band": padded(
        [128, 70], [100, 128], pattern="causal_gap", mask={"window": (60, None)}
    ),
    "between_softcap": Case(s_q=100, s_kv=170, pattern="between", pattern_axes="bh", softcap=1.7),
    "causal_gap_alibi": Case(pattern="causal_gap", alibi="h", layout="bhsd_bhsd_bhsd"),
    "one_range_dropout": Case(s_q=100, pattern="one_range", dropout_p=0.25),
    "one_range_bias": Case(pattern="one_range", bias="hq", mask=SINKS),
    "mask_one_query": Case(s_q=1, s_kv=170, pattern="between", pattern_axes="b"),
    "bool_and_bias": packed([70, 130], pattern="bool", pattern_axes="b", bias="hq", softcap=1.7),
}
ALL_CASES = CASES | MORE_CASES


@pytest.mark.parametrize("name", sample(ALL_CASES, len(CASES)))
def test_case(name, device):
    check(ALL_CASES[name], device)


FLEXIBLE = {
    "scores": Case(b=3, s_q=77, s_kv=150, softcap=1.7, alibi="bh", sink_logits=True, mask=CAUSAL),
    "mask": Case(s_q=77, s_kv=150, pattern="between", pattern_axes="b", softcap=1.7),
    "packed_mask": packed([70, 130], pattern="one_range"),
    "sink_tokens": Case(b=3, s_q=77, s_kv=150, mask=SINKS),
    "sink_tokens_decode": Case(s_q=1, s_kv=150, mask=SINKS),
    "alibi_same_lengths": Case(s_q=77, alibi="h"),
}


@pytest.mark.parametrize("name", sample(FLEXIBLE, 2))
def test_on_a_flexible_plan(name, device, flexible_only):
    check(FLEXIBLE[name], device)
    assert all(record.descriptor.flexible for record in ca.cached_plans())


def random_score_case(seed):
    draw, case = random.Random(-seed), random_case(1000 + seed)
    pattern = draw.choice([None] * 4 + ["one_range", "eviction", "causal_gap", "between", "bool"])
    if case.layout[0] == "t" and not all(
        max(n for _, n in s) for s in (case.spans_q, case.spans_kv or case.spans_q)
    ):
        pattern = None
    alibi = draw.choice([None, None, "usual", "bh"])
    return dataclasses.replace(
        case,
        mask=case.mask | {"sink_tokens": draw.choice([0, 1, 20])},
        pattern=pattern,
        pattern_axes=draw.choice(["", "b", "bg"]),
        softcap=1.7 if pattern and not alibi else draw.choice([None, 1.7]),
        alibi=alibi,
        # The tolerance rule needs several values to compare, and each head gives one.
        sink_logits=draw.random() < 0.4 and case.h >= 4,
        logit=None,
    )


@pytest.mark.parametrize("seed", sample(range(30), 2))
def test_random_combination(seed, device):
    check(random_score_case(seed), device)


@pytest.mark.parametrize("pattern", [None, "three_ranges", "two_gaps", "noise"])
def test_gradients_in_full_precision(pattern):
    fields = {"softcap": 1.7, "alibi": "bh", "sink_logits": True, "bias": "hq", "dlse": True}
    case = packed([100, 31], [700, 170], dtype=torch.float64, pattern=pattern, mask=SINKS, **fields)
    check(case, "cpu")


@pytest.mark.gpu
@pytest.mark.thorough
def test_a_few_heads_at_a_time(monkeypatch):
    monkeypatch.setattr(heads, "LIMIT", 50_000)
    check(Case(s_q=130, alibi="bh", pattern="between", pattern_axes="g"), "cuda")
    assert any("few heads" in text for text in ca.cached_plans()[1].workarounds)


def test_sink_logits_alone_need_a_gradient_and_may_be_off(device):
    q, k, v = small(device)
    logits = torch.tensor([0, 2, -math.inf, 500], device=device, dtype=q.dtype, requires_grad=True)
    out, plain = ca.attention(q, k, v, sink_logits=logits), ca.attention(q, k, v)
    assert torch.equal(out[:, :, 2], plain[:, :, 2]) and not out[:, :, 3].any()
    out.square().sum().backward()
    assert (logits.grad[:2] < 0).all() and not logits.grad[2:].any()


def test_sink_logits_with_no_keys_at_all(device):
    q, k, v = small(device, s=3)
    logits = torch.arange(4.0, device=device, requires_grad=True)
    seqs = ca.Padded(torch.tensor([3, 1], device=device))
    out, lse = ca.attention(q, k[:, :0], v[:, :0], seqs=seqs, sink_logits=logits, return_lse=True)
    assert (
        not out.any() and torch.equal(lse[0, :, 2], logits) and (lse[1, :, 1:] == -math.inf).all()
    )
    assert torch.autograd.grad(lse, logits, torch.ones_like(lse))[0].tolist() == [4.0] * 4


def test_one_part_of_a_merge_has_the_sinks(device):
    inputs = Inputs(Case(sink_logits=True), device)
    q, k, v, logits = (leaves := inputs.leaves()).values()
    first = ca.attention(q, k[:, :64], v[:, :64], sink_logits=logits, return_lse=True)
    second = ca.attention(q, k[:, 64:], v[:, 64:], return_lse=True)
    inputs.compare(inputs.differentiate(leaves, *ca.merge(*first, *second)))


@pytest.mark.parametrize(
    "case",
    [
        Case(alibi="usual", sink_logits=True, h=6, mask=CAUSAL),
        Case(pattern="between", softcap=1.7, alibi="bh"),
        Case(pattern="bool", pattern_axes="b", bias="hq"),
    ],
)
def test_a_plan_takes_the_same_inputs(case, device):
    inputs = Inputs(case, device)
    q, k, v = inputs.q, inputs.k, inputs.v
    plan = ca.plan_manager().get(ca.describe(**inputs.leaves(), **inputs.options), device)
    given = {"mask": inputs.mask, "alibi_slopes": inputs.slopes}
    given |= {"bias": inputs.bias, "sink_logits": inputs.sink_logits}
    with poison():
        dbias, dsink = (
            x if x is None else torch.empty_like(x) for x in (inputs.bias, inputs.sink_logits)
        )
        out, lse = plan.forward(q, k, v, **given)
        dq, dk, dv = plan.backward(
            inputs.dout, q, k, v, out, lse, dbias=dbias, dsink=dsink, **given
        )
    got = {
        "out": out,
        "lse": lse,
        "dq": dq,
        "dk": dk,
        "dv": dv,
        "dbias": dbias,
        "dsink_logits": dsink,
    }
    inputs.compare({name: x for name, x in got.items() if x is not None})
    assert torch.equal(plan.forward(q, k, v, **given)[0], out)


@pytest.mark.gpu
def test_a_stored_plan_keeps_its_constants():
    for _ in range(2):
        ca.clear_cache()
        check(Case(softcap=1.3, mask={"window": (17, 0)}), "cuda")
    assert sum("softcap=1.3" in plan.problem for plan in ca.stored_plans()) == 2


@pytest.mark.parametrize("case", [Case(mask=CAUSAL), packed([70, 200, 1, 129], mask=CAUSAL)])
def test_sm_margin_changes_no_result(case, device):
    check(dataclasses.replace(case, sm_margin=8), device)


@pytest.mark.gpu
@pytest.mark.parametrize("free", [1, 8, 60])
def test_sm_margin_confines_the_kernels(free):
    streams = []
    sm_margin.confined(lambda _: streams.append(torch.cuda.current_stream()), 0, free)({})
    context = driver.cuStreamGetGreenCtx(streams[0].cuda_stream)[1]
    part = driver.cuGreenCtxGetDevResource(
        context, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    )
    most = torch.cuda.get_device_properties(0).multi_processor_count - free
    assert most - 8 < part[1].sm.smCount <= most
    with pytest.raises(ca.InvalidInputError, match="sm_margin"):
        ca.attention(*small("cuda"), sm_margin=most + free)
