"""An index past its tensor raises if a visible score depends on it, and else may be anything."""

import math
import operator
import random

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.compat.flex_attention import create_block_mask, flex_attention
from cudnn_attn.engines.native import kernels
from cudnn_attn.engines.native.sm90 import SM90
from cudnn_attn.functions.intervals import stays_in_range
from cudnn_attn.functions.tracing import trace_mask_mod, trace_score_mod
from cudnn_attn.kernels.mask_tiles import pattern_kernels
from tests.engines.test_sm90_builds import ptxas_report
from tests.support import score_mods
from tests.support.cases import check_forward, reported, small
from tests.support.stubs import stubbed_launches

CPU, N = torch.device("cpu"), 200


@pytest.fixture
def any_score_mod(place, lenient):
    """A device, and an engine that takes every score_mod."""
    if place[1] in ("cudnn", "torch"):
        pytest.skip("it takes no tensor that is indexed by a position")
    return place


def by_distance(table):
    return lambda score, b, h, i, j: score + table[i - j]


def test_a_visible_score(any_score_mod):
    (device, engine), options = any_score_mod, {"causal": True}
    (q, k, v), table = small(device, s=N), torch.randn(N, device=device)
    out = ca.attention(q, k, v, score_mod=by_distance(table), engine=engine, **options)
    check_forward(out, q, k, v, score_mod=lambda x, h, i, j: x + table[i - j], **options)
    with reported(f"^score_mod: .*got {N - 1}", device):  # the last query and the first key
        ca.attention(q, k, v, score_mod=by_distance(table[:-1]), engine=engine, **options)
    with reported(f"^score_mod: .*got {1 - N}", device):
        ca.attention(q[:, :1], k, v, score_mod=by_distance(table[:-2]), engine=engine)


@pytest.mark.parametrize("hider", ["window", "mask", "bias", "where"])
def test_a_hidden_score(hider, any_score_mod):
    device, engine = any_score_mod
    (q, k, v), table = small(device, s=N), torch.randn(16, device=device)
    i, j = torch.arange(N, device=device)[:, None], torch.arange(N, device=device)

    def attend(left):
        shown, function = (j <= i) & (i - j <= left), by_distance(table)
        options = {
            "window": {"window": (left, 0)},
            "mask": {"mask": ca.masks.from_dense(shown[None, None])},
            "bias": {"bias": q.new_zeros(1, 1, N, N).masked_fill(~shown, -math.inf)},
            "where": {
                "score_mod": lambda x, b, h, i, j: function(x, b, h, i, j).where(
                    (j <= i) & (i - j <= left), -math.inf
                )
            },
        }[hider]
        return ca.attention(q, k, v, engine=engine, **{"score_mod": function} | options)

    safe = {"score_mod": lambda x, h, i, j: x + table[(i - j).clamp(0, 15)]}
    check_forward(attend(15), q, k, v, window=(15, 0), **safe)
    ca.synchronize()
    with reported("^score_mod: .*got 16", device):
        attend(16)


@pytest.mark.thorough
@pytest.mark.parametrize("is_packed", [False, True])
def test_padding(is_packed, any_score_mod):
    device, engine = any_score_mod
    (q, k, v), table = small(device, s=N), torch.randn(70, 70, device=device)

    def attend(lengths):
        options = {"score_mod": lambda x, b, h, i, j: x + table[i, j], "engine": engine}
        if not is_packed:
            seqs = ca.Padded(torch.tensor(lengths, device=device))
            return ca.attention(q, k, v, seqs=seqs, **options)[0]
        seqs = ca.Packed.from_lengths(lengths, device=device)
        return ca.attention(q[0], k[0], v[0], seqs=seqs, **options)

    first = (x[:1, :70] for x in (q, k, v))
    check_forward(attend([70, 9])[None, :70], *first, score_mod=lambda x, h, i, j: x + table[i, j])
    ca.synchronize()
    with reported("^score_mod: .*got 70", device):
        attend([9, 71])


