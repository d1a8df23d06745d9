"""The keys that a layer's indexer picks, as `masks.top_k`: single ones, or blocks of them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import cudnn_attn as ca

from .._arguments import invalid, tensor
from ._documents import at_bounds, given_bounds
from ._names import is_ours
from ._visibility import Visibility

COUNTS = "cudnn_attn_counts"  # a layer's cumulative counts of real keys, which it does not hand on


class Selection(Visibility):
    """In place of the dense mask that a model would make of its indices. It is the whole truth."""


def selecting(build: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps transformers' `build_attention_mask_from_topk`."""

    @functools.wraps(build)
    def built(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        if not is_ours(config):
            return build(config, topk_indices, query_states, kv_length)
        indices = _by_head(topk_indices.where(topk_indices < kv_length, -1))
        like = query_states.new_empty(()).expand(*indices.shape[:3], kv_length)

        def visible() -> Tensor:
            return build(config, indices, query_states, kv_length) == 0  # type: ignore[no-any-return]

        return Selection({"mask": ca.masks.top_k(indices)}, like, visible)

    return built


def _by_head(indices: Any, name: str = "indices") -> Tensor:
    indices = indices[:, None] if tensor(name, indices).dim() == 3 else indices
    if tensor(name, indices, "batch, heads, queries, picked").is_floating_point():
        raise invalid(name, indices.dtype, "an integer dtype")
    return indices.int()  # type: ignore[no-any-return]


def picked_keys(
    module: torch.nn.Module, query: Tensor, key: Tensor, extras: Mapping[str, Any]
) -> Tensor:
    """From `indices` or `block_indices`: `(b, 1 or hg, s_q, k)`, counted along the whole row."""
    (b, _, s_q, _), (_, hg, s_kv, _) = query.shape, key.shape
    name = "indices" if extras.get("block_indices") is None else "block_indices"
    if name != "indices" and extras.get("indices") is not None:
        raise invalid("indices", "a tensor", "None beside block_indices")
    indices = _by_head(extras[name], name)
    entries, heads, rows, _ = indices.shape
    if rows != s_q or entries not in (1, b) or hg % heads:
        expected = f"{b} x {s_q} rows, for a number of heads that divides {hg}"
        raise invalid(name, f"shape {tuple(indices.shape)}", expected)
    indices = indices.repeat_interleave(hg // heads, 1) if 1 < heads < hg else indices
    indices = indices.expand(b, -1, -1, -1)
    return indices if name == "indices" else _keys_of_blocks(module, indices, s_kv, extras)


def _keys_of_blocks(
    module: torch.nn.Module, blocks: Tensor, s_kv: int, extras: Mapping[str, Any]
) -> Tensor:
    """Blocks count from the start of a document. The last one may reach past the keys."""
    if (size := getattr(getattr(module, "indexer", None), "block_size", None)) is None:
        raise invalid("block_indices", "a tensor", "None, as the layer has no indexer.block_size")
    (b, _, s_q, _), device = blocks.shape, blocks.device
    places = torch.arange(size, dtype=torch.int32, device=device)
    keys: Tensor = (blocks[..., None] * size + places).flatten(-2)
    is_real = keys >= 0
    if (bounds := given_bounds(extras)) is not None:
        keys = keys + _first_tokens(bounds, b, s_q, s_kv)
    is_real &= keys < s_kv
    if (counts := extras.get(COUNTS)) is not None:  # the layer gives no mask
        slots = torch.arange(s_kv, device=device) - counts[:, :1]  # a static cache's are shifted
        real_keys = counts.diff().gather(1, slots.clamp(max=counts.shape[1] - 2)) > 0
        is_real &= _shown(real_keys[:, None, None], keys, s_kv)
        is_real &= keys <= extras["cache_position"][:, None]
    return keys.where(is_real, -1)


def _first_tokens(bounds: ca.Packed, b: int, s_q: int, s_kv: int) -> Tensor:
    """Of each query's document, `(b, 1, s_q, 1)`."""
    if s_q != s_kv:
        raise invalid("cu_seq_lens_q", "a tensor", "None beside an indexer and cached tokens")
    begins = at_bounds(bounds, b, s_q)
    place = torch.arange(s_q, dtype=torch.int32, device=begins.device)
    return place.where(begins, 0).cummax(-1).values[:, None, :, None]


def _shown(values: Tensor, indices: Tensor, s_kv: int) -> Tensor:
    """The entries of a mask's rows at these keys."""
    return values.expand(*indices.shape[:3], s_kv).gather(3, indices.clamp(0, s_kv - 1).long())


def with_top_k(options: dict[str, Any], mask: Any, indices: Tensor, s_kv: int) -> dict[str, Any]:
    """`options` are those of the layer's `mask`. What is not a band or a bias drops indices."""
    shown, seqs = options.get("mask"), options.get("seqs")
    is_hidden = None
    if isinstance(mask, Visibility) and not (shown is None and seqs is None):
        options, shown = {}, mask.visible()
    elif seqs is not None:
        first = _first_tokens(seqs, indices.shape[0], indices.shape[2], s_kv)
        is_hidden = _shown(first.mT, indices, s_kv) != first
    if shown is not None and shown.shape[1] > 1:
        options = options | {"bias": torch.where(shown, 0.0, -torch.inf)}
    elif shown is not None:
        is_hidden = ~_shown(shown, indices, s_kv)
    if is_hidden is not None:  # an index out of range stays, and raises
        indices = indices.masked_fill(is_hidden & (indices < s_kv), -1)
    return options | {"mask": ca.masks.top_k(indices), "seqs": None}


def by_document(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an indexer of blocks, which knows no documents, so that it takes each one alone."""

    @functools.wraps(forward)
    def adapted(indexer: Any, *args: Any, **kwargs: Any) -> Any:
        bounds = given_bounds(kwargs) if is_ours(indexer.config) else None
        if bounds is None or torch.compiler.is_compiling():  # several documents raise there
            return forward(indexer, *args, **kwargs)
        states, rotary, counts, cache = args
        if cache is not None:
            forward(indexer, *args, **kwargs)  # it writes its own keys
        begins = pad(at_bounds(bounds, *states.shape[:2])[0], (0, 1), value=True)
        lengths, found = begins.nonzero()[:, 0].diff().tolist(), []
        for own, *angles in zip(*(x.split(lengths, 1) for x in (states, *rotary)), strict=True):
            blocks = forward(indexer, own, angles, counts[:, : own.shape[1] + 1])[0]
            found.append(pad(blocks, (0, indexer.topk_blocks - blocks.shape[-1]), value=-1))
        return torch.cat(found, 2), None

    return adapted
