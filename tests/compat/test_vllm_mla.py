"""vLLM's MLA layer, on its own metadata builder, against the formula on each head's K and V."""

import pytest
import torch

from tests.support import formula
from tests.support.vllm_layers import (
    Runner,
    building,
    mla_layer,
    stand_in_for_mla_kernels,
    stand_in_for_sparse_kernels,
)

# isort: split
from benchmarks.vllm_engines import graphs

H, SCALE, E4M3 = 2, 0.1, torch.float8_e4m3fn
# Decodes come first. Some prefills have no context, and the others' takes several chunks.
STEPS = [[5, 40, 300, 280], [1, 3, 270, 260], [1, 1, 257, 300], [1, 1, 1, 1]]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    stand_in_for_mla_kernels(monkeypatch)


def expected(layer, q, latent, rope, dtype, causal, shown=None):
    weights = layer.kv_b_proj.weight.to(dtype)
    k, v = (latent.to(dtype) @ weights.T).unflatten(1, (H, -1)).split(128, -1)
    k = torch.cat([k, rope.to(dtype).expand(-1, H, -1)], -1)
    return formula.attend(q.to(dtype), k, v, scale=SCALE, causal=causal, shown=shown)[0].flatten(1)


def pick_keys(impl, spans):
    """As an indexer does. Returns each sequence's mask."""
    buffer, masks, first = impl.topk_indices_buffer.fill_(-1), {}, 0
    for i, new in spans:
        scores = (1 + torch.rand(new.stop, new.stop, dtype=torch.float64)).tril()[new]
        best, keys = scores.topk(min(buffer.shape[1], new.stop))
        buffer[first : first + len(keys), : keys.shape[1]] = keys.where(best > 0, -1)
        masks[i], first = (scores >= best[:, -1:])[None], first + len(keys)
    return masks


def check_steps(runner, steps, fp8_scale=None, causal=True):
    shapes = (H, 192), (512,), (1, 64)
    q, latent, rope = (2 * torch.randn(len(steps[0]), 900, *shape) for shape in shapes)
    if fp8_scale:  # a prefill reads its own tokens before they are rounded, so they are exact
        latent, rope = ((x / fp8_scale).to(E4M3).to(q.dtype) * fp8_scale for x in (latent, rope))
    lens = [0] * len(steps[0])
    for lens_q in steps:
        lens = [n + new for n, new in zip(lens, lens_q, strict=True)]
        spans = [(i, slice(n - lens_q[i], n)) for i, n in enumerate(lens)]
        given = [torch.cat([x[span] for span in spans]) for x in (q, latent, rope)]
        batch = runner.batch(lens_q, lens, causal=causal)
        picks = pick_keys(runner.layer.impl, spans) if runner.layer.use_sparse else {}
        out = runner.run(batch, *given, output_shape=(sum(lens_q), H * 128))
        for got, (i, new) in zip(out.split(lens_q), spans, strict=True):
            seen = q[i, new], latent[i, : new.stop], rope[i, : new.stop]
            exact, rough = (
                expected(runner.layer, *seen, x, causal, picks.get(i))
                for x in (torch.float64, q.dtype)
            )
            formula.assert_close("out", got, exact, rough, q.dtype)
    return runner.builder.build(0, batch)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_decodes_and_prefills_with_one_flag(cache):
    with building("deepseek", kv_cache_dtype=cache) as config:
        runner = Runner(config, layer := mla_layer(config, H, SCALE))
        assert layer.prefill_backend.get_name() == "CUSTOM"
        layer._k_scale.fill_(scale := 0.25 if cache == "fp8" else 1)
        runner.builder.chunked_prefill_workspace_size = 400
        check_steps(runner, STEPS, cache == "fp8" and scale)
        step = runner.builder.build(0, runner.batch(STEPS[2], [7, 44, 827, 840]))
    assert step.num_decodes == 2 and len(step.prefill.chunked_context.chunks) > 2


@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_ds_mla"])
def test_sparse_decodes_and_prefills(cache, monkeypatch):
    stand_in_for_sparse_kernels(monkeypatch)
    with building("deepseek", {"index_topk": 16}, kv_cache_dtype=cache) as config:
        buffer = torch.empty(256, 16, dtype=torch.int32)
        layer = mla_layer(config, H, SCALE, use_sparse=True, topk_indices_buffer=buffer)
        runner = Runner(config, layer)
        assert layer.get_attn_backend().get_name() == "CUSTOM" and layer.impl.is_sparse
        layer._k_scale.fill_(0.25 if cache == "fp8" else 1)
        check_steps(runner, [[5, 40, 70], [1, 3, 50], [1, 1, 1]], cache != "auto" and 0.25)


def test_a_prefill_backend_that_the_user_chose_stays():
    with building("deepseek", attention_config={"mla_prefill_backend": "FLASH_ATTN"}) as config:
        assert mla_layer(config, H, SCALE).prefill_backend.get_name() == "FLASH_ATTN"


def test_drafts_that_see_one_another():
    with building("deepseek") as config:
        layer = mla_layer(config, H, SCALE, non_causal_multi_token_decode=True)
        check_steps(Runner(config, layer), [[20, 20], [4, 4]], causal=False)


@pytest.mark.parametrize("mode", ["full_graphs", "invariant"])
def test_prefills_stay_on_the_latent_cache_where_they_must(mode, monkeypatch):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    captured = graphs([512], [1], cudagraph_mode="FULL" if mode == "full_graphs" else "NONE")
    with building("deepseek", compilation_config=captured) as config:
        layer = mla_layer(config, H, SCALE)
        monkeypatch.setattr(layer.impl, "start_up", lambda *_: None)  # no CPU engine is invariant
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(mode == "invariant")))
        step = check_steps(Runner(config, layer), [[1, 500]])
    assert step.num_decode_tokens == 501 and step.prefill is None
