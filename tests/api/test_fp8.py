"""FP8, against the formula in fp64 on the quantised inputs.

The error allowed is that of the roundings inside. One to e4m3 has a relative RMS error of up to
2**-4 / sqrt(3), and one to e5m2 of twice that. A forward makes two of the first kind, and a
backward adds two of the second.
"""

import dataclasses
import math

import cudnn
import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import CAUSAL, Case, Inputs, packed, padded, poison, sample, small
from tests.support.graphs import compiled
from tests.support.latent_rows import check_widened_rows

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROUNDING = 2**-4 / math.sqrt(3)
ALLOWED = {"out": math.sqrt(2) * ROUNDING, "lse": 0.005}
NATIVE = Case(s_q=256, d=128)
RECENT = cudnn.backend_version() >= 92400  # before, only a dense forward stays in FP8


def on_the_grid(case, device):
    """Inputs that FP8 holds exactly, with their scales."""
    inputs, scales = Inputs(case, device), {}
    for name, scale in (("q", 2.0**-6), ("k", 2.0**-5), ("v", 2.0**-4), ("dout", 2.0**-12)):
        x = getattr(inputs, name)
        x.copy_((x.float() / scale).to(E5M2 if name == "dout" else E4M3).float() * scale)
        scales[name] = scale
    return inputs, scales


def assert_near(inputs, got):
    exact = inputs.expected(torch.float64)
    for name, x in got.items():
        x, wanted = x.detach().double(), exact[name].detach()
        assert torch.equal(x.isinf(), wanted.isinf()), name
        finite = wanted.isfinite()
        error = (x - wanted)[finite].norm() / wanted[finite].norm()
        assert error <= ALLOWED.get(name, math.sqrt(2 + 2 * 4) * ROUNDING), (
            f"{name} is off by {error:.3f}"
        )


def native_passes():
    return [not any("widened" in text for text in r.workarounds) for r in ca.cached_plans()]


CASES = {
    "unmasked": (NATIVE, [True, RECENT]),
    "packed": (packed([70, 200, 1], spare=3, mask=CAUSAL), [RECENT, False]),
    "offset": (Case(s_q=100, s_kv=170, softcap=1.7, mask=CAUSAL), [False, False]),
    "causal": (dataclasses.replace(NATIVE, mask=CAUSAL), [True, False]),
    "window": (
        Case(s_q=200, d=128, layout="bhsd_bhsd_bhsd", mask={"window": (40, 0)}),
        [True, False],
    ),
    "odd_lengths": (
        Case(s_q=100, s_kv=170, d=128, hg=4, layout="bshd_bs2hd", dtype=torch.float16),
        [True, RECENT],
    ),
    "padded": (padded([128, 70], [100, 0], d=256), [RECENT, False]),
    "decode": (Case(s_q=1, s_kv=300, sink_logits=True), [False, False]),
    "deterministic": (dataclasses.replace(NATIVE, deterministic=True), [True, RECENT]),
}


@pytest.mark.parametrize("name", sample(CASES, 3))
def test_wide_tensors_are_quantised_and_differentiable(name, device):
    case, native = CASES[name]
    inputs, scales = on_the_grid(case, device)
    leaves = inputs.leaves()
    with poison():
        results = ca.attention(
            **leaves, **inputs.options, scales=ca.Scales(**scales), return_lse=True
        )
        got = inputs.differentiate(leaves, *results)
    assert got["out"].dtype == got["dq"].dtype == case.dtype
    assert_near(inputs, got)
    assert device == "cpu" or native_passes() == native


def test_on_a_flexible_plan(device, flexible_only):
    inputs, scales = on_the_grid(Case(s_q=77, mask=CAUSAL), device)
    assert_near(
        inputs, {"out": ca.attention(**inputs.for_inference() | {"scales": ca.Scales(**scales)})}
    )
    assert device == "cpu" or native_passes() == [False]  # it may get any number of keys


@pytest.mark.parametrize("keys", [1024, 4096, 32768])
def test_many_keys_whose_mean_is_not_zero(keys, device):
    q, k, v = small(device, b=1, s=64, h=1, hg=1, d=128, s_kv=keys)
    q, k, v = q.zero_(), k.zero_(), v.fill_(1)
    assert (ca.attention(q, k, v, scales=ca.Scales()).float() - 1).abs().max() <= ROUNDING
    assert device == "cpu" or native_passes() == [keys == 1024]


