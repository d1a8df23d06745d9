"""The serving kernels of `sm90` and `sm80`, by name."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.engines.native.serving import kernels
from tests.engines.test_native import on_engine
from tests.support.cases import (
    CAUSAL,
    Case,
    Inputs,
    check,
    instantiations,
    packed,
    padded,
    poison,
    reported,
    sample,
    small,
)

pytestmark = pytest.mark.gpu
E4M3 = torch.float8_e4m3fn


def run(inputs, engine):
    inputs.case = on_engine(inputs.case, engine)
    inputs.compare(inputs.run())
    assert {record.kernel.partition(",")[0] for record in ca.cached_plans()} == {"serving forward"}


TREE_WINDOW = {"mask": {"window": (5, 0), "sink_tokens": 2}, "stale": True}
OPTIONS = {"f": {"fp8_cache": True}, "c": {"softcap": 1.7}, "a": {"alibi": "bh"}, "t": {"tree": 9}}
INSTANTIATIONS = instantiations(kernels.CACHE_CLASSES, OPTIONS)
BF16_FIRST = sorted(INSTANTIATIONS, key=lambda name: "bfloat16" not in name)  # plain, then FP8


@pytest.mark.parametrize("name", sample(BF16_FIRST, 2 * len(kernels.CACHE_CLASSES)))
def test_each_instantiation(name, native):
    """A step for each kernel, with split keys and values whose mean is not 0."""
    band = {"window": (1500, 0), "sink_tokens": 5}
    fields = {
        "mask": band,
        "stale": True,
        "spare": 5,
        "page_size": 16,
        "maxima": True,
    } | INSTANTIATIONS[name]
    for queries in ([1, 9, 0, 3, 1], [200, 1, 0, 70, 9], [1, 8, 0, 3, 1]):
        inputs = Inputs(packed(queries, [2100, 64, 9, 700, 0], **fields), "cuda")
        if not inputs.case.fp8_cache:
            inputs.v += 1
        run(inputs, native)


def decode(lens, s_q=1, **fields):
    return padded(None, lens, s_q=s_q, s_kv=max(lens), inference=True, **{"mask": CAUSAL} | fields)


MANY = [i * 37 % 301 for i in range(1, 300)]
CASES = {
    "dense": Case(s_q=1, s_kv=3000, d=128, inference=True),
    "padded": decode([3000, 1, 700], 3, layout="bhsd_bhsd_bhsd", kv_batch_index=[2, 0, 2]),
    "packed": packed([1, 300, 4], [1000, 333, 2500], mask=CAUSAL, inference=True, spare=7),
    "pages_of_one": decode([900, 40], 5, page_size=1, h=6, hg=2),
    "head_major_pages": decode([900, 40], page_size=64, layout="bhsd_bhsd_bhsd"),
    "one_large_page": decode([900, 40], page_size=1024, layout="sbhd_sbhd_sbhd"),
    "large_group": decode([1500], 3, h=96, hg=1, page_size=16),
    "many_splits": decode([20000], h=2, hg=1, page_size=16, sink_logits=True),
    "many_sequences": packed([n % 3 for n in MANY], MANY, mask=CAUSAL, page_size=16, spare=3),
    "too_many_sequences": decode(MANY * 4, page_size=16),
    "inline_schedule_of_67": packed(
        [5, 0, 9] * 11 + [0] * 32 + [9, 5], [40] * 33 + [3] * 32 + [2100, 700],
        h=4, hg=1, mask=CAUSAL, page_size=16, spare=3,
    ),
    "one_long_among_decodes": packed(
        [0] * 40 + [37, 1], [5] * 40 + [1500, 300], mask=CAUSAL, page_size=16, spare=3
    ),
    "mixed_with_items_of_each_kind": packed(
        [300, 1, 2, 9] + [1, 5] * 20, [1000, 5000, 100, 7] + [900, 1100] * 20,
        h=8, mask=CAUSAL, page_size=16, sm_margin=124,
    ),
    "more_heads_than_blocks": decode([2000, 900, 5], h=8, hg=4, page_size=16, sm_margin=129),
    "margin": decode([2000, 900, 5], 2, page_size=16, sm_margin=129),
    "fp8_margin": decode([2000, 900, 5], 2, page_size=4, sm_margin=129, fp8_cache=True),
    "fp8_by_head": decode([700, 40], 2, d=80, d_v=48, fp8_cache=True, head_scales=True),
    "fp8_short_heads": decode([700, 40], 2, d=48, d_v=32, page_size=16, fp8_cache=True, stale=True),
    "fp8_many_sequences": decode(MANY, page_size=16, d=128, fp8_cache=True, sink_logits=True),
    "fp8_negative_logits": decode([2000], 2, page_size=16, logit=-120, fp8_cache=True),
    "negative_logits": decode([2000], 2, page_size=16, logit=-120),
    "negative_scale": decode([700], page_size=16, scale=-0.125),
    "odd_strides": decode([700, 40], spare_columns=1),
    "odd_head_sizes": decode([700, 40], d=40, d_v=72, page_size=16),
    "tree": decode([1300, 16, 5], 16, page_size=16, tree=16),
    "tree_in_a_window": decode([1300, 9], 4, page_size=16, tree=7, alibi="h", **TREE_WINDOW),
    "wide_tree_in_a_window": decode([1300, 150], 150, page_size=16, tree=140, **TREE_WINDOW),
    "tree_in_a_long_window": decode([3000], 40, tree=40, mask={"window": (700, None)}, stale=True),
    "tree_over_two_blocks": decode([1300, 150], 150, page_size=16, tree=150),
    "splits_for_many_lanes": decode([40000], 20, h=4, hg=1, d=128, page_size=16),
    "splits_of_each_count": decode([3000, 2200, 5000, 900, 17], 40, h=4, hg=1, page_size=16),
    # TMA loads whole blocks, unless its boxes would span pages.
    "prefill_dense": Case(s_q=150, s_kv=2100, d=80, mask=CAUSAL, inference=True),
    "prefill_packed": packed([150, 70], [701, 533], d=160, mask=CAUSAL, inference=True, spare=7),
    "prefill_pages_of_8": decode([700, 333], 150, page_size=8, d=128, stale=True),
    "prefill_boxes_of_8": decode([700, 333], 150, page_size=8, d=320, d_v=264, stale=True),
    "prefill_head_major": decode([700, 333], 150, page_size=32, layout="bhsd_bhsd_bhsd"),
    "prefill_fused_pool": decode([700, 333], 150, page_size=256, layout="bshd_bs2hd", d=128),
    "batch_invariant": decode([3000, 40], page_size=16, batch_invariant=True),
    "invariant_odd_heads": decode([300, 40], 3, d=59, page_size=16, batch_invariant=True),
    "invariant_odd_fp8": decode([300, 40], d=56, d_v=24, fp8_cache=True, batch_invariant=True),
}  # fmt: skip
STEP = {"mask": CAUSAL, "page_size": 16}
WITH_TERMS = {
    "mask_in_decode": decode([2304, 40], 2, pattern="small_blocks", pattern_axes="bg", **STEP),
    "mask_by_columns": packed([150, 1, 9], [640, 300, 5], pattern="eviction", h=6, **STEP),
    "mask_by_rows": packed([150, 1], [640, 300], pattern="three_ranges", pattern_axes="h", **STEP),
    "mask_in_a_window": decode([640, 333], 70, page_size=4, pattern="dilated", **TREE_WINDOW),
    "bool_mask": packed([70, 1], [320, 133], pattern="bool", pattern_axes="b", **STEP),
    "key_bias": decode([701, 40], bias="b", hidden_rows=True, d=128),
    "bias_in_fp32": decode([320, 41], 40, bias="hq", bias_dtype=torch.float32, page_size=16),
    "score_mod_in_decode": decode([700, 40], 3, score_mod="learned_periods", fp8_cache=True),
    "score_mod_in_prefill": packed([150, 1], [700, 300], score_mod="hiding", softcap=1.7, **STEP),
    "score_mod_beside_a_tree": decode(
        [320, 9], 9, tree=7, alibi="h", score_mod="mixed", bias="hq", **TREE_WINDOW
    ),
    "max_scores_in_decode": decode([3000, 1], 2, logit=-120, max_scores=True, page_size=16),
    "max_scores_of_splits": decode([3000, 9], 20, max_scores=True, fp8_cache=True, softcap=9.0),
    "mask_at_head_size_512": decode([256, 33], 5, d=512, page_size=16, hg=1, pattern="between"),
}  # fmt: skip
BY_TOKEN = {"fp8_cache": True, "token_scales": True}
POOLS = {
    "pages_of_528": decode([1100, 528, 40], 2, page_size=528, stale=True),
    "prefill_pages_of_48": decode([700, 333], 150, page_size=48, mask={"window": (99, 0)}),
    "prefill_pages_of_7": packed([150, 1], [700, 300], mask=CAUSAL, page_size=7),
    "token_scales_in_decode": decode([1300, 41, 0], 2, page_size=12, sink_logits=True, **BY_TOKEN),
    "token_scales_in_prefill": packed([150, 1], [700, 99], page_size=16, **TREE_WINDOW, **BY_TOKEN),
    "token_scales_with_terms": decode(
        [320, 41], 20, page_size=16, layout="bhsd_bhsd_bhsd", bias="hq", hidden_rows=True,
        softcap=9.0, max_scores=True, **BY_TOKEN,
    ),
    "token_scales_at_head_size_512": decode([200, 33], 5, d=512, hg=1, page_size=16, **BY_TOKEN),
}  # fmt: skip
WIDE = {"d": 512, "fp8_cache": True, "page_size": 16, "stale": True}
IN_TEAMS = {  # of four warps, in the decode kernel
    "teams": decode([900, 41, 0, 1], 2, h=8, hg=2, sink_logits=True, head_scales=True, **WIDE),
    "teams_with_fewer_columns": decode([300, 70], h=5, hg=1, d_v=272, **WIDE | {"d": 528}),
    "teams_with_token_scales": decode([200, 33], 3, hg=1, token_scales=True, **WIDE),
    "teams_with_terms": decode(
        [320, 41, 9],
        2,
        hg=1,
        pattern="small_blocks",
        bias="hq",
        softcap=9.0,
        max_scores=True,
        **WIDE,
    ),
}
CASES |= WITH_TERMS | POOLS | IN_TEAMS


@pytest.mark.parametrize("name", CASES)
def test_case(name, native):
    run(Inputs(CASES[name], "cuda"), native)


def check_runs_of_full_tiles(is_bool, engine, device):
    """The last run spans two words of the map. A bool mask is never written out as a bias."""
    case = packed([140, 1, 70], [2400, 2300, 200], h=2, hg=1, page_size=16, engine=engine)
    inputs = Inputs(case, device)
    i, j = torch.arange(140, device=device)[:, None], torch.arange(2400, device=device)
    shown = torch.stack([(j < 70) | ((j >= first + i) & (j < 2150 + i)) for first in (900, 0, 99)])
    inputs.shown = shown[:, None]
    inputs.mask = inputs.shown if is_bool else ca.masks.from_dense(inputs.shown)
    inputs.compare(inputs.run())
    assert [(x.engine, x.descriptor.mask_b) for x in ca.cached_plans()] == [(engine, 3)]


@pytest.mark.parametrize("is_bool", [False, True])
def test_runs_of_full_tiles(is_bool, native):
    check_runs_of_full_tiles(is_bool, native, "cuda")


def check_values_that_are_a_view_of_the_keys(h, s_q, fp8, engine, device):
    """As in MLA."""
    case = decode(
        [1200, 70, 3, 64, 65, 200, 31, 32, 33],
        s_q,
        h=h,
        hg=1,
        d=576,
        d_v=512,
        page_size=64,
        fp8_cache=fp8,
    )
    inputs = Inputs(dataclasses.replace(case, engine=engine), device)
    given = inputs.for_latent_inference()
    with poison():
        out, lse = ca.attention(**given, return_lse=True)
    inputs.compare({"out": out, "lse": lse})


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("h", "s_q"), [(16, 1), (128, 2)])
def test_values_that_are_a_view_of_the_keys(h, s_q, fp8, native):
    check_values_that_are_a_view_of_the_keys(h, s_q, fp8, native, "cuda")


LATENT = {"hg": 1, "d": 576, "d_v": 512, "stale": True}
FEW_ROWS = {
    "splits": decode([9000, 70, 0], h=16, page_size=64, sink_logits=True, **LATENT),
    "several_tiles_for_each_cta": decode(MANY, h=16, page_size=1, **LATENT),
    "several_tiles_of_a_sequence": packed(
        [1] * 9 + [7, 0], [40] * 9 + [700, 5], h=5, spare=3, **STEP, **LATENT
    ),
    "in_a_window": decode([700, 9], 3, h=5, tree=3, alibi="h", **LATENT | TREE_WINDOW),
    "with_terms": decode(
        [320, 41], 2, h=8, pattern="small_blocks", bias="hq", softcap=9.0, page_size=16, **LATENT
    ),
    "head_size_512": decode([900, 33], h=8, dtype=torch.float16, **LATENT | {"d": 512, "hg": 2}),
}


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("name", sample(FEW_ROWS, 3))
def test_mla_with_few_rows(name, fp8, hopper):
    inputs = Inputs(dataclasses.replace(FEW_ROWS[name], engine="sm90", fp8_cache=fp8), "cuda")
    inputs.k[..., :512] += 1
    if fp8:  # back to values that the cache holds exactly
        inputs.k.copy_(inputs.k.to(torch.float8_e4m3fn))
    given = inputs.for_latent_inference()
    with poison(), mock.patch.object(kernels, "forward", wraps=kernels.forward) as forward:
        out, lse = ca.attention(**given, return_lse=True)
    assert forward.call_args.args[0].rows == 16
    inputs.compare({"out": out, "lse": lse})


TWO_PARTS = [(20, False, 512), (20, True, 512), (7, True, 512), (20, False, 448)]


def check_a_query_in_two_parts(h, fp8, columns, engine, device):
    """Each has strides of its own. With 512 columns in the first, nothing is copied."""
    case = packed([2, 1], [300, 70], h=h, hg=1, d=576, d_v=512, fp8_cache=fp8, **STEP)
    inputs = Inputs(dataclasses.replace(case, engine=engine), device)
    given = inputs.for_latent_inference()
    q, given["q_rope"] = given["q"].split([columns, 576 - columns], -1)
    given["q"] = q.transpose(0, 1).contiguous().transpose(0, 1)
    with poison(), mock.patch.object(torch, "cat", wraps=torch.cat) as cat:
        out, lse = ca.attention(**given, return_lse=True)
    inputs.compare({"out": out, "lse": lse})
    assert cat.called == (columns != 512)


@pytest.mark.parametrize(("h", "fp8", "columns"), TWO_PARTS)
def test_a_query_in_two_parts(h, fp8, columns, native):
    check_a_query_in_two_parts(h, fp8, columns, native, "cuda")


@pytest.mark.parametrize("size", [2.0**-38, 2.0**38])
def test_queries_beyond_the_range_of_fp16_over_an_fp8_cache(size, native):
    inputs = Inputs(decode([700, 40], 2, page_size=16, fp8_cache=True, engine=native), "cuda")
    given = inputs.for_inference()
    given["q"] = given["q"] / size
    inputs.compare({"out": ca.attention(**given | {"scale": size / 8})})


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_in_a_cache_shows_in_its_own_sequence(name, fp8, native):
    for s_q in (1, 20):
        inputs = Inputs(decode([700, 600], s_q, page_size=16, fp8_cache=fp8, engine=native), "cuda")
        getattr(inputs, name)[1, 333] = torch.nan
        out = inputs.run()["out"]
        assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize("s_q", [1, 20])
def test_a_scale_of_zero_or_below(s_q, native):
    inputs = Inputs(decode([700, 40], s_q, page_size=16, fp8_cache=True, engine=native), "cuda")
    given, signs = inputs.for_inference(), torch.tensor([0.0, -1.0], device="cuda")
    scales = ca.Scales(k=signs * inputs.scales.k, v=inputs.scales.v)
    inputs.k *= signs[:, None]
    inputs.compare({"out": ca.attention(**given | {"scales": scales})})


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32, E4M3])
def test_queries_in_fp8(out_dtype, native):
    inputs = Inputs(decode([700, 40], 3, page_size=16, fp8_cache=True, head_scales=True), "cuda")
    stored, q_scale = ca.quantize(inputs.q, scale=2.0**-5)
    inputs.q = stored.bfloat16() * q_scale
    given = inputs.for_inference() | {"engine": native}
    inputs.compare({"out": (wide := ca.attention(**given))})
    scales = dataclasses.replace(inputs.scales, q=q_scale, out=2.0**-6)
    got = ca.attention(**given | {"q": stored, "scales": scales}, out_dtype=out_dtype)
    wanted = ca.quantize(wide, scale=scales.out)[0] if out_dtype is E4M3 else wide
    assert got.dtype == out_dtype and torch.equal(got.float(), wanted.float())


@pytest.mark.parametrize(("d", "s"), [(64, 3), (256, 3), (64, 30)])
def test_garbage_lengths_and_pages_are_clamped(d, s, lenient, native):
    """docs/development.md has the command that runs this under compute-sanitizer."""
    q, k, v = small("cuda", b=20, s=s, s_kv=64, d=d)

    def garbage(most, *shape):
        values = torch.randint(-9, most, shape, device="cuda")
        return values.where(torch.rand(shape, device="cuda") < 0.8, values << 40)

    for bounds in (None, garbage(70, 21).sort().values, garbage(70, 21)):
        seqs = ca.Paged(garbage(25, 20, 12), garbage(900, 20), cu_seqlens_q=bounds)
        given = q if bounds is None else q.flatten(0, 1)
        with poison(), reported("^(cu_seqlens_q|lens_kv|page_table)", "cuda"):
            got, wanted = (
                ca.attention(given, k, v, causal=True, seqs=seqs, engine=engine)
                for engine in (native, "reference")
            )
        assert (got - wanted).norm() <= 0.02 * wanted.norm() + 0.01


@pytest.mark.parametrize("queries", [[1, 70, 4], [1, 1, 1]])
def test_a_thousand_runs_give_the_same_bits(queries, native):
    case = packed(queries, [5000, 900, 2500], mask=CAUSAL, page_size=16, d=128, engine=native)
    given = Inputs(case, "cuda").for_inference()
    first = ca.attention(**given)
    assert not sum((ca.attention(**given) != first).any() for _ in range(1000))


def test_decode_steps_on_several_streams_at_once(native):
    """Their CTAs wait for one another, and must do so also when few of them run at a time."""
    given = Inputs(decode([9000, 50], page_size=16, engine=native), "cuda").for_inference()
    first, streams, outs = ca.attention(**given), [torch.cuda.Stream() for _ in range(4)], []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that all the streams have work when they start
    for stream in streams * 20:
        with torch.cuda.stream(stream):
            outs.append(ca.attention(**given))
    torch.cuda.synchronize()
    assert all(torch.equal(out, first) for out in outs)


def test_a_captured_step_follows_its_lengths_and_its_tree(native):
    inputs = Inputs(decode([1500, 200], 8, page_size=16, tree=8, engine=native), "cuda")
    given = inputs.for_inference()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ca.attention(**given)
    graph.replay()
    inputs.compare({"out": out})
    inputs.spans_kv = [(0, 90), (0, 133)]
    tree, inputs.shown = inputs.make_tree()
    given["mask"].visible.copy_(tree.visible)
    given["seqs"].lens_kv.copy_(torch.tensor([90, 133]))
    graph.replay()
    inputs.compare({"out": out})


def test_no_step_after_the_first_builds_or_waits(native):
    pool = torch.randn(64, 16, 2, 64, device="cuda", dtype=torch.bfloat16)

    def step(b, queries, entries):
        table = torch.randint(64, (b, entries), device="cuda")
        bounds = torch.arange(b + 1, device="cuda") * queries
        seqs = ca.Paged(table, torch.full_like(bounds[1:], 16 * entries), cu_seqlens_q=bounds)
        q = pool.new_ones(b * queries, 4, 64)
        ca.attention(q, pool, pool, causal=True, seqs=seqs, engine=native)

    step(1, 1, 1)
    builds = ca.cache_info().builds
    torch.cuda.set_sync_debug_mode("error")
    try:
        for sizes in itertools.product([1, 3, 70], [1, 5, 300], [2, 8192]):
            step(*sizes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ca.cache_info().builds == builds


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("training", [False, True])
def test_batch_invariant_bits(training, d, native):
    lens_q, lens_kv = [1, 1100, 5] + [2] * 150, [4000, 1300, 77] + [300] * 150
    inputs = Inputs(packed(lens_q, lens_kv, mask=CAUSAL, d=d), "cuda")

    def results(count, first=0):
        rows, keys = (slice(sum(x[:first]), sum(x[: first + count])) for x in (lens_q, lens_kv))
        bounds = (
            x[first : first + count + 1]
            for x in (inputs.seqs.cu_seqlens_q, inputs.seqs.cu_seqlens_kv)
        )
        seqs = ca.Packed(*(x - x[0] for x in bounds))
        leaves = [
            x.detach().requires_grad_(training)
            for x in (inputs.q[rows], inputs.k[keys], inputs.v[keys])
        ]
        out = ca.attention(*leaves, causal=True, seqs=seqs, batch_invariant=True, engine=native)
        return out, *(torch.autograd.grad(out, leaves, inputs.dout[rows]) if training else ())

    together = results(len(lens_q))
    inputs.compare(dict(zip(("out", "dq", "dk", "dv"), together, strict=False)))
    for i in range(3):
        for whole, alone, lens in zip(
            together, results(1, i), (lens_q, lens_q, lens_kv, lens_kv), strict=False
        ):
            assert torch.equal(whole[sum(lens[:i]) :][: lens[i]], alone)


INVARIANT = {
    "window": {"mask": {"window": (100, 0)}},
    "causal": {"mask": CAUSAL, "d": 128, "sink_logits": True},
    "sink_tokens": {"mask": {"window": (37, 0), "sink_tokens": 5}, "alibi": "h", "softcap": 9.0},
    "fp8_cache": {"mask": {"window": (100, 0)}, "fp8_cache": True},
    "mask": {"mask": CAUSAL, "pattern": "eviction"},
}


def check_bits_of_any_chunk(name, engine, device):
    """The rows of a whole prefill, against a training forward's and those of chunks over pages."""
    case = padded(None, [288], s_q=288, page_size=16, batch_invariant=True, **INVARIANT[name])
    inputs = Inputs(dataclasses.replace(case, engine=engine), device)
    inputs.q *= 3
    given = inputs.for_inference() | {"return_lse": True}
    out, lse = ca.attention(**given)
    inputs.compare({"out": out, "lse": lse})
    for first, past in ((0, 1), (1, 256), (143, 144), (200, 203), (77, 288), (287, 288)):
        seqs = ca.Paged(given["seqs"].page_table, torch.tensor([past], device=device))
        own = {"q": given["q"][:, first:past], "seqs": seqs}
        if case.pattern:
            own["mask"] = ca.masks.from_dense(inputs.shown[:, :, first:past])
        chunk = ca.attention(**given | own)
        assert torch.equal(chunk[0], out[:, first:past]), (first, past)
        assert torch.equal(chunk[1], lse[..., first:past]), (first, past)
    if not case.fp8_cache:
        assert torch.equal(ca.attention(**inputs.arguments(inputs.leaves())), out)


@pytest.mark.parametrize("name", INVARIANT)
def test_any_chunk_has_the_bits_of_training(name, native):
    check_bits_of_any_chunk(name, native, "cuda")


def test_it_is_the_default_and_can_be_tuned(hopper, all_engines):
    case = decode([700, 40], 4, page_size=16, tree=4)
    check(case, "cuda", "sm90")
    answer = ca.tune(ca.describe(**Inputs(case, "cuda").for_inference()))
    assert {x.engine for x in answer.forward.timings if x.microseconds} == {"sm90", "cudnn"}


def test_a_hint_that_is_too_small_cuts_no_sequence(native):
    """It makes the step look small enough for each warp to compute the schedule."""
    inputs = Inputs(
        packed([1800], [2500], h=8, hg=2, page_size=16, mask=CAUSAL, engine=native), "cuda"
    )
    given = inputs.for_inference()
    given["seqs"] = dataclasses.replace(given["seqs"], max_len_q=100)
    inputs.compare({"out": ca.attention(**given)})
