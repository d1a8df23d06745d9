"""vLLM's own layers, configs and metadata on the CPU. Only the GPU's identity is made up.

Import it before the rest of vLLM, whose modules keep the platform that they first see.
"""

import contextlib
import itertools
import os
import tempfile
from unittest import mock

import pytest
import torch

import cudnn_attn as ca
from benchmarks import vllm_models
from benchmarks.vllm_engines import OFFLINE
from cudnn_attn.compat.vllm import register
from tests.support.latent_rows import deepseek_rows

platforms = pytest.importorskip("vllm.platforms", reason="needs vLLM")
cuda = pytest.importorskip(
    "vllm.platforms.cuda", reason="vLLM needs a libcuda.so.1", exc_type=ImportError
)


class Hopper(cuda.NonNvmlCudaPlatform):
    """It selects backends as CUDA's platform does, for tensors on the CPU."""

    device_type, dispatch_key = "cpu", "CPU"
    get_device_capability = classmethod(lambda cls, device_id=0: cuda.DeviceCapability(9, 0))
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 * 2**30)
    is_pin_memory_available = classmethod(lambda cls: False)


platforms._current_platform = Hopper()

from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import MLAAttention, mla_attention  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402
from vllm.v1.attention import selector  # noqa: E402
from vllm.v1.attention.backend import CommonAttentionMetadata  # noqa: E402
from vllm.v1.kv_cache_interface import AttentionSpec  # noqa: E402
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs  # noqa: E402
from vllm.v1.worker.utils import AttentionGroup  # noqa: E402

CPU, PAGES = torch.device("cpu"), 256


@contextlib.contextmanager
def building(model="llama", config=None, **flags):
    """Inside, vLLM's layers can be made as in an engine with these flags. Yields its config."""
    register()
    selector._cached_get_attn_backend.cache_clear()
    config = vllm_models.MODELS[model] | (config or {})
    vllm_models.import_class(config)
    flags = {"attention_backend": "CUSTOM", "block_size": 16, "max_model_len": 1024} | flags
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, OFFLINE):
        arguments = EngineArgs(vllm_models.save(config, folder), skip_tokenizer_init=True, **flags)
        made = arguments.create_engine_config()
    dtype = made.model_config.dtype
    with set_current_vllm_config(made), set_default_torch_dtype(dtype), torch.inference_mode():
        yield made


def column(values):
    return torch.tensor(list(values), dtype=torch.int32)


