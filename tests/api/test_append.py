import itertools
import math
import random

import pytest
import torch

import cudnn_attn as ca
from tests.support import formula
from tests.support.cases import poison, reported, small
from tests.support.graphs import capture, compiled

E4M3 = torch.float8_e4m3fn


def turned(x, position, angles, interleaved):
    """One token's heads, as complex numbers."""
    x, pairs = x.to(torch.float64, copy=True), angles.shape[1]
    real = torch.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    z = torch.complex(x[:, real], x[:, imaginary]) * torch.exp(1j * angles[position])
    x[:, real], x[:, imaginary] = z.real, z.imag
    return x


def column(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("seed", range(36))
def test_every_cache_layout_and_pairing(seed, device):
    draw, kind = random.Random(seed), ["paged", "paged_packed", "padded", "packed"][seed % 4]
    dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32])
    layout = "bshd" if kind == "packed" else draw.choice(["bshd", "bhsd", "sbhd"])
    fp8, interleaved, pairs = draw.random() < 0.3, draw.random() < 0.5, draw.choice([0, 7, 80])
    b, s, room, is_packed = 3, 5, 24, "packed" in kind
    counts = [s] * b if kind == "paged" else [draw.randint(0, s) for _ in range(b)]
    lens = [draw.randint(n, room) for n in counts]
    starts, index, table = (
        [0, *torch.tensor(counts).cumsum(0).tolist()],
        [2, 0, 3],
        torch.randperm(12).view(4, 3)[:b],
    )
    lead = (starts[-1] + 2,) if is_packed else (b, s)
    q, k, v = (torch.randn(*lead, h, d).to(dtype) for h, d in ((9, 160), (2, 160), (2, 40)))
    shape = {"padded": (4, room), "packed": (b * room,)}.get(kind, (12, 8))
    wanted = [torch.full((*shape, 2, d), 3.0, dtype=torch.float64) for d in (160, 40)]
    caches = [x.to(device, E4M3 if fp8 else dtype) for x in wanted]
    wanted_q, angles = (
        torch.zeros_like(q, dtype=torch.float64),
        6 * torch.rand(room, pairs).double(),
    )
    for i in range(b):
        for t in range(counts[i]):
            token, position = starts[i] + t if is_packed else (i, t), lens[i] - counts[i] + t
            slot = {"padded": (index[i], position), "packed": i * room + position}
            slot = slot.get(kind, (table[i, position // 8], position % 8))
            wanted[0][slot] = turned(k[token], position, angles, interleaved) / (0.3 if fp8 else 1)
            wanted[1][slot] = v[token].double() / (0.02 if fp8 else 1)
            wanted_q[token] = turned(q[token], position, angles, interleaved)

    counts, lens, starts, index = (column(x, device) for x in (counts, lens, starts, index))
    seqs = {
        "paged": ca.Paged(table.to(device), lens),
        "paged_packed": ca.Paged(table.to(device), lens, cu_seqlens_q=starts),
        "padded": ca.Padded(counts, lens, kv_batch_index=index),
        "packed": ca.Packed(starts, column([0, room, 2 * room, 3 * room], device), used_kv=lens),
    }[kind]

    def laid_out(x):
        return (
            x.to(device).permute(["bshd".index(axis) for axis in layout])
            if x.dim() == 4
            else x.to(device)
        )

    options = {"scales": ca.Scales(k=0.3, v=0.02) if fp8 else None, "layout": layout}
    if pairs:
        cos, sin = (x.to(device, torch.float32) for x in (angles.cos(), angles.sin()))
        options |= {
            "q": laid_out(q),
            "rotary_cos": cos,
            "rotary_sin": sin,
            "rotary_interleaved": interleaved,
        }
    with poison():
        got_q = ca.append_kv(*map(laid_out, (*caches, k, v)), seqs, **options)
    assert (got_q is None) == (not pairs)
    for got, expected in zip(
        [*caches, got_q][: 2 + bool(pairs)], [*wanted, laid_out(wanted_q)], strict=False
    ):
        eps = torch.finfo(got.dtype).eps
        torch.testing.assert_close(
            got.double().cpu(), expected.cpu(), rtol=eps, atol=2**-9 if fp8 else 2e-6
        )


SLOTS_ALONE = [
    (None, 64, "scatter_kv"),
    ("head", 64, "scatter_kv"),
    ("token", 64, "append_kv"),
    (None, 20, "append_kv"),
]


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize(("scales", "d", "kernel"), SLOTS_ALONE)
def test_slots_alone(scales, d, kernel, layout, device):
    """k and v are views of one projection, with more tokens than there are slots."""
    shape, axes = (5, 3, 2), ["bshd".index(axis) for axis in layout]
    for slots in ([14, -1, 0, 7], [3], [], [1, 2, -1, 13, 5, 6]):
        k, v = torch.randn(6, 2, 2 * d + 8, device=device).bfloat16().split([d + 8, d], -1)
        k[0, 0] = 0
        pools = [k.new_zeros(*shape, x.shape[2], dtype=E4M3 if scales else None) for x in (k, v)]
        given = torch.rand(2, *{"token": shape}.get(scales, (2,)), device=device) / 64 + 0.01
        wanted, wanted_scales = [x.float().flatten(0, 1) for x in pools], given.clone()
        for i, (token, slot) in itertools.product((0, 1), enumerate(slots)):
            new, scale = (k, v)[i][token].float(), given[i]
            if scales == "token":
                scale = (new.abs().amax(1) / 448).clamp(min=2**-60)
            if slot >= 0 and scales == "token":
                wanted_scales[i].view(-1, 2)[slot] = scale
            if slot >= 0:
                wanted[i][slot] = (new / scale[:, None]).clamp(-448, 448) if scales else new
        options = {"scales": scales and ca.Scales(None, *given), "layout": layout}
        caches = (x.permute(axes) for x in pools)
        ca.append_kv(*caches, k, v, None, slot_mapping=column(slots, device), **options)
        torch.testing.assert_close(given, wanted_scales, rtol=1e-6, atol=0)
        errors = {"rtol": 2**-4 + 1e-6, "atol": 2**-10} if scales else {"rtol": 0, "atol": 0}
        for pool, expected in zip(pools, wanted, strict=True):
            torch.testing.assert_close(pool.float().flatten(0, 1), expected, **errors)


@pytest.mark.parametrize("d", [8, 4])
def test_a_slot_past_the_pool_raises(d, device):
    on = {"device": device, "dtype": torch.float16}
    new, guarded = torch.ones(1, 1, d, **on), torch.zeros(2, 3, 4, 1, d, **on)
    with reported("^slot_mapping.*8", device):
        ca.append_kv(*guarded[:, :2], new, new, None, slot_mapping=column([8], device))
    assert not guarded.any()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_attention_reads_the_scales_that_were_appended(
    is_compiled, device, all_engines, fresh_compiler
):
    """The tokens' sizes are too far apart for one scale."""
    q, k, v = small(device, b=1, s=40)
    v = v * 2.0 ** torch.arange(-20, 20, device=device).bfloat16()[:, None, None]
    pools = [torch.full((4, 12, 2, 64), math.nan, device=device).to(E4M3) for _ in "kv"]
    scales = ca.Scales(None, *(torch.full((4, 12, 2), math.nan, device=device) for _ in "kv"))
    seqs = ca.Paged(column([[0, 1, 2, 3]], device), column([40], device))

    def layer(q, k, v):
        ca.append_kv(*pools, k, v, seqs, scales=scales)
        return ca.attention(q, *pools, causal=True, seqs=seqs, scales=scales)

    out = (compiled(layer, device) if is_compiled else layer)(q, k, v)
    held = (
        x.float() * scale[..., None] for x, scale in zip(pools, (scales.k, scales.v), strict=True)
    )
    keys, values = (x.flatten(0, 1)[:40].double() for x in held)
    assert ((values - v[0]).norm(dim=2) < 0.05 * v[0].double().norm(dim=2)).all()
    wanted = formula.attend(q[0].double(), keys, values, causal=True)[0]
    assert ((out[0] - wanted).norm(dim=2) < 0.02 * wanted.norm(dim=2)).all()


@pytest.mark.gpu
def test_what_has_no_slot_is_written_nowhere():
    new = torch.arange(1.0, 10, device="cuda").view(3, 3, 1, 1)
    guarded = torch.zeros(2, 6, 2, 1, 1, device="cuda")
    table = column([[0, 1], [2, 4], [-1, 3]], "cuda")
    with reported("^(lens_kv|page_table)", "cuda"):
        ca.append_kv(*guarded[:, 1:5], new, new, ca.Paged(table, column([6, 3, 2**31 - 1], "cuda")))
    assert guarded[1].flatten().tolist() == [0, 0, 0, 0, 0, 1, 4, 5, 0, 0, 0, 0]
    dense = torch.zeros(2, 3, 4, 1, 1, device="cuda")
    with reported("^lens_kv", "cuda"):
        ca.append_kv(*dense, new, new, ca.Padded(None, column([5, 1, 99], "cuda")))
    assert dense[0].flatten(1).tolist() == [[0, 0, 1, 2], [6, 0, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("message", "lens"),
    [
        ("lens_kv.*got 18 at index 0", [18, 4]),
        ("lens_kv.*got 3 at index 1", [4, 3]),
        ("rotary_cos.*position 12", [4, 13]),
    ],
)
def test_a_token_with_no_slot_or_no_angle_raises(message, lens, device):
    new, caches = torch.ones(2, 4, 1, 2, device=device), torch.zeros(2, 2, 16, 1, 2, device=device)
    cos = new.new_ones(12 if "rotary" in message else 18, 1)
    seqs = ca.Padded(None, column(lens, device))
    with reported(f"^{message}", device):
        ca.append_kv(*caches, new, new, seqs, rotary_cos=cos, rotary_sin=cos)
    assert device == "cuda" or not caches.any()


def test_an_idle_row_is_skipped(device):
    new, pools = torch.ones(2, 1, 1, 2, device=device), torch.zeros(2, 3, 2, 1, 2, device=device)
    seqs = ca.Paged(column([[-1], [2]], device), column([0, 2], device))
    ca.append_kv(*pools, new, new, seqs)
    ca.synchronize()
    assert pools[0, :, :, 0, 0].tolist() == [[0, 0], [0, 0], [0, 1]]


def test_each_call_reads_its_own_lengths_and_table(device):
    new, pools = torch.ones(2, 1, 1, 1, device=device), torch.zeros(2, 4, 2, 1, 1, device=device)
    tables, lens = column([[0, 1], [2, 3], [1, 0]], device), column([1, 2, 4], device)
    for table, held, slots in (
        (tables[:2], lens[:2], [0, 5]),
        (tables[:2], lens[1:], [1, 7]),
        (tables[:2], lens[::2], [0, 7]),
        (tables[1:], lens[::2], [1, 4]),
    ):
        ca.append_kv(*pools.zero_(), new, new, ca.Paged(table, held))
        assert pools[1].flatten().nonzero().flatten().tolist() == slots


def step(k_cache, v_cache, q, k, v, seqs, cos, sin):
    q = ca.append_kv(k_cache, v_cache, k, v, seqs, q=q, rotary_cos=cos, rotary_sin=sin)
    return ca.attention(q, k_cache, v_cache, seqs=seqs, causal=True)


def test_whole_steps_compiled_or_captured(each_engine, fresh_compiler):
    device = each_engine.device
    on = {"device": device, "dtype": torch.bfloat16}
    eager, other = torch.full((2, 2, 8, 4, 2, 64), math.nan, **on)
    seqs = ca.Paged(torch.randperm(8, device=device).view(2, 4), column([1, 1], device))
    new, angles = [torch.randn(2, 1, h, 64, **on) for h in (4, 2, 2)], torch.rand(16, 32, **on)
    arguments = (*new, seqs, angles.cos(), angles.sin())
    of_graph, of_compiled = ([x.clone() for x in other] for _ in range(2))
    if device == "cuda":
        graph, replayed = capture(lambda: step(*of_graph, *arguments), warm_up=False)
    compiled_step = compiled(step, device)
    for _ in range(9):
        wanted = step(*eager, *arguments)
        assert torch.equal(compiled_step(*of_compiled, *arguments), wanted)
        if device == "cuda":
            graph.replay()
            assert torch.equal(replayed, wanted)
        seqs.lens_kv.add_(1)
        for x in new:
            x.normal_()


CACHE, NEW, ANGLES = torch.zeros(2, 8, 2, 4), torch.zeros(2, 1, 2, 4), torch.zeros(8, 2)
ALONE = {"k": NEW[:, 0], "v": NEW[:, 0], "seqs": None, "slot_mapping": torch.arange(2)}
FP8 = {"k_cache": CACHE.to(E4M3), "v_cache": CACHE.to(E4M3)}


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("seqs", {"seqs": None}),
        ("seqs.*no rotary_cos", ALONE | {"rotary_cos": ANGLES, "rotary_sin": ANGLES}),
        ("slot_mapping.*at most k's 2", ALONE | {"slot_mapping": torch.arange(3)}),
        ("v.*shape", ALONE | {"v": NEW[:1, 0]}),
        ("scales.k.*paged", FP8 | {"scales": ca.Scales(k=torch.ones(2, 8, 2))}),
        ("scales.v.*page size", FP8 | ALONE | {"scales": ca.Scales(v=torch.ones(2, 2, 8))}),
        ("scales.k.*overlap", FP8 | ALONE | {"scales": ca.Scales(k=torch.ones(2).expand(2, 8, 2))}),
        ("k_cache.*dtype", {"k_cache": CACHE.half()}),
        ("k_cache.*overlap", {"k_cache": CACHE[:1].expand(2, -1, -1, -1)}),
        ("v_cache.*shape", {"v_cache": CACHE[:, :4]}),
        ("k.*4 heads", {"k": NEW.repeat(1, 1, 2, 1)}),
        ("v.*shape", {"v": NEW[..., :2]}),
        ("q.*unless rotary_cos", {"q": NEW}),
        ("q.*shape", {"q": NEW[:1], "rotary_cos": ANGLES, "rotary_sin": ANGLES}),
        ("rotary_sin", {"rotary_cos": ANGLES}),
        ("rotary_cos.*pairs", {"rotary_cos": CACHE[0, :, 0], "rotary_sin": CACHE[0, :, 0]}),
        ("rotary_interleaved", {"rotary_interleaved": True}),
        ("scales.*unless", {"scales": ca.Scales()}),
        ("scales.*FP8", FP8),
    ],
)
def test_bad_arguments(message, changes):
    arguments = {
        "k_cache": CACHE,
        "v_cache": CACHE.clone(),
        "k": NEW,
        "v": NEW,
        "seqs": ca.Padded(),
    }
    with pytest.raises(ca.InvalidInputError, match=message):
        ca.append_kv(**arguments | changes)
