"""Writes new tokens into a KV cache, on a GPU in one kernel and elsewhere in PyTorch."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.descriptor import layouts
from cudnn_attn.kernels.casts import DTYPES, LEAST_SCALE, has_kernel, recast
from cudnn_attn.kernels.ranges import check_lengths, checked_indices
from cudnn_attn.kernels.rope import apply_rope
from cudnn_attn.kernels.structs import CSRC, Column, Rows, SeqlenParams, address, scale_strides
from cudnn_attn.runtime.faults import reporter
from cudnn_attn.runtime.jit import THREADS, Kernel
from cudnn_attn.runtime.launches import step
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans


class Tokens(NamedTuple):
    """The tensors of one call."""

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    q: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    slot_mapping: Tensor | None


Scales = tuple[Tensor | None, Tensor | None]  # of an FP8 cache's k and v


class _Operand(NamedTuple):
    source: Rows
    to: Rows
    heads: int
    d: int
    from_dtype: int
    to_dtype: int


class _Angles(NamedTuple):
    positions: int = 1
    pairs: int = 0
    interleaved: bool = False
    dtype: int = 0


class _Layout(NamedTuple):
    operands: Annotated[tuple[_Operand, ...], 3]
    angles: _Angles


class _Faults(NamedTuple):
    length: int
    slot: int
    position: int


class _Scale(NamedTuple):
    data: int = 0
    page_stride: int = 0
    token_stride: int = 0
    head_stride: int = 0
    is_by_token: bool = False

    @staticmethod
    def of(x: Tensor | None) -> "_Scale":
        return (
            _Scale() if x is None else _Scale._make((x.data_ptr(), *scale_strides(x), x.dim() == 3))
        )


class _Append(NamedTuple):
    layout: _Layout
    seqs: SeqlenParams
    slots: Column
    faults: _Faults
    k_cache: int
    v_cache: int
    rotated: int
    k: int
    v: int
    q: int
    cos: int
    sin: int
    scales: Annotated[tuple[_Scale, ...], 2]


APPEND_KV = Kernel(CSRC / "append.cu", "append_kv", _Append)
SCATTER_KV = Kernel(CSRC / "append.cu", "scatter_kv", _Append)


def append(
    given: Tokens, scales: Scales, interleaved: bool, info: SeqlenInfo, order: str
) -> Tensor | None:
    """There is a token and a sequence. Returns the rotated queries. It can be recorded."""
    keys_in, device = layouts.key_order(order, info.page_size > 0), info.device
    heads = [x.shape[order.index("h")] for x in given[2:5] if x is not None]
    grid = info.rows * (1 if info.packed_q else info.b), -(-sum(heads) // (THREADS // 32))
    dtypes = [x.dtype for x in (given.k, given.k_cache, given.cos) if x is not None]
    if not has_kernel(device, *dtypes) or grid[1] >= 2**16:
        return step(_in_pytorch, given, scales, interleaved, info, order, keys_in)
    k_cache, v_cache, k, v, q, cos, sin, slots = _plain(given)
    moves, rotated = [(k, k_cache, keys_in), (v, v_cache, keys_in)], None
    if q is not None:
        moves.append((q, rotated := q.new_empty(q.shape), order))
    operands = tuple(
        _Operand(
            *(Rows.of(x, order)._replace(data=0), Rows.of(to, axes)._replace(data=0)),
            *(count, x.shape[-1], DTYPES.index(x.dtype), DTYPES.index(to.dtype)),
        )
        for (x, to, axes), count in zip(moves, heads, strict=True)
    )
    angles = _Angles()
    if cos is not None:
        angles = _Angles(cos.shape[0], cos.shape[1], interleaved, DTYPES.index(cos.dtype))
    kinds = Fault.NEW_TOKENS, Fault.SLOT_MAPPING, Fault.ROTARY_COS
    slots = slots if slots is None or slots.dim() == 1 else slots.flatten(0, 1)
    of_scales = tuple(map(_Scale.of, scales))
    fields = (
        *(_Layout(operands, angles), SeqlenParams.of(info), Column.of(slots)),
        _Faults(*(reporter(device, kind) for kind in kinds)),
        *map(address, (k_cache, v_cache, rotated, k, v, q, cos, sin)),
        of_scales,
    )
    has_only_slots = slots is not None and cos is None and not (info.page_size or info.pads_queries)
    is_plain = k.element_size() == 2 and not any(x.is_by_token for x in of_scales)
    if has_only_slots and is_plain and all(map(_is_in_eights, (k_cache, v_cache, k, v))):
        SCATTER_KV.launch(device, _Append._make(fields), grid[0])
    else:
        APPEND_KV.launch(device, _Append._make(fields), *grid)
    return rotated


def _is_in_eights(x: Tensor) -> bool:
    sizes = x.shape[-1], *x.stride()[:-1]
    return not (x.data_ptr() % (8 * x.element_size()) or any(size % 8 for size in sizes))


def _plain(given: Tokens) -> Tokens:
    """With contiguous heads and angles, whose memory holds their values."""
    given = Tokens._make(x if x is None else x.detach() for x in given)
    new = (x if x is None or x.stride(-1) == 1 else x.contiguous() for x in given[2:5])
    angles = (x if x is None else x.contiguous() for x in given[5:7])
    read = (x if x is None else x.resolve_neg() for x in (*new, *angles, given.slot_mapping))
    return Tokens._make((*given[:2], *read))


@torch.no_grad()
def _in_pytorch(
    given: Tokens, scales: Scales, interleaved: bool, info: SeqlenInfo, order: str, keys_in: str
) -> Tensor | None:
    check_lengths(whole := info._replace(lens_kv=None, kv_batch_index=None))
    q, slots = Spans.of_queries(info), Spans.of_keys(whole)
    sequence, position, real = q.locate()
    lens = slots.lens if info.lens_kv is None else info.lens_kv.long().clamp(-(2**40), 2**40)
    position = position + (lens - q.lens)[sequence]
    if given.slot_mapping is not None:
        flat, size = given.slot_mapping.reshape(real.shape).long(), info.page_size or info.keys
        safe = checked_indices(flat, size * info.batch_kv, Fault.SLOT_MAPPING, real & (flat >= 0))
        entry, slot = safe // max(size, 1), safe % max(size, 1)
        fits = real & (safe == flat) & (flat >= 0)
    else:
        is_bad = (q.lens > 0) & (lens != 0) & ((lens < q.lens) | (lens > slots.lens))
        checked_indices(lens, 1, Fault.NEW_TOKENS, is_bad)  # a length of 0 marks an idle row
        fits = real & (position >= 0) & (position < slots.lens[sequence])
        entry, slot = sequence * (not info.packed_kv), slots.starts[sequence] + position
        if info.page_table is not None:
            entry = info.page_table[sequence, position.where(fits, 0) // info.page_size]
            slot = position % info.page_size
        elif info.kv_batch_index is not None:
            entry = info.kv_batch_index[sequence]
        fault = Fault.PAGE_TABLE if info.page_size else Fault.KV_BATCH_INDEX
        fits &= checked_indices(entry, info.batch_kv, fault, fits) == entry
    if given.cos is not None:
        angles = checked_indices(position, len(given.cos), Fault.ROTARY_COS, fits)

    def by_token(x: Tensor, axes: str, turns: bool = False) -> Tensor:
        x = layouts.as_bhsd(x, axes).transpose(1, 2)
        if turns and given.cos is not None and given.sin is not None:
            return apply_rope(x, angles, given.cos, given.sin, interleaved)
        return x

    news = by_token(given.k, order, turns=True), by_token(given.v, order)
    for new, cache, scale in zip(news, (given.k_cache, given.v_cache), scales, strict=True):
        new, places = new[fits], (entry[fits].long(), slot[fits])
        if scale is not None and scale.dim() == 3:
            most = new.float().nan_to_num(0, 0, 0).abs().amax(2)
            scale[places] = most = (most / torch.finfo(cache.dtype).max).clamp(min=LEAST_SCALE)
            scale = most[..., None]
        elif scale is not None:
            scale = layouts.along_heads(scale, "thd")
        stored = recast(new, cache.dtype, to_scale=scale).view(torch.uint8)
        by_token(cache, keys_in).view(torch.uint8)[places] = stored
    if given.q is None:
        return None
    rotated = given.q.new_empty(given.q.shape)
    by_token(rotated, order).copy_(
        by_token(given.q, order, turns=True).where(real[..., None, None], 0)
    )
    return rotated
