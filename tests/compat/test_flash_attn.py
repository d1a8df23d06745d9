"""The flash-attn adapter, beside the dense formula."""

import dataclasses
import inspect
import random

import numpy as np
import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.compat import flash_attn as fa
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from tests.support import formula
from tests.support.cases import Case, Inputs, check_forward, packed, sample, small
from tests.support.programs import python

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,"
    " alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
BOUNDS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, {TAIL}",
    "flash_attn_kvpacked_func": f"q, kv, {TAIL}",
    "flash_attn_varlen_func": f"q, k, v, {BOUNDS}, {TAIL}, block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {BOUNDS}, {TAIL}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None,"
    " rotary_sin=None, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None,"
    " block_table=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,"
    " rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False",
    "unpad_input": "hidden_states, attention_mask, unused_mask=None",
    "pad_input": "hidden_states, indices, batch, seqlen",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(fa, name)).parameters.values()
    bare = [str(each.replace(annotation=inspect.Parameter.empty)) for each in parameters]
    assert ", ".join(bare) == SIGNATURES[name]


def random_scores(draw):
    window = draw.choice([(None, None), (None, None), (17, None), (5, 9), (None, 3)])
    return {
        "mask": {"causal": draw.random() < 0.5, "window": window},
        "scale": draw.choice([None, 0.2]),
        "softcap": draw.choice([None, None, 5.0]),
        "alibi": draw.choice([None, None, "h", "bh"]),
    }


def flash_options(mask, scale, softcap, slopes):
    window = tuple(-1 if side is None else side for side in mask["window"])
    options = {"softmax_scale": scale, "causal": mask["causal"], "window_size": window}
    return options | {"softcap": softcap or 0.0, "alibi_slopes": slopes}


@pytest.mark.parametrize("seed", sample(range(24), 3))
def test_random_training_calls(seed, device):
    draw, varlen, joined = random.Random(seed), seed % 2, ["", "kvpacked_", "qkvpacked_"][seed % 3]
    own_keys = joined != "qkvpacked_"
    fields = random_scores(draw) | {"hg": draw.choice([1, 2, 4]) if own_keys else 4}
    fields |= {"dtype": draw.choice([torch.bfloat16, torch.float16]), "d": draw.choice([40, 64])}
    fields |= {"deterministic": draw.random() < 0.2, "dropout_p": draw.choice([0, 0, 0, 0.2])}
    lens_q, lens_kv = ([draw.randint(3, 150) for _ in range(3)] for _ in range(2))
    lens_kv = lens_kv if own_keys and draw.random() < 0.6 else None
    if varlen:
        case = packed(lens_q, lens_kv, maxima=True, **fields)
    else:
        case = Case(s_q=lens_q[0], s_kv=lens_kv and lens_kv[0], **fields)
    inputs = Inputs(case, device)
    leaves = inputs.leaves()
    q, k, v = leaves.values()
    operands = {"": [q, k, v], "kvpacked_": [q, torch.stack([k, v], -3)]}.get(joined)
    operands = operands or [torch.stack([q, k, v], -3)]
    if varlen:
        info = SeqlenInfo.of(q, k, inputs.seqs, "thd")
        both = [info.starts_q, info.starts_kv, info.max_len_q, info.max_len_kv]
        operands += both if own_keys else both[::2]
    options = flash_options(case.mask, case.scale, case.softcap, inputs.slopes)
    options |= {"deterministic": case.deterministic, "dropout_p": case.dropout_p}
    function = getattr(fa, f"flash_attn_{'varlen_' * varlen}{joined}func")
    if case.dropout_p:  # the adapter draws what this draws
        torch.manual_seed(1)
        inputs.rng = torch.randint(2**62, (2,), device=device)
        torch.manual_seed(1)
    out, lse, weights = function(*operands, **options, return_attn_probs=True)
    assert bool(weights.numel()) == bool(case.dropout_p)
    if case.dropout_p and device == "cuda":  # the adapter leaves cuDNN out
        inputs.case = dataclasses.replace(case, engine="sm80")
    inputs.compare(inputs.differentiate(leaves, out, lse))


