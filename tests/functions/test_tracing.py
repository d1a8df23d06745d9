"""Traced functions: each operation and its derivative, in PyTorch and in CUDA."""

import math

import pytest
import torch
from torch.nn import functional

import cudnn_attn as ca
from cudnn_attn.functions.derivative import derivative
from cudnn_attn.functions.evaluation import Evaluation
from cudnn_attn.functions.tracing import trace_mask_mod, trace_score_mod
from cudnn_attn.kernels.mask_tiles import pattern_kernels
from tests.support.cases import check_forward, sample, small
from tests.support.graphs import compiled

CPU = torch.device("cpu")

# Of a score `x`, a captured number `w`, and two integers.
EXPRESSIONS = {
    "arithmetic": lambda x, w, i, j: (2 - x) * w / (1.5 + x * x) + -x + 1 / w + i / 3,
    "powers": lambda x, w, i, j: x**3 + w.abs() ** x + 2**x + (i % 5) ** 2 + x.square() ** 0.5,
    "exponentials": lambda x, w, i, j: x.exp() + torch.exp2(x * w) + x.expm1(),
    "logarithms": lambda x, w, i, j: (y := x.abs() + 1).log() + y.log2() + y.log1p() + y.log10(),
    "roots": lambda x, w, i, j: (y := x * x + w * w).sqrt() + y.rsqrt() + y.reciprocal(),
    "curves": lambda x, w, i, j: x.tanh() + (x * w).sigmoid() + x.sin() * w.cos() + torch.erf(x),
    "activations": lambda x, w, i, j: (
        functional.relu(x) + functional.silu(x) + functional.gelu(x) + functional.softplus(x * w)
    ),
    "rounding": lambda x, w, i, j: (
        x * (x.floor() + x.ceil() + (x * 3).round() + x.trunc() + x.sign())
    ),
    "extremes": lambda x, w, i, j: (
        torch.maximum(x, w) + torch.min(x, w * 2) + x.clamp(-0.5, 0.7) + torch.clamp(i - j, min=2)
    ),
    "division": lambda x, w, i, j: x * ((i - j) // 4 + (i - j) % -3 + torch.fmod(j - i, 5)),
    "more_division": lambda x, w, i, j: (
        x % w
        + torch.fmod(x, w)
        + (i + 0.1) // 0.75
        + torch.div(i - j, j + 1, rounding_mode="trunc")
    ),
    "bits": lambda x, w, i, j: x * ((i & j) + (i | 5) - (i ^ j) + (~i >> 2) + (j << 1)),
    "logic": lambda x, w, i, j: torch.where(
        torch.logical_xor(i > j, (i != 3) & ~(j <= 9)) | (i == 2 * j), x, x.new_ones(()) * w
    ),
    "casts": lambda x, w, i, j: (
        (x * 5).int() * x + (i > j).to(x.dtype) + (i.long() * 2**33 // 2**32).float() + j.bool()
    ),
    "rectifiers": lambda x, w, i, j: (
        functional.leaky_relu(x, 0.2)
        + functional.elu(x * w, 1.5)
        + functional.selu(x)
        + functional.celu(x, 0.7)
        + functional.hardtanh(x)
        + functional.relu6(x * 4)
        + functional.hardswish(x * 2)
        + torch.nn.LeakyReLU(inplace=True)(x * w)
    ),
    "more_activations": lambda x, w, i, j: (
        functional.gelu(x, approximate="tanh")
        + functional.mish(x)
        + functional.logsigmoid(x * w)
        + functional.softsign(x)
        + functional.softplus(x, 2, 3)
        + functional.tanhshrink(x)
    ),
    "sums": lambda x, w, i, j: (
        torch.logaddexp(x, w)
        + torch.logaddexp2(x, -w)
        + torch.add(x, i, alpha=2)
        + x.lerp(w, 0.25)
        + torch.addcmul(x, x, w, value=3)
        + torch.xlogy(x, w)
        + (w / 2).logit()
    ),
    "detached": lambda x, w, i, j: x * x.detach() + (w * x).detach() * w + i.detach(),
    "other_names": lambda x, w, i, j: (
        torch.multiply(x, w).clip(max=1).absolute().type_as(w)
        + (x.isnan() | x.isinf() | ~x.isfinite() | i.greater(j).logical_not())
        + torch.zeros_like(x, device=x.device)
        + torch.full_like(w, 2) * x.new_full((), 3).nan_to_num()
    ),
    "methods": lambda x, w, i, j: x.where(i < j, w).masked_fill(j >= 30, 2.0).add(i).mul(w),
}


def setting(name, device, dtype):
    table = (torch.rand(40, device=device, dtype=dtype) + 0.5).requires_grad_()
    scores = torch.randn(40, 40, device=device, dtype=dtype).requires_grad_()
    i, j = torch.meshgrid(*[torch.arange(40, device=device)] * 2, indexing="ij")
    return table, scores, i, j, EXPRESSIONS[name](scores, table[j], i, j)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_and_derivatives(name):
    table, scores, i, j, wanted = setting(name, "cpu", torch.float64)
    traced = trace_score_mod(lambda x, b, h, q, k: EXPRESSIONS[name](x, table[k], q, k), CPU)
    found = derivative(traced.text)
    values = Evaluation(found.steps, traced, (scores.detach(), i, i, i, j))
    torch.testing.assert_close(values[found.result], wanted.detach(), rtol=1e-6, atol=1e-6)
    slopes = torch.autograd.grad(wanted.sum(), (scores, table), materialize_grads=True)
    torch.testing.assert_close(values[found.slope].expand(40, 40), slopes[0])
    by_table = sum((values[by] for _, by in found.by_loads), torch.zeros_like(slopes[0]))
    torch.testing.assert_close(by_table.sum(0), slopes[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sample(EXPRESSIONS, every=5))
def test_values_in_a_kernel(name, device):
    """A mask tells where the function is near what PyTorch finds. With no GPU it only compiles."""
    table, scores, _, _, wanted = setting(name, device, torch.float32)

    def is_near(b, h, q, k):
        error = EXPRESSIONS[name](scores[q, k], table[k], q, k) - wanted[q, k]
        return error.abs() <= 1e-4 * (1 + wanted[q, k].abs())

    assert ca.masks.from_function(is_near, None, None, 40, 40).to_dense().all()
    if device == "cpu":
        assert pattern_kernels(trace_mask_mod(is_near, CPU).text)[0].cubin(80)


@pytest.mark.parametrize(
    "function",
    [functional.elu, functional.softplus, functional.mish, lambda x: torch.logaddexp(x, -x)],
)
def test_the_side_that_is_not_taken_may_overflow(function):
    scores, zero = torch.tensor([-200.0, -1, 0, 1, 200], requires_grad=True), torch.tensor(0)
    traced = trace_score_mod(lambda x, b, h, q, k: function(x), CPU)
    found = derivative(traced.text)
    values = Evaluation(found.steps, traced, (scores.detach(), *[zero] * 4))
    torch.testing.assert_close(values[found.result], wanted := function(scores))
    torch.testing.assert_close(values[found.slope], *torch.autograd.grad(wanted.sum(), scores))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (lambda t, h, i, j: t[i, :][j][h], lambda t, h, i, j: t[i, j, h]),
        (lambda t, h, i, j: t[:, j][i, h], lambda t, h, i, j: t[i, j, h]),
        (lambda t, h, i, j: t[..., h][i][..., j], lambda t, h, i, j: t[i, j, h]),
        (lambda t, h, i, j: t[i, 1:, ::2][j, -1], lambda t, h, i, j: t[i, j + 1, 2]),
        (lambda t, h, i, j: t[i, j, 1:2].squeeze(-1), lambda t, h, i, j: t[i, j, 1]),
        (lambda t, h, i, j: 2 * t[i, j, :1], lambda t, h, i, j: 2 * t[i, j, 0]),
        (lambda t, h, i, j: t[i].detach().double()[j, h], lambda t, h, i, j: t[i, j, h]),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_indices_may_come_in_parts(given, meant, is_compiled, fresh_compiler):
    table = torch.randn(6, 6, 3)
    wanted = meant(table, *torch.meshgrid(*map(torch.arange, (3, 5, 5)), indexing="ij"))

    def make():
        return ca.masks.from_function(lambda b, *x: given(table, *x) == wanted[x], 1, 3, 5, 5)

    assert (compiled(make, "cpu") if is_compiled else make)().to_dense().all()


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "half", "bfloat16", "double"]
)
def test_a_negative_index_counts_from_the_end(dtype, device):
    table = (torch.randn(9, 14, device=device) * 3).abs().int().to(getattr(torch, dtype))[:, ::2]
    rows = torch.tensor([-9, -1, 0, 8], device=device)
    mask = ca.masks.from_function(lambda b, h, q, k: table[rows[q]][k - 7] > 0.5, 1, 1, 4, 14)
    wanted = table[[0, 8, 0, 8]].repeat(1, 2) > 0.5
    assert torch.equal(mask.to_dense()[0, 0], wanted)


def test_a_captured_tensor_may_have_a_huge_stride_or_size(device):
    row = torch.arange(8, device=device).as_strided((1, 8), (2**40, 1))
    wide = torch.arange(8, device=device)[:, None].expand(8, 2**33)
    functions = (
        lambda b, h, q, k: row[0, k] <= q,
        lambda b, h, q, k: wide[k, q + 2**32] <= wide[q, -1],
    )
    for function in functions:
        mask = ca.masks.from_function(function, 1, 1, 8, 8)
        assert torch.equal(mask.to_dense()[0, 0].cpu(), torch.ones(8, 8).tril().bool())
        assert device == "cuda" or pattern_kernels(trace_mask_mod(function, CPU).text)[0].cubin(80)


def test_a_score_mod_reads_past_2_to_the_31(device, all_engines):
    """Only two rows of the memory are ever touched."""
    (q, k, v), rows = small(device), torch.randint(4, (2, 64), device=device, dtype=torch.uint8)
    table = rows.new_empty(2**31 + 128).as_strided((2, 64), (2**31 + 64, 1)).copy_(rows)
    out = ca.attention(q, k, v, score_mod=lambda x, b, h, i, j: x + table[i % 2, j])
    check_forward(out, q, k, v, score_mod=lambda x, h, i, j: x + rows[i % 2, j])


TABLE = torch.zeros(4, 4)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("`lgamma`", lambda x, b, h, q, k: torch.lgamma(x)),
        ("`add_`", lambda x, b, h, q, k: x.add_(1)),
        ("`add` with these", lambda x, b, h, q, k: x.add(q, beta=2)),
        ("`dropout`, which needs", lambda x, b, h, q, k: functional.dropout(x)),
        ("`rand_like`", lambda x, b, h, q, k: torch.rand_like(x)),
        ("`item`", lambda x, b, h, q, k: x.item()),
        ("with axes", lambda x, b, h, q, k: x.new_ones(3)),
        ("`max_norm`", lambda x, b, h, q, k: functional.embedding(q, TABLE, max_norm=1.0)[h]),
        ("`if`", lambda x, b, h, q, k: x if q > k else -x),
        ("`if`", lambda x, b, h, q, k: x * max(q, k)),
        ("`bitwise_and` on a float", lambda x, b, h, q, k: x & q),
        ("no index", lambda x, b, h, q, k: x + TABLE[q]),
        ("no index", lambda x, b, h, q, k: x + TABLE),
        ("more indices", lambda x, b, h, q, k: TABLE[b, h, q]),
        ("no integer", lambda x, b, h, q, k: TABLE[x, q]),
        ("no index", lambda x, b, h, q, k: TABLE[:, q]),
        ("slice with a traced", lambda x, b, h, q, k: TABLE[h, q:][0]),
        ("NoneType", lambda x, b, h, q, k: None),
        ("more than 16", lambda x, b, h, q, k: sum((TABLE + n)[q, k] for n in range(17))),
    ],
)
def test_what_it_lacks_is_named(message, function):
    with pytest.raises(ca.UnsupportedError, match=f"score_mod: .*{message}"):
        ca.attention(*small("cpu"), score_mod=function)
    assert ca.cache_info().misses == 0


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("a function", 5),
        ("a function.*positional", lambda x: x),
        ("a function.*raises", lambda x, b, h, q, k: math.exp(x)),
        ("cpu, got one on meta", lambda x, b, h, q, k: TABLE.to("meta")[q, k]),
        ("empty", lambda x, b, h, q, k: TABLE[:0][q, k]),
        ("complex", lambda x, b, h, q, k: TABLE.cfloat()[q, k]),
    ],
)
def test_a_bad_function(message, function):
    with pytest.raises(ca.InvalidInputError, match=f"score_mod.*{message}"):
        ca.attention(*small("cpu"), score_mod=function)


@pytest.mark.parametrize(
    "text",
    ["", "x", "add:float 0 5", "exit:float 0", "add:void 0 0", "load:float32 17", "neg:float 0;"],
)
def test_a_descriptor_takes_only_a_program(text):
    with pytest.raises(ca.InvalidInputError, match="score_mod"):
        ca.FADescriptor(b=1, h=1, s_q=1, s_kv=1, d=8, score_mod=text)
