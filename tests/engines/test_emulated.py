"""The real source of the `sm80` kernels gives the formula's results on a CPU."""

import dataclasses
import math
import shutil

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.engines.native import heuristics, splits
from cudnn_attn.kernels import append, casts
from tests.api import test_append, test_tangents
from tests.engines import test_native, test_native_masks, test_native_serving
from tests.engines.test_differential import HARD, serving_case_with_terms, training_case
from tests.engines.test_native_serving import decode
from tests.support import hard_inputs
from tests.support.cases import CAUSAL, Case, Inputs, packed, sample
from tests.support.emulator import emulated
from tests.support.latent_rows import check_widened_rows

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def chosen(cases, names):
    return {name: cases[name] for name in names.split()}


def documents(**fields):
    return packed([150, 1, 0, 65], [200, 64, 9, 65], spare=5, h=2, hg=1, **fields)


def check(inputs, folder, target="a100"):
    inputs.case = dataclasses.replace(inputs.case, engine="sm80")
    with emulated(folder, target) as launched:
        got = inputs.run()
    inputs.case = dataclasses.replace(inputs.case, engine="reference")  # for dropout's mask
    inputs.compare(got)
    return launched


BAND = {"mask": {"window": (100, 0), "sink_tokens": 5}, "stale": True}
TRAINING = (
    {"window": documents(**BAND)}
    | chosen(test_native.CASES, "gaps left_padded no_keys fused_packed negative_logits blind_rows")
    | chosen(test_native.CASES, "split_rows one_token hidden_keys odd_strides")
    | chosen(test_native.CASES, "split_rows_by_heads split_rows_of_sinks")
    | chosen(test_native.CASES, "learned_key_bias key_bias_in_fp32 dropout dropout_in_a_window")
    | chosen(test_native.CASES, "dropout_with_hidden_keys max_scores negative_max_scores")
    | chosen(test_native_masks.CASES, "shared_by_heads swin_in_fp32 bias_in_fp64 sorted_strips")
    | {
        "mask": documents(pattern="eviction", mask=CAUSAL),
        "tiled_mask": Case(b=1, s_q=260, s_kv=200, pattern="small_blocks", pattern_axes="h"),
        "mask_in_a_window": Case(b=1, s_q=150, s_kv=400, pattern="two_gaps", **BAND),
        "many_toggles": Case(b=1, h=2, hg=1, s_q=150, s_kv=200, pattern="noise"),
        "mask_and_splits": Case(b=1, h=2, hg=1, s_q=600, s_kv=100, pattern="small_blocks"),
        "documents_and_splits": Case(b=1, h=2, hg=1, s_q=900, pattern="documents", d=32),
        "splits_of_slices": Case(b=1, h=8, hg=1, s_q=130, s_kv=70, d=320, d_v=264),
        "softcap_and_alibi": documents(d=80, softcap=1.7, alibi="bh", dtype=torch.float16),
        "score_mod": documents(pattern="eviction", bias="hq", score_mod="learned_periods"),
        "head_size_128": documents(d=128, **BAND),
        "head_size_256": documents(d=256, d_v=136, **BAND),
        "head_size_512": packed([70, 3], h=2, hg=1, d=320, d_v=512, mask=CAUSAL),
        "dropout_with_all": documents(
            d=256, pattern="eviction", bias="hq", score_mod="learned_periods", dropout_p=0.2
        ),
        "batch_invariant": documents(batch_invariant=True, **BAND),
    }
)


@pytest.mark.parametrize("name", sample(TRAINING, 4))
def test_both_backwards(name, shared_folder, monkeypatch):
    monkeypatch.setattr(splits, "_SHORTEST_TO_MEASURE", 16)
    for fused in (False, True):
        ca.clear_cache()
        monkeypatch.setattr(heuristics, "prefers_fused", lambda *_, chosen=fused: chosen)
        launched = check(Inputs(TRAINING[name], "cpu"), shared_folder)
        assert ("postprocess" if fused and name == "window" else "backward_dkv") in " ".join(
            launched
        )
        assert "sum_splits" in launched or "split" not in name


@pytest.mark.exhaustive
def test_the_splits_keep_to_their_slots(shared_folder, monkeypatch):
    monkeypatch.setattr(splits.KvTiles, "measured_splits", lambda *_: splits.Splits(7, of_heads=0))
    check(Inputs(TRAINING["split_rows_by_heads"], "cpu"), shared_folder)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", sample(test_native.EVENLY_SPLIT, 1))
