"""A function's types are PyTorch's: promotion, wrapping, rounding and fp64."""

import itertools
import math
import operator

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import cudnn_attn as ca
from cudnn_attn.functions.evaluation import Evaluation
from cudnn_attn.functions.program import Traced, parse
from cudnn_attn.functions.tracing import trace_mask_mod, trace_score_mod
from cudnn_attn.kernels.mask_tiles import pattern_kernels
from tests.support.cases import check_forward, small

CPU, N = torch.device("cpu"), 128
INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def rules(device):
    """Of a query and a key. Each shows other keys in fp32, or in integers that do not wrap."""
    n = torch.arange(N, device=device)
    seconds, powers = 1.7e9 + n.double(), 3 ** (n % 39)
    u8, i8, i16, i32 = ((n * 37_000_001).to(dtype) for dtype in INTEGERS[:4])
    f16, bf16 = (n * 0.1 + 100).half(), (n * 0.37).bfloat16()
    start = torch.tensor(1.7e9 + 60, dtype=torch.float64)  # on the CPU in any case
    return {
        "fp64": lambda i, j: (seconds[j] <= seconds[i]) & (seconds[i] - seconds[j] < 40.5),
        "fp64_numbers": lambda i, j: (
            (seconds[j] < 1.7e9 + 7.5) | (j + 1_700_000_000 > start) & ((i.double() + 1e9) % 2 < 1)
        ),
        "fp64_functions": lambda i, j: (
            (seconds[j].log() <= seconds[i].log())
            & (seconds[j].sqrt() ** 2.0 + 0.5 > seconds[i] - 50)
            & (seconds[j] // 3.0 != (seconds[i] - 9).floor() // 3.0)
        ),
        "wrapping": lambda i, j: (
            ((u8[i] - u8[j] < 100) ^ (i8[i] * i8[j] + 100 > 0) ^ (i16[i] + i16[j] < 0))
            ^ (~u8[j] > u8[i] << 1)
            ^ (i32[i] + i32[j] > i32[i])
            ^ (i32[j] * 2654435761 < 0)
        ),
        "casts": lambda i, j: ((i * 5).to(torch.uint8) > j) ^ ((j * 3).char() < 0),
        "powers": lambda i, j: (3 ** (j % 39) == powers[i]) | (u8[i] ** (j % 5).byte() == 1),
        "halves": lambda i, j: (
            (f16[i] + f16[j] > 212.3) ^ (bf16[j] * 3 <= bf16[i]) ^ ((j * 9).bfloat16() == i * 9)
        ),
    }


@pytest.mark.parametrize("name", rules("cpu"))
def test_in_a_mask(name, device):
    rule, on_cpu = rules(device)[name], rules("cpu")[name]
    wanted = create_mask(lambda b, h, i, j: on_cpu(i, j), 1, 1, N, N, "cpu")
    mask = ca.masks.from_function(lambda b, h, i, j: rule(i, j), 1, 1, N, N, device=device)
    assert torch.equal(mask.to_dense().cpu(), wanted) and 0 < mask.density < 1
    if device == "cpu":
        assert pattern_kernels(trace_mask_mod(lambda b, h, i, j: rule(i, j), CPU).text)[0].cubin(80)


@pytest.mark.parametrize("name", ["fp64", "wrapping", "powers", "halves"])
def test_in_a_score_mod(name, device, all_engines):
    rule, on_cpu, (q, k, v) = rules(device)[name], rules("cpu")[name], small(device, s=N)
    shown = create_mask(lambda b, h, i, j: on_cpu(i, j) | (i == j), 1, 1, N, N, "cpu")[0]

    def score_mod(score, b, h, i, j):
        return torch.where(rule(i, j) | (i == j), score, -math.inf)

    engine = "reference" if device == "cpu" else None
    out = ca.attention(q, k, v, score_mod=score_mod, engine=engine)
    check_forward(out, q, k, v, shown=shown.to(device))


def test_the_indices_of_a_mask_do_not_overflow(device):
    mask = ca.masks.from_function(
        lambda b, h, i, j: (i - j) ** 2 < 9, 1, 1, 1, 70000, device=device
    )
    assert mask.to_dense().sum() == 3


def entries(dtype):
    numbers = torch.tensor([1, 2, 3, 7, 100, 127, 200, 255, 301, 2049, 40000, 2**31 - 1, -1, -128])
    return (numbers.clamp(max=5000) * 0.37 if dtype.is_floating_point else numbers).to(dtype)


BINARY = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.mod, operator.floordiv),
    *(operator.lt, operator.eq, operator.and_, operator.xor, operator.lshift, operator.rshift),
    *(operator.pow, torch.maximum),
)