@pytest.mark.parametrize("case", [Case(b=1, h=1, hg=1, s_q=n, d=128) for n in (1024, 4096)])
def test_values_and_gradients_whose_mean_is_not_zero(case, device):
    inputs, scales = on_the_grid(case, device)
    inputs.v.abs_(), inputs.dout.abs_()
    leaves = inputs.leaves()
    results = ca.attention(**leaves, scales=ca.Scales(**scales), return_lse=True)
    got = inputs.differentiate(leaves, *results)
    assert_near(inputs, {name: got[name] for name in ("out", "lse", "dv")})


def test_given_scales_that_leave_most_of_the_range_unused(device):
    inputs = on_the_grid(NATIVE, device)[0]
    for x, dtype in ((inputs.q, E4M3), (inputs.k, E4M3), (inputs.v, E4M3), (inputs.dout, E5M2)):
        x.copy_(x.to(dtype))
    leaves, scales = inputs.leaves(), ca.Scales(1.0, 1.0, 1.0, out=2.0**-8, dout=1.0)
    results = ca.attention(**leaves, scales=scales, return_lse=True)
    assert_near(inputs, inputs.differentiate(leaves, *results))


@pytest.mark.parametrize("case", [NATIVE, CASES["offset"][0]])
def test_a_plan_on_fp8_tensors_reports_its_maxima(case, device):
    inputs, given = on_the_grid(case, device)
    q, k, v, dout = (
        ca.quantize(getattr(inputs, name), E5M2 if name == "dout" else E4M3, scale=scale)[0]
        for name, scale in given.items()
    )
    given |= {"out": 2.0**-6, "dq": 2.0**-10, "dk": 2.0**-9, "dv": 2.0**-8}
    scales = ca.Scales(**given, amax=torch.full((5,), math.nan, device=device))
    desc = ca.describe(q, k, v, **inputs.options, scales=scales, out_dtype=E4M3)
    plan = ca.plan_manager().get(
        dataclasses.replace(desc, is_training=True, bwd_tensor_type="e5m2"), device
    )
    with poison():
        out, lse = plan.forward(q, k, v, scales=scales)
        got = dict(
            zip(
                ("out", "dq", "dk", "dv"),
                (out, *plan.backward(dout, q, k, v, out, lse, scales=scales)),
                strict=True,
            )
        )
    assert [x.dtype for x in got.values()] == [E4M3, E5M2, E5M2, E5M2]
    got = {name: x.float() * given[name] for name, x in got.items()}
    assert_near(inputs, got)
    largest = torch.stack([x.abs().max() for x in got.values()])
    torch.testing.assert_close(scales.amax[[0, 2, 3, 4]], largest, rtol=2**-3, atol=0)
    assert (scales.amax[1] > 0) == (device == "cuda" and case is NATIVE and RECENT)


@pytest.mark.parametrize("size", [1e-3, 1.0, 300.0])
def test_chosen_scales_follow_the_real_tokens(size, device):
    inputs = Inputs(packed([70, 200], spare=3, mask=CAUSAL), device)
    inputs.v.mul_(size).nan_to_num_(1e30)
    given = inputs.for_inference()
    out = ca.attention(**given | {"scales": ca.Scales()})
    for x in (inputs.q, inputs.k, inputs.v):
        stored, scale = ca.quantize(x[:270])
        x[:270] = stored.float() * scale
    assert_near(inputs, {"out": out})


