"""A layer's step in continuous batching, as `generate_batch` runs it."""

from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca


def attend_to_cache(
    module: Any, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """From `(1, h, tokens, d)` to `(1, tokens, h, d)`.

    A decode step has a page table. For any other, transformers gathers the keys that it reads.
    """
    window = _window(module.config, module.layer_idx)
    if extras.get("cache") is not None:
        k, v, extras = _updated(extras["cache"], module.layer_idx, window, k, v, extras)
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    bounds_q, bounds_kv = extras["cu_seq_lens_q"], extras["cu_seq_lens_k"]
    seqs: ca.Packed | ca.Paged
    if (table := extras.get("block_table")) is None:
        seqs = ca.Packed(bounds_q, bounds_kv)
    else:
        seqs = ca.Paged(table, torch.diff(bounds_kv), cu_seqlens_q=bounds_q, max_len_q=1)
        ca.append_kv(extras["k_cache"], extras["v_cache"], k, v, seqs)
        k, v = extras["k_cache"], extras["v_cache"]
    band = (window - 1, 0) if window else None
    out: Tensor = ca.attention(q, k, v, seqs=seqs, causal=True, window=band, **options)
    return out[None]


def _window(config: Any, layer: int) -> int | None:
    """From the config, as the cache and the model's masks have it. Layers often say otherwise."""
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or kinds[layer] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def _updated(
    cache: Any, layer: int, window: int | None, k: Tensor, v: Tensor, extras: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """What newer models do before they call us."""
    if "max_length_k" in extras:  # from 5.19 on, the cache does all of this
        k, v = cache.update(k, v, layer, extras)
        return k, v, extras
    if isinstance(bounds := extras["cu_seq_lens_k"], dict):
        bounds = bounds["sliding_attention" if window else "full_attention"]
    changed = {"cu_seq_lens_k": bounds}
    if extras.get("block_table") is None:
        read = cache.update(k, v, layer, extras["read_index"], extras["write_index"])
        k, v = (x.transpose(0, 1)[None] for x in read)
    elif hasattr(cache, "get_cache_for_block_table"):  # 5.18
        group, changed["k_cache"], changed["v_cache"] = cache.get_cache_for_block_table(layer)
        changed["block_table"] = extras["block_table"][group]
    else:
        group, number = cache.layer_index_to_group_indices[layer]
        changed["block_table"] = extras["block_table"][group]
        for name, pools in (("k_cache", cache.key_cache), ("v_cache", cache.value_cache)):
            changed[name] = pools[number].unflatten(0, (-1, cache.block_size))
    return k, v, extras | changed
