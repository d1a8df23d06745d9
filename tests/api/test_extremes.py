"""Scores that are huge, sharp or turned by the scale, and strides that pass 32 bits."""

import dataclasses

import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import CAUSAL, Case, Inputs, check, check_forward, packed, small

pytestmark = pytest.mark.usefixtures("lenient")


@pytest.mark.parametrize(
    ("dtype", "fill"), [(torch.float16, -1e9), (torch.bfloat16, -1e10), (torch.bfloat16, -1e30)]
)
def test_a_large_fill_hides_a_key(dtype, fill, place):
    device, engine = place
    if engine == "torch":
        pytest.skip("it takes no score_mod")
    for keys in (65, 700):
        q, k, v = small(device, b=1, s=1, s_kv=keys, h=1, hg=1, dtype=dtype)
        out = ca.attention(
            q, k, v, score_mod=lambda s, b, h, i, j: torch.where(j == 0, s, fill), engine=engine
        )
        assert torch.equal(out, v[:, :1])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("s_q", [1, 256])
def test_huge_logits_that_tie_share_the_weight(s_q, sign, place):
    device, engine = place
    if engine == "torch":
        pytest.skip("PyTorch's FlashAttention-2 gives 0")
    k = torch.full((1, 512, 1, 64), 20000, dtype=torch.float16, device=device)
    v = (torch.arange(512, device=device) // 256).to(k.dtype)[:, None, None].expand_as(k)
    out = ca.attention(sign * k[:, :s_q], k, 1 + v, engine=engine)
    torch.testing.assert_close(out, torch.full_like(out, 1.5))


FILLED = {
    "table": Case(s_q=200, bias="bq", mask=CAUSAL),
    "key_bias": Case(s_q=200, bias="b", bias_grad=False, mask=CAUSAL, layout="bhsd_bhsd_bhsd"),
    "packed": packed([90, 200], bias="hq", mask={"window": (40, 9)}, spare=3),
    "by_row": Case(s_q=200, bias="q", pattern="one_range", pattern_axes="b", mask=CAUSAL),
    "by_key": Case(s_q=200, bias="q", pattern="two_gaps", mask=CAUSAL),
    "tiled": Case(s_q=200, bias="q", pattern="dilated", pattern_axes="h", mask=CAUSAL),
}


@pytest.mark.parametrize("fill", [-1e9, -1e30])
@pytest.mark.parametrize("name", FILLED)
def test_a_row_under_a_large_bias_gets_the_gradient_of_its_output(name, fill, place):
    """In fp32 the bias absorbs the logits, so the row's keys share its weight evenly."""
    device, engine = place
    if (name, engine) == ("tiled", "cudnn"):
        pytest.skip("it takes no mask without structure")
    inputs = Inputs(dataclasses.replace(FILLED[name], engine=engine), device)
    inputs.bias[..., :70] = fill
    got, wanted = inputs.run(), inputs.expected(torch.float32)
    for result in wanted.keys() - {"lse"}:
        assert (got[result] - wanted[result]).norm() <= 0.01 * wanted[result].norm(), result


def test_so_does_a_row_that_a_score_mod_fills(place):
    device, engine = place
    if engine == "torch":
        pytest.skip("it takes no score_mod")
    q, k, v = small(device, hg=4, s=128, grad=True)
    out = ca.attention(
        q, k, v, score_mod=lambda s, b, h, i, j: torch.where(i < 70, -1e9, s), engine=engine
    )
    (dv,) = torch.autograd.grad(out[:, :64].sum(), v)
    torch.testing.assert_close(dv, torch.full_like(dv, 0.5))


def test_the_lse_of_such_a_row_has_a_gradient_of_1(place):
    device, engine = place
    q, k, v = small(device)
    bias = q.new_full((2, 4, 64, 64), -1e9, requires_grad=True)
    lse = ca.attention(q, k, v, bias=bias, return_lse=True, engine=engine)[1]
    (dbias,) = torch.autograd.grad(lse, bias, torch.ones_like(lse))
    torch.testing.assert_close(dbias, torch.full_like(dbias, 1 / 64))


@pytest.mark.parametrize("engine", ["reference", "torch"])
@pytest.mark.parametrize("fill", [-1e6, -1e8, torch.finfo(torch.float32).min])
def test_each_row_of_weights_sums_to_1_in_the_backward(fill, engine):
    q, k, v = small("cpu", hg=4, dtype=torch.float32, grad=True)
    out = ca.attention(q, k, v, bias=torch.full((1, 1, 64, 64), fill), engine=engine)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0].mean(1), torch.ones(2, 4, 64))


@pytest.mark.parametrize("scale", [-0.125, 0.0])
@pytest.mark.parametrize("inference", [False, True])
def test_the_scale_keeps_its_sign_in_split_kv(scale, inference, place):
    device, engine = place
    fields = {"h": 1, "hg": 1, "scale": scale, "inference": inference, "engine": engine}
    check(Case(b=1, s_q=2, s_kv=257, **fields), device)


@pytest.mark.gpu
@pytest.mark.parametrize("d", [64, 128])
def test_a_sink_key_leaves_dq_as_exact_as_an_eager_softmax_does(d, native):
    """`torch` runs FlashAttention-2, in which a row's largest weight is exactly 1."""
    errors, inputs = {}, Inputs(Case(b=1, s_q=2048, d=d, mask={"causal": True}), "cuda")
    inputs.q[..., 0], inputs.k[..., 0], inputs.k[:, 0, :, 0] = d**0.5, 0, 9
    inputs.v += 4
    inputs.dout += 1
    exact = inputs.expected(torch.float64)["dq"]
    for engine in (native, "torch"):
        q = inputs.q.clone().requires_grad_()
        out = ca.attention(q, inputs.k, inputs.v, causal=True, engine=engine)
        errors[engine] = (torch.autograd.grad(out, q, inputs.dout)[0] - exact).norm()
    assert errors[native] <= 1.5 * errors["torch"]


@pytest.mark.gpu
@pytest.mark.parametrize("s_q", [8, 1024])
def test_a_later_query_changes_no_earlier_bit(s_q, native):
    q, k, v = small("cuda", s=s_q, s_kv=1024, h=32, hg=32, d=128)
    changed = (q := 4 * q).clone()
    changed[:, -5:] = 8 * torch.randn_like(q[:, -5:])
    before, after = (ca.attention(x, k, v, causal=True, engine=native) for x in (q, changed))
    assert torch.equal(before[:, :-5], after[:, :-5])


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cudnn", None])
def test_a_stride_beyond_31_bits(engine, much_memory, all_engines):
    memory = torch.zeros(2**31 + 1024, dtype=torch.bfloat16, device="cuda")
    for strides in ((0, 2**31 + 64, 64, 1), (0, 64, 2**31 + 64, 1), (0, 2**30 + 64, 64, 1)):
        tensors = [memory.as_strided((1, 2, 2, 64), strides, 256 * i) for i in range(3)]
        for x in tensors:
            x.copy_(torch.randn(x.shape))
        for q in (tensors[0], tensors[0][:, :1]):
            out = ca.attention(q, *tensors[1:], engine=engine)
            check_forward(
                out, *(x.clone(memory_format=torch.contiguous_format) for x in (q, *tensors[1:]))
            )
        gradients = []
        for given in (tensors, [x.contiguous() for x in tensors]):
            leaves = [x.detach().requires_grad_() for x in given]
            out = ca.attention(*leaves, engine=engine)
            gradients.append(torch.autograd.grad(out, leaves, tensors[0].contiguous()))
        torch.testing.assert_close(*gradients)
