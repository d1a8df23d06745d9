"""From an exact descriptor to a flexible one that also serves its neighbours."""

import dataclasses
import math
from typing import Any, NamedTuple

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import FADescriptor, layouts, resolve
from cudnn_attn.descriptor.enums import MaskType
from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.descriptor.resolved import Resolved, Table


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


FEW_QUERIES = 8  # up to this many in each sequence are a decode step
BATCH_PART = 32768  # a batch that is too large for one launch runs in parts of this size


def is_decode_step(b: int, s_q: int, s_kv: int) -> bool:
    """Whether its queries are too few to fill a GPU, so that its keys are best split."""
    return s_q <= FEW_QUERIES or (s_q <= 64 and b <= 16 and s_kv >= 2048)


def bucket(
    sizes: Sizes, sm: int, d: int, table: Table, decodes: bool, page: int, fp8_cache: bool
) -> tuple[int, int, int, int]:
    """The `b`, `s_q`, `s_kv` and `b_kv` that a flexible plan declares.

    Args:
        sm: The GPU's compute capability, or 0 on another device.
        d: The larger head size.
        decodes: A few queries may run as a decode step.
        page: The page size, or 0.
    """
    b, s_q, s_kv, b_kv = _bucket(sizes, sm, d, table, decodes, page, fp8_cache)
    return b, s_q, round_up(s_kv, page or 1), b_kv


def _bucket(
    sizes: Sizes, sm: int, d: int, table: Table, decodes: bool, page: int, fp8_cache: bool
) -> tuple[int, int, int, int]:
    b, s_q, s_kv, b_kv, _, _ = sizes
    if table is Table.KEY_BIAS:
        rows = s_q if s_q == 1 else _round_up_geometric(s_q, 128, 2)
        keys = _round_up_geometric(s_kv, 128, 2)
        return _round_up_batch(b, 1, 2), rows, keys, b_kv
    if table is Table.FULL:  # it is copied out to the declared lengths, so they must stay close
        return b, s_q if s_q == 1 else round_up_sqrt2(s_q, 128), round_up_sqrt2(s_kv, 128), b_kv
    b_kv = b_kv if page else b_kv and _round_up_geometric(b_kv, 1024, 4)
    if s_q <= 1 or (decodes and is_decode_step(b, s_q, s_kv)):  # split-KV divides declared sizes
        return (
            _round_up_batch(b, 1, 2),
            _round_up_geometric(s_q, 1, 2 if s_q <= FEW_QUERIES else 4),
            _round_up_geometric(s_kv, 4096, 4),
            b_kv,
        )
    # Hopper's usual kernel does no work for a declared length that goes unused. Ampere's, which
    # also serves the smallest pages, launches blocks for it, and so does the one for FP8 pages.
    if sm // 10 in (0, 9) and d <= 256 and not (page and (page < 4 or fp8_cache)):
        length = _round_up_geometric(max(s_q, s_kv), 65536, 4)
        return _round_up_batch(b, 16, 4), length, length, b_kv
    return (
        _round_up_batch(b, 1, 2),
        _round_up_geometric(s_q, 128, 2),
        _round_up_geometric(s_kv, 128, 2),
        b_kv,
    )


def _round_up_geometric(size: int, least: int, step: int) -> int:
    while least < size:
        least *= step
    return least


def _round_up_batch(b: int, least: int, step: int) -> int:
    return min(_round_up_geometric(b, least, step), round_up(max(b, 1), BATCH_PART))


def round_up_sqrt2(size: int, least: int = 2048) -> int:
    """Rounds up to a power of the root of 2, for sizes that cost memory."""
    power = _round_up_geometric(size, least, 2)
    between = round_up(math.ceil(power / math.sqrt(2)), 128)
    return between if least < between and size <= between else power