@pytest.mark.parametrize("varlen", [False, True])
def test_s_dmask_has_the_weights_and_what_dropout_kept(varlen, device):
    fields = {"mask": {"causal": True}, "dropout_p": 0.3}
    case = packed([70, 0, 9], [300, 5, 9], maxima=True, **fields) if varlen else Case(**fields)
    inputs = Inputs(case, device)
    operands, seqs = (inputs.q, inputs.k, inputs.v), inputs.seqs
    if varlen:
        operands += seqs.cu_seqlens_q, seqs.cu_seqlens_kv, seqs.max_len_q, seqs.max_len_kv
    function = fa.flash_attn_varlen_func if varlen else fa.flash_attn_func
    out, _, signed = function(*operands, 0.3, causal=True, return_attn_probs=True)
    assert signed.shape == (case.b, 4, 128, 384 if varlen else 128)
    factors = []
    for i, ((_, rows), (_, keys)) in enumerate(zip(inputs.spans_q, inputs.spans_kv, strict=True)):
        own = signed[i, :, :rows, :keys].float()
        torch.testing.assert_close(own.abs().sum(-1), own.new_ones(4, rows), atol=0.01, rtol=0)
        assert not signed[i, :, rows:].any() and not signed[i, :, :, keys:].any()
        factors.append((~own.signbit()).double() / 0.7)
    exact, rough = (
        inputs.formula(inputs.leaves(x), factors)[0] for x in (torch.float64, out.dtype)
    )
    formula.assert_close("out", out, exact, rough, out.dtype)


@pytest.mark.parametrize("pair", [list, torch.tensor, np.array, lambda x: tuple(torch.tensor(x))])
@pytest.mark.parametrize(("given", "window"), [((5, -1), (5, None)), ((0, 7), (0, 7))])
def test_a_window_is_any_pair_of_integers(pair, given, window):
    q, k, v = small("cpu")
    out = fa.flash_attn_func(q, k, v, window_size=pair(given))
    assert torch.equal(out, ca.attention(q, k, v, window=window))


def rotated(x, positions, cos, sin, interleaved):
    """(tokens, heads, d) as complex numbers."""
    pairs, x = cos.shape[1], x.double().clone()
    a = torch.arange(pairs) * (2 if interleaved else 1)
    b = a + (1 if interleaved else pairs)
    turn = torch.complex(cos.double(), sin.double())[positions][:, None]
    z = torch.complex(x[..., a], x[..., b]) * turn
    x[..., a], x[..., b] = z.real, z.imag
    return x


