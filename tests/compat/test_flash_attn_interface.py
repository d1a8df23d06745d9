"""The FlashAttention-3 adapter, beside the dense formula."""

import inspect
import itertools
import random

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.compat import flash_attn_interface as fa
from tests.compat.test_flash_attn import rotated
from tests.support import formula
from tests.support.cases import sample, small
from tests.support.graphs import capture, compiled
from tests.support.programs import python

FP8 = torch.float8_e4m3fn
DESCALES = "q_descale=None, k_descale=None, v_descale=None"
BAND = "window_size=(-1, -1), attention_chunk=0, softcap=0.0"
TAIL = (
    f"softmax_scale=None, causal=False, qv=None, {DESCALES}, {BAND}, num_splits=1, pack_gqa=None,"
    " deterministic=False, sm_margin=0, return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, softmax_scale=None, causal=False, {DESCALES}, {BAND},"
    " deterministic=False, num_heads_q=None, sm_margin=0, return_attn_probs=False",
    "flash_attn_varlen_func": "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,"
    f" seqused_q=None, seqused_k=None, {TAIL}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None,"
    " rotary_sin=None, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None,"
    " page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None,"
    f" rotary_seqlens=None, {DESCALES}, softmax_scale=None, causal=False, {BAND},"
    " rotary_interleaved=True, scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0,"
    " return_softmax_lse=False",
    "flash_attn_combine": "out_partial, lse_partial, out=None, out_dtype=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(fa, name)).parameters.values()
    bare = [str(each.replace(annotation=inspect.Parameter.empty)) for each in parameters]
    assert ", ".join(bare) == SIGNATURES[name]


def noise(device, *shape):
    return torch.randn(*shape, device=device, dtype=torch.bfloat16)


def ints(values, device):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def random_scores(draw):
    """As the adapter takes them, and as the formula does."""
    window = draw.choice([(None, None), (None, None), (17, None), (5, 9)])
    given = {"causal": draw.random() < 0.5, "window": window}
    given |= {"scale": draw.choice([None, 0.2]), "softcap": draw.choice([None, None, 5.0])}
    options = {"causal": given["causal"], "softmax_scale": given["scale"]}
    options["window_size"] = tuple(-1 if side is None else side for side in window)
    options["attention_chunk"] = given["chunk"] = draw.choice([0, 0, 0, 5, 16, 24, 500])
    return options | {"softcap": given["softcap"] or 0.0}, given


def random_descales(b, device):
    return {f"{x}_descale": 0.5 + torch.rand(b, 2, device=device) for x in "qkv"}


def wanted(q, k, v, qv, descales, i, given, dtype):
    """For sequence `i`, in `dtype`."""
    q, k, v = (x.to(dtype) for x in (q, k, v))
    if descales:
        q, k, v = (
            (x * factor[i].repeat_interleave(x.shape[1] // 2)[:, None]).to(dtype)
            for x, factor in zip((q, k, v), descales.values(), strict=True)
        )
    if qv is not None:
        q, k = torch.cat([q, qv.to(dtype)], -1), torch.cat([k, v], -1)
    given = dict(given)
    if chunk := given.pop("chunk"):
        row, key = (torch.arange(len(k) - len(x), len(k), device=q.device) for x in (q, k))
        given["shown"] = (row[:, None] // chunk == key // chunk)[None]
    return formula.attend(q, k, v, **given)


def compare(got, find, given):
    """`find` gives the same results by the formula, in a dtype."""
    exact, rough = find(torch.float64), find(torch.bfloat16)
    for name, *results in zip(got, got.values(), exact, rough, strict=True):
        formula.assert_close(name, *results, torch.bfloat16, softcap=given["softcap"])


@pytest.mark.parametrize("seed", sample(range(48), 18))
def test_random_training_calls(seed, device):
    draw, varlen, extra = random.Random(seed), seed % 2, ["", "qv", "fp8"][seed % 3]
    options, given = random_scores(draw)
    dense = draw.choice([(37, 90), (90, 37), (50, 50)])
    sizes = [[draw.randint(20, 70) for _ in range(3)] if varlen else [n] * 3 for n in dense]
    used = [[n - draw.randint(0, 9) * varlen for n in side] for side in sizes]
    starts = [[0, *itertools.accumulate(side)] for side in sizes]
    q, k, v = (noise(device, starts[i > 0][-1], 2 if i else 4, 64) for i in range(3))
    leaves = {"q": q, "k": k, "v": v} | ({"qv": torch.randn_like(q)} if extra == "qv" else {})
    descales = random_descales(3, device) if extra == "fp8" else {}
    leaves = {name: x.to(FP8) if descales else x.requires_grad_() for name, x in leaves.items()}
    options |= descales | {"return_attn_probs": True, "pack_gqa": True, "num_splits": seed % 4}
    if varlen:
        bounds = {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1]}
        bounds |= {"seqused_q": used[0], "seqused_k": used[1]}
        options |= {name: ints(x, device) for name, x in bounds.items()}
        out, lse = fa.flash_attn_varlen_func(**leaves, max_seqlen_q=70, max_seqlen_k=70, **options)
    else:
        dense = {name: x.unflatten(0, (3, -1)) for name, x in leaves.items()}
        out, lse = fa.flash_attn_func(**dense, **options)
        out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    dout, learned = torch.randn_like(out), [] if descales else list(leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), dout) if learned else ()
    for i in range(3):
        rows, keys = (slice(a[i], a[i] + n[i]) for a, n in zip(starts, used, strict=True))
        own = {name: keys if name in "kv" else rows for name in leaves}

        def find(dtype, own=own, i=i):
            x = {name: leaves[name].detach()[at].to(dtype) for name, at in own.items()}
            inputs = [x[name].requires_grad_() for name in learned]
            found = wanted(x["q"], x["k"], x["v"], x.get("qv"), descales, i, given, dtype)
            weights = dout[own["q"]].to(found[0].dtype)
            return *found, *(torch.autograd.grad(found[0], inputs, weights) if inputs else ())

        got = {f"d{name}": x[own[name]] for name, x in zip(learned, gradients, strict=True)}
        compare({"out": out[rows], "lse": lse[:, rows]} | got, find, given)
        assert not out[rows.stop : starts[0][i + 1]].any()


@pytest.mark.parametrize("seed", sample(range(120), 36))
def test_random_cache_calls(seed, device):
    draw, b, room = random.Random(seed), 3, 192
    extra, page = ["", "qv", "fp8"][seed % 3], draw.choice([0, 0, 3, 16])
    options, given = random_scores(draw)
    packs_q, packs_k, alike = (draw.random() < 0.5 for _ in range(3))

    def lengths(packs):
        return [draw.randint(1, 9) for _ in range(b)] if packs else [draw.choice([1, 4])] * b

    def joined(parts, packs):
        return torch.cat(parts) if packs else torch.stack(parts)

    lens_q = lengths(packs_q)
    packs_k, added = (packs_q, lens_q) if alike else (packs_k, lengths(packs_k))
    added = added if draw.random() < 0.8 else [0] * b
    held = [draw.randint(30, room - 9) for _ in range(b)]
    is_padded = draw.random() < 0.5
    pads = [draw.randint(0, 29) * is_padded for _ in range(b)]
    entries = draw.sample(range(5), b) if draw.random() < 0.5 else None
    dtype = FP8 if extra == "fp8" else torch.bfloat16
    qs, qvs, ks, vs = (
        [noise(device, n, heads, 64).to(dtype) for n in lens]
        for lens, heads in ((lens_q, 4), (lens_q, 4), (added, 2), (added, 2))
    )
    cache = noise(device, 5, room, 2, 128)  # v, and then k
    for entry, length in zip(entries or range(b), held, strict=True):
        cache[entry, length:] = torch.nan
    cache = cache.to(dtype)
    stored, cache = cache.clone(), cache.bfloat16()
    descales = random_descales(b, device) if extra == "fp8" else {}
    options |= descales | {"cache_seqlens": ints(held, device)}
    options["cache_leftpad"] = ints(pads, device) if is_padded else None
    options["cache_batch_idx"] = entries and ints(entries, device)
    options["qv"] = joined(qvs, packs_q) if extra == "qv" else None
    options["scheduler_metadata"] = fa.get_scheduler_metadata(
        b, 9, room, 4, 2, 64, options["cache_seqlens"]
    )
    if packs_q:
        options["cu_seqlens_q"] = ints([0, *itertools.accumulate(lens_q)], device)
        options["max_seqlen_q"] = max(lens_q)
    if page:
        stored = stored.view(-1, page, 2, 128).view(torch.uint8).flip(0).view(dtype)
        table = torch.arange(len(stored), device=device).flip(0).view(5, -1).int()
        options["page_table"] = table if entries else table[:b]
    angles, firsts = None, held
    if any(added):
        options |= {"k": joined(ks, packs_k), "v": joined(vs, packs_k)}
        if packs_k:
            own = ints([0, *itertools.accumulate(added)], device)
            options["cu_seqlens_k_new"] = options["cu_seqlens_q"] if alike else own
        if draw.random() < 0.8:
            turns = 6 * torch.rand(room + 20, 16, device=device)
            if extra == "fp8":  # quarter turns, whose results need no rounding to FP8
                turns = turns.floor() * torch.pi / 2
            cos, sin = turns.cos().to(dtype), turns.sin().to(dtype)
            angles = cos.bfloat16(), sin.bfloat16(), draw.random() < 0.5
            options |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": angles[2]}
    if draw.random() < 0.3:
        options["rotary_seqlens"] = ints(firsts := [7, 0, 50], device)
    halves = [stored[..., 64:], stored[..., :64]]
    halves = halves if seed % 2 else [x.contiguous() for x in halves]

    out, lse, *_ = fa.flash_attn_with_kvcache(
        joined(qs, packs_q), *halves, **options, return_softmax_lse=True
    )

    outs, lses = (out.split(lens_q), lse.split(lens_q, 1)) if packs_q else (out, lse)
    in_order = given["causal"] or given["window"] != (None, None) or given["chunk"] > 0
    for i, entry in enumerate(entries or range(b)):
        q, k, end = qs[i].bfloat16(), ks[i].bfloat16(), held[i] + added[i]
        if angles:
            q = rotated(q, firsts[i] + torch.arange(len(q)) * in_order, *angles).bfloat16()
            k = rotated(k, firsts[i] + torch.arange(len(k)), *angles).bfloat16()
        cache[entry, held[i] : end] = torch.cat([vs[i].bfloat16(), k], -1)
        v, k = cache[entry, pads[i] : end].split(64, -1)
        seen = q, k, v, qvs[i] if extra == "qv" else None, descales, i, given
        compare({"out": outs[i], "lse": lses[i]}, lambda x, seen=seen: wanted(*seen, x), given)
    written = torch.cat([x.bfloat16() for x in halves[::-1]], -1)
    written = written.flip(0).view_as(cache) if page else written
    torch.testing.assert_close(written, cache, equal_nan=True)


@pytest.mark.parametrize("chunk", [1, 3, 8, 100])
@pytest.mark.parametrize(
    ("lens_q", "lens_kv"), [([9, 0, 17, 1], None), ([9, 0, 17, 1], [0, 5, 4, 33])]
)
def test_chunks_of_empty_sequences_and_of_rows_ahead_of_every_key(chunk, lens_q, lens_kv, device):
    bounds_q = ints([0, *itertools.accumulate(lens_q)], device) + 5  # some tokens are in none
    bounds_kv = ints([0, *itertools.accumulate(lens_kv)], device) if lens_kv else bounds_q
    q, k, v = (noise(device, n, 2, 64) for n in (40, *[42 if lens_kv else 40] * 2))
    spans = [[slice(*x) for x in itertools.pairwise(y.tolist())] for y in (bounds_q, bounds_kv)]
    caches = [x.new_full((4, 33, 2, 64), torch.nan) for x in (k, v)]
    for i, keys in enumerate(spans[1]):
        caches[0][i, : len(k[keys])], caches[1][i, : len(k[keys])] = k[keys], v[keys]
    cache = {"cache_seqlens": bounds_kv.diff(), "cu_seqlens_q": bounds_q}
    given = {"chunk": chunk, "softcap": None}
    for out in (
        fa.flash_attn_varlen_func(q, k, v, bounds_q, bounds_kv, 17, 33, attention_chunk=chunk),
        fa.flash_attn_with_kvcache(q, *caches, **cache, attention_chunk=chunk),
    ):
        assert not out[:5].any() and not out[32:].any()
        for rows, keys in zip(*spans, strict=True):
            seen = q[rows], k[keys], v[keys], None, {}, 0, given
            compare({"out": out[rows]}, lambda x, seen=seen: wanted(*seen, x)[:1], given)


POOLS = {
    "end to end": lambda x: x.flatten().view(2, 6, 16, 2, 64).unbind(),
    "k and v by turns": lambda x: x.unbind(1),
    "by head": lambda x: x.view(2, 6, 2, 16, 64).transpose(2, 3).unbind(),
}


@pytest.mark.parametrize("options", [{"cache_leftpad": [19, 3]}, {"attention_chunk": 12}], ids=str)
@pytest.mark.parametrize("pools", POOLS)
def test_a_start_inside_a_page_copies_no_pool(pools, options, device, monkeypatch):
    seen, attention = [], ca.attention
    monkeypatch.setattr(ca, "attention", lambda *x, **y: seen.extend(x) or attention(*x, **y))
    q, (k, v) = noise(device, 2, 2, 4, 64), POOLS[pools](noise(device, 6, 2, 16, 2, 64))
    table, lens = ints([[5, 0, 3], [2, 4, 2**30]], device), [48, 25]
    pads, chunk = options.get("cache_leftpad"), options.get("attention_chunk", 0)
    cache = {"page_table": table, "cache_seqlens": ints(lens, device)}
    cache |= {"cache_leftpad": pads and ints(pads, device), "attention_chunk": chunk}
    out = fa.flash_attn_with_kvcache(q, k, v, **cache)
    assert [x.data_ptr() for x in seen[1:]] == [k.data_ptr(), v.data_ptr()]
    given = {"chunk": chunk, "softcap": None}
    for i, pad in enumerate(pads or [0, 0]):
        keys = [x[table[i].clamp(max=5)].flatten(0, 1)[pad : lens[i]] for x in (k, v)]
        own = q[i], *keys, None, {}, i, given
        compare({"out": out[i]}, lambda x, own=own: wanted(*own, x)[:1], given)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cache_seqlens", {"cache_seqlens": [3, 65]}),
        ("cache_seqlens", {"cache_seqlens": [-1, 4]}),
        ("cache_seqlens", {"cache_seqlens": [3, 4], "cache_leftpad": [0, 5]}),
        ("cache_leftpad", {"cache_leftpad": [-1, 0]}),
        ("cache_batch_idx", {"cache_batch_idx": [0, 2]}),
        ("page_table", {"page_table": [[0], [2]]}),
        ("page_table", {"page_table": [[0], [-1]]}),
        ("page_table", {"page_table": [[0], [2**30]]}),
    ],
)
def test_chunks_hide_no_bad_value_of_a_cache(name, options):
    (q, _, _), (_, k, v) = small("cpu", s=1), small("cpu")
    options = {key: ints(x, "cpu") for key, x in options.items()}
    with pytest.raises(ca.InvalidInputError, match=rf"^{name}:"):
        fa.flash_attn_with_kvcache(q, k, v, attention_chunk=8, **options)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("cu_seqlens_q", [0, 30, 20]),
        ("cu_seqlens_k", [0, 30, 65]),
        ("seqused_q", [31, 4]),
        ("seqused_k", [3, -4]),
    ],
)
def test_chunks_hide_no_bad_length(name, values):
    options = {"cu_seqlens_q": [0, 30, 64], "cu_seqlens_k": [0, 20, 64], name: values}
    options = {key: ints(x, "cpu") for key, x in options.items()}
    options |= {"max_seqlen_q": 64, "max_seqlen_k": 64, "attention_chunk": 8}
    with pytest.raises(ca.InvalidInputError, match=rf"^{name}:"):
        fa.flash_attn_varlen_func(*(x[0] for x in small("cpu")), **options)


