"""Seeded combinations of options on every engine, with NaN in all that no query sees."""

import dataclasses
import math
import random

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.engines.native import heuristics
from cudnn_attn.engines.torch import blocks
from cudnn_attn.plans import routing
from tests.support import hard_inputs, score_mods
from tests.support.cases import NATIVE, Case, Inputs, check, packed, padded, sample


def draw_band(rng):
    band = rng.choice([{}, {"causal": True}, *[{"window": None}] * 3])
    if "window" in band:
        band["window"] = rng.choice([(7, 0), (40, 0), (130, 9), (None, 20), (33, None)])
        if band["window"][0] and rng.random() < 0.35:
            band["sink_tokens"] = rng.choice([4, 21])
    if band and rng.random() < 0.35:
        band["align"] = rng.choice(["top_left", 30, -11])
    return band


def draw(seed):
    rng = random.Random(seed)

    def sometimes(share, *choices):
        return rng.choice(choices) if rng.random() < share else None

    b, few = rng.randint(1, 3), rng.random() < 0.3
    lens_q = [rng.randint(1, 5) if few else rng.choice([0, 9, 70, 150]) for _ in range(b)]
    lens_kv = [rng.choice([0, 5, 48, 200, 330]) for _ in range(b)]
    lens_q[0], lens_kv[0] = lens_q[0] or 33, max(lens_kv[0], 60)
    d, d_v = rng.choice([(64, 64)] * 4 + [(128, 128), (40, 72)])
    fields = {
        "hg": rng.choice([1, 2, 4]),
        "d": d,
        "d_v": d_v,
        "dtype": rng.choice([torch.bfloat16, torch.float16]),
        "mask": draw_band(rng),
        "stale": True,
        "bias": sometimes(0.25, "bhq", "hq", "b"),
        "softcap": sometimes(0.2, 1.7),
        "alibi": sometimes(0.15, "h", "bh"),
        "sink_logits": rng.random() < 0.2,
        "dlse": rng.random() < 0.15,
        "page_size": sometimes(0.3, 1, 2, 16, 16, 64),
    }
    if not fields["page_size"]:
        fields["dropout_p"] = sometimes(0.1, 0.25) or 0.0
        fields["pattern"] = sometimes(0.1, "one_range")
    s_q, s_kv = max(lens_q), max(lens_kv)
    kind = rng.choice(["packed", "padded", "dense"])
    if fields["page_size"]:
        lens_kv[0] = s_kv = -(-s_kv // 64) * 64 if fields["bias"] else s_kv
        if kind != "packed":
            return padded(None, lens_kv, s_q=s_q, s_kv=s_kv, **fields)
    if kind == "packed":
        same = not fields["page_size"] and rng.random() < 0.4
        return packed(lens_q, None if same else lens_kv, spare=3, maxima=True, **fields)
    fields["layout"] = "_".join([rng.choice(["bshd", "bshd", "bhsd", "sbhd"])] * 3)
    if kind == "dense":
        return Case(b=b, s_q=s_q, s_kv=s_kv, **fields)
    index = sometimes(0.3, [2, 0, 2][:b])
    return padded(lens_q, lens_kv, s_q=s_q, s_kv=s_kv, kv_batch_index=index, **fields)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", sample(range(200), 6))
def test_cudnn(seed, monkeypatch):
    monkeypatch.setattr(routing, "EXACT_SHAPES", 3 * (seed % 3 > 0))
    check(dataclasses.replace(draw(seed), engine="cudnn"), "cuda")


def training_case(seed):
    """With no pages, and with masks, score functions and dropout more often."""
    rng, case = random.Random(-seed), draw(seed)
    fields = {"page_size": None, "dropout_p": 0.25 * (seed % 5 == 1), "max_scores": seed % 9 == 4}
    if case.bias and seed % 3 == 2:
        fields["bias_dtype"] = torch.float32
    if seed % 4 == 3:
        fields["pattern"] = rng.choice(["eviction", "three_ranges", "small_blocks", "dilated"])
        fields["pattern_axes"] = rng.choice(["", "b", "g", "bh"])
    if seed % 10 == 7:
        fields["score_mod"] = rng.choice(list(score_mods.ALL))
    return dataclasses.replace(case, **fields)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", sample(range(200), 9))
def test_native(seed, native, monkeypatch):
    monkeypatch.setattr(routing, "EXACT_SHAPES", 3 * (seed % 3 > 0))
    monkeypatch.setattr(heuristics, "prefers_fused", lambda *_: seed % 2)
    check(dataclasses.replace(training_case(seed), engine=native), "cuda")


def serving_case(seed):
    rng, case = random.Random(-seed), draw(seed)
    fp8 = rng.random() < 0.3 and case.d % 16 == 0
    fields = {"bias": None, "dropout_p": 0.0, "pattern": None, "dlse": False, "inference": True}
    fields |= {"fp8_cache": fp8, "head_scales": fp8 and rng.random() < 0.5}
    return dataclasses.replace(case, tree=rng.choice([0, 0, 0, 4, 70]), **fields)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", sample(range(200), 12))
def test_native_in_inference(seed, native):
    check(dataclasses.replace(serving_case(seed), engine=native), "cuda")


def serving_case_with_terms(seed):
    """With a mask, a bias or a score function. A table has as many keys as the page table."""
    rng, case = random.Random(seed), serving_case(seed)
    fields = {"batch_invariant": seed % 7 == 3, "max_scores": seed % 5 == 2}
    if seed % 3 < 2 and not case.tree:
        names = "eviction", "three_ranges", "small_blocks", "dilated", "one_range", "between"
        fields |= {"pattern": rng.choice(names), "pattern_axes": rng.choice(["", "b", "g", "bh"])}
    if seed % 4 == 1:
        fields |= {"bias": rng.choice(["bhq", "hq", "b"])}
        fields |= {"bias_dtype": rng.choice([None, torch.float32])}
    if seed % 3 == 2:
        fields["score_mod"] = rng.choice(["hiding", "learned_periods", "mixed"])
    longest = Inputs(case, "cpu").longest_kv
    size = case.page_size and math.gcd(case.page_size, longest)
    return dataclasses.replace(case, page_size=size, **fields)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", sample(range(120), 6))
def test_native_in_inference_with_terms(seed, native):
    check(dataclasses.replace(serving_case_with_terms(seed), engine=native), "cuda")


@pytest.mark.parametrize("seed", sample(range(60), 10))
def test_other_engines_in_inference(seed, device):
    check(serving_case(seed), device)


@pytest.mark.parametrize("seed", sample(range(100), 16))
@pytest.mark.parametrize("engine", ["torch", "reference"])
def test_in_pytorch(engine, seed, device, lenient, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(blocks, "_MOST_SCORES", 1)  # so that there are several blocks
    case = dataclasses.replace(draw(seed), engine=engine)
    check(dataclasses.replace(case, dtype=torch.float32) if seed % 3 == 0 else case, device)


def check_hard(kind, case, engine):
    inputs = hard_inputs.KINDS[kind](dataclasses.replace(case, engine=engine.name), engine.device)
    inputs.compare(inputs.run())


HARD = [*hard_inputs.KINDS]
LATER = [pytest.mark.thorough, pytest.mark.exhaustive]
ROUNDS = [0, *(pytest.param(n, marks=LATER) for n in range(1, 6))]


@pytest.mark.parametrize("number", ROUNDS)
@pytest.mark.parametrize("kind", HARD)
def test_hard_inputs(kind, number, each_engine):
    """The first round has the seeds of the tests above, and so compiles few kernels of its own."""
    seed = number * len(HARD) + HARD.index(kind)
    case = training_case(seed) if each_engine.name in NATIVE else draw(seed)
    check_hard(kind, case, each_engine)


@pytest.mark.parametrize("number", ROUNDS)
@pytest.mark.parametrize("kind", [kind for kind in HARD if kind != "large_finite_fills"])
def test_hard_inputs_in_inference(kind, number, each_engine):
    case = serving_case(number * len(HARD) + HARD.index(kind))
    check_hard(kind, dataclasses.replace(case, fp8_cache=False, head_scales=False), each_engine)


@pytest.mark.thorough
@pytest.mark.gpu
@pytest.mark.long
def test_intervals():
    """One head geometry and none of the options that it lacks, since each compiles for long."""
    plain = Case(engine="cudnn_intervals", stale=True)
    for seed in range(30):
        case = draw(seed)
        if not (case.spans_q or case.spans_kv):
            kept = ("b", "s_q", "s_kv", "layout", "mask", "sink_logits")
            ca.clear_cache()
            check(dataclasses.replace(plain, **{n: getattr(case, n) for n in kept}), "cuda")
