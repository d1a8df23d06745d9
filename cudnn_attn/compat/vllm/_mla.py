"""MLA over the latent cache, where all heads share one K and V: decodes and short prefills."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

import cudnn_attn as ca

from .._arguments import invalid
from . import _start_up
from ._caches import Pools, latent_pools
from ._mla_prefill import MLAPrefill, select_prefill

# A score costs 3.4 times the FLOPs over the latent cache. But a prefill must first project its
# context to each head's K and V, which costs as much as the difference for about 170 queries.
_MOST_LATENT_QUERIES = 256


@dataclass
class LatentStep(MLACommonDecodeMetadata):
    seqs: ca.Paged


class MLABuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        self.reorder_batch_threshold = _most_latent_queries(vllm_config)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        for layer in _start_up.start_layers(kv_cache_spec, layer_names, vllm_config, device):
            if isinstance(layer.prefill_backend, MLAPrefill) and not envs.VLLM_BATCH_INVARIANT:
                layer.prefill_backend.start_up(device)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        **_: Any,  # copies on the CPU, and what only context parallelism needs
    ) -> LatentStep:
        table, lens, longest = block_table_tensor, seq_lens_device, max(max_query_len, 1)
        seqs = ca.Paged(table, lens, cu_seqlens_q=query_start_loc_device, max_len_q=longest)
        return LatentStep(table, lens, None, seqs)

    def update_draft_decode_metadata(self, metadata: object) -> None:
        """The drafter has advanced the buffers that `seqs` refers to, and nothing is derived."""


def _most_latent_queries(config: Any) -> int:
    """Longer sequences go to the prefill, which rounds otherwise and cannot be captured."""
    if envs.VLLM_BATCH_INVARIANT:
        return int(config.scheduler_config.max_num_batched_tokens)
    graphs = config.compilation_config
    if graphs.cudagraph_mode.mixed_mode().has_full_cudagraphs():
        return int(max([_MOST_LATENT_QUERIES, *graphs.prefill_cudagraph_capture_token_sizes]))
    return _MOST_LATENT_QUERIES


class LatentImpl:
    """What dense and sparse MLA share. It comes before vLLM's class among their bases."""

    supports_pcp = False
    scale: float

    def __init__(self, **given: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if given[name]:
                raise invalid(name, given[name], "None in an MLA layer")
        super().__init__(**given)
        self.supports_quant_query_input = False
        self._options: dict[str, Any] = {"scale": self.scale}


class MLAImpl(LatentImpl, MLACommonImpl):
    _kv_view_cache: Pools | None = None  # vLLM clears an attribute of this name with the cache

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        select_prefill()

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self._kv_view_cache = None  # the scale may be a new tensor

    @torch.no_grad()
    def start_up(self, layer: Any, spec: Any, dtype: torch.dtype, device: torch.device) -> None:
        """Compiles every kernel that a step over the latent cache may need."""
        self._options |= _start_up.engine_options(device)
        cache, seqs = _start_up.trial_cache(spec, 1, device)[:, 0], _start_up.trial_pages(device)
        q = torch.zeros(1, self.num_heads, self.head_size, dtype=dtype, device=device)
        self._attend(q, cache, seqs, True, layer)
        self._kv_view_cache = None

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        seqs, causal = attn_metadata.decode.seqs, attn_metadata.causal
        return self._attend(q, kv_c_and_k_pe_cache, seqs, causal, layer), None

    def _attend(self, q: Any, cache: Tensor, seqs: ca.Paged, causal: bool, layer: Any) -> Any:
        pools = self._kv_view_cache
        # vLLM makes a new view of an FP8 cache at each call.
        if pools is None or not (pools.cache is cache or _is_alias(pools.cache, cache)):
            pools = self._kv_view_cache = latent_pools(cache, layer, self.kv_lora_rank)
        _, k, v, scales = pools
        q, q_rope = q if isinstance(q, tuple) else (q, None)
        q_rope = q_rope if self.qk_rope_head_dim else None
        return ca.attention(
            q, k, v, q_rope=q_rope, seqs=seqs, causal=causal, scales=scales, **self._options
        )


def _is_alias(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.shape == b.shape