@pytest.mark.gpu
def test_chunks_and_left_padding_replay_with_new_lengths():
    (q, _, _), (_, k, v) = small("cuda", s=3), small("cuda", b=8, s=16)
    table = torch.randperm(8, device="cuda").int().view(2, 4)
    lens, pads = ints([40, 9], "cuda"), ints([3, 0], "cuda")

    def step():
        cache = {"page_table": table, "cache_seqlens": lens, "cache_leftpad": pads}
        return fa.flash_attn_with_kvcache(q, k, v, **cache, causal=True, attention_chunk=10)

    graph, out = capture(step)
    lens.copy_(ints([22, 64], "cuda")), pads.copy_(ints([1, 17], "cuda"))
    graph.replay()
    torch.testing.assert_close(out, step())


@pytest.mark.parametrize("learned", ["qkv", "q", "v"])
def test_fp8_inputs_get_gradients_in_fp8(learned, device):
    narrow = [x.to(FP8) for x in small(device)]
    found = {}
    for dtype in (FP8, torch.bfloat16):
        each = zip("qkv", narrow, strict=True)
        leaves = [x.detach().to(dtype).requires_grad_(name in learned) for name, x in each]
        twice = torch.full((2, 2), 2.0, device=device)
        if dtype is FP8:
            out = fa.flash_attn_func(*leaves, causal=True, k_descale=twice, v_descale=twice)
        else:
            out = fa.flash_attn_func(leaves[0], 2 * leaves[1], 2 * leaves[2], causal=True)
        out.backward(torch.ones_like(out))
        found[dtype] = [out, *(x.grad for x in leaves if x.requires_grad)]
    (out, *gradients), (wide_out, *wide) = found.values()
    torch.testing.assert_close(out, wide_out)
    assert [x.dtype for x in gradients] == [FP8] * len(learned)
    half_a_step = {"rtol": torch.finfo(FP8).eps / 2 + 2**-7, "atol": 2**-10 + 1e-5}
    for got, exact in zip(gradients, wide, strict=True):
        torch.testing.assert_close(got.bfloat16(), exact, **half_a_step)


