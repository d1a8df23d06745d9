"""Start-up compiles every kernel that a step launches. The GPU's host code runs, but no kernel."""

import contextlib

import pytest
import torch

from tests.support.vllm_layers import (
    Runner,
    building,
    column,
    mla_layer,
    stand_in_for_sparse_kernels,
)

# isort: split
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention, mla_attention

import cudnn_attn as ca
from cudnn_attn.kernels import append, casts
from cudnn_attn.runtime.jit import Kernel
from tests.support.stubs import stubbed_launches

# Each is the queries and the keys of its sequences.
STEPS = [
    ([1], [1]), ([1], [8000]), ([5], [5]), ([60], [4000]), ([200], [200]), ([300], [8000]),
    ([3000], [3000]), ([1] * 100, [900] * 100), ([4] * 40, [50] * 40),
    ([1] * 70 + [600], [3000] * 71), ([20] * 3, [20] * 3),
]  # fmt: skip
SINKS = {"sinks": torch.zeros(16, dtype=torch.bfloat16), "per_layer_sliding_window": 128}
LAYERS = {
    "plain": ("llama", "auto", {}),
    "fp8": ("llama", "fp8", {}),
    "fp8_per_token": ("llama", "fp8_per_token_head", {}),
    "sinks": ("llama", "auto", SINKS),
    "images": ("gemma3", "auto", {"per_layer_sliding_window": 512, "logits_soft_cap": 9.0}),
    "flags": ("llama", "auto", {"alibi_slopes": [0.5] * 16}),
    "encoder": ("bert", "auto", {}),
    "local_encoder": ("bert", "auto", {"per_layer_sliding_window": 65}),
    "mla": ("deepseek", "auto", {}),
    "mla_fp8": ("deepseek", "fp8", {}),
}


@contextlib.contextmanager
def started(engine, config, make_layer):
    """A runner on stubs. Its steps must launch something, and only what its start-up has loaded."""
    loaded, sent = [], []
    with (
        stubbed_launches("a100" if engine == "sm80" else "h100", sent=sent),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("CUDNN_ATTN_ENGINES", engine)
        patch.setattr(Kernel, "is_loaded", lambda *_: False)
        patch.setattr(Kernel, "cubin", lambda *_: b"")
        patch.setattr(Kernel, "load", lambda kernel, _: loaded.append(kernel) or kernel)
        runner = Runner(config, make_layer())
        at_start_up = {(x.source, x.entry, x.macros) for x in loaded}
        sent.clear()
        yield runner
    launched = {(x.source, x.entry, x.macros) for x, *_ in sent}
    assert launched and launched <= at_start_up


@pytest.mark.parametrize("mode", ["sm90", "sm80", "invariant"])
@pytest.mark.parametrize("kind", LAYERS)
def test_no_step_needs_another_kernel(kind, mode, monkeypatch):
    (model, cache, options), engine = LAYERS[kind], "sm80" if mode == "sm80" else "sm90"
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(mode == "invariant")))
    for name in ("concat_and_cache_mla", "gather_and_maybe_dequant_cache"):
        monkeypatch.setattr(mla_attention.ops, name, lambda *_, **__: None)
    monkeypatch.setattr(mla_attention, "merge_attn_states", lambda **_: None)
    monkeypatch.setattr(append, "has_kernel", lambda *_: True)
    flags = {"kv_cache_dtype": cache, "max_model_len": 8192, "max_num_batched_tokens": 8192}
    with (
        building(model, {"max_position_embeddings": 8192}, **flags) as config,
        started(engine, config, lambda: make(config, model, options)) as runner,
    ):
        for lens_q, lens_kv in STEPS:
            run(runner, kind, lens_q, lens_q if model == "bert" else lens_kv)
    assert {plan.descriptor.batch_invariant for plan in ca.cached_plans()} == {mode == "invariant"}


@pytest.mark.parametrize("engine", ["sm90", "sm80"])
@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_ds_mla"])
def test_no_sparse_step_needs_another_kernel(cache, engine, monkeypatch):
    stand_in_for_sparse_kernels(monkeypatch)
    monkeypatch.setattr(mla_attention.ops, "concat_and_cache_mla", lambda *_, **__: None)
    monkeypatch.setattr(casts, "has_kernel", lambda *_: True)
    sparse = {"use_sparse": True, "topk_indices_buffer": torch.zeros(512, 128, dtype=torch.int32)}
    with (
        building("deepseek", {"index_topk": 128}, kv_cache_dtype=cache) as config,
        started(engine, config, lambda: mla_layer(config, 2, 0.1, **sparse)) as runner,
    ):
        for lens_q in ([1], [5], [1] * 100, [1, 300]):
            run(runner, "mla", lens_q, [300] * len(lens_q))


def make(config, model, options):
    if model == "deepseek":
        return mla_layer(config, 2, 0.1)
    given = {"num_kv_heads": 2, "cache_config": config.cache_config, "prefix": "layer"} | options
    return (EncoderOnlyAttention if model == "bert" else Attention)(16, 64, 0.1, **given)


def run(runner, kind, lens_q, lens_kv):
    n, batch = sum(lens_q), runner.batch(lens_q, lens_kv)
    if kind.startswith("mla"):
        given = (torch.empty(n, *shape) for shape in [(2, 192), (512,), (1, 64)])
        return runner.run(batch, *given, output_shape=(n, 256))
    batch.mm_req_doc_ranges = {0: [(2, 9), (100, 355)]} if kind == "images" else None
    batch.causal = column([1] * len(lens_q)) if kind == "flags" else True
    return runner.run(batch, *torch.empty(n, 20 * 64).split([16 * 64, 128, 128], 1))
