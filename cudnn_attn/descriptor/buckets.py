"""From an exact descriptor to a flexible one that also serves its neighbours."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import FADescriptor, layouts, resolve
from cudnn_attn.descriptor.enums import MaskType
from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.descriptor.resolved import Resolved


class Sizes(NamedTuple):
    """All that changes from one batch to the next. `b_kv` is 0 with no `kv_batch_index`."""

    b: int
    s_q: int
    s_kv: int
    b_kv: int
    tokens_q: int
    tokens_kv: int

    @staticmethod
    def of(desc: Resolved) -> "Sizes":
        tokens = desc.b * desc.s_q, desc.b * desc.s_kv
        if desc.packed or desc.flexible:
            tokens = desc.tokens_q, desc.tokens_kv
        return Sizes(desc.b, desc.s_q, desc.s_kv, desc.b_kv, *tokens)


def spare_room_is_free(sm: int) -> bool:
    """Hopper's ragged kernels do no work for declared lengths. Ampere's launch blocks for them."""
    return sm // 10 == 9


@functools.cache
def spare_room_is_free_on(device: torch.device) -> bool:
    return device.type != "cuda" or spare_room_is_free(
        10 * torch.cuda.get_device_capability(device)[0]
    )


FEW_QUERIES = 8  # up to this many in each sequence are a decode step


class Traits(NamedTuple):
    """What a bucket depends on, besides the sizes."""

    free: bool  # spare room costs no time on this GPU
    d: int  # the larger head size
    table: bool  # there is a bias or a mask
    decodes: bool  # a few queries may run as a decode step
    page_size: int
    fp8_cache: bool


def bucket(sizes: Sizes, traits: Traits) -> tuple[int, int, int, int]:
    """The `b`, `s_q`, `s_kv` and `b_kv` to declare."""
    b, s_q, s_kv, b_kv, _, _ = sizes
    page = traits.page_size
    if traits.table:  # a bias or a mask is copied out to the declared lengths
        return b, s_q if s_q == 1 else snug(s_q, 128), round_up(snug(s_kv, 128), page or 1), b_kv
    b_kv = b_kv if page else b_kv and _rung(b_kv, 1024, 4)
    if s_q <= (FEW_QUERIES if traits.decodes else 1):  # their keys are split by the declared sizes
        return _rung(b, 1, 2), _rung(s_q, 1, 2), _rung(s_kv, 4096, 4), b_kv
    # The smallest pages, and pages in FP8, have other kernels than Hopper's usual one.
    if traits.free and traits.d <= 256 and not (page and (page < 4 or traits.fp8_cache)):
        length = _rung(max(s_q, s_kv), 65536, 4)
        return _rung(b, 16, 4), length, length, b_kv
    return _rung(b, 1, 2), _rung(s_q, 128, 2), _rung(s_kv, 128, 2), b_kv


def _rung(size: int, least: int, step: int) -> int:
    while least < size:
        least *= step
    return least


def snug(size: int, least: int = 2048) -> int:
    """The next rung of a ladder that rises by the root of 2, for sizes that cost memory."""
    power = _rung(size, least, 2)
    between = round_up(math.ceil(power / math.sqrt(2)), 128)
    return between if least < between and size <= between else power


def steady_strides(shape: Shape, batch: int, strides: Shape) -> Shape | None:
    """A tensor's strides over (tokens, heads, d), if it is token-major and cuDNN can read it.

    Such strides stay the same whatever the sizes of the batch.
    """
    (tokens, heads, d), (token, head, element) = shape, strides
    head = head if heads > 1 else d
    token = token if tokens > 1 else heads * head
    token_major = d <= head and heads * head <= token + head - d and not 0 < batch < token
    return (token, head, 1) if token_major and element == 1 and (token | head) % 8 == 0 else None


def steady_strides_in(order: str, shape: Shape, strides: Shape) -> Shape | None:
    """The same for a whole tensor, in its own order with a batch stride of 0; None if usual."""
    b, s, h = order.find("b"), layouts.token_axis(order), order.index("h")
    batch = strides[b] if b >= 0 and shape[b] > 1 else 0
    steady = steady_strides(
        (shape[s], shape[h], shape[-1]), batch, (strides[s], strides[h], strides[-1])
    )
    contiguous = steady == (shape[h] * shape[-1], shape[-1], 1)
    if steady is None or (contiguous and (order in ("bshd", "thd") or shape[s] == 1)):
        return None
    return layouts.shape_in(order, b=0, s=steady[0], h=steady[1], d=1)


def generalise(exact: FADescriptor, *, free: bool) -> FADescriptor:
    """The flexible descriptor of `exact`'s bucket. Its token counts are left for `with_room`."""
    desc = resolve(exact)
    decodes = not (desc.is_training or desc.dropout_probability)
    fp8_cache = desc.has_scales and not desc.fp8
    traits = Traits(free, max(desc.d, desc.d_v), desc.has_table, decodes, desc.page_size, fp8_cache)
    sizes = bucket(Sizes.of(desc), traits)
    changes: dict[str, Any] = dict(zip(("b", "s_q", "s_kv", "b_kv"), sizes, strict=True))
    changes |= {"b_kv": sizes[3] or None, "tokens_q": None, "tokens_kv": None}
    if desc.has_bias:
        changes["bias_s_q"] = 1 if desc.bias_s_q == 1 else None
    if desc.alibi_b > 1:
        changes["alibi_b"] = sizes[0]
    if not desc.has_lengths and desc.s_q == desc.s_kv and desc.align[0] == "bottom_right":
        causal = desc.mask_type is MaskType.CAUSAL_BOTTOM_RIGHT
        if causal or desc.alibi_b or max(desc.window_size_left, desc.window_size_right) >= 0:
            changes |= {"mask_type": "causal", "align": None} if causal else {"align": "top_left"}
    for name in "q" if desc.page_size else "qkv":  # a pool keeps its strides
        shape, strides = getattr(desc, f"{name}_shape"), getattr(desc, f"{name}_strides")
        changes[f"{name}_strides"] = steady_strides_in(desc.order, shape, strides)
    layout = layouts.layouts_in(desc.order)[0]
    return dataclasses.replace(exact, flexible=True, layout=layout, **changes)


def with_room(general: FADescriptor, tokens_q: int, tokens_kv: int) -> FADescriptor:
    """With room for this many tokens, which only a backward's workspace depends on."""
    if not general.is_training:
        return general
    return dataclasses.replace(general, tokens_q=snug(tokens_q), tokens_kv=snug(tokens_kv))


def for_dropout(exact: FADescriptor, *, free: bool) -> FADescriptor:
    """What a descriptor with dropout is best built as.

    A dropout mask depends on the sizes that its graph declares, so `attention` cannot move such a
    call to a flexible plan once shapes keep changing. Instead, all but whole-tile dense batches
    run on their bucket's graph from the start.
    """
    desc = resolve(exact)
    sizes = Sizes.of(desc)
    whole_tiles = not desc.has_lengths and desc.s_q % 128 == desc.s_kv % 128 == 0
    if desc.deterministic or desc.flexible or whole_tiles:
        return exact
    return with_room(generalise(exact, free=free), sizes.tokens_q, sizes.tokens_kv)