def test_compiled(device):
    torch.compiler.reset()
    inputs, scales = on_the_grid(CASES["causal"][0], device)

    def layer(q, k, v):
        stored = [
            ca.quantize(x, scale=scales[name])[0] for name, x in zip("qkv", (q, k, v), strict=True)
        ]
        first = ca.attention(
            *stored, causal=True, scales=ca.Scales(**scales), out_dtype=torch.float32
        )
        return first, ca.attention(
            q, k, v, causal=True, scales=ca.Scales(**scales), return_lse=True
        )

    first, second = compiled(layer, device)(**(leaves := inputs.leaves()))
    assert first.dtype == torch.float32
    assert_near(inputs, {"out": first})
    assert_near(inputs, inputs.differentiate(leaves, *second))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_quantize(source, dtype, device):
    x = torch.randn(3, 5001, device=device).to(source).T[1:]
    x[0, 0], x[1, 0], x[-1, -1], most = math.nan, -math.inf, -9, torch.finfo(dtype).max
    with poison():
        stored, scale = ca.quantize(x, dtype)
    assert stored.is_contiguous() and scale.item() == pytest.approx(9 / most)
    wanted = (x.float() * scale.reciprocal()).clamp(-most, most).to(dtype).float()
    torch.testing.assert_close(stored.float(), wanted, rtol=0, atol=0, equal_nan=True)
    assert ca.quantize(x[2:, 0], dtype, scale=1e-9)[0].float().abs().max() == most
    assert not ca.quantize(torch.zeros_like(x), dtype)[0].float().any()


def test_one_graph_in_fp8():
    desc = ca.FADescriptor(b=2, h=4, s_q=256, s_kv=256, d=128, fwd_tensor_type="e4m3")
    assert desc == dataclasses.replace(desc, bwd_tensor_type=E5M2, out_tensor_type="bf16")
    assert {"descale_q", "amax_out"} <= ca.build_graph(desc, target="h100").tensors.keys()
    assert {"scale_dp", "amax_dq"} <= ca.build_graph(
        desc, backward=True, target="h100"
    ).tensors.keys()
    with pytest.raises(ca.UnsupportedError, match="128 in a backward"):
        ca.build_graph(dataclasses.replace(desc, d=64), backward=True, target="h100")
    for name, value in (
        ("fwd_tensor_type", "e5m2"),
        ("bwd_tensor_type", "bf16"),
        ("kv_tensor_type", "fp16"),
    ):
        with pytest.raises(ca.InvalidInputError, match=name):
            dataclasses.replace(desc, **{name: value})


def fp8(*tensors):
    return [x.to(E4M3) for x in tensors]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("scales.*FP8", lambda q, k: ca.attention(*fp8(q, k, k))),
        ("scales.*a Scales", lambda q, k: ca.attention(q, k, k, scales=(1, 1, 1))),
        ("k.*dtype", lambda q, k: ca.attention(*fp8(q), k, k, scales=ca.Scales())),
        ("v.*dtype", lambda q, k: ca.attention(q, *fp8(k), k, scales=ca.Scales())),
        ("scales.q.*only k and v", lambda q, k: ca.attention(q, *fp8(k, k), scales=ca.Scales(1.0))),
        ("out_dtype", lambda q, k: ca.attention(q, k, k, out_dtype=torch.float16)),
        ("out_dtype", lambda q, k: ca.attention(q, k, k, scales=ca.Scales(), out_dtype=E5M2)),
        ("scales.out", lambda q, k: ca.attention(q, k, k, scales=ca.Scales(), out_dtype=E4M3)),
        (
            "q.*requires a gradient",
            lambda q, k: ca.attention(*fp8(q.requires_grad_(), k, k), scales=ca.Scales()),
        ),
        (
            "scales.k.*meta",
            lambda q, k: ca.attention(q, k, k, scales=ca.Scales(k=torch.ones(1, device="meta"))),
        ),
        ("scales.q.*one float32", lambda q, k: ca.Scales(q=torch.ones(2))),
        ("scales.k.*one float32", lambda q, k: ca.Scales(k=torch.ones(2, 1))),
        ("v.*above 0", lambda q, k: ca.Scales(v=0.0)),
        ("k.*or torch.float8_e4m3fn", lambda q, k: ca.attention(q, k.to(E5M2), k.to(E5M2))),
        ("amax", lambda q, k: ca.Scales(amax=torch.zeros(4))),
        ("dtype", lambda q, k: ca.quantize(q, torch.int8)),
        ("x.*dtype", lambda q, k: ca.quantize(q.double())),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises(ca.InvalidInputError, match=message):
        call(*small("cpu")[:2])


def test_deepseeks_fp8_rows(device):
    check_widened_rows(device)