@pytest.mark.parametrize("op", BINARY, ids=lambda op: op.__name__)
def test_each_pair_of_types(op):
    tables = [entries(dtype) for dtype in (*INTEGERS, *FLOATS)]
    tables = [x.where(x != 0, 1) for x in tables]
    i, j = torch.arange(14)[:, None], torch.arange(14)
    compared = 0
    for a, b in itertools.product(tables, [*tables, 3, 100, 300, -2, 0.37, 74.0]):
        of_floats = a.is_floating_point() or torch.as_tensor(b).is_floating_point()
        if of_floats and op in (operator.pow, operator.floordiv):  # these differ in the last bit
            continue

        def function(i, j, a=a, b=b):
            return op(a[i], b[j] if torch.is_tensor(b) else b)

        try:
            wanted = function(i, j).expand(14, 14)
        except (RuntimeError, TypeError):
            continue

        def is_same(batch, h, i, j, function=function, wanted=wanted):
            found = function(i, j)
            assert found.dtype == wanted.dtype
            return (found == wanted[i, j]) | (found.isnan() & wanted[i, j].isnan())

        what = a.dtype, getattr(b, "dtype", b)
        assert ca.masks.from_function(is_same, 1, 1, 14, 14).to_dense().all(), what
        compared += 1
    assert compared >= 25


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("negative power", lambda x, b, h, q, k: x + q**-1),
        ("300 as an integer of torch.uint8", lambda x, b, h, q, k: x + q.byte().clamp(max=300)),
        ("dtype torch.uint16", lambda x, b, h, q, k: x + q.to(torch.uint16)),
    ],
)
def test_what_pytorch_cannot_do_is_refused(message, function):
    with pytest.raises(ca.UnsupportedError, match=f"score_mod: .*{message}"):
        ca.attention(*small("cpu"), score_mod=function)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_slopes_of_any_float_run_on_cudnn(dtype, device):
    (q, k, v), slopes = small(device), torch.rand(4, device=device).to(dtype) / 8

    def alibi(score, b, h, i, j):
        return score - slopes[h] * (i - j).abs()

    if device == "cpu":
        described = ca.describe(*(x.bfloat16() for x in (q, k, v)), score_mod=alibi)
        assert ca.explain(described, target="a100").forward.engine == "cudnn"
    out = ca.attention(q, k, v, score_mod=alibi, engine="cudnn" if q.is_cuda else None)
    wide = slopes.double()
    check_forward(out, q, k, v, score_mod=lambda x, h, i, j: x - wide[h] * (i - j).abs())


def test_cudnn_does_not_compare_fp64_in_fp32():
    start = torch.full((4,), 1.7e9, dtype=torch.float64)
    described = ca.describe(
        *(x.bfloat16() for x in small("cpu")),
        score_mod=lambda x, b, h, i, j: x.where(start[h] + j <= start[h] + i, -math.inf),
    )
    assert ca.explain(described, target="a100").forward.engine == "reference"


def test_a_program_that_mixes_fp64_loads_with_floats_runs():
    """Exported programs hold such texts."""
    text = "load:float64 0 4; maximum:float 0 5; cast:float 6"
    table = torch.tensor([1.0, 5.0], dtype=torch.float64)
    traced, j = Traced.checked("score_mod", text, "()", [table], CPU), torch.arange(2)
    found = Evaluation(parse(text), traced, (torch.tensor(3.0), j, j, j, j))
    assert found[7].tolist() == [3, 5] and pattern_kernels(text)[0].cubin(80)


def test_a_rounding_that_decides_nothing_is_left_out():
    texts = {
        trace_score_mod(lambda x, b, h, i, j, w=w: x + w[h] * (j - i) / 3, CPU).text
        for w in (torch.ones(4), torch.ones(4).bfloat16())
    }
    assert len({text.replace("bfloat16", "float32") for text in texts}) == 1
