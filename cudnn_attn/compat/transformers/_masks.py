"""Turns a model's mask into arguments of `attention`, once for all its layers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cudnn_attn as ca

from .._arguments import invalid
from . import _caches
from ._documents import at_positions, cut_into_runs, part
from ._patterns import Pattern, recognise
from ._visibility import Visibility

_LONG = 2048  # from this many queries on, an unknown mask is worth analysing to skip tiles


def attention_mask(mask: ca.masks.Mask) -> Any:
    """A `Mask` in the form that a model takes as its `attention_mask`.

    Like a 4-D tensor, it is all that every layer sees: the model adds no causal mask and no window.
    """
    if not isinstance(mask, ca.masks.Mask):
        raise invalid("mask", type(mask).__name__, "a Mask from `ca.masks`")
    like = torch.empty((), device=mask.device).expand(mask.shape)
    return Visibility({"mask": mask}, like, mask.to_dense)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    *,
    mask_function: Callable[..., Any],
    attention_mask: Any = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: Any = "cpu",
    **hints: Any,  # they say when a mask may be left out, and this one never is
) -> Visibility | Tensor:
    """Query `i` is token `q_offset + i`, and key `j` is token `kv_offset + j`."""
    cache, positions = _caches.take_step()
    if isinstance(attention_mask, Visibility):  # generate made it ahead of a compiled forward
        return attention_mask
    masking_utils = sys.modules["transformers.masking_utils"]  # dynamo cannot trace its import
    visible = functools.partial(
        masking_utils.sdpa_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset + 0,  # a static cache goes on to change its own
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    if q_length == 1 and _caches.cannot_read_back(torch.device(device)):
        return visible()  # type: ignore[no-any-return]
    like = torch.empty((), dtype=dtype, device=device).expand(batch_size, 1, q_length, kv_length)
    keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    keys = keys if keys is None else keys[:, kv_offset : kv_offset + kv_length]
    pattern = recognise(mask_function)
    in_cache, in_graph = isinstance(q_offset, Tensor), torch.compiler.is_compiling()
    whole = not in_cache and q_offset == kv_offset == 0 and q_length == kv_length
    if whole and (keys is None or (not in_graph and bool(keys.all()))):
        mask = _unpadded(like, visible, pattern)
        mask.cache = cache
        if keys is None and positions is None:  # the model may still give them to its layers
            mask.by_positions = pattern is not None and pattern.causal
        elif keys is None and (cache is not None or (pattern is not None and pattern.chunks)):
            part(mask, at_positions(positions, q_length))  # in any other case transformers has
        return mask
    if pattern is not None and not pattern.has_runs:
        if not in_graph:
            diagonal = int(q_offset) - kv_offset
            return Visibility(_banded(pattern, keys, like, diagonal, in_cache), like, visible)
        if not in_cache and q_offset + q_length == kv_offset + kv_length:
            row = None if keys is None else keys[:, None, None]  # a graph cannot read its values
            return Visibility(pattern.band | {"mask": row}, like, visible)
    return _dense(like, visible)


def _dense(like: Tensor, visible: Callable[[], Tensor]) -> Visibility:
    shown = visible()
    is_long = not torch.compiler.is_compiling() and like.shape[2] >= _LONG
    return Visibility({"mask": ca.masks.from_dense(shown) if is_long else shown}, like, visible)


def _unpadded(like: Tensor, visible: Callable[[], Tensor], pattern: Pattern | None) -> Visibility:
    mask = _dense(like, visible) if pattern is None else Visibility(pattern.band, like, visible)
    mask.pattern, mask.takes_documents = pattern, True
    if pattern is not None and pattern.has_runs:
        cut_into_runs(mask, pattern)
    return mask


def _banded(
    pattern: Pattern, keys: Tensor | None, like: Tensor, diagonal: int, in_cache: bool
) -> dict[str, Any]:
    """Query `i` is key `i + diagonal`. A static cache always gets lengths, so it compiles once."""
    b, _, s_q, s_kv = like.shape
    past_queries = diagonal + s_q
    reach = min(s_kv, past_queries) if pattern.causal else s_kv
    as_row = pattern.band | {"align": diagonal}
    if keys is None and reach == s_kv and not in_cache:
        return pattern.band if past_queries == s_kv else as_row
    keys = like.new_ones((b, s_kv), dtype=torch.bool) if keys is None else keys
    real = keys.cpu().numpy()[:, :reach]  # one copy takes less time than a dozen small kernels
    lens = real.sum(-1)
    if not in_cache and past_queries == s_kv and (lens == s_kv).all():
        return pattern.band
    starts = np.where(lens, real.argmax(-1), reach) if reach else lens
    ends = starts + lens
    gaps = (real & (np.arange(reach) >= ends[:, None])).any()
    trailing = ((ends < past_queries) & (lens > 0)).any()
    leading = (starts > diagonal).any()
    # Queries that are padding see keys too: those behind them, or ahead in a two-sided window.
    is_off_diagonal = (trailing and diagonal) or (leading and not pattern.causal)
    is_beyond = (ends > past_queries).any() or diagonal < 0
    if gaps or (pattern.bounded and (is_beyond or is_off_diagonal)):
        return as_row | {"mask": keys[:, None, None]}
    columns = np.array([starts, lens, (starts - diagonal).clip(0)], np.int32)
    start, length, first = torch.from_numpy(columns).to(keys.device)
    if not pattern.bounded:  # the queries may be another sequence's, so all of them count
        return {"seqs": ca.Padded(None, length, starts_kv=start)}
    if s_q == s_kv and not diagonal and not trailing:
        return pattern.band | {"seqs": ca.Padded(length, starts_q=start)}
    seqs = ca.Padded(None, length, starts_q=first if leading else None, starts_kv=start)
    return pattern.band | {"seqs": seqs} | ({"align": "top_left"} if trailing else {})
