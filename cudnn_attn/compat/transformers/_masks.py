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
from ._documents import documents_at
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
    if q_length == 1 and _cannot_read_back(torch.device(device)):
        return visible()  # type: ignore[no-any-return]
    like = torch.empty((), dtype=dtype, device=device).expand(batch_size, 1, q_length, kv_length)
    keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    keys = keys if keys is None else keys[:, kv_offset : kv_offset + kv_length]
    pattern = recognise(mask_function, kv_offset + kv_length, like.device)
    in_cache = isinstance(q_offset, Tensor)
    if torch.compiler.is_compiling():
        return _in_a_graph(like, visible, pattern, keys, None if in_cache else q_offset, kv_offset)
    diagonal = int(q_offset) - kv_offset
    square = q_length == kv_length and diagonal == kv_offset == 0 and not in_cache
    if pattern is not None and square and (keys is None or bool(keys.all())):
        return _unpadded(like, visible, pattern, by_positions=keys is None)
    if pattern is not None and not pattern.groups:
        return Visibility(_banded(pattern, keys, like, diagonal, in_cache), like, visible)
    shown = visible()
    options = {"mask": ca.masks.from_dense(shown) if q_length >= _LONG else shown}
    return Visibility(options, like, visible)


def _cannot_read_back(device: torch.device) -> bool:
    if torch.compiler.is_compiling():
        return True
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _in_a_graph(
    like: Tensor,
    visible: Callable[[], Tensor],
    pattern: Pattern | None,
    keys: Tensor | None,
    q_offset: Any,
    kv_offset: int,
) -> Visibility:
    """Nothing may depend on the padding's values. `q_offset` is None if only the GPU knows it."""
    s_q, s_kv = like.shape[2:]
    if pattern is not None and q_offset is not None and q_offset + s_q == kv_offset + s_kv:
        if keys is None and q_offset == 0:
            return _unpadded(like, visible, pattern, by_positions=True)
        if not pattern.groups:
            row = None if keys is None else keys[:, None, None]
            return Visibility(pattern.band | {"mask": row}, like, visible)
    return Visibility({"mask": visible()}, like, visible)


def _unpadded(
    like: Tensor, visible: Callable[[], Tensor], pattern: Pattern, by_positions: bool
) -> Visibility:
    begins = None
    for ids in pattern.groups:
        changes = (ids.diff(prepend=ids[:, :1] - 1) != 0).expand(like.shape[0], -1)
        begins = changes if begins is None else begins | changes
    mask = Visibility(
        pattern.band | ({} if begins is None else documents_at(begins)), like, visible
    )
    mask.takes_documents, mask.by_positions = True, by_positions and pattern.causal
    mask.begins = begins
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
    is_last_query_read = trailing and not torch.is_grad_enabled()  # by generate, padding or not
    is_beyond = (ends > past_queries).any() or diagonal < 0
    if gaps or (pattern.bounded and (is_beyond or (is_last_query_read and diagonal))):
        return as_row | {"mask": keys[:, None, None]}
    columns = [starts, lens, (starts - diagonal).clip(0), (ends - starts.clip(diagonal)).clip(0)]
    start, length, first, count = torch.from_numpy(np.array(columns, np.int32)).to(keys.device)
    if not pattern.bounded:  # the queries may be another sequence's, so all of them count
        return {"seqs": ca.Padded(None, length, starts_kv=start)}
    of_queries = first if (starts > diagonal).any() else None
    if is_last_query_read:
        seqs = ca.Padded(None, length, starts_q=of_queries, starts_kv=start)
        return pattern.band | {"seqs": seqs, "align": "top_left"}
    if s_q == s_kv and not diagonal:
        return pattern.band | {"seqs": ca.Padded(length, starts_q=start)}
    seqs = ca.Padded(count if trailing else None, length, starts_q=of_queries, starts_kv=start)
    return pattern.band | {"seqs": seqs}
