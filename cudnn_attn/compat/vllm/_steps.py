"""One step's metadata, which all the layers of a group share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

import cudnn_attn as ca

from . import _start_up
from ._images import Images, images_of


@dataclass
class Step:
    """`seqs` refers to vLLM's own buffers, so a CUDA graph follows them with no copy."""

    seqs: ca.Paged | ca.Packed
    causal: bool | Tensor  # a tensor has a flag for each sequence
    images: Images | None
    # For vLLM's own layers and models, which read these by name.
    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    slot_mapping: Tensor


class Builder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = _start_up.start_layers(kv_cache_spec, layer_names, vllm_config, device)
        self._is_encoder = layers[0].impl.is_encoder
        self._has_images = vllm_config.model_config.is_mm_prefix_lm

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """A step with images makes one more call, which a graph of a prefill would lack."""
        has_images = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if has_images else AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        batch, images = common_attn_metadata, None
        # For a graph of mixed batches, vLLM gives the token count as the longest query.
        bounds, longest = batch.query_start_loc, max(int(batch.max_query_len), 1)
        bounds = bounds if len(bounds) == batch.num_reqs + 1 else bounds[: batch.num_reqs + 1]
        seqs: ca.Paged | ca.Packed
        if self._is_encoder:
            seqs, causal = ca.Packed(bounds, max_len_q=longest), False
        else:
            table, causal = batch.block_table_tensor, batch.causal
            seqs = ca.Paged(table, batch.seq_lens, cu_seqlens_q=bounds, max_len_q=longest)
            images = images_of(batch) if self._has_images and causal is not False else None
        rest = batch.num_actual_tokens, bounds, batch.seq_lens, batch.slot_mapping
        return Step(seqs, causal, images, *rest)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """The drafter has advanced the buffers that `seqs` refers to, and nothing is derived."""
