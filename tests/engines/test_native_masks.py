"""Masks and bias tables on `sm90` and `sm80`, by name."""

import dataclasses
import math

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.engines.native import sm90
from cudnn_attn.runtime import jit
from tests.engines.test_native import each_way, run, way  # noqa: F401
from tests.masks.test_masks import KINDS, TILED
from tests.support.cases import CAUSAL, Case, Inputs, packed, padded, sample, small

pytestmark = pytest.mark.gpu

CASES = {
    name: Case(s_q=700, s_kv=700 - 53 * (i % 3), d=128, pattern=name, pattern_axes="bgh"[i % 3])
    for i, name in enumerate([*KINDS, *TILED, "dropped_causal", "bool", "bits", "bool_documents"])
} | {
    "several_words": Case(b=1, h=2, hg=1, s_q=4300, d=128, pattern="blocks", pattern_axes="h"),
    "split_rows": Case(b=1, h=2, hg=1, s_q=2200, s_kv=100, d=128, pattern="small_blocks"),
    "sorted_strips": Case(h=2, hg=1, s_q=4200, s_kv=300, d=128, pattern="blocks", pattern_axes="b"),
    "long_causal": Case(b=1, h=6, hg=3, s_q=6200, d=128, pattern="eviction", mask=CAUSAL),
    "long_prefix": Case(b=1, h=3, hg=1, s_q=2500, d=128, pattern="prefix_lm", pattern_axes="h"),
    "long_prefix_in_a_window": Case(
        b=1, s_q=1300, s_kv=2400, d=128, pattern="prefix_lm", stale=True,
        mask={"window": (700, 300), "sink_tokens": 130},
    ),
    "window": Case(
        s_q=300, s_kv=900, d=128, pattern="two_gaps", stale=True,
        mask={"window": (150, 9), "sink_tokens": 70},
    ),
    "packed": packed([300, 0, 1, 129], [200, 9, 64, 330], d=128, pattern="eviction", mask=CAUSAL),
    "swin": Case(b=300, h=3, hg=3, s_q=49, d=32, bias="hq"),
    "t5": Case(b=5, s_q=300, bias="hq", hidden_rows=True),
    "shared_by_heads": padded([100, 39, 128], [25, 128, 90], bias="bq", mask=CAUSAL),
    "swin_in_fp32": Case(b=130, h=3, hg=3, s_q=49, d=32, bias="hq", bias_dtype=torch.float32),
    "bias_in_fp64": Case(s_q=150, bias="bhq", hidden_rows=True, bias_dtype=torch.float64),
    "bias_in_the_other_dtype": Case(s_q=77, bias="hq", bias_dtype=torch.float16, mask=CAUSAL),
}  # fmt: skip
CASES["bits"] = dataclasses.replace(CASES["bits"], pattern_axes="b")


@pytest.mark.parametrize("name", CASES)
def test_case(name, way, native):  # noqa: F811
    run(CASES[name], native)


OPTIONS = {
    "mask": {"pattern": "sliding_tiles"},
    "all": {"pattern": "eviction", "bias": "hq", "score_mod": "learned_periods", "softcap": 3.0},
    "table": {"bias": "bhq", "dtype": torch.float16, "alibi": "h"},
    "score_mod": {"score_mod": "mixed", "dtype": torch.float16},
    "key_bias": {"pattern": "between", "bias": "b", "bias_grad": False, "softcap": 1.7},
    "wide_table": {"bias": "hq", "bias_dtype": torch.float32, "dropout_p": 0.1},
    "learned_key_bias": {"bias": "bh", "bias_dtype": torch.float32, "softcap": 1.7},
}
INSTANTIATIONS = {
    f"{heads.d}-{name}": {"d": heads.d, "d_v": heads.d_v} | options
    for name, options in OPTIONS.items()
    for heads in sm90.HEAD_CLASSES
}
INSTANTIATIONS |= {
    f"{d}-{name}": {"d": d} | options for name, options in OPTIONS.items() for d in (80, 96)
}


@pytest.mark.long
@pytest.mark.parametrize("name", sample(INSTANTIATIONS, 4))
def test_each_instantiation(name, monkeypatch, native):
    case = packed([700, 1, 0, 129], [600, 64, 9, 129], spare=5)
    case = dataclasses.replace(case, **INSTANTIATIONS[name])
    inputs = Inputs(case, "cuda")
    inputs.v += 1
    each_way(inputs, native, monkeypatch)