@pytest.mark.thorough
def test_an_index_that_comes_from_the_score(any_score_mod):
    device, engine = any_score_mod
    (q, k, v), table = small(device), torch.zeros(2, device=device)

    def attend(most):
        def function(x, b, h, i, j):
            return x + table[x.abs().clamp(max=most).long()]

        return ca.attention(q, k, v, score_mod=function, engine=engine)

    check_forward(attend(1.5), q, k, v)
    ca.synchronize()
    with reported("^score_mod: .*got 2", device):
        attend(2.5)


@pytest.mark.thorough
def test_an_index_that_comes_from_the_head(place, lenient):
    device, engine = place
    if engine == "torch":
        pytest.skip("it takes no score_mod")
    (q, k, v), slopes = small(device), torch.rand(2, device=device) / 8
    groups = torch.tensor([0, 0, 1, 1], device=device)

    def function(x, b, h, i, j):
        return x - slopes[groups[h]] * (i - j).abs()

    out = ca.attention(q, k, v, score_mod=function, engine=engine)
    check_forward(out, q, k, v, score_mod=lambda x, *place: function(x, 0, *place))
    ca.synchronize()
    groups[3] = 2**40
    with reported(f"^score_mod: .*got {2**31 - 1}", device):
        ca.attention(q, k, v, score_mod=function, engine=engine)


@pytest.mark.thorough
@pytest.mark.gpu
def test_nothing_waits_and_a_replay_reports(native):
    (q, k, v), table = small("cuda"), torch.zeros(4, device="cuda")
    buckets = torch.zeros(64, dtype=torch.int64, device="cuda")

    def attend():
        options = {"score_mod": lambda x, b, h, i, j: x + table[buckets[j]], "engine": native}
        return ca.attention(q, k, v, **options)

    attend()
    torch.cuda.set_sync_debug_mode("error")
    try:
        attend(), ca.masks.from_function(lambda b, h, i, j: table[buckets[j]] == 0, 1, 1, 64, 64)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        attend()
    buckets[5] = -5
    graph.replay(), torch.cuda.synchronize()
    with pytest.raises(ca.InvalidInputError, match=r"^score_mod: .*got -5"):
        attend()


def test_cudnn_checks_its_operands():
    slopes = torch.ones(3)
    with stubbed_launches(), pytest.raises(ca.InvalidInputError, match=r"^score_mod: .*got 3"):
        ca.attention(*small("cpu"), score_mod=lambda x, b, h, i, j: x - slopes[h] * j)


def test_sm90_checks_only_what_it_cannot_prove(monkeypatch):
    chosen, forward = [], kernels.forward
    with stubbed_launches():
        for size in (64, 63):
            function = by_distance(torch.ones(size))
            ca.attention(*small("cpu"), score_mod=function, engine="sm90")
            monkeypatch.setattr(kernels, "forward", lambda *x: chosen.append(x[0]) or forward(*x))
            ca.attention(*small("cpu", b=1), score_mod=function, engine="sm90")
            assert chosen[-1].checks_indices == (size == 63)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("d", "tables"), [(128, True), (256, False)])
def test_the_check_serialises_no_product(d, tables):
    text = trace_score_mod(score_mods.learned_buckets(torch.ones(4, 65)), CPU).text
    variant = kernels.Variant(
        SM90,
        SM90.head_class(d, d, False, tables),
        torch.bfloat16,
        mask=tables,
        table=tables,
        score_mod=text,
    )._replace(checks_indices=True)
    for tiles in variant.heads.forwards:
        kernel = kernels.forward(variant, tiles)
        assert any(macro.startswith("STRAYS") for macro in kernel.macros)
        assert "Performance Loss" not in (report := ptxas_report(kernel)), report


@pytest.mark.parametrize(("index", "shown"), [(8, 8), (-9, -9), (-(2**40), 1 - 2**31)])
def test_a_mask_function(index, shown, device):
    of, places = torch.zeros(8, device=device), torch.arange(N, device=device) % 8
    places[N - 1] = index
    with reported(f"^mask_mod: .*got {shown}", device):  # its clamped value would hide the key
        ca.masks.from_function(lambda b, h, i, j: of[places[j]] > 0, 1, 1, N, N)