class Runner:
    """Does for one layer what vLLM's model runner does. The cache starts as NaN."""

    def __init__(self, config, layer, heads_first=False, shares=None):
        self.config, self.layer, self.name = config, layer, layer.layer_name
        layer.process_weights_after_loading()
        stored = get_kv_cache_layer_configs(config).get(shares.name if shares else self.name)
        sizes = {"num_kv_heads": layer.num_kv_heads, "head_size": layer.head_size}
        spec = (
            stored.spec if stored else AttentionSpec(block_size=16, dtype=layer.act_dtype, **sizes)
        )
        self.page, heads = spec.block_size, spec.num_kv_heads
        middle = (heads, self.page) if heads_first else (self.page, heads)
        cache = torch.full((PAGES, *middle, spec.state_content_size_bytes), 255, dtype=torch.uint8)
        cache = (cache if heads_first else cache.transpose(1, 2)).view(spec.dtype)
        layer.bind_kv_cache(shares.layer.kv_cache if shares else cache)
        self.free, self.pages = (
            itertools.cycle(torch.randperm(PAGES).tolist()),
            shares.pages if shares else {},
        )
        group = AttentionGroup(layer.get_attn_backend(), [self.name], spec, 0)
        group.create_metadata_builders(config, CPU)
        self.builder = group.get_metadata_builder()

    def batch(self, lens_q, lens_kv, padding=0, room=None, **more):
        """With `padding`, one idle sequence and so many tokens follow, as in a CUDA graph.

        With `room`, the sequences get pages for so many tokens, and no slots.
        """
        width = -(-self.config.model_config.max_model_len // self.page)
        table = torch.zeros(len(lens_q) + bool(padding), width, dtype=torch.int32)
        slots = []
        for i, (new, length) in enumerate(zip(lens_q, lens_kv, strict=True)):
            pages = self.pages.setdefault(i, [])
            while len(pages) * self.page < (room[i] if room else length):
                pages.append(next(self.free))
            table[i, : len(pages)] = column(pages)
            places = range(0 if room else length - new, 0 if room else length)
            slots += [pages[j // self.page] * self.page + j % self.page for j in places]
        idle = [0] * bool(padding)
        bounds = column(itertools.accumulate([*lens_q, *idle], initial=0))
        lens = column([*lens_kv, *idle])
        return CommonAttentionMetadata(
            query_start_loc=bounds,
            query_start_loc_cpu=bounds,
            seq_lens=lens,
            seq_lens_cpu_upper_bound=lens,
            num_reqs=len(lens),
            num_actual_tokens=sum(lens_q) + padding,
            max_query_len=max(lens_q),
            max_seq_len=max(lens_kv),
            block_table_tensor=table,
            slot_mapping=torch.tensor(slots + [-1] * padding, dtype=torch.int64),
            **more,
        )

    def run(self, batch, *inputs, **named):
        step, slots = self.builder.build(0, batch), {self.name: batch.slot_mapping}
        with set_forward_context({self.name: step}, self.config, slot_mapping=slots):
            return self.layer(*inputs, **named)


def mla_layer(config, heads, scale, **options):
    """DeepSeek's sizes, with random weights to project the latent cache."""
    projection = Projection(512, heads * 256, bias=False)
    sizes = 128, 64, 128, None, 512
    given = {"cache_config": config.cache_config, "prefix": "layer"} | options
    return MLAAttention(heads, scale, *sizes, projection, **given)


class Projection(torch.nn.Linear):
    """Like vLLM's parallel ones, which would need a process group."""

    quant_method = None

    def forward(self, x):
        return super().forward(x), None


def stand_in_for_mla_kernels(monkeypatch):
    """Three of vLLM's CUDA kernels surround the backend's calls."""

    def write(latent, rope, cache, slots, scale, kv_cache_dtype, **_):
        rows, slots = torch.cat([latent, rope], -1)[: len(slots)][slots >= 0], slots[slots >= 0]
        if kv_cache_dtype == "fp8_ds_mla":
            rows = deepseek_rows(rows)
        elif cache.dtype is torch.uint8:
            rows = (rows.float() / scale).to(torch.float8_e4m3fn).view(torch.uint8)
        cache[slots // cache.shape[1], slots % cache.shape[1]] = rows

    def gather(src_cache, dst, block_table, cu_seq_lens, token_to_seq, num_tokens, **given):
        owners, page = token_to_seq[:num_tokens], src_cache.shape[1]
        places = torch.arange(num_tokens) - cu_seq_lens[owners] + given["seq_starts"][owners]
        rows = src_cache.float()[block_table[owners, places // page], places % page]
        dst[:num_tokens] = rows * given["scale"]

    def merge(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse=None):
        output[:], lse = ca.merge(prefix_output, prefix_lse, suffix_output, suffix_lse)
        if output_lse is not None:
            output_lse[:] = lse

    monkeypatch.setattr(mla_attention.ops, "concat_and_cache_mla", write)
    monkeypatch.setattr(mla_attention.ops, "gather_and_maybe_dequant_cache", gather)
    monkeypatch.setattr(mla_attention, "merge_attn_states", merge)


def stand_in_for_sparse_kernels(monkeypatch):
    """Two of vLLM's Triton kernels find each query's rows of the cache."""

    def owners(bounds, buffer, mapped, count):
        buffer[:count] = 0
        buffer[:mapped] = torch.repeat_interleave(bounds.diff())
        return buffer[:count]

    def rows(owners, table, keys, **given):
        size, keys = given["BLOCK_SIZE"], keys.sort(descending=True).values
        found = table[owners[:, None], keys // size] * given["BLOCK_STRIDE_ROWS"] + keys % size
        return found.where(keys >= 0, -1), (keys >= 0).sum(1, dtype=torch.int32)

    sparse = "vllm.model_executor.layers.attention.sparse_mla_attention."
    monkeypatch.setattr("vllm.v1.attention.ops.metadata.compute_token_to_req_indices", owners)
    monkeypatch.setattr(sparse + "triton_convert_req_index_to_global_index", rows)
    monkeypatch.setattr(sparse + "get_tensor_model_parallel_world_size", lambda: 1)