def test_a_latent_cache_in_one_tensor_is_not_copied(monkeypatch):
    pool, seen, attention = noise("cpu", 2, 64, 1, 576), [], ca.attention
    monkeypatch.setattr(ca, "attention", lambda *x, **y: seen.extend(x) or attention(*x, **y))
    q, qv = noise("cpu", 2, 1, 16, 64), noise("cpu", 2, 1, 16, 512)
    out = fa.flash_attn_with_kvcache(q, pool[..., 512:], pool[..., :512], qv=qv)
    assert seen[1].data_ptr() == seen[2].data_ptr() == pool.data_ptr()
    torch.testing.assert_close(out, attention(torch.cat([qv, q], -1), pool, pool[..., :512]))


def test_both_forms_of_qkv(device):
    q, k, v = small(device)
    grouped = fa.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), causal=True, num_heads_q=4)
    torch.testing.assert_close(grouped, ca.attention(q, k, v, causal=True))
    plain = fa.flash_attn_qkvpacked_func(torch.stack([q[:, :, :2], k, v], 2))
    torch.testing.assert_close(plain, ca.attention(q[:, :, :2], k, v))
    for qkv, heads in ((torch.cat([q, k, v], 2), None), (torch.stack([k, k, v], 2), 4)):
        with pytest.raises(ca.InvalidInputError, match=r"^num_heads_q"):
            fa.flash_attn_qkvpacked_func(qkv, num_heads_q=heads)


