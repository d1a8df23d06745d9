"""Sparse MLA, as in DeepSeek-V3.2, over the latent cache in decodes and prefills alike.

vLLM turns its indexer's top-k keys into lists of the cache's rows, once for the layers that share
them. So each query is a sequence, and its list a table of pages of one token.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

import cudnn_attn as ca
from cudnn_attn.kernels.latent_rows import widened_rows

from . import _start_up
from ._caches import DEEPSEEK_ROWS, latent_pools
from ._mla import LatentImpl

_WIDENED_AT_ONCE = 64  # queries, whose copies of 2048 rows each take 144 MiB


class SparseMLABuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        _start_up.start_layers(kv_cache_spec, layer_names, vllm_config, device)


class SparseMLAImpl(LatentImpl, SparseMLACommonImpl):
    supports_dense_mha_prefill = False
    group_conversion_decode_only = True

    @torch.no_grad()
    def start_up(self, layer: Any, spec: Any, dtype: torch.dtype, device: torch.device) -> None:
        """Compiles every kernel that a step may need."""
        self._options |= _start_up.engine_options(device)
        cache = _start_up.trial_cache(spec, 1, device)[:, 0]
        q = torch.zeros(1, self.num_heads, self.head_size, dtype=dtype, device=device)
        rows = self.topk_indices_buffer.new_zeros((1, self.topk_indices_buffer.shape[1]))
        given = q, cache, rows, rows.new_ones(1)
        self._forward_mqa_kernel(*given, layer=layer, block_size=spec.block_size, is_decode=True)

    def _forward_mqa_kernel(
        self,
        q: Any,
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[Tensor, None]:
        """Each list has its `valid_counts` rows first."""
        rows = flat_kv_row_view(kv_cache, block_size)[0]
        q, q_rope = (x[:, None] for x in q) if isinstance(q, tuple) else (q[:, None], None)
        q_rope = q_rope if self.qk_rope_head_dim else None
        if self.kv_cache_dtype == DEEPSEEK_ROWS:
            return self._over_copies(q, q_rope, rows, topk_indices, valid_counts)[:, 0], None
        _, k, v, scales = latent_pools(rows[:, None], layer, self.kv_lora_rank)
        seqs = ca.Paged(topk_indices, valid_counts)
        out = ca.attention(q, k, v, q_rope=q_rope, seqs=seqs, scales=scales, **self._options)
        return out[:, 0], None

    def _over_copies(
        self, q: Tensor, q_rope: Tensor | None, rows: Tensor, lists: Tensor, lengths: Tensor
    ) -> Tensor:
        out = q.new_empty((*q.shape[:-1], self.kv_lora_rank))
        for first in range(0, len(q), _WIDENED_AT_ONCE):
            part = slice(first, first + _WIDENED_AT_ONCE)
            k = widened_rows(rows, lists[part], lengths[part])[:, :, None]
            v, seqs = k[..., : self.kv_lora_rank], ca.Padded(None, lengths[part])
            rope = None if q_rope is None else q_rope[part]
            ca.attention(q[part], k, v, q_rope=rope, seqs=seqs, out=out[part], **self._options)
            del k, v  # so that the next copy takes its memory
        return out
