"""The SDPA adapter, beside PyTorch's own function."""

import random
import threading

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, bias, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorchs
from torch.utils.checkpoint import checkpoint

import cudnn_attn as ca
from cudnn_attn.compat import sdpa
from tests.support import formula
from tests.support.cases import sample

ours = sdpa.scaled_dot_product_attention


def results(function, tensors, options, dtype):
    leaves = {
        name: x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x
        for name, x in tensors.items()
    }
    with sdpa_kernel(SDPBackend.MATH):
        out = function(**leaves, **options)
    seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    out.backward(seed.to(tensors["query"].dtype).to(out))
    return {"out": out} | {f"d{name}": x.grad for name, x in leaves.items() if x.requires_grad}


def plainly(query, key, value, **options):
    """PyTorch's math, which would otherwise compute in fp32 whatever the dtype."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        return pytorchs(query, key, value, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


def check(tensors, options, for_pytorch=None):
    dtype, for_pytorch = tensors["query"].dtype, for_pytorch or options
    got = results(ours, tensors, options, dtype)
    exact, rough = (results(plainly, tensors, for_pytorch, each) for each in (torch.float64, dtype))
    for name in exact:
        formula.assert_close(name, got[name], exact[name], rough[name], dtype)


def noise(device, *shapes):
    tensors = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    return dict(zip(("query", "key", "value"), tensors, strict=True))


@pytest.mark.long
@pytest.mark.parametrize("dtype", sample([torch.bfloat16, torch.float16], 0), ids=str)
def test_pytorchs_own_samples(dtype, device):
    from torch.testing._internal.common_methods_invocations import op_db

    (op,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples, kept = list(op.sample_inputs(device, dtype)), []
    assert len(samples) > 20
    for each in samples:
        tensors = dict(zip(("query", "key", "value"), (each.input, *each.args), strict=True))
        options = dict(each.kwargs)
        tensors |= {"attn_mask": options.pop("attn_mask")} if "attn_mask" in options else {}
        if options.get("dropout_p"):
            kept.append(check_dropout(tensors, options))
        check(tensors, options | {"dropout_p": 0.0})
    assert abs(torch.cat(kept).float().mean() - 0.5) < 0.07


def check_dropout(tensors, options):
    """The masks are not PyTorch's. One-hot values show each weight as dropped or scaled."""
    v = tensors["value"]
    given = tensors | {"value": torch.eye(*v.shape[-2:]).to(v).expand(v.shape).contiguous()}
    got, whole = ours(**given, **options), ours(**given, **options | {"dropout_p": 0.0})
    kept = got != 0
    torch.testing.assert_close(
        got[kept], whole[kept] / (1 - options["dropout_p"]), atol=1e-2, rtol=0
    )
    return kept[whole > 1e-3]


@pytest.mark.parametrize("seed", sample(range(40), 3))
def test_random_broadcasts(seed, device):
    draw = random.Random(seed)
    leading = draw.choice([(), (4,), (2, 4), (2, 4), (3, 2, 4)])
    s_q, s_kv, grouped = draw.randint(1, 70), draw.randint(3, 70), bool(leading) and seed % 2 == 0

    def some_of(shape, least=0):
        kept = shape[draw.randint(0, max(len(shape) - least, 0)) * (draw.random() < 0.3) :]
        return tuple(1 if draw.random() < 0.25 else size for size in kept)

    heads = [
        (*some_of(leading[:-1]), draw.choice([1, 2])) if grouped else some_of(leading) for _ in "kv"
    ]
    tensors = noise(device, (*leading, s_q, 32), (*heads[0], s_kv, 32), (*heads[1], s_kv, 16))
    if leading and draw.random() < 0.5:
        tensors["query"] = tensors["query"].transpose(-2, -3).contiguous().transpose(-2, -3)
    options = {"enable_gqa": grouped, "scale": draw.choice([None, 0.3])}
    kind = draw.choice(["causal", "bool", "float", None])
    mask = torch.randn((*some_of((*leading, s_q), 1), s_kv), device=device, dtype=torch.bfloat16)
    if kind in ("bool", "float"):
        tensors["attn_mask"] = mask > -0.5 if kind == "bool" else mask
    check(tensors, options | {"is_causal": kind == "causal"})


def test_a_mask_that_broadcasts_over_keys_and_a_query_that_does_over_heads():
    tensors = noise("cpu", (2, 1, 9, 8), (2, 3, 5, 8), (1, 3, 5, 8))
    check(tensors | {"attn_mask": torch.rand(9, 1) < 0.5}, {})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_mask_of_the_least_float_gives_no_nan(dtype, device):
    """Rows that it hides whole are padding, whose values nobody reads."""
    tensors = noise(device, *[(2, 4, 200, 64)] * 3)
    shown = torch.ones(200, 200, device=device).tril().bool() & (
        torch.arange(200, device=device) >= 140
    )
    mask = torch.zeros(200, 200, device=device, dtype=dtype).masked_fill(
        ~shown, torch.finfo(dtype).min
    )
    real = shown.any(-1, keepdim=True)
    got = results(lambda **x: ours(**x, attn_mask=mask) * real, tensors, {}, torch.bfloat16)
    exact, rough = (
        results(plainly, tensors, {"attn_mask": shown}, x) for x in (torch.float64, torch.bfloat16)
    )
    for name in exact:
        formula.assert_close(name, got[name], exact[name], rough[name], torch.bfloat16)


@pytest.mark.parametrize("make", [bias.causal_lower_right, bias.causal_upper_left])
def test_causal_bias_objects(make, device):
    tensors = noise(device, (2, 4, 30, 64), (2, 4, 70, 64), (2, 4, 70, 64))
    dense = torch.ones(30, 70, device=device).tril(40 * (make is bias.causal_lower_right)).bool()
    check(tensors, {"attn_mask": make(30, 70)}, {"attn_mask": dense})
    assert all(record.descriptor.bias_type == "no_bias" for record in ca.cached_plans())