def test_combine(device):
    outs, lses = torch.randn(3, 2, 5, 4, 8, device=device), torch.randn(3, 2, 5, 4, device=device)
    lses[1, 0] = lses[:, 1, 2] = -torch.inf
    exact = (lses.softmax(0).nan_to_num()[..., None] * outs).sum(0)
    outs[1, 0], buffer = torch.nan, noise(device, 2, 5, 4, 8)
    torch.testing.assert_close(fa.flash_attn_combine(outs, lses), (exact, lses.logsumexp(0)))
    assert fa.flash_attn_combine(outs, lses, buffer, torch.bfloat16)[0] is buffer
    torch.testing.assert_close(buffer, exact.bfloat16())
    with pytest.raises(ca.InvalidInputError, match=r"^out: "):
        fa.flash_attn_combine(outs, lses, buffer)


LENS = ints([3, 4], "cpu")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("attention_chunk", {"attention_chunk": -1}),
        ("attention_chunk", {"attention_chunk": 1.5}),
        ("num_splits", {"num_splits": -1}),
        ("pack_gqa", {"pack_gqa": "yes"}),
        ("sm_margin", {"sm_margin": -1}),
        ("softmax_scale", {"softmax_scale": float("nan")}),
        ("window_size", {"window_size": (1.5, 0)}),
        ("k_descale", {"k_descale": torch.ones(2, 2)}),
        ("qv", {"qv": torch.ones(2, 1, 4, 8)}),
        ("q", {"cu_seqlens_q": LENS}),
        ("k", {"cu_seqlens_k_new": LENS}),
        ("cu_seqlens_k_new", {"cu_seqlens_k_new": LENS, "k": None, "v": None}),
        ("max_seqlen_q", {"max_seqlen_q": 0}),
        ("cache_seqlens", {"cache_seqlens": None}),
        ("cache_seqlens", {"cache_seqlens": 64}),
        ("cache_batch_idx", {"cache_batch_idx": LENS[:1]}),
        ("cache_leftpad", {"cache_leftpad": LENS[:1], "page_table": LENS[:, None]}),
        ("page_table", {"page_table": LENS}),
        ("rotary_sin", {"rotary_cos": torch.ones(64, 8)}),
        ("rotary_seqlens", {"rotary_seqlens": LENS.float()}),
        ("v", {"v": None}),
        ("v", {"v": torch.zeros(2, 1, 2, 64).to(FP8)}),
        ("q", {"k_cache": torch.zeros(2, 64, 2, 64).to(FP8)}),
        ("v_cache", {"v_cache": torch.zeros(2, 64, 2, 64)}),
    ],
)
def test_a_bad_argument_is_named_and_leaves_the_cache_alone(name, options):
    (q, k, v), (_, k_cache, v_cache) = small("cpu", s=1), small("cpu")
    given = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "cache_seqlens": LENS}
    before = k_cache.clone()
    with pytest.raises(ca.InvalidInputError, match=rf"^{name}\b"):
        fa.flash_attn_with_kvcache(q, **given | options)
    assert torch.equal(k_cache, before)


