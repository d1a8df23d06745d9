"""vLLM's KV cache, as the pools and scales that `attention` and `append_kv` take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import cudnn_attn as ca

E4M3 = torch.float8_e4m3fn
PER_TOKEN = "fp8_per_token_head"
DEEPSEEK_ROWS = "fp8_ds_mla"
# With `PER_TOKEN` a row ends in the fp32 scales of its K and V, padded to keep the rows aligned.
SCALE_BYTES = 16


class Pools(NamedTuple):
    """Views of one layer's cache. Making them costs about as much as a call, so they are kept."""

    cache: Tensor
    k: Tensor
    v: Tensor
    scales: ca.Scales | None


def plain_pools(cache: Tensor, layer: Any, head_size: int, kv_cache_dtype: str) -> Pools:
    """`cache` is `(pages, hg, page size, row)`, and a row holds K and then V."""
    rows, scales = cache.transpose(1, 2), None
    if kv_cache_dtype == PER_TOKEN:
        stored = rows[..., -SCALE_BYTES:].view(torch.float32)
        rows, scales = rows[..., :-SCALE_BYTES], ca.Scales(k=stored[..., 0], v=stored[..., 1])
    elif kv_cache_dtype.startswith("fp8"):
        scales = ca.Scales(k=layer._k_scale, v=layer._v_scale)
    rows = rows if scales is None else rows.view(E4M3)
    return Pools(cache, rows[..., :head_size], rows[..., head_size:], scales)


def latent_pools(cache: Tensor, layer: Any, kv_lora_rank: int) -> Pools:
    """`cache` is `(pages, page size, row)`. A row is K, and its first columns are V too."""
    k, scales = cache.unsqueeze(2), None
    if cache.element_size() == 1:
        k, scales = k.view(E4M3), ca.Scales(k=layer._k_scale, v=layer._k_scale)
    return Pools(cache, k, k[..., :kv_lora_rank], scales)
