"""Turns a model's mask into arguments of `attention`, once for all its layers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from .._arguments import invalid
from ._documents import packed_at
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
    return _analyse(like, visible, mask_function, keys, q_offset, kv_offset)  # type: ignore[no-any-return]


def _cannot_read_back(device: torch.device) -> bool:
    if torch.compiler.is_compiling():
        return True
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _analyse(
    like: Tensor,
    visible: Callable[[], Tensor],
    function: Callable[..., Any],
    keys: Tensor | None,
    q_offset: int | Tensor,
    kv_offset: int,
) -> Visibility:
    (b, _, s_q, s_kv), diagonal = like.shape, int(q_offset) - kv_offset
    in_cache = isinstance(q_offset, Tensor)
    pattern = recognise(function, kv_offset + s_kv, like.device)
    square = s_q == s_kv and diagonal == kv_offset == 0
    if pattern is not None and square and not in_cache and (keys is None or bool(keys.all())):
        seqs = None
        if pattern.groups:
            begins = like.new_zeros((b, s_q), dtype=torch.bool)
            for ids in pattern.groups:
                begins |= ids.diff(prepend=ids[:, :1] - 1) != 0
            seqs = packed_at(begins)
        mask = Visibility(pattern.band | {"seqs": seqs}, like, visible)
        mask.takes_documents = True
        mask.by_positions = pattern.causal and keys is None
        return mask
    if pattern is not None and not pattern.groups:
        return Visibility(_banded(pattern, keys, like, diagonal, in_cache), like, visible)
    shown = visible()
    return Visibility(
        {"mask": ca.masks.from_dense(shown) if s_q >= _LONG else shown}, like, visible
    )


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
    as_row["mask"] = keys[:, None, None]
    real = keys[:, :reach]
    starts, lens = (real.cumsum(-1) == 0).sum(-1), real.sum(-1)
    ends = starts + lens
    after_a_gap = real & (torch.arange(reach, device=real.device) >= ends[:, None])
    stops_early = (ends < past_queries) & (lens > 0)
    facts = (after_a_gap, lens < s_kv, starts > diagonal, stops_early, ends > past_queries)
    gaps, padded, leading, trailing, beyond = torch.stack([x.any() for x in facts]).tolist()
    if not (padded or in_cache) and past_queries == s_kv:
        return pattern.band
    if gaps or (pattern.bounded and (beyond or diagonal < 0)):
        return as_row
    if not pattern.bounded:  # the queries may be another sequence's, so all of them count
        return {"seqs": ca.Padded(None, lens, starts_kv=starts)}
    first = (starts - diagonal).clamp(min=0) if leading else None
    if trailing and not torch.is_grad_enabled():  # generate reads the last query, padding or not
        seqs = ca.Padded(None, lens, starts_q=first, starts_kv=starts)
        return as_row if diagonal else pattern.band | {"seqs": seqs, "align": "top_left"}
    if s_q == s_kv and not diagonal:
        return pattern.band | {"seqs": ca.Padded(lens, starts_q=starts)}
    count = (ends - starts.clamp(min=diagonal)).clamp(min=0) if trailing else None
    return pattern.band | {"seqs": ca.Padded(count, lens, starts_q=first, starts_kv=starts)}