def test_an_entry_beyond_the_page_table_writes_nothing():
    (q, k, v), (_, *pools) = small("cpu", s=1), small("cpu")
    before, table = pools[0].clone(), ints([0, 1], "cpu")[:, None]
    options = {"page_table": table, "cache_batch_idx": ints([0, 2], "cpu"), "cache_seqlens": LENS}
    with pytest.raises(ca.InvalidInputError, match=r"^page_table"):
        fa.flash_attn_with_kvcache(q, *pools, k, v, **options)
    assert torch.equal(pools[0], before)


@pytest.mark.thorough
def test_it_compiles_whole(device):
    def every_kind(q, k, v, bounds):
        dense = fa.flash_attn_func(q, k, v, causal=True, qv=q)
        cached = fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=bounds[1:])
        paged = fa.flash_attn_with_kvcache(q, k, v, page_table=bounds[:2, None] // 20)
        new, angles = (k[:, :2], v[:, :2], None), (k[0, :, 0, :8], v[0, :, 0, :8])
        grown = fa.flash_attn_with_kvcache(q, k * 2, v * 2, *new, *angles, bounds[:2])
        packed = fa.flash_attn_varlen_func(q[0], k[0], v[0], bounds, bounds, 64, 64)
        chunked = fa.flash_attn_func(q, k, v, causal=True, attention_chunk=24)
        cut = fa.flash_attn_varlen_func(q[0], k[0], v[0], bounds, bounds, 64, 64, attention_chunk=7)
        late = {"page_table": bounds[:2, None] // 20, "cache_leftpad": bounds[:2]}
        padded = fa.flash_attn_with_kvcache(q, k, v, **late)
        both = fa.flash_attn_with_kvcache(q[:, :3], k, v, **late, attention_chunk=8)
        return dense, cached, paged, grown, packed, chunked, cut, padded, both

    inputs = *small(device), ints([0, 20, 64], device)
    assert all(map(torch.equal, compiled(every_kind, device)(*inputs), every_kind(*inputs)))


def test_install_serves_unmodified_imports():
    script = """
import importlib.util, sys
from cudnn_attn.compat import flash_attn_interface as ours
assert "flash_attn_interface" not in sys.modules
ours.install()
ours.install()
from flash_attn_interface import flash_attn_func
print(flash_attn_func is ours.flash_attn_func)
print(importlib.util.find_spec("flash_attn_interface").origin)
"""
    assert python("-c", script).split() == ["True", "cudnn_attn"]
