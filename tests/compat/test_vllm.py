"""The plugin, and what vLLM's own selector makes of it."""

import dataclasses
import logging
import subprocess
import sys

import pytest
import torch

from tests.support.vllm_layers import Hopper, Runner, building
from tests.support.vllm_plugin import environment_with_plugin

# isort: split
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention import backend as interface
from vllm.v1.attention.backends import registry
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend
from vllm.v1.worker.utils import clear_layer_kv_caches

import cudnn_attn as ca
from cudnn_attn.compat.vllm import _interface, register

CUSTOM = registry.AttentionBackendEnum.CUSTOM
LOADING = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Names
load_general_plugins()
print("changed", *(name.name for name in Names if name.is_overridden()), Names.CUSTOM.get_path())
print("imported", *(name for name in sys.modules if name.startswith("cudnn_attn.compat.")))
"""


def test_vllm_finds_the_plugin_which_changes_and_imports_no_more_than_its_name(tmp_path):
    environment = environment_with_plugin(tmp_path)
    printed = subprocess.check_output([sys.executable, "-c", LOADING], env=environment, text=True)
    assert printed.splitlines()[-2:] == [
        "changed CUSTOM cudnn_attn.compat.vllm._selection.Backend",
        "imported cudnn_attn.compat.vllm",
    ]


def test_it_is_never_chosen_unless_asked_for():
    with building(attention_backend=None):
        assert get_attn_backend(128, torch.bfloat16, "auto").get_name() != "CUSTOM"


def test_another_custom_backend_stays(monkeypatch, caplog):
    monkeypatch.setitem(registry._ATTN_OVERRIDES, CUSTOM, "another.Backend")
    with caplog.at_level(logging.WARNING, "cudnn_attn"):
        register()
    assert CUSTOM.get_path() == "another.Backend" and "another.Backend" in caplog.text


def test_a_vllm_with_no_registry_still_starts(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, registry.__name__, None)
    with caplog.at_level(logging.WARNING, "cudnn_attn"):
        register()
    assert "needs vLLM 0.36" in caplog.text


def test_another_interface_is_refused_with_its_differences(monkeypatch):
    fields = [("tree_mask", object, None)]
    newer = dataclasses.make_dataclass("Newer", fields, bases=(interface.CommonAttentionMetadata,))
    monkeypatch.setattr(interface, "CommonAttentionMetadata", newer)
    monkeypatch.delattr(interface.AttentionBackend, "customize_spec")
    monkeypatch.setattr(_interface.vllm, "__version__", "0.99.0")
    monkeypatch.delitem(sys.modules, "cudnn_attn.compat.vllm._selection", raising=False)
    message = r"for vLLM 0\.36.*0\.99\.0 differs.*adds tree_mask.*customize_spec is missing"
    with building(), pytest.raises(ValueError, match=message):
        get_attn_backend(128, torch.bfloat16, "auto")


def test_each_layer_gets_its_own_form():
    """As when an MLA model has a draft model that is not."""
    with building("deepseek"):
        for d, mla in [(576, True), (128, False), (320, True), (64, False)]:
            backend = get_attn_backend(d, torch.bfloat16, "fp8", use_mla=mla)
            assert (backend.get_name(), backend.is_mla()) == ("CUSTOM", mla)


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        ({"head_size": 100}, "head size 100"),
        ({"head_size": 576}, "head size 576"),
        ({"head_size": 72, "kv_cache_dtype": "fp8"}, "head size 72 is not a multiple of 16"),
        ({"dtype": torch.float32}, "dtype not supported"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2 is not one of"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "int8_per_token_head is not one of"),
        ({"kv_cache_dtype": "float16"}, "float16 is not the model's dtype"),
        ({"block_size": 24}, "block_size"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_sparse": True}, "sparse"),
        *(
            ({"use_mla": True, "head_size": 576} | layer, named)
            for layer, named in [
                ({"use_sparse": True, "use_dcp": True}, "DCP"),
                ({"use_sparse": True, "use_pcp": True}, "PCP"),
                ({"use_sparse": True, "use_hisparse": True}, "HiSparse"),
                ({"use_sparse": True, "use_batch_invariant": True}, "batch invariance"),
                ({"use_sparse": True, "has_sink": True}, "sinks"),
                ({"use_sparse": True, "kv_cache_dtype": "nvfp4_ds_mla"}, "nvfp4_ds_mla"),
                ({"use_sparse": True, "kv_cache_dtype": "fp8_ds_mla", "head_size": 512}, "576"),
                ({"use_dcp": True}, "DCP"),
                ({"use_pcp": True}, "PCP"),
                ({"has_sink": True}, "sinks"),
                ({"has_sliding_window": True}, "sliding window"),
                ({"use_mm_prefix": True}, "multimodal"),
                ({"kv_cache_dtype": "fp8_ds_mla"}, "fp8_ds_mla"),
                ({"kv_cache_dtype": "fp8_per_token_head"}, "fp8_per_token_head"),
            ]
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "mla" * ("use_mla" in x),
)
def test_what_it_cannot_serve_is_refused_by_name(layer, named):
    register()
    usual = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)
    with pytest.raises(ValueError, match=named):
        Hopper.get_attn_backend_cls(CUSTOM, usual._replace(**layer))


@pytest.mark.parametrize("option", ["use_alibi_sqrt", "dual_chunk_attention_config"])
def test_an_option_that_it_lacks_is_refused_by_name(option):
    with building(), pytest.raises(ValueError, match=option):
        Attention(4, 64, 1.0, prefix="layer", **{option: True})


def test_quantised_queries_and_outputs_are_refused():
    with building(kv_cache_dtype="fp8") as config:
        layer = Attention(4, 64, 1.0, cache_config=config.cache_config, prefix="layer")
        assert layer.query_quant is None and not layer.impl.fused_output_quant_supported(None)
        x = torch.zeros(1, 4, 64)
        with pytest.raises(ca.InvalidInputError, match="output_scale"):
            layer.impl.forward(layer, x, x, x, layer.kv_cache, None, x, torch.ones(()))
        with pytest.raises(ca.InvalidInputError, match="query"):
            layer.impl.forward(layer, x.to(torch.float8_e4m3fn), x, x, layer.kv_cache, None, x)


@pytest.mark.parametrize(("model", "support"), [("llama", "ALWAYS"), ("gemma3", "UNIFORM_BATCH")])
def test_a_step_refers_to_vllms_buffers_so_a_graph_follows_them(model, support):
    with building(model) as config:
        runner = Runner(config, Attention(4, 64, 1.0, prefix="layer"))
        batch = runner.batch([5, 1], [5, 30], padding=2)
        seqs = runner.builder.build_for_cudagraph_capture(batch).seqs
        assert runner.builder.get_cudagraph_support(config, None).name == support
    assert seqs.page_table is batch.block_table_tensor and seqs.lens_kv is batch.seq_lens
    assert seqs.cu_seqlens_q is batch.query_start_loc and seqs.max_len_q == 5


def test_it_lets_go_of_the_cache_when_vllm_does():
    with building() as config:
        runner = Runner(config, layer := Attention(4, 64, 1.0, prefix="layer"))
        runner.run(runner.batch([1], [1]), *torch.ones(3, 1, 256))
        memory = torch.multiprocessing.reductions.StorageWeakRef(layer.kv_cache.untyped_storage())
        assert not memory.expired()
        clear_layer_kv_caches([layer])
        assert memory.expired()
