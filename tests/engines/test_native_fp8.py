"""The forward in eight bits on `sm90`, against the formula in fp64.

One rounding to e4m3 has a relative RMS error of up to ROUNDING, and only a serving step makes one,
of P. With `Scales()`, q and k each take a rounding to int8, which is a third as large.
"""

import dataclasses
import math

import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import CAUSAL, Case, Inputs, packed, padded, poison, sample, small

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper", "all_engines")]

E4M3 = torch.float8_e4m3fn
ROUNDING = 2**-4 / math.sqrt(3)
CHOSEN = 2 / 3 * ROUNDING  # also with a mean in k, of which the LSE has the error
WINDOW = {"window": (150, 0), "sink_tokens": 5}
UNEVEN = [300, 1, 0, 130, 400], [400, 300, 200, 0, 777]

DENSE = {
    "plain": Case(s_q=500, s_kv=900, d=128),
    "causal_64": Case(s_q=450, h=6, mask=CAUSAL, layout="bhsd_bhsd_bhsd", max_scores=True),
    "packed_256": packed(*UNEVEN, d=256, spare=5, mask=CAUSAL, sink_logits=True),
    "stale_window": Case(s_q=200, s_kv=900, d=128, mask=WINDOW, stale=True, dtype=torch.float16),
    "padded_80": padded(*UNEVEN, s_q=400, s_kv=800, d=80, layout="bshd_bs2hd"),
    "softcap": Case(s_q=300, d=128, softcap=1.7, mask=CAUSAL, sink_logits=True),
    "mask": Case(s_q=700, d=128, pattern="documents", pattern_axes="b"),
    "mla": Case(s_q=300, d=192, d_v=128, mask=CAUSAL, dtype=torch.float32),
    "alibi_and_key_bias": Case(s_q=300, alibi="h", bias="b", bias_grad=False, mask=WINDOW),
    "mask_behind_a_window": Case(s_q=200, s_kv=700, pattern="documents", mask=WINDOW, stale=True),
    "score_mod": Case(s_q=200, score_mod="slopes", d=48),
    "full_bias": Case(s_q=300, d=128, bias="hq", bias_grad=False),
    "short": Case(b=9, s_q=50, d=128),
    "more_queries": Case(s_q=500, s_kv=130, d=128, mask=CAUSAL),
    "sm_margin": Case(s_q=900, h=8, d=128, mask=CAUSAL, sm_margin=110),
}
STEP = [1, 1, 5, 200, 0], [700, 3000, 5, 900, 40]
PAGED = {
    "mixed": packed(*STEP, d=128, page_size=16, mask=CAUSAL),
    "decode": padded([1] * 3, [700, 3000, 5], s_q=1, s_kv=3000, d=128, page_size=16),
    "latent": packed([1, 2, 70], [2500, 300, 70], h=16, hg=1, d=576, d_v=512, page_size=64),
    "long_latent": packed(
        [3] * 90, [700] * 90, h=32, hg=1, d=576, d_v=512, page_size=16, mask=CAUSAL
    ),
    "drafts": padded([4] * 2, [2500, 40], s_q=4, s_kv=2500, h=16, d=128, page_size=16, tree=4),
    "window_64": packed(*STEP, page_size=3, mask=WINDOW, stale=True, sink_logits=True),
    "softcap_256": packed(*STEP, d=256, page_size=48, mask=CAUSAL, softcap=1.7),
    "mask_80": packed(*STEP, d=80, page_size=1, pattern="documents", max_scores=True),
    "heads_192": packed(*STEP, d=192, d_v=128, page_size=16, mask=CAUSAL),
    "heads_512": packed(*STEP, d=512, page_size=64, mask=CAUSAL),
    "few_rows_64": padded([3] * 2, [2500, 40], s_q=3, s_kv=2500, h=16, page_size=32, mask=CAUSAL),
}


def error(got, wanted):
    return float((got.double() - wanted).norm() / wanted.norm())


def assert_near(got, exact, most, lse):
    for name, x in got.items():
        x, wanted = x.detach().double(), exact[name].detach()
        assert torch.equal(x.isinf(), wanted.isinf()), name
        x, wanted = x[wanted.isfinite()], wanted[wanted.isfinite()]
        if name in ("lse", "max_scores"):
            assert (x - wanted).abs().max() <= lse, name
        else:
            assert error(x, wanted) <= most, name


def assert_ran(kernel):
    forwards = [x for x in ca.cached_plans() if x.direction == "forward"]
    assert [(x.engine, kernel in x.kernel) for x in forwards] == [("sm90", True)]


def with_stored_inputs(case, kernel, scales=(2.0**-6, 2.0**-5, 2.0**-5)):
    inputs = Inputs(case, "cuda")
    for x, scale in zip((inputs.q, inputs.k, inputs.v), scales, strict=True):
        x.copy_((x / scale).to(E4M3).to(x.dtype) * scale)
    is_latent = case.d == 576
    given = inputs.for_latent_inference() if is_latent else inputs.for_inference()
    given |= {name: (given[name] / x).to(E4M3) for name, x in zip("qkv", scales, strict=True)}
    given |= {"v": given["k"][..., :512]} if is_latent else {}
    got = {"max_scores": inputs.per_row(math.nan)} if case.max_scores else {}
    given["scales"] = ca.Scales(*(torch.tensor(x, device="cuda") for x in scales))
    with poison():
        got["out"], got["lse"] = ca.attention(**given, **got, return_lse=True)
    most = ROUNDING if kernel == "in FP8" else 2**-8
    assert_near(got, inputs.expected(torch.float64), most, lse=0.005)
    assert_ran(kernel)