@pytest.mark.parametrize("seed", sample(range(30), 3))
def test_random_cache_calls(seed, device):
    draw, b, room = random.Random(seed), 3, 768
    scores, s_q = random_scores(draw), draw.choice([1, 1, 3, 20])
    added, block = draw.choice([0, s_q, s_q, 2]), draw.choice([0, 0, 256, 384])
    pads = [draw.randint(0, 9) * (not block and seed % 2) for _ in range(b)]
    entries = draw.sample(range(5), b) if not block and draw.random() < 0.5 else list(range(b))
    as_int = draw.random() < 0.25
    held = [300] * b if as_int else [draw.randint(30, room - added) for _ in range(b)]
    q, k, v = small(device, b, s_q, s_kv=added or 1)
    _, *caches = small(device, 5, room)
    for cache in caches:
        for entry, length in zip(entries, held, strict=True):
            cache[entry, length:] = torch.nan
    slopes = scores["alibi"] and 0.1 * torch.rand((b, 4)[-len(scores["alibi"]) :], device=device)
    options = flash_options(scores["mask"], scores["scale"], scores["softcap"], slopes)

    def column(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    options["cache_seqlens"] = held[0] if as_int else column(held)
    options["cache_leftpad"] = column(pads) if any(pads) else None
    options["cache_batch_idx"] = None if entries == list(range(b)) else column(entries)
    stored, angles = [cache.clone() for cache in caches], None
    if block:
        order = torch.randperm(5 * room // block, device=device)
        stored = [x.view(-1, block, 2, 64)[order.argsort()] for x in stored]
        options["block_table"] = order.view(5, -1)[:b].int()
    if added:
        options |= {"k": k, "v": v}
        if draw.random() < 0.7:
            turns = 6 * torch.rand(room + 20, draw.choice([16, 32]), device=device)
            angles = turns.cos().to(q.dtype), turns.sin().to(q.dtype), draw.random() < 0.5
            options |= zip(("rotary_cos", "rotary_sin", "rotary_interleaved"), angles, strict=True)

    out, lse = fa.flash_attn_with_kvcache(q, *stored, **options, return_softmax_lse=True)

    stored = [x[order].view(5, room, 2, 64) for x in stored] if block else stored
    in_order = scores["mask"]["causal"] or scores["mask"]["window"] != (None, None)
    for i, entry in enumerate(entries):
        queries, keys, end = q[i], k[i, :added], held[i] + added
        if angles:
            queries = rotated(queries, held[i] + torch.arange(s_q) * in_order, *angles).to(q.dtype)
            keys = rotated(keys, torch.arange(held[i], end), *angles).to(q.dtype)
        caches[0][entry, held[i] : end], caches[1][entry, held[i] : end] = keys, v[i, :added]
        seen = [queries, *(cache[entry, pads[i] : end] for cache in caches)]
        given = {"scale": scores["scale"], "softcap": scores["softcap"]} | scores["mask"]
        given["slopes"] = slopes if slopes is None else slopes.expand(b, 4)[i]
        exact, rough = (
            formula.attend(*(x.to(dtype) for x in seen), **given)
            for dtype in (torch.float64, q.dtype)
        )
        for name, got, *wanted in zip(("out", "lse"), (out[i], lse[i]), exact, rough, strict=True):
            formula.assert_close(name, got, *wanted, q.dtype, softcap=scores["softcap"])
    torch.testing.assert_close(stored, caches, equal_nan=True)


def test_varlen_over_a_block_table(device):
    inputs = Inputs(
        packed([5, 1, 70], [300, 9, 70], maxima=True, page_size=256, mask={"causal": True}), device
    )
    k, v, paged = inputs.pool()
    bounds = inputs.seqs.cu_seqlens_q, inputs.seqs.cu_seqlens_kv, 70, 300
    out = fa.flash_attn_varlen_func(
        inputs.q, k, v, *bounds, causal=True, block_table=paged.page_table
    )
    inputs.compare({"out": out})


@pytest.mark.parametrize("twin", [lambda x: x, lambda x: x[:], torch.Tensor.detach, torch.clone])
def test_the_same_bounds_are_self_attention(twin):
    bounds = torch.tensor([0, 20, 64], dtype=torch.int32)
    q, k, v = (x[0] for x in small("cpu"))
    fa.flash_attn_varlen_func(q, k, v, bounds, twin(bounds), bounds.diff().max(), 50, causal=True)
    corner = "_bottom_right" * (twin is torch.clone)
    assert ca.cached_plans()[0].descriptor.mask_type == f"padding_causal{corner}"


def test_unpad_and_pad(device):
    x = torch.randn(3, 4, 5, device=device, requires_grad=True)
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 0, 1]], device=device)
    unused = torch.tensor([[0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]], device=device)
    tokens, indices, bounds, longest, used = fa.unpad_input(x, mask, unused)
    assert indices.tolist() == [0, 1, 2, 9, 11] and bounds.tolist() == [0, 3, 3, 5]
    assert longest == 3 and used.tolist() == [2, 0, 2] and bounds.dtype == used.dtype == torch.int32
    assert torch.equal(tokens, fa.index_first_axis(x.flatten(0, 1), indices))
    back, kept = fa.pad_input(tokens, indices, 3, 4), (mask + unused)[..., None]
    assert torch.equal(back, x * kept)
    assert torch.equal(torch.autograd.grad(back.sum(), x)[0], kept.expand_as(x).float())


def test_rotate_is_differentiable_and_names_bad_positions():
    x, (cos, sin) = torch.randn(5, 2, 12, dtype=torch.float64), torch.randn(2, 9, 4)
    positions = torch.tensor([8, 0, 3, 3, 1])
    torch.testing.assert_close(
        ca.rotate(x, positions, cos, sin), rotated(x, positions, cos, sin, False)
    )
    assert torch.autograd.gradcheck(lambda x: ca.rotate(x, positions, cos, sin), x.requires_grad_())
    with pytest.raises(ca.InvalidInputError, match=r"^positions: .*broadcasts to \(5,\)"):
        ca.rotate(x, positions[:4], cos, sin)