GUARDS = {
    "and": lambda inside, value: inside & value,
    "or": lambda inside, value: ~(~value | ~inside),
    "where": lambda inside, value: torch.where(inside, value, False),
    "product": lambda inside, value: value.float() * inside > 0,
    "sum": lambda inside, value: torch.where(inside, 0.0, -math.inf) + value > 0,
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_in_a_mask_function(guard, device):
    kept = torch.rand(100, device=device) < 0.5

    def function(limit):
        return lambda b, h, i, j: GUARDS[guard](j < limit, kept[j])

    shown = ca.masks.from_function(function(100), 1, 1, 3, N).to_dense()[0, 0, 0]
    assert torch.equal(shown[:100], kept) and not shown[100:].any()
    ca.synchronize()
    with reported("^mask_mod: .*got 100", device):
        ca.masks.from_function(function(101), 1, 1, 3, N)
    if device == "cpu" and guard == "sum":
        assert pattern_kernels(trace_mask_mod(function(100), CPU).text)[0].cubin(80)


def test_a_block_mask_reads_only_its_partial_blocks(device, all_engines):
    (q, k, v), kept = small(device, s=256), torch.ones(256, dtype=torch.bool, device=device)
    kept[100:] = False
    mask = create_block_mask(lambda b, h, i, j: kept[j], None, None, 256, 256, device)

    def attend():
        given = (x.transpose(1, 2) for x in (q, k, v))
        return flex_attention(*given, block_mask=mask, enable_gqa=True).transpose(1, 2)

    kept = kept[:128]
    check_forward(attend(), q, k[:, :100], v[:, :100])
    ca.synchronize()
    kept = kept[:127]
    with reported("^mask_mod: .*got 127", device):
        ca.masks.from_block_mask(mask, 2, 4)


@pytest.mark.parametrize("name", ["slopes", "mixed", "learned_positions", "learned_periods"])
def test_the_usual_functions_are_proved(name):
    traced = trace_score_mod(score_mods.ALL[name](torch.ones(4, score_mods.WIDTH)), CPU)
    assert stays_in_range(traced, (9, 4, 2**20, 2**20))
    assert not stays_in_range(traced, (9, 5, 1, 1))


def draw_index(rng, depth):
    if not depth:
        number = rng.randrange(4)
        return lambda *place: place[number]
    a, b, n = draw_index(rng, depth - 1), draw_index(rng, depth - 1), rng.choice([-7, 1, 3, 2**30])
    binary = operator.add, operator.sub, operator.mul, operator.and_, torch.minimum, torch.maximum
    op, by_number = rng.choice(binary), rng.choice([*binary[:4], operator.floordiv, operator.mod])
    return rng.choice(
        [
            lambda *x: op(a(*x), b(*x)),
            lambda *x: by_number(a(*x), n),
            lambda *x: torch.where(a(*x) > n, -a(*x), b(*x).abs()),
            lambda *x: (a(*x) >> 1).clamp(-3, 11),
            lambda *x: torch.where((y := a(*x)) >= b(*x), y, n),
            lambda *x: (a(*x) * 40).char().int(),
        ]
    )


def test_no_proof_is_wrong():
    rng, sizes, proved = random.Random(0), (2, 3, 9, 20), 0
    place = torch.meshgrid(*(torch.arange(n, dtype=torch.int32) for n in sizes), indexing="ij")
    for _ in range(400):
        index = draw_index(rng, rng.randint(1, 3))
        values = index(*place)
        needed = max(int(values.max()) + 1, -int(values.min()))

        def is_proved(size, index=index):
            table = torch.zeros(1).expand(size)
            return stays_in_range(trace_score_mod(lambda x, *at: x + table[index(*at)], CPU), sizes)

        assert needed == 1 or not is_proved(needed - 1)
        proved += is_proved(needed)
    assert proved > 100
