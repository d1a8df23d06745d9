"""Each kind of vLLM's attention layers, on its own metadata builders, against the formula."""

import itertools

import numpy as np
import pytest
import torch

from tests.support import formula
from tests.support.vllm_layers import Runner, building, column

# isort: split
from vllm.model_executor.layers import attention as layers
from vllm.model_executor.layers.attention import Attention

import cudnn_attn as ca

H, HG, D, SCALE = 4, 2, 32, 0.3
E4M3 = torch.float8_e4m3fn
# The new tokens of four requests in each step: prefills, chunks beside decodes, drafts, decodes.
STEPS = [[40, 1, 17, 5], [33, 1, 1, 60], [3, 3, 3, 3], [1, 1, 1, 1]]
LONGEST = 80


def make(config, kind=Attention, d=D, prefix="layer", **options):
    given = {"num_kv_heads": HG, "cache_config": config.cache_config, "prefix": prefix}
    return kind(H, d, SCALE, **given, **options)


def tokens(d=D, d_v=None):
    """q, k and v, each `(requests, tokens, heads, d)`."""
    shapes = (H, d), (HG, d), (HG, d_v or d)
    q, k, v = (torch.randn(len(STEPS[0]), LONGEST, *shape) for shape in shapes)
    return 2 * q, k, v + 1


def packed(x, lens_q, lens_kv, padding):
    """A step's new tokens, in rows of a wider projection, and then NaN."""
    rows = [x[i, n - new : n] for i, (new, n) in enumerate(zip(lens_q, lens_kv, strict=True))]
    rows = torch.cat([*rows, x.new_full((padding, *x.shape[2:]), torch.nan)]).flatten(1)
    return torch.cat([rows, rows], 1)[:, : rows.shape[1]]


def assert_formula(got, q, k, v, **options):
    options = {"scale": SCALE} | options
    exact, rough = (
        formula.attend(*(x.to(dtype) for x in (q, k, v)), **options)[0]
        for dtype in (torch.float64, q.dtype)
    )
    softcap = "softcap" in options
    formula.assert_close("out", got.view(exact.shape), exact, rough, q.dtype, softcap=softcap)


def check_steps(runner, inputs, expected, stored=None, **metadata):
    """`expected` has the formula's options, or finds them from a request and its lengths."""
    lens_kv = [0] * len(STEPS[0])
    q, (k, v) = inputs[0], stored or inputs[1:]
    for number, lens_q in enumerate(STEPS):
        lens_kv = [n + new for n, new in zip(lens_kv, lens_q, strict=True)]
        # A full graph pads the metadata too, and a piecewise one only the tensors.
        batch = runner.batch(lens_q, lens_kv, padding=3 * (number % 2), **metadata)
        given = [packed(x, lens_q, lens_kv, 3) for x in inputs]
        out = runner.run(batch, *given)
        *outs, padding = out.split([*lens_q, 3])
        assert not padding.any()
        for i, (got, new, n) in enumerate(zip(outs, lens_q, lens_kv, strict=True)):
            options = expected(i, new, n) if callable(expected) else expected
            assert_formula(got, q[i, n - new : n], k[i, :n], v[i, :n], **options)


def positions(new, n):
    return torch.arange(n - new, n)[:, None], torch.arange(n)


SINKS, SLOPES = torch.tensor([4.0, -2.0, 8.0, 0.5]).bfloat16(), [0.5, 0.25, 0.0, 0.06]
DECODERS = {
    "plain": ({}, {}),
    "window": ({"per_layer_sliding_window": 20}, {"window": (19, 0)}),
    "softcap": ({"logits_soft_cap": 3.0}, {"softcap": 3.0}),
    "no_softcap": ({"logits_soft_cap": 0.0, "chunk_lookback": -1}, {}),
    "sinks": ({"sinks": SINKS, "per_layer_sliding_window": 9}, {"sinks": SINKS, "window": (8, 0)}),
    "alibi": ({"alibi_slopes": SLOPES}, {"slopes": torch.tensor(SLOPES)}),
    "d512": ({"d": 512}, {}),
    "narrower_v": ({"d": 192, "head_size_v": 128}, {}),
}


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder(kind):
    options, expected = DECODERS[kind]
    with building() as config:
        runner = Runner(config, layer := make(config, **options))
        check_steps(runner, tokens(layer.head_size, layer.head_size_v), expected | {"causal": True})


@pytest.mark.parametrize(
    ("flags", "heads_first"),
    [({"block_size": 528}, False), ({"block_size": 48}, True), ({"dtype": "float16"}, True)],
    ids=str,
)
def test_any_page_size_layout_and_dtype(flags, heads_first):
    with building(**flags) as config:
        check_steps(Runner(config, make(config), heads_first), tokens(), {"causal": True})


@pytest.mark.parametrize("by", ["tensor", "head", "token"])
def test_an_fp8_cache(by):
    """K and V are FP8 numbers times their scales, and outside FP8's range without those."""
    with building(kv_cache_dtype="fp8_per_token_head" if by == "token" else "fp8") as config:
        runner = Runner(config, layer := make(config))
        q, *stored = tokens()
        shape = {"tensor": (), "head": (HG,), "token": stored[0].shape[:-1]}[by]
        scales = [2.0 ** torch.randint(n, n + 3, shape).float() for n in (2, -16)]
        if by != "token":
            layer._k_scale, layer._v_scale = scales
        stored = [(448 * x / x.abs().amax(-1, keepdim=True)).to(E4M3).float() for x in stored]
        k, v = ((x * s[..., None]).to(q.dtype) for x, s in zip(stored, scales, strict=True))
        check_steps(runner, (q / 2048, k, v), {"causal": True})