LENS = torch.tensor([3, 4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("num_splits", {"num_splits": -1}),
        ("softmax_scale", {"softmax_scale": float("nan")}),
        ("window_size", {"window_size": 4}),
        ("window_size", {"window_size": torch.tensor(4)}),
        ("window_size", {"window_size": torch.ones(2)}),
        ("window_size", {"window_size": (1.5, 0)}),
        ("softcap", {"softcap": -1.0}),
        ("alibi_slopes", {"alibi_slopes": torch.ones(3)}),
        ("cache_seqlens", {"cache_seqlens": None}),
        ("cache_seqlens", {"cache_seqlens": 64}),
        ("cache_seqlens", {"cache_seqlens": LENS.float()}),
        ("cache_batch_idx", {"cache_batch_idx": LENS[:1]}),
        ("cache_leftpad", {"cache_leftpad": LENS, "block_table": LENS[:, None]}),
        ("block_table", {"block_table": LENS}),
        ("rotary_sin", {"rotary_cos": torch.ones(64, 8)}),
        ("rotary_cos", {"rotary_cos": torch.ones(64, 8), "k": None, "v": None}),
        ("v", {"v": None}),
        ("v_cache", {"v_cache": torch.zeros(2, 64, 2, 64)}),
    ],
)
def test_a_bad_argument_is_named_and_leaves_the_cache_alone(name, options):
    (q, k, v), (_, k_cache, v_cache) = small("cpu", s=1), small("cpu")
    given = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "cache_seqlens": LENS}
    before = k_cache.clone()
    with pytest.raises(ca.InvalidInputError, match=f"^{name}"):
        fa.flash_attn_with_kvcache(q, **given | options)
    assert torch.equal(k_cache, before)


def test_what_training_calls_refuse():
    q, k, v = small("cpu")
    with pytest.raises(ca.InvalidInputError, match=r"^qkv: .*tokens, 3, heads"):
        fa.flash_attn_qkvpacked_func(torch.stack([k, v], 2))
    with pytest.raises(ca.InvalidInputError, match=r"^max_seqlen_k"):
        fa.flash_attn_varlen_func(q[0], k[0], v[0], LENS, LENS, 4, -1)


def test_it_compiles_whole():
    def both(q, k, v, bounds):
        dense = fa.flash_attn_func(q, k, v, causal=True, window_size=(9, -1))
        cached = fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=bounds[1:])
        cached = cached + fa.flash_attn_with_kvcache(q, k, v, block_table=bounds[:2, None] // 20)
        new, angles = (k[:, :2], v[:, :2]), (k[0, :, 0, :8], v[0, :, 0, :8])
        cached = cached + fa.flash_attn_with_kvcache(q, k * 2, v * 2, *new, *angles, bounds[:2])
        return dense + cached + fa.flash_attn_varlen_func(q[0], k[0], v[0], bounds, bounds, 64, 64)

    inputs = *small("cpu"), torch.tensor([0, 20, 64], dtype=torch.int32)
    assert torch.equal(
        torch.compile(both, fullgraph=True, backend="aot_eager")(*inputs), both(*inputs)
    )


def test_install_is_opt_in_and_serves_unmodified_imports():
    script = """
import importlib.util, sys, types
import cudnn_attn as ca
from cudnn_attn.compat import flash_attn as ours
assert "flash_attn" not in sys.modules
sys.modules["flash_attn"] = types.SimpleNamespace(flash_attn_func=print)
try:
    ours.install()
except ca.AttentionError as error:
    print(error)
del sys.modules["flash_attn"]
ours.install()
ours.install()
import flash_attn, flash_attn.flash_attn_interface
from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from flash_attn import flash_attn_with_kvcache
assert flash_attn.flash_attn_interface.flash_attn_varlen_func is ours.flash_attn_varlen_func
assert pad_input is ours.pad_input and importlib.util.find_spec("flash_attn")
from transformers import LlamaModel, utils
utils.is_flash_attn_2_available()
print(flash_attn.__version__)
"""
    assert python("-c", script).splitlines() == [
        "flash_attn has been imported already: call install() before that",
        "2.8.3",
    ]


@pytest.mark.gpu
def test_one_split_at_an_odd_head_size(hopper):
    (q, k, v), caches = small("cuda", s=1, d=59), small("cuda", s=300, d=59)[1:]
    out = fa.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=299, num_splits=1)
    assert torch.equal(caches[0][:, 299:], k) and torch.equal(caches[1][:, 299:], v)
    check_forward(out, q, *caches)
    alone = fa.flash_attn_with_kvcache(q[1:], *(x[1:] for x in caches), num_splits=1)
    assert torch.equal(alone, out[1:]) and {x.engine for x in ca.cached_plans()} == {"sm90"}
