"""`ca.masks.top_k`: on the CPU, on the emulated `sm80` kernels, and on each engine of a GPU."""

import contextlib
import ctypes
import dataclasses
import math
import shutil

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.engines.cudnn import top_k as frontend
from cudnn_attn.kernels import structs
from cudnn_attn.kernels import top_k as kernels
from cudnn_attn.runtime import faults
from tests.support import formula
from tests.support.cases import CAUSAL, Case, Inputs, packed, padded, reported, sample, small
from tests.support.emulator import emulated

WIDE = {"h": 16, "hg": 1, "top_k": 40}  # a forward gathers for so wide a group
NARROW = {"h": 4, "hg": 2, "top_k": 40}
BY_HEAD = {"pattern_axes": "g"}
MLA = {"h": 16, "hg": 1, "d": 576, "d_v": 512, "top_k": 40}
BAND = {"window": (60, 3), "sink_tokens": 9}
STEP = {"s_q": 2, "s_kv": 200, "inference": True}
QUERIES, KEYS = [19, 1, 0, 7], [150, 64, 9, 0]

GATHERED = {
    "packed": packed(QUERIES, KEYS, spare=3, mask=CAUSAL, sink_logits=True, **WIDE),
    "paged": packed([3, 1, 0, 2], [150, 64, 9, 5], page_size=16, mask=CAUSAL, **NARROW, **BY_HEAD),
    "dense": Case(s_q=11, s_kv=70, mask=CAUSAL, dlse=True, **WIDE),
    "left_padded": Case(
        s_q=12, s_kv=90, spans_q=[(5, 7), (1, 4)], spans_kv=[(20, 70), (3, 50)], mask=BAND, **WIDE
    ),
    "bhsd": Case(s_q=5, s_kv=70, layout="bhsd_bhsd_bhsd", max_scores=True, **NARROW, **BY_HEAD),
    "sbhd": Case(s_q=5, s_kv=70, layout="sbhd_sbhd_sbhd", softcap=3.0, **NARROW),
    "interleaved": Case(s_q=6, layout="bs3hd", h=2, hg=2, top_k=4, **BY_HEAD),
    "shared_keys": padded([3, 2, 3], [70, 9, 50], s_q=3, s_kv=70, kv_batch_index=[1, 0, 1], **WIDE),
    "fp16_and_a_negative_scale": Case(s_q=3, s_kv=70, dtype=torch.float16, scale=-0.3, **WIDE),
    "negative_logits": Case(s_q=9, s_kv=70, logit=-120, **WIDE),
    "many_indices": Case(b=1, s_q=2, s_kv=2500, h=2, hg=1, top_k=2100, inference=True),
    "many_sequences": packed([1, 0, 2] * 25, [9, 3, 20] * 25, inference=True, h=2, hg=1, top_k=8, maxima=True),
    "head_major_pages": padded(None, [200, 33], page_size=8, layout="bhsd_bhsd_bhsd", **STEP, **NARROW),
    "fp8_cache": padded(None, [200, 33], fp8_cache=True, head_scales=True, **STEP, **NARROW),
    "token_scales": padded(
        None, [200, 33], page_size=4, fp8_cache=True, token_scales=True, **STEP, **NARROW
    ),
    "mla": padded(None, [200, 33], page_size=64, sink_logits=True, **STEP, **MLA),
    "batch_invariant": Case(b=1, s_q=20, s_kv=70, batch_invariant=True, **NARROW),
}
MASKED = {
    "narrow_packed": packed([150, 1, 0, 65], [200, 64, 9, 65], spare=5, mask=CAUSAL, **NARROW, **BY_HEAD),
    "narrow_dense": Case(s_q=130, s_kv=200, mask=BAND, sink_logits=True, **NARROW),
    "narrow_padded": padded([70, 9], [100, 30], s_q=70, s_kv=100, deterministic=True, **NARROW),
    "bias_and_alibi": packed([70, 9], [100, 30], bias="hq", alibi="h", **WIDE),
    "score_mod": Case(b=1, s_q=30, s_kv=100, score_mod="learned_periods", **WIDE),
    "dropout": Case(b=1, s_q=30, s_kv=100, dropout_p=0.2, **NARROW),
    "odd_head_size": Case(b=1, s_q=3, s_kv=100, d=36, **NARROW),
    "sinks_by_head": padded(None, [200, 33], page_size=16, sink_logits=True, **STEP, **NARROW, **BY_HEAD),
}
CASES = GATHERED | MASKED
QUICK = ["packed", "paged", "narrow_packed", "mla"]
NAMES = [*QUICK, *(name for name in CASES if name not in QUICK)]
needs_gxx = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def inputs_of(case, device, **changes):
    """With sharp logits, and values whose mean is not 0."""
    inputs = Inputs(dataclasses.replace(case, **changes), device)
    if case.logit is None:
        inputs.q *= 4
    if not case.fp8_cache:
        inputs.v += 2
    return inputs


def check(case, device, engine, around=contextlib.nullcontext()):  # noqa: B008
    inputs = inputs_of(case, device, engine=engine)
    with around as launched:
        got = inputs.run()
    assert {record.engine for record in ca.cached_plans()} == {engine}
    if device == "cpu" and engine == "sm80":  # it draws the same dropout mask
        inputs.case = dataclasses.replace(case, engine="reference")
    inputs.compare(got)
    return launched


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_engine(name):
    check(dataclasses.replace(CASES[name], batch_invariant=False), "cpu", "reference")


@pytest.mark.parametrize("name", ["packed", "paged", "left_padded", "narrow_packed"])
def test_the_torch_engine(name, device, lenient):
    check(CASES[name], device, "torch")


@needs_gxx
@pytest.mark.parametrize("name", sample(NAMES, 3))
def test_emulated_kernels(name, shared_folder):
    launched = check(CASES[name], "cpu", "sm80", emulated(shared_folder))
    assert launched[0] == ("list_rows" if name in GATHERED else "mark_tiles")


@pytest.mark.gpu
@pytest.mark.parametrize("name", sample(NAMES, len(QUICK)))
def test_our_kernels(name, native):
    check(CASES[name], "cuda", native)
