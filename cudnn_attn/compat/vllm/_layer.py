"""One layer of multi-head or grouped-query attention."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl

import cudnn_attn as ca

from .._arguments import invalid
from . import _start_up
from ._caches import E4M3, Pools, plain_pools
from ._images import Images
from ._steps import Step

_OFF = {"chunk_lookback": -1}  # options that a model may pass though it does not use them


class Impl(AttentionImpl):
    _kv_view_cache: Pools | None = None  # vLLM clears an attribute of this name with the cache

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        for name, value in others.items():
            if value is not None and value != _OFF.get(name):
                raise invalid(name, value, "no value, as cudnn_attn's backend lacks this option")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self.kv_sharing_target_layer_name, self.sinks = kv_sharing_target_layer_name, sinks
        self.is_encoder = attn_type in ("encoder", "encoder_only")
        reach = None if sliding_window is None else sliding_window - 1
        options = {
            "scale": self.scale,
            "window": None if reach is None else (reach, reach),  # `causal` hides the right side
            "softcap": logits_soft_cap or None,
            "sink_logits": sinks,
            "alibi_slopes": None if alibi_slopes is None else _as_fp32(alibi_slopes),
        }
        # A call tests each argument that it is given, so None is left out.
        self._options: dict[str, Any] = {n: x for n, x in options.items() if x is not None}

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Converts the sinks once, and again in place after a reload, which a graph then sees."""
        self._kv_view_cache = None  # the scales may be new tensors
        if self.sinks is None:
            return
        if self._options["sink_logits"] is self.sinks:
            self._options["sink_logits"] = self.sinks.detach().to(torch.float32, copy=True)
        else:
            self._options["sink_logits"].copy_(self.sinks.detach())

    @torch.no_grad()
    def start_up(self, layer: Any, spec: Any, dtype: torch.dtype, device: torch.device) -> None:
        """Compiles every kernel that a step of this layer may need."""
        self._options |= _start_up.engine_options(device)
        h, hg, d = self.num_heads, self.num_kv_heads, self.head_size
        shapes = (h, d), (hg, d), (hg, spec.head_size_v)
        if self.is_encoder:
            for n, batch in _start_up.trial_batches(device).items():
                q, k, v = (torch.zeros(n, *x, dtype=dtype, device=device) for x in shapes)
                ca.attention(q, k, v, seqs=batch, **self._options)
            return
        q, k, v = (torch.zeros(1, *x, dtype=dtype, device=device) for x in shapes)
        cache, seqs = _start_up.trial_cache(spec, hg, device), _start_up.trial_pages(device)
        self.do_kv_cache_update(layer, k, v, cache, k.new_zeros(1, dtype=torch.int64))
        self._attend(q, self._pools(layer, cache), seqs, causal=True)
        self._kv_view_cache = None

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self.is_encoder:
            _, k, v, scales = self._pools(layer, kv_cache)
            ca.append_kv(k, v, key, value, None, slot_mapping=slot_mapping, scales=scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """The tokens that pad a CUDA graph are in no sequence, so they get zeros, unsliced."""
        if output_scale is not None or output_block_scale is not None:
            raise invalid("output_scale", "a scale", "None, as the output is not quantised here")
        if query.dtype is E4M3:
            raise invalid("query", E4M3, "the model's dtype, as queries are not quantised here")
        if (step := attn_metadata) is None:  # vLLM is measuring the model's memory
            return output.zero_()
        if self.is_encoder:
            ca.attention(query, key, value, seqs=step.seqs, out=output, **self._options)
            return output
        pools, causal = self._pools(layer, kv_cache), step.causal
        if isinstance(causal, bool):
            self._attend(query, pools, step.seqs, causal, output)
        else:
            self._attend_by_flags(query, pools, step.seqs, causal, output)
        if step.images is not None and layer.use_mm_prefix:
            self._attend_images(layer, query, pools, step.images, output)
        return output

    def _pools(self, layer: Any, cache: Tensor) -> Pools:
        pools = self._kv_view_cache
        if pools is None or pools.cache is not cache:
            pools = plain_pools(cache, layer, self.head_size, self.kv_cache_dtype)
            self._kv_view_cache = pools
        return pools

    def _attend(
        self, q: Tensor, pools: Pools, seqs: Any, causal: bool, out: Tensor | None = None
    ) -> Any:
        _, k, v, scales = pools
        return ca.attention(
            q, k, v, seqs=seqs, causal=causal, scales=scales, out=out, **self._options
        )

    def _attend_by_flags(
        self, q: Tensor, pools: Pools, seqs: Any, causal: Tensor, out: Tensor
    ) -> None:
        """Each sequence has its keys in one of two calls, and so gets zeros from the other."""
        lens = seqs.lens_kv * (causal != 0)
        self._attend(q, pools, dataclasses.replace(seqs, lens_kv=lens), True, out)
        out += self._attend(q, pools, dataclasses.replace(seqs, lens_kv=seqs.lens_kv - lens), False)

    def _attend_images(
        self, layer: Any, q: Tensor, pools: Pools, images: Images, out: Tensor
    ) -> None:
        left = self._options.get("window", (None,))[0]
        # Unless a layer cuts an image to its window, vLLM drops the ranges that are longer.
        if (
            left is not None
            and images.longest > left + 1
            and not layer.mm_prefix_clamp_sliding_window
        ):
            expected = f"images that fit this layer's window of {left + 1} tokens"
            raise invalid("mm_req_doc_ranges", f"one of {images.longest}", expected)
        options: dict[str, Any] = self._options | {"window": (left, None), "scales": pools.scales}
        found = ca.attention(q[images.rows], pools.k, pools.v, seqs=images.seqs, **options)
        out.index_copy_(0, images.rows, found)


def _as_fp32(slopes: Any) -> Tensor:
    return torch.as_tensor(slopes, dtype=torch.float32)
