"""The function that each attention layer calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca
from cudnn_attn.api.attention import attention_by_head

from .._arguments import invalid, renaming, tensor
from ._batching import attend_to_cache
from ._documents import add_documents, given_bounds
from ._top_k import Selection, picked_keys, with_top_k
from ._visibility import Visibility

_REFUSED = {
    "output_attentions": "the weights are never formed",
    "head_mask": "the weights are never formed",
    "sinks": "a sink logit is for a head, and not for a token",
}
_PICKED = "indices", "block_indices"
_UNUSUAL = frozenset({*_REFUSED, "mask"})


@renaming(
    mask="attention_mask",
    sink_logits="s_aux",
    dropout_p="dropout",
    scale="scaling",
    cu_seqlens_q="cu_seq_lens_q",
    cu_seqlens_kv="cu_seq_lens_k",
)
def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    **extras: Any,  # a model also hands on its own arguments, such as use_cache
) -> tuple[Tensor, None]:
    """From `(b, h, s, d)` to `(b, s, h, d)`."""
    if not _UNUSUAL.isdisjoint(extras) or isinstance(attention_mask, ca.masks.Mask):
        _refuse(attention_mask, extras)
    scores: dict[str, Any] = {"softcap": softcap, "sink_logits": s_aux, "scale": scaling}
    scores["dropout_p"], scores["deterministic"] = dropout, bool(deterministic)
    if "write_index" in extras:
        unread = {"attention_mask": attention_mask, "position_bias": position_bias}
        for name, given in (unread | {name: extras.get(name) for name in _PICKED}).items():
            if given is not None and given.numel():
                raise invalid(name, "a tensor", "None in continuous batching")
        return attend_to_cache(module, query, key, value, extras, scores), None
    if query.shape[0] == 1 < key.shape[0]:  # learned queries, which the batch shares
        query = query.expand(key.shape[0], -1, -1, -1)
    options = _visible(module, attention_mask, query, key, extras)
    if _picks(extras) and not isinstance(attention_mask, Selection):
        indices = picked_keys(module, query, key, extras)
        options = with_top_k(options, attention_mask, indices, key.shape[2])
    if position_bias is not None:
        options = _with_bias(options, attention_mask, position_bias)
    return attention_by_head(query, key, value, True, **options, **scores), None


def attend_in_batching(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """For the name that older versions switch to, under which a model makes no mask."""
    if "write_index" not in kwargs:
        raise invalid("attn_implementation", "the paged one", '"cudnn_attn" outside generate_batch')
    return attend(*args, **kwargs)


def _picks(extras: dict[str, Any]) -> bool:
    return extras.get("indices") is not None or extras.get("block_indices") is not None


def _refuse(attention_mask: object, extras: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if extras.get(name) is not None and extras[name] is not False:
            expected = f'none under "cudnn_attn", where {reason} (use "eager")'
            raise invalid(name, type(extras[name]).__name__, expected)
    for name, given in (("attention_mask", attention_mask), ("mask", extras.get("mask"))):
        if isinstance(given, ca.masks.Mask):
            raise invalid(name, "a bare Mask", "`attention_mask=adapter.attention_mask(mask)`")


def _visible(
    module: torch.nn.Module, mask: Any, query: Tensor, key: Tensor, extras: dict[str, Any]
) -> dict[str, Any]:
    """As under eager, a 4-D mask is the whole truth, and has any causality and window in it."""
    packed, s_kv = given_bounds(extras), key.shape[2]
    if isinstance(mask, Visibility):
        _check_covers(mask.shape, query.shape[2], s_kv)
        add_documents(mask, extras)
        if packed is None or mask.takes_documents or isinstance(mask, Selection):
            return mask.options
    elif mask is not None and tensor("attention_mask", mask).dim() != 2:
        mask = mask[None] if mask.dim() == 3 else mask  # as it would broadcast
        mask = tensor("attention_mask", mask, "batch, heads, queries, keys")[..., :s_kv]
        if mask.shape[-1] != 1:  # that broadcasts
            _check_covers(mask.shape, query.shape[2], s_kv)
        if packed is None or _picks(extras):  # an indexer keeps to the bounds
            return {"bias": mask} if mask.is_floating_point() else {"mask": mask.bool()}
    if mask is not None and packed is not None:
        raise invalid("cu_seq_lens_q", "a tensor", "None beside padding, a cache or a custom mask")
    if mask is not None:
        _check_covers((1, mask.shape[1]), query.shape[2], s_kv)
    causal, size = extras.get("is_causal"), extras.get("sliding_window")
    return {
        "causal": _is_causal(module) if causal is None else bool(causal),
        "window": _window(module, size),
        "mask": None if mask is None else mask.bool()[:, None, None],
        "seqs": packed,
    }


def _check_covers(shape: Sequence[int], s_q: int, s_kv: int) -> None:
    if shape[-2] not in (1, s_q) or shape[-1] != s_kv:
        expected = f"one that covers the layer's {s_q} queries and {s_kv} keys"
        raise invalid("attention_mask", f"one for {shape[-2]} and {shape[-1]}", expected)


def _window(module: torch.nn.Module, size: int | Sequence[int] | None) -> tuple[int, int] | None:
    """A number counts the query's own key. A pair is the keys to its left and to its right.

    In DiffusionGemma's decoder it only tells what the cache has kept, and all of that is seen.
    """
    if size is None or type(module).__name__.startswith("DiffusionGemmaDecoder"):
        return None
    return (size[0], size[1]) if isinstance(size, Sequence) else (size - 1, size - 1)


def _is_causal(module: torch.nn.Module) -> bool:
    """A layer is, as under sdpa, unless it says otherwise. Mllama's says so only by its name."""
    return bool(getattr(module, "is_causal", "CrossAttention" not in type(module).__name__))


def _with_bias(options: dict[str, Any], mask: Any, bias: Tensor) -> dict[str, Any]:
    if options.get("seqs") is not None:  # the core would index the bias within each sequence
        if not isinstance(mask, Visibility):
            raise invalid("position_bias", "a tensor", "None beside cu_seq_lens_q with no mask")
        options = {"mask": mask.visible()}
    return options | {"bias": bias + options["bias"] if "bias" in options else bias}