def test_sinks_follow_a_reload_of_the_weights():
    with building() as config:
        runner = Runner(config, layer := make(config, sinks=(sinks := torch.zeros(H))))
        captured = layer.impl._options["sink_logits"]
        sinks.copy_(SINKS)
        layer.process_weights_after_loading()
        assert captured.equal(SINKS.float())
        check_steps(runner, tokens(), {"causal": True, "sinks": SINKS})


def test_a_layer_that_shares_anothers_cache():
    with building() as config:
        first = Runner(config, make(config, prefix="layers.0"))
        layer = make(config, prefix="layers.1", kv_sharing_target_layer_name="layers.0")
        check_steps(first, inputs := tokens(), {"causal": True})
        check_steps(Runner(config, layer, shares=first), tokens(), {"causal": True}, inputs[1:])


def test_chunked_local_attention():
    def expected(_, new, n):
        i, j = positions(new, n)
        return {"causal": True, "shown": (i // 32 == j // 32)[None]}

    with building() as config:
        layer = make(config, layers.ChunkedLocalAttention, attention_chunk_size=32)
        check_steps(Runner(config, layer), tokens(), expected)


@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize("flags", [False, [1, 0, 0, 1]], ids=["for_all", "for_each"])
def test_requests_that_are_not_causal(flags, window):
    def expected(i, *_):
        return {"causal": bool(flags and flags[i]), "window": window and (window - 1, window - 1)}

    with building() as config:
        runner = Runner(config, make(config, per_layer_sliding_window=window))
        batch = runner.batch
        runner.batch = lambda *lens, padding: batch(
            *lens, padding, causal=flags and column(flags + [0] * bool(padding))
        )
        check_steps(runner, tokens(), expected)


# Two are adjacent, and others cross a step's end, start it, or have one token.
IMAGES = {0: [(2, 11), (12, 20), (35, 50)], 1: [], 2: [(0, 15)], 3: [(3, 3), (5, 20)]}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_mm_prefix": False},
        {"per_layer_sliding_window": 16, "logits_soft_cap": 3.0},
        {"per_layer_sliding_window": 6, "mm_prefix_clamp_sliding_window": True},
    ],
    ids=["full", "opted_out", "window", "cut_to_the_window"],
)
def test_the_tokens_of_an_image_see_one_another(options):
    def expected(request, new, n):
        i, j = positions(new, n)
        shown = j <= i
        for first, last in IMAGES[request] * options.get("use_mm_prefix", True):
            shown = shown | ((first <= i) & (i <= last) & (first <= j) & (j <= last))
        shown = shown & (i - j < options.get("per_layer_sliding_window", n))
        return {"shown": shown[None]} | ({"softcap": 3.0} if "logits_soft_cap" in options else {})

    with building("gemma3") as config:
        runner = Runner(config, make(config, **options))
        check_steps(runner, tokens(), expected, mm_req_doc_ranges=IMAGES)


def test_an_image_that_would_widen_a_window_is_refused():
    with building("gemma3") as config, pytest.raises(ca.InvalidInputError, match="window of 6"):
        runner = Runner(config, make(config, per_layer_sliding_window=6))
        check_steps(runner, tokens(), {}, mm_req_doc_ranges=IMAGES)


@pytest.mark.parametrize("window", [None, 8])
def test_an_encoder(window):
    with building("bert") as config:
        layer = make(config, layers.EncoderOnlyAttention, per_layer_sliding_window=window)
        runner, inputs, lens = Runner(config, layer), tokens(), STEPS[0]
        batch = runner.batch(lens, lens)
        # The runner gives an encoder its whole buffer of offsets.
        batch.query_start_loc = torch.cat([batch.query_start_loc, column([0, 0])])
        out = runner.run(batch, *(packed(x, lens, lens, 3) for x in inputs))
        for i, (got, n) in enumerate(zip(out.split([*lens, 3]), lens, strict=False)):
            assert_formula(got, *(x[i, :n] for x in inputs), window=window and (window - 1,) * 2)


def test_cross_attention_stores_the_encoders_keys_in_the_first_step():
    with building() as config:
        runner = Runner(config, make(config, layers.CrossAttention))
        (q, k, v), lens, encoded = tokens(), [0] * 4, [70, 3, 16, 33]
        known = {"encoder_seq_lens": column(encoded), "encoder_seq_lens_cpu": np.array(encoded)}
        keys = [packed(x, encoded, encoded, 0) for x in (k, v)]
        for lens_q in STEPS[0], STEPS[3]:
            lens = [n + new for n, new in zip(lens, lens_q, strict=True)]
            batch = runner.batch(lens_q, lens, room=encoded, **known)
            out, keys = runner.run(batch, packed(q, lens_q, lens, 0), *keys), [None, None]
            for i, got, new, n in zip(itertools.count(), out.split(lens_q), lens_q, encoded):
                assert_formula(got, q[i, lens[i] - new : lens[i]], k[i, :n], v[i, :n])
