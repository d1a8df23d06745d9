"""The forward-mode derivative, against that of the formula."""

import dataclasses
import math

import pytest
import torch
from torch.autograd import forward_ad

import cudnn_attn as ca
from cudnn_attn.compat import sdpa
from tests.api.test_derivatives import plain
from tests.support import formula
from tests.support.cases import CAUSAL, Case, Inputs, packed, padded, poison, sample, small

BAND = {"mask": {"window": (100, 0), "sink_tokens": 5}, "stale": True}
FUSED = {
    "dense": Case(s_q=200, s_kv=270),
    "packed": packed([150, 1, 0, 65], [300, 64, 9, 65], spare=5, d=128, **BAND),
    "padded": padded([100, 30], [20, 128], mask=CAUSAL, layout="bhsd_bhsd_bhsd", d=80),
    "shared_keys": padded([9, 70, 128], kv_batch_index=[1, 1, 0], dtype=torch.float16),
    "fused": Case(hg=4, layout="bs3hd", mask=CAUSAL, sink_logits=True),
    "odd_heads": Case(s_q=77, d=35, d_v=60, scale=-0.2),
    "negative_logits": Case(s_q=77, logit=-120),
    "192/128": Case(b=1, s_q=150, d=192, d_v=128, mask=CAUSAL),
    "256": Case(b=1, s_q=150, h=3, hg=1, d=256, **BAND),
    "one_query": Case(s_q=1, s_kv=300),
}
OTHERS = {
    "softcap_and_alibi": packed([70, 9], [90, 40], softcap=1.7, alibi="bh", spare=3, mask=CAUSAL),
    "bias_and_mask": padded([100, 30], bias="bhq", pattern="eviction", sink_logits=True),
    "score_mod": Case(s_q=50, score_mod="learned_buckets", bias="hq"),
    "dropout": Case(s_q=50, dropout_p=0.3),
    "head_size_512": Case(b=1, s_q=40, d=512),
}


def pushed(function, leaves, tangents):
    with forward_ad.dual_level():
        duals = {
            name: forward_ad.make_dual(x, tangents[name].to(x.dtype)) for name, x in leaves.items()
        }
        out, lse, *_ = map(forward_ad.unpack_dual, function(duals))
    return out.primal, lse.primal, out.tangent, lse.tangent