def test_even_splits(name, fused, shared_folder, monkeypatch):
    monkeypatch.setattr(heuristics, "prefers_fused", lambda *_: fused)
    inputs = Inputs(test_native.evenly_split(name, monkeypatch), "cpu")
    assert "sum_splits" in check(inputs, shared_folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", HARD)
def test_hard_inputs(kind, shared_folder):
    case = training_case(HARD.index(kind))
    check(hard_inputs.KINDS[kind](case, "cpu"), shared_folder)


@pytest.mark.parametrize("name", sample(test_tangents.FUSED, 2))
def test_a_tangent(name, shared_folder):
    with emulated(shared_folder) as launched:
        test_tangents.check(test_tangents.FUSED[name], "sm80", "cpu")
    assert "tangent" in launched


@pytest.mark.exhaustive
def test_a_key_mask_beside_a_bias(shared_folder):
    with emulated(shared_folder):
        test_native_masks.check_a_key_mask_beside_a_bias("sm80", "cpu")


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(12))
def test_a_random_step_with_terms(seed, shared_folder):
    check(Inputs(serving_case_with_terms(seed), "cpu"), shared_folder)


SERVING = chosen(
    test_native_serving.CASES,
    "padded pages_of_one head_major_pages negative_logits fp8_by_head fp8_short_heads tree"
    " tree_in_a_window prefill_pages_of_8 batch_invariant inline_schedule_of_67",
) | {
    "mixed": packed(
        [70, 1, 0] + [1, 0] * 63, [700, 300, 5] + [9] * 126, h=2, hg=1, page_size=16, **BAND
    ),
    "fp8_prefill": decode([400, 33], 40, page_size=4, fp8_cache=True, head_scales=True),
    "head_size_512": decode([200, 33], 5, d=512, page_size=16, hg=1),
}
SERVING |= test_native_serving.WITH_TERMS | test_native_serving.POOLS | test_native_serving.IN_TEAMS


@pytest.mark.parametrize("name", sample(SERVING, 2))
def test_a_serving_step(name, shared_folder):
    launched = check(Inputs(SERVING[name], "cpu"), shared_folder)
    assert ("schedule_splits" in launched) == (name == "mixed")
    assert "decode" in launched or not name.startswith("teams")


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_bool", [False, True])
def test_runs_of_full_tiles(is_bool, shared_folder):
    with emulated(shared_folder):
        test_native_serving.check_runs_of_full_tiles(is_bool, "sm80", "cpu")


@pytest.mark.parametrize("name", sample(test_native_serving.INVARIANT, 1))
def test_any_chunk_has_the_bits_of_training(name, shared_folder):
    with emulated(shared_folder):
        test_native_serving.check_bits_of_any_chunk(name, "sm80", "cpu")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("h", "fp8"), [(20, False), (20, True), (8, True)])
def test_values_that_are_a_view_of_the_keys(h, fp8, shared_folder):
    with emulated(shared_folder) as launched:
        test_native_serving.check_values_that_are_a_view_of_the_keys(h, 2, fp8, "sm80", "cpu")
    assert ("decode" in launched) == (h == 8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["a100", "rtx4090"])
def test_every_fp8_number_is_widened_exactly(target, shared_folder):
    """An A100 has no instruction for it. With one key, the output is that key's value."""
    v = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(1, 1, 4, 64)
    q, k = torch.ones(1, 1, 4, 64, dtype=torch.bfloat16), torch.zeros_like(v)
    with emulated(shared_folder, target):
        out = ca.attention(q, k, v, scales=ca.Scales())
        k.view(torch.uint8)[0, 0, 0, 3], k.view(torch.uint8)[0, 0, 2, 60] = 0x7F, 0xFF
        spoilt = ca.attention(q, k, v, scales=ca.Scales())
    torch.testing.assert_close(out, v.bfloat16(), rtol=0, atol=0, equal_nan=True)
    assert spoilt[0, 0, ::2].isnan().all() and not math.isnan(spoilt[0, 0, 1, 0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("h", "fp8", "columns"), test_native_serving.TWO_PARTS)
def test_a_query_in_two_parts(h, fp8, columns, shared_folder):
    with emulated(shared_folder):
        test_native_serving.check_a_query_in_two_parts(h, fp8, columns, "sm80", "cpu")


@pytest.fixture
def small_kernels(shared_folder, monkeypatch):
    """As on an A100, which has no instruction for FP8."""
    for module in (append, casts):
        monkeypatch.setattr(module, "has_kernel", lambda *_: True)
    with emulated(shared_folder) as launched:
        yield launched


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_number_is_cast_to_and_from_fp8_as_by_pytorch(dtype, small_kernels):
    every, most = torch.arange(2**16).short(), torch.finfo(dtype).max
    pairs = [(every[:256].byte().view(dtype), torch.float32)]
    pairs += [(every.view(wide), dtype) for wide in (torch.bfloat16, torch.float16)]
    for x, to in pairs:
        wanted = (x.float().clamp(-most, most) if to is dtype else x).to(to).float()
        got = casts.recast(x, to).float()
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    assert small_kernels == ["recast"] * 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(("scales", "d", "kernel"), test_append.SLOTS_ALONE)
def test_slots_alone(scales, d, kernel, small_kernels):
    test_append.test_slots_alone(scales, d, kernel, "bhsd", "cpu")
    assert set(small_kernels) == {kernel}


def test_deepseeks_fp8_rows(small_kernels):
    check_widened_rows("cpu")
    assert small_kernels == ["widen_latent_rows"]
