"""MLA's long prefills, for which vLLM projects the latent cache to each head's K and V."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

import cudnn_attn as ca

from .._arguments import invalid
from . import _start_up


def select_prefill() -> None:
    """Makes it the model's prefill backend, unless the user has chosen one."""
    attention, custom = get_current_vllm_config().attention_config, MLAPrefillBackendEnum.CUSTOM
    path = f"{__name__}.{MLAPrefill.__name__}"
    if not custom.is_overridden():
        register_mla_prefill_backend(custom, path)
    if attention.mla_prefill_backend is None and custom.get_path() == path:
        attention.mla_prefill_backend = custom


class MLAPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_out(self) -> bool:
        return True

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        """Once for each step. Its layers share this object."""
        super().prepare_metadata(prefill_metadata)
        bounds, context = prefill_metadata.query_start_loc, prefill_metadata.chunked_context
        self._options = {"scale": self.scale} | _start_up.engine_options(bounds.device)
        self._new_tokens = ca.Packed(bounds, max_len_q=prefill_metadata.max_query_len)
        self._chunks = {
            x.index: ca.Packed(
                x.query_start_loc,
                x.cu_seq_lens,
                max_len_q=x.max_query_len,
                max_len_kv=x.max_seq_len,
            )
            for x in (context.chunks if context else ())
        }

    @torch.no_grad()
    def start_up(self, device: torch.device) -> None:
        """Compiles every kernel that a prefill may need."""
        options = {"scale": self.scale} | _start_up.engine_options(device)
        dtype, d = (
            self.vllm_config.model_config.dtype,
            self.qk_nope_head_dim + self.qk_rope_head_dim,
        )
        for tokens, seqs in _start_up.trial_batches(device).items():
            q, k, v = (
                torch.zeros(tokens, self.num_heads, size, dtype=dtype, device=device)
                for size in (d, d, self.v_head_dim)
            )
            for causal, lse in ((True, False), (True, True), (False, True)):
                ca.attention(q, k, v, seqs=seqs, causal=causal, return_lse=lse, **options)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise invalid("output_scale", "a scale", "None, as the output is not quantised here")
        seqs, lse = self._new_tokens, return_softmax_lse
        return ca.attention(
            q, k, v, seqs=seqs, causal=True, return_lse=lse, out=out, **self._options
        )

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        seqs = self._chunks[chunk.index]
        return ca.attention(q, k, v, seqs=seqs, return_lse=True, out=out, **self._options)