def check(case, engine, device):
    """With a mean in the values, and NaN in the tangents wherever the inputs have it."""
    inputs = Inputs(dataclasses.replace(case, engine=engine), device)
    inputs.v += 1
    leaves = inputs.leaves()
    tangents = {name: torch.randn_like(x) + 0 * x.detach() for name, x in leaves.items()}
    with poison():
        out, lse, dout, dlse = pushed(
            lambda x: ca.attention(**inputs.arguments(x), return_lse=True), leaves, tangents
        )
    assert "tangent" in {record.direction for record in ca.cached_plans()}
    inputs.compare(inputs.differentiate(leaves, out, lse))
    factors = inputs.dropout_factors() if case.dropout_p else None
    exact, rough = (
        pushed(lambda x: inputs.formula(x, factors)[:2], inputs.leaves(dtype), tangents)
        for dtype in (torch.float64, case.dtype)
    )
    formula.assert_close("dout", dout, exact[2], rough[2], case.dtype)
    formula.assert_close("dlse", dlse, exact[3], rough[3], case.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", sample(FUSED, 5))
def test_on_our_kernels(name, native):
    check(FUSED[name], native, "cuda")


@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_on_the_reference(name, device, lenient):
    check((FUSED | OTHERS)[name], "reference", device)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::cudnn_attn.FallbackWarning")
@pytest.mark.parametrize(
    ("name", "engines"),
    [("dense", "sm90 sm80"), pytest.param("score_mod", "reference", marks=pytest.mark.thorough)],
)
def test_the_default(name, engines, all_engines, lenient):
    check((FUSED | OTHERS)[name], None, "cuda")
    (engine,) = {x.engine for x in ca.cached_plans() if x.direction == "tangent"}
    assert engine in engines.split()


def causal(q, k, v):
    return ca.attention(q, k, v, causal=True)


def by_head(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = sdpa.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def of_formula(q, k, v):
    return plain(q, k, v, causal=True)


@pytest.mark.filterwarnings("ignore::cudnn_attn.FallbackWarning")
@pytest.mark.parametrize("attend", [causal, by_head])
def test_torch_func(attend, device, lenient):
    """`jacfwd` maps over `jvp`, and a consistency model takes the output's gradient too."""
    q, k, v = small(device, b=1, s=3, h=2, hg=1, d=8, dtype=torch.float32)
    weight, tangent = torch.tensor(0.7, device=device, requires_grad=True), torch.randn_like(q)

    def results(f):
        out, moved = torch.func.jvp(lambda x: f(weight * x, k, v), (q,), (tangent,))
        (gradient,) = torch.autograd.grad((out - moved.detach()).square().sum(), weight)
        many = torch.stack([q, -q]), torch.stack([tangent, q])
        mapped = torch.func.jvp(torch.vmap(lambda x: f(x, k, v)), many[:1], many[1:])[1]
        return out, moved, gradient, mapped, torch.func.jacfwd(f, (0, 1, 2))(q, k, v)

    torch.testing.assert_close(results(attend), results(of_formula))


def test_a_tangent_of_only_a_bias_slopes_or_a_captured_tensor():
    q, k, v = small("cpu", s=9, dtype=torch.float64)
    x, tangent = torch.rand(2, 4, dtype=torch.float64)
    by_key = torch.linspace(0, 3, 9, dtype=torch.float64)
    distances = (torch.arange(9)[:, None] - torch.arange(9)).abs()
    for options, table in (
        (lambda x: {"bias": (x[:, None] * by_key)[None, :, None]}, by_key.expand(9, 9)),
        (lambda x: {"alibi_slopes": x}, -distances),
        (lambda x: {"score_mod": lambda s, b, h, i, j: s + x[h] * j}, torch.arange(9).expand(9, 9)),
    ):
        got = torch.func.jvp(lambda x, o=options: ca.attention(q, k, v, **o(x)), (x,), (tangent,))
        wanted = torch.func.jvp(
            lambda x, t=table: plain(q, k, v, bias=x[:, None, None] * t), (x,), (tangent,)
        )
        torch.testing.assert_close(got, wanted)


def test_pages_are_copied_out():
    inputs = Inputs(
        padded(None, [20, 32], s_q=3, s_kv=32, page_size=16, dtype=torch.float64), "cpu"
    )
    given, tangent = inputs.for_inference(), torch.randn_like(inputs.q)
    unpaged = inputs.arguments({"k": inputs.k, "v": inputs.v})
    got, wanted = (
        torch.func.jvp(lambda q, x=x: ca.attention(**x | {"q": q}), (inputs.q,), (tangent,))
        for x in (given, unpaged)
    )
    torch.testing.assert_close(got, wanted)


def test_a_neighbours_nan_reaches_no_tangent():
    q, k, v = (x[0] for x in small("cpu", b=1, s=8, dtype=torch.float32))
    seqs, tangent = ca.Packed.from_lengths([3, 5]), torch.ones_like(v)
    tangent[1] = math.nan
    moved = torch.func.jvp(lambda v: ca.attention(q, k, v, seqs=seqs), (v,), (tangent,))[1]
    assert moved[:3].isnan().all()
    torch.testing.assert_close(moved[3:], torch.ones_like(moved[3:]))


def test_no_keys_give_zeros():
    q, k, v = small("cpu", s=4)
    moved = torch.func.jvp(lambda q: ca.attention(q, k[:, :0], v[:, :0]), (q,), (q,))[1]
    assert torch.equal(moved, torch.zeros_like(q))


def test_a_derivative_of_the_tangent_raises():
    q, k, v = small("cpu", s=4, dtype=torch.float32)

    def moved(x):
        return torch.func.jvp(lambda y: y * y + causal(y, k, v), (x,), (q,))[1]

    for derivative in (
        lambda: moved(q.clone().requires_grad_()).sum().backward(),
        lambda: torch.func.grad(lambda x: moved(x).sum())(q),
        lambda: torch.func.jvp(moved, (q,), (q,)),
    ):
        with pytest.raises(ca.UnsupportedError, match="second derivative"):
            derivative()


def test_fp8_raises():
    q, k, v = small("cpu", s=4)
    with pytest.raises(ca.UnsupportedError, match="forward-mode derivative in FP8"):
        torch.func.jvp(lambda q: ca.attention(q, k, v, scales=ca.Scales()), (q,), (q,))
