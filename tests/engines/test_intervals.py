"""Masks on the cudnn_intervals engine. One test runs all the cases of a head geometry, because
each geometry takes half a minute to compile."""

import dataclasses
import gc
import sys

import pytest
import torch

import cudnn_attn as ca
from tests.support import formula, patterns
from tests.support.cases import CAUSAL, Case, Inputs, check, check_forward, sample, small

ENGINE = "cudnn_intervals"
SINKS = {"window": (40, 0), "sink_tokens": 4}
RANGES = Case(s_q=200, s_kv=333, pattern="three_ranges", pattern_axes="b")
USUAL = {
    **{name: Case(s_q=100, pattern=name, pattern_axes="b") for name in patterns.FLASHMASK},
    "wide_causal": Case(s_q=70, s_kv=110, pattern="causal_gap"),
    "tall_causal": Case(s_q=110, s_kv=70, pattern="causal_gap"),
    "ranges": RANGES,
    "noise": Case(s_q=400, pattern="noise"),
    "dropped_keys": Case(s_q=700, pattern="dropped_causal", pattern_axes="b"),
    "dropped_keys_band": Case(
        s_q=300,
        s_kv=700,
        pattern="dropped",
        layout="bhsd_bhsd_bhsd",
        mask={"window": (290, 20), "sink_tokens": 9},
    ),
    "tiny": Case(b=1, s_q=2, pattern="one_range"),
    "band": dataclasses.replace(RANGES, mask={"window": (90, 20), "sink_tokens": 9}),
    "nothing_seen": dataclasses.replace(RANGES, mask={"causal": True, "align": -500}),
    "bhsd": dataclasses.replace(RANGES, layout="bhsd_bhsd_bhsd", mask=CAUSAL),
    "fused_kv": dataclasses.replace(RANGES, layout="sbhd_sb2hd"),
    "odd_strides": dataclasses.replace(RANGES, spare_columns=1),
    "odd_head_size": dataclasses.replace(RANGES, d=60),
    "negative_scale": dataclasses.replace(RANGES, scale=-0.1),
    "negative_logits": dataclasses.replace(RANGES, logit=-120),
    "sink_logits": dataclasses.replace(RANGES, sink_logits=True, dlse=True),
    "sm_margin": dataclasses.replace(RANGES, sm_margin=8),
    "sink_tokens": Case(s_q=1100, s_kv=1200, mask=SINKS),
}


def check_each(cases, device):
    failures = []
    for name, case in cases.items():
        ca.clear_cache()
        try:
            check(case, device, ENGINE)
        except Exception as error:
            failures.append(f"{name}: {error!r}")
    assert not failures, "\n".join(failures)


def any_mask_of_any_length_builds_nothing(device):
    ca.clear_cache()
    for i in range(8):
        case = Case(b=1 + i % 2, s_q=90 + 7 * i, s_kv=130, pattern="one_range", mask=CAUSAL)
        check(case, device, ENGINE)
    assert any(record.descriptor.flexible for record in ca.cached_plans())
    assert device == "cpu" or ca.cache_info().builds == 0


def compiled_code_takes_new_masks(device):
    layer = torch.compile(ca.attention, fullgraph=True, mode="reduce-overhead")
    torch.compiler.reset()
    for step in range(4):
        inputs = Inputs(RANGES, device)
        leaves = inputs.leaves()
        torch.compiler.cudagraph_mark_step_begin()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = layer(**leaves, **inputs.options, return_lse=True)
        inputs.compare({n: x.clone() for n, x in inputs.differentiate(leaves, *results).items()})


def a_captured_graph_outlives_its_mask_and_plan():
    q, k, v = small("cuda", s=1100, grad=True)
    mask, graph = ca.masks.documents([300, 800], device="cuda"), torch.cuda.CUDAGraph()
    shown = mask.to_dense()[0]
    ca.attention(q, k, v, mask=mask), ca.attention(q, k, v, **SINKS)
    unprepared = ca.masks.chunked(1100, 64, device="cuda")
    with torch.cuda.graph(graph):
        masked, sunk = ca.attention(q, k, v, mask=mask), ca.attention(q, k, v, **SINKS)
        with pytest.raises(ca.InvalidInputError, match=r"mask.*prepared"):
            ca.attention(q, k, v, mask=unprepared)
    del mask
    ca.clear_cache()
    gc.collect()
    litter = [
        torch.zeros(2**n, dtype=torch.uint8, device="cuda") for n in range(9, 20) for _ in range(20)
    ]
    q.detach().normal_()
    graph.replay()
    check_forward(masked, q, k, v, shown=shown)
    check_forward(sunk, q, k, v, **SINKS)
    assert not any(x.any() for x in litter)


@pytest.mark.exhaustive
@pytest.mark.long
def test_the_usual_geometry(device):
    check_each(USUAL, device)
    any_mask_of_any_length_builds_nothing(device)
    if device == "cuda":
        a_captured_graph_outlives_its_mask_and_plan()
    compiled_code_takes_new_masks(device)


GEOMETRIES = {
    "each_head": {"pattern_axes": "bg", "d": 128, "dtype": torch.float16, "deterministic": True},
    "d_192_128": {"d": 160, "d_v": 128, "hg": 4},
    "d_256": {"d": 256, "h": 3, "hg": 1},
}


@pytest.mark.long
@pytest.mark.thorough
@pytest.mark.parametrize("name", sample(GEOMETRIES, 1))
def test_another_geometry(name, device):
    check(dataclasses.replace(RANGES, **GEOMETRIES[name]), device, ENGINE)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.thorough
def test_inference_over_128k_tokens_takes_linear_memory():
    q, k, v = small("cuda", b=1, s=2**17)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ca.attention(
        q, k, v, mask=ca.masks.documents([2**17 - 999, 999], causal=True, device="cuda")
    )
    assert (
        torch.cuda.max_memory_allocated() - before < 2**34 / 64
    )  # the dense mask has 2**34 entries
    check_forward(*(x[:, -999:] for x in (out, q, k, v)), causal=True)


def test_with_the_module_missing_a_mask_runs_on_a_graph(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn.flex_attention", None)
    case = Case(pattern="one_range")
    inputs = Inputs(case, device)
    answer = ca.explain(ca.describe(**inputs.leaves(), **inputs.options), target="h100")
    assert "not installed" in answer.backward.refusals[ENGINE]
    check(case, device, "cudnn")


def test_a_long_document_mask_on_the_cpu_skips_its_tiles():
    q, k, v = small("cpu", b=1, s=2**15, h=1, hg=1, d=8, dtype=torch.float32)
    out = ca.attention(q, k, v, mask=ca.masks.chunked(2**15, 100, causal=True))
    last = [x[0, -68:] for x in (q, k, v)]
    torch.testing.assert_close(out[0, -68:], formula.attend(*last, causal=True)[0])