@pytest.mark.parametrize("form", ["ranges", "blocks", "bool", "bits"])
def test_empty_tiles_are_never_read(form, way, native):  # noqa: F811
    """A key that a mask hides must be finite, so NaN in one shows whether its tile was read."""
    inputs = Inputs(Case(b=1, s_q=640, d=128, engine=native), "cuda")
    visible = torch.rand(1, 1, 5, 5, device="cuda") < 0.7
    visible[..., 1] = visible[..., 4] = visible[:, :, 2] = False
    blocks = ca.masks.from_blocks(visible, 128)
    seen = inputs.shown = blocks.to_dense()
    forms = {"ranges": ca.masks.from_dense(seen), "blocks": blocks, "bool": seen}
    inputs.mask = forms.get(form) if form in forms else ca.masks.pack([640], [640], mask=seen[0])
    clean = inputs.k.clone(), inputs.v.clone()
    for x in (inputs.k, inputs.v):
        x[:, 128:256] = x[:, 512:] = math.nan
    got = inputs.run()
    inputs.k, inputs.v = clean
    inputs.compare(got)


def check_a_key_mask_beside_a_bias(engine, device, attend=ca.attention):
    """As in triangle attention. Neither is written out for every score."""
    inputs = Inputs(Case(b=3, s_q=150, d=32, bias="hq", bias_dtype=torch.float32), device)
    visible = torch.rand(3, 1, 1, 150, device=device) < 0.7
    visible[1, ..., 64:] = visible[2] = False
    inputs.shown, leaves = visible.expand(-1, -1, 150, -1), inputs.leaves()
    out, lse = attend(**leaves, mask=visible, return_lse=True, engine=engine)
    inputs.compare(inputs.differentiate(leaves, out, lse))
    assert {(x.descriptor.bias_b, x.descriptor.mask_b) for x in ca.cached_plans()} == {(1, 3)}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_key_mask_beside_a_bias(compiled, native, fresh_compiler):
    attend = torch.compile(ca.attention, fullgraph=True, disable=not compiled)
    check_a_key_mask_beside_a_bias(native, "cuda", attend)


def test_a_new_mask_compiles_nothing_and_reads_nothing_back(native, monkeypatch):
    monkeypatch.setenv("CUDNN_ATTN_ENGINES", native)

    def step(length, limit):
        tensors, on = small("cuda", s=length, d=128, grad=True), {"device": "cuda"}
        for mask in (
            ca.masks.chunked(length, limit, causal=True, **on),
            ca.masks.from_blocks(torch.rand(2, 4, length // 64, length // 64, **on) < 0.5, 64),
            ca.masks.from_function(lambda b, h, q, k: q - k < limit, 1, 1, length, length, **on),
            ca.masks.neighborhood((length // 64, 64), limit // 64, **on),
        ):
            ca.attention(*tensors, mask=mask).sum().backward()

    for length in (128, 192, 256, 320):
        step(length, 100)
    compiled, builds = jit._cubin.cache_info().misses, ca.cache_info().builds
    torch.cuda.set_sync_debug_mode("error")
    try:
        for length in range(512, 3000, 448):
            step(length, 64 + length // 9)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (jit._cubin.cache_info().misses, ca.cache_info().builds) == (compiled, builds)
    assert {record.engine for record in ca.cached_plans()} == {native}


@pytest.mark.parametrize("chunk", [64, 4096])
def test_the_gpu_chooses_the_backward(chunk, native):
    inputs = Inputs(Case(b=4, h=2, s_q=4096, d=128, engine=native), "cuda")
    inputs.mask = ca.masks.chunked(4096, chunk, device="cuda")
    inputs.shown = inputs.mask.to_dense()
    inputs.compare(inputs.run())
    assert ("one pass or two" in ca.cached_plans()[1].kernel) == (native == "sm90")


def test_lines_of_more_words_than_a_summary_has_bits(way, native):  # noqa: F811
    tensors = small("cuda", b=1, s=70 * 1024, h=2, hg=1, d=128, grad=True)
    flat, seqs = [x[0] for x in tensors], ca.Packed.from_lengths([1024] * 70, device="cuda")
    outs = (
        ca.attention(
            *tensors, mask=ca.masks.chunked(70 * 1024, 1024, device="cuda"), engine=native
        ),
        ca.attention(*flat, seqs=seqs, engine=native)[None],
    )
    for got, wanted in zip(
        *((x, *torch.autograd.grad(x, tensors, outs[1].detach())) for x in outs), strict=True
    ):
        assert (got - wanted).float().norm() <= 2**-8 * wanted.float().norm()


def test_deterministic_with_a_mask(native):
    inputs = Inputs(
        Case(s_q=2000, d=128, pattern="eviction", deterministic=True, engine=native), "cuda"
    )
    inputs.check_repeats(inputs.run(), 20)