def token_major_strides(shape: Shape, batch: int, strides: Shape) -> Shape | None:
    """A tensor's strides over (tokens, heads, d), if it is token-major and cuDNN can read it.

    Such strides stay the same whatever the sizes of the batch.
    """
    (tokens, heads, d), (token, head, element) = shape, strides
    head = head if heads > 1 else d
    token = token if tokens > 1 else heads * head
    token_major = d <= head and heads * head <= token + head - d and not 0 < batch < token
    return (token, head, 1) if token_major and element == 1 and (token | head) % 8 == 0 else None


def token_major_strides_in(order: str, shape: Shape, strides: Shape) -> Shape | None:
    """The same for a whole tensor, in its own order with a batch stride of 0; None if usual."""
    b, s, h = order.find("b"), layouts.token_axis(order), order.index("h")
    batch = strides[b] if b >= 0 and shape[b] > 1 else 0
    steps = token_major_strides(
        (shape[s], shape[h], shape[-1]), batch, (strides[s], strides[h], strides[-1])
    )
    contiguous = steps == (shape[h] * shape[-1], shape[-1], 1)
    if steps is None or (contiguous and (order in ("bshd", "thd") or shape[s] == 1)):
        return None
    return layouts.shape_in(order, b=0, s=steps[0], h=steps[1], d=1)


def to_flexible(exact: FADescriptor, *, sm: int) -> FADescriptor:
    """The flexible descriptor of `exact`'s bucket, with no token capacity yet."""
    desc = resolve(exact)
    sizes = bucket(
        Sizes.of(desc),
        sm=sm,
        d=max(desc.d, desc.d_v),
        table=desc.table,
        decodes=not (desc.is_training or desc.dropout_probability),
        page=desc.page_size,
        fp8_cache=desc.has_scales and not desc.fp8,
    )
    changes: dict[str, Any] = dict(zip(("b", "s_q", "s_kv", "b_kv"), sizes, strict=True))
    changes |= {"b_kv": sizes[3] or None, "tokens_q": None, "tokens_kv": None}
    if desc.has_bias:
        changes["bias_s_q"] = 1 if desc.bias_s_q == 1 else None
    if desc.bias_b > 1:
        changes["bias_b"] = sizes[0]
    if desc.alibi_b > 1:
        changes["alibi_b"] = sizes[0]
    if not desc.has_lengths and desc.s_q == desc.s_kv and desc.align[0] == "bottom_right":
        causal = desc.mask_type is MaskType.CAUSAL_BOTTOM_RIGHT
        if causal or desc.alibi_b or max(desc.window_size_left, desc.window_size_right) >= 0:
            changes |= {"mask_type": "causal", "align": None} if causal else {"align": "top_left"}
    for name in "q" if desc.page_size else "qkv":  # a pool keeps its strides
        shape, strides = getattr(desc, f"{name}_shape"), getattr(desc, f"{name}_strides")
        changes[f"{name}_strides"] = token_major_strides_in(desc.order, shape, strides)
    layout = layouts.layouts_in(desc.order)[0]
    return dataclasses.replace(exact, flexible=True, layout=layout, **changes)


def with_token_capacity(flexible: FADescriptor, tokens_q: int, tokens_kv: int) -> FADescriptor:
    """With a workspace for this many tokens. Only a backward has one that depends on them."""
    if not flexible.is_training:
        return flexible
    return dataclasses.replace(
        flexible, tokens_q=round_up_sqrt2(tokens_q), tokens_kv=round_up_sqrt2(tokens_kv)
    )


def without_token_capacity(desc: FADescriptor) -> FADescriptor:
    """What the flexible descriptors of one bucket have in common. An exact one stays as it is."""
    return dataclasses.replace(desc, tokens_q=None, tokens_kv=None) if desc.flexible else desc


def for_dropout(exact: FADescriptor, *, sm: int) -> FADescriptor:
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
    return with_token_capacity(to_flexible(exact, sm=sm), sizes.tokens_q, sizes.tokens_kv)