@pytest.mark.parametrize("kind", sample(["self", "cross", "holes", "one_head"], 2))
def test_jagged_tensors(kind, device):
    offsets = torch.tensor([0, 40, 41, 130], device=device)
    lengths = torch.tensor([33, 1, 70], device=device) if kind == "holes" else None
    key_offsets = torch.tensor([0, 9, 100, 130], device=device) if kind == "cross" else offsets
    heads = [()] * 3 if kind == "one_head" else [(4,), (2,), (2,)]
    tensors, axis = noise(device, *[(130, *h, 64) for h in heads]), len(heads[0]) + 1
    options = {"is_causal": True, "enable_gqa": kind != "one_head"}

    def nested(query, key, value):
        return [
            torch.nested.nested_tensor_from_jagged(x, at, lengths).transpose(1, axis)
            for x, at in ((query, offsets), (key, key_offsets), (value, key_offsets))
        ]

    def whole(**given):
        inputs = nested(**given)
        out = ours(*inputs, **options)
        assert out.shape == inputs[0].shape
        return out.transpose(1, axis).values()

    def one_by_one(query, key, value):
        out = torch.zeros_like(query)
        for i in range(3):
            rows, keys = (
                slice(at[i], at[i + 1] if lengths is None else at[i] + lengths[i])
                for at in (offsets, key_offsets)
            )
            parts = (x.movedim(0, -2) for x in (query[rows], key[keys], value[keys]))
            out[rows] = plainly(*parts, **options).movedim(-2, 0)
        return out

    got = results(whole, tensors, {}, torch.bfloat16)
    exact, rough = (results(one_by_one, tensors, {}, x) for x in (torch.float64, torch.bfloat16))
    for name in exact:
        formula.assert_close(name, got[name], exact[name], rough[name], torch.bfloat16)


@pytest.mark.parametrize("enable_gqa", [False, True])
def test_a_ragged_batch_axis_must_have_the_same_lengths_on_both_sides(enable_gqa):
    (q, k), offsets = torch.randn(2, 6, 4, 8), torch.tensor([0, 2, 6])
    query, key, other = (
        torch.nested.nested_tensor_from_jagged(x, at)
        for x, at in ((q, offsets), (k, offsets), (k, torch.tensor([0, 4, 6])))
    )
    got = ours(query, key, key, enable_gqa=enable_gqa)
    torch.testing.assert_close(got.values(), plainly(q, k, k))
    with pytest.raises(ca.InvalidInputError, match=r"^key: .*lengths"):
        ours(query, other, other, enable_gqa=enable_gqa)


def calls():
    info = ca.cache_info(all_threads=True)
    return info.hits + info.misses


def test_patch_routes_every_way_of_calling_and_then_ends():
    q = torch.randn(1, 2, 8, 8, requires_grad=True)
    layer = torch.nn.TransformerEncoderLayer(16, 2, dropout=0.0, batch_first=True).eval()
    x = torch.randn(2, 8, 16)
    wanted = layer(x)

    def attend(q):
        return functional.scaled_dot_product_attention(q, q, q)

    with pytest.raises(KeyError), sdpa.patch():
        with sdpa.patch():
            pytorchs(q, q, q)
        assert calls() == 1
        pytorchs(q, q, q, attn_mask=bias.causal_lower_right(8, 8))
        assert calls() == 2
        with torch.no_grad():
            torch.testing.assert_close(layer(x), wanted)
        assert calls() == 3
        checkpoint(attend, q, use_reentrant=False).sum().backward()
        assert calls() == 5
        seen = []
        thread = threading.Thread(target=lambda: seen.append((attend(q), ca.cache_info().misses)))
        thread.start()
        thread.join()
        assert seen[0][1] == 1
        raise KeyError
    before = calls()
    attend(q)
    assert functional.scaled_dot_product_attention is pytorchs and calls() == before


def test_a_compiled_model_is_patched_too():
    def attend(q):
        return functional.scaled_dot_product_attention(q, q, q, is_causal=True)

    q, compiled = (
        torch.randn(1, 2, 8, 8),
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
    )
    wanted = compiled(q)
    with sdpa.patch():
        torch.testing.assert_close(compiled(q), wanted)
    assert calls() == 1


def test_dropping_everything_gives_zeros():
    assert not ours(**noise("cpu", *[(2, 5, 8)] * 3), dropout_p=1.0).any()


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("key: .*enable_gqa", {"key": torch.zeros(2, 2, 5, 8)}),
        ("value: .*divisor", {"value": torch.zeros(2, 3, 5, 8), "enable_gqa": True}),
        ("key: .*broadcast", {"key": torch.zeros(3, 4, 5, 8)}),
        ("key: .*dtype", {"key": torch.zeros(2, 4, 5, 8).double()}),
        ("query: ", {"query": torch.zeros(8)}),
        ("attn_mask: .*broadcasts", {"attn_mask": torch.zeros(5, 4)}),
        ("attn_mask: .*dtype", {"attn_mask": torch.zeros(5, 5).long()}),
        ("attn_mask: .*lengths", {"attn_mask": bias.causal_upper_left(5, 6)}),
        ("is_causal: ", {"attn_mask": bias.causal_upper_left(5, 5), "is_causal": True}),
        ("dropout_p: ", {"dropout_p": 1.5}),
    ],
)
def test_bad_input(message, changes):
    with pytest.raises(ca.InvalidInputError, match=f"^{message}"):
        ours(**dict.fromkeys(("query", "key", "value"), torch.zeros(2, 4, 5, 8)) | changes)