@pytest.mark.parametrize("name", sample(DENSE, 7))
def test_fp8_inputs(name):
    is_served = name == "packed_256"  # each sequence has its own diagonal, as over a cache
    case = dataclasses.replace(DENSE[name], dtype=torch.bfloat16)
    with_stored_inputs(case, "in FP8" if is_served else "eight bits")


@pytest.mark.parametrize("name", sample(PAGED, 6))
def test_fp8_queries_over_pages(name):
    with_stored_inputs(PAGED[name], "in FP8")


@pytest.mark.parametrize("name", ["plain", "mixed", "decode"])
def test_negative_scales(name):
    kernel = "eight bits" if name in DENSE else "in FP8"
    with_stored_inputs((DENSE | PAGED)[name], kernel, (2.0**-6, -(2.0**-5), -(2.0**-4)))


@pytest.mark.parametrize("name", sample(DENSE, 8))
def test_wide_inputs_in_a_format_of_our_choice(name):
    """The keys have a mean, which the LSE, the sinks and the softcap must get back."""
    inputs = Inputs(dataclasses.replace(DENSE[name], fp8=True), "cuda")
    inputs.k += inputs.random(inputs.case.d)
    got = inputs.run()
    assert got["out"].dtype == got["dq"].dtype == inputs.case.dtype
    if inputs.case.sink_logits:  # a sum that cancels, so it is held to the results that it is from
        weights = (inputs.sink_logits[:, None] - got["lse"]).exp().nan_to_num(posinf=0)
        deltas = (got["out"].float() * inputs.dout.nan_to_num()).sum(-1).movedim(-1, -2)
        wanted = -(weights * deltas).movedim(-2, 0).flatten(1).sum(1)
        assert error(got.pop("dsink_logits"), wanted.detach()) <= 1e-3
    assert_near(got, inputs.expected(torch.float64), CHOSEN, lse=0.07)
    assert_ran("eight bits")


def formula(q, k, v):
    wide = (x.double().transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True).transpose(1, 2)


HARD = {
    "sharp": lambda q, k, v: q.mul_(6),
    "outlier_channels": lambda q, k, v: k[..., :4].mul_(20),
    "shifted_channels": lambda q, k, v: k[..., 3::40].add_(30),
    "one_huge_block": lambda q, k, v: v[:, 700:760].mul_(1e4),
}


@pytest.mark.parametrize("name", HARD)
def test_our_format_is_more_exact_than_e4m3(name):
    """The formula on e4m3 inputs is what a kernel with no error of its own would give."""
    q, k, v = small("cuda", b=1, s=1500, d=128)
    HARD[name](q, k, v)
    rounded = (stored.float() * scale for stored, scale in map(ca.quantize, (q, k, v)))
    wanted = formula(q, k, v)
    assert error(ca.attention(q, k, v, scales=ca.Scales()), wanted) < error(
        formula(*rounded), wanted
    )


@pytest.mark.parametrize("form", ["chosen", "stored", "paged"])
def test_the_error_does_not_grow_with_the_keys(form):
    """Values whose mean is 2, beside a first key whose score is 14 above the others'.

    At 128k keys they weigh a sixth, though each has a millionth of the first one's weight. Only
    P's rounding is then left, and what the tensor cores cut off one block's sum.
    """
    for keys in (1024, 131072):
        q, k, v = small("cuda", b=1, s=256, h=2, hg=1, d=128, s_kv=keys)
        q[..., 0], k[..., 0], k[:, 0, :, 0] = 4, 0, 40
        v, options = v + 2, {}
        q, k, v = (x.to(E4M3).to(x.dtype) for x in (q, k, v))
        wanted = formula(q, k, v)
        if form == "chosen":
            q.requires_grad_()  # or so few queries would be a serving step
        else:
            q, k, v = (x.to(E4M3) for x in (q, k, v))
        if form == "paged":
            table = torch.arange(keys // 16, dtype=torch.int32, device="cuda")[None]
            options["seqs"] = ca.Paged(table, table.new_tensor([keys]))
            k, v = (x.view(-1, 16, 1, 128) for x in (k, v))
        out = ca.attention(q, k, v, scales=ca.Scales(), **options).detach()
        assert error(out, wanted) <= (CHOSEN if form == "chosen" else 0.005)
        zeros = torch.zeros_like(q).requires_grad_(q.requires_grad)
        uniform = ca.attention(zeros, k, v, scales=ca.Scales(), **options).detach()
        assert (uniform.float() - v.float().mean((0, 1))).abs().max() <= 2**-6  # one step of bf16


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", "qkv")
def test_int8_hides_no_nan_or_infinity(name, bad):
    given = dict(zip("qkv", small("cuda", s=400, d=128), strict=True))
    given[name][1, 300, 1, 7] = bad
    out = ca.attention(**given, causal=True, scales=ca.Scales())
    assert not out[1, 300, 1 if name == "q" else 2].isfinite().all()
    assert out[0].isfinite().all() and out[1, :192].isfinite().all()


@pytest.mark.parametrize("size", [0.0, 1e-20, 1e20])
def test_values_and_queries_of_any_size(size):
    q, k, v = small("cuda", s=300, d=128)
    q, v = q * min(size, 1), v * size
    out, wanted = ca.attention(q, k, v, scales=ca.Scales()), formula(q, k, v)
    assert (out.double() - wanted).norm() <= CHOSEN * wanted.norm()


def test_a_captured_call_follows_its_inputs():
    q, k, v = small("cuda", s=300, d=128)
    ca.attention(q, k, v, scales=ca.Scales())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ca.attention(q, k, v, scales=ca.Scales())
    k.normal_(3, 1), v.mul_(100)
    graph.replay()
    assert torch.equal(out, ca.attention(q, k, v, scales=ca.Scales()))
    assert error(out, formula(q, k, v)) <= CHOSEN
