"""Writes new tokens into a KV cache, on a GPU in one kernel and elsewhere in PyTorch."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.kernels.casts import DTYPES, has_kernel, recast
from cudnn_attn.kernels.rope import apply_rope
from cudnn_attn.kernels.structs import CSRC, Column, Rows, SeqlenParams, address
from cudnn_attn.runtime.jit import THREADS, Kernel
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans


class Transfer(NamedTuple):
    new: Tensor
    to: Tensor
    scale: Tensor | None = None


class Angles(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool


class _Operand(NamedTuple):
    source: Rows
    to: Rows
    scale: int
    scale_stride: int
    heads: int
    d: int
    from_dtype: int
    to_dtype: int


class _Angles(NamedTuple):
    cos: int = 0
    sin: int = 0
    positions: int = 1
    pairs: int = 0
    interleaved: bool = False
    dtype: int = 0


class _Append(NamedTuple):
    operands: Annotated[tuple[_Operand, ...], 3]
    angles: _Angles
    seqs: SeqlenParams
    slots: Column


APPEND_KV = Kernel(CSRC / "append.cu", "append_kv", _Append)


def append(
    transfers: list[Transfer],
    angles: Angles | None,
    info: SeqlenInfo,
    order: str,
    slot_mapping: Tensor | None,
) -> None:
    """`transfers` are those of k, v and perhaps q. Every last axis is contiguous."""
    new, cache, _ = transfers[0]
    keys_in = layouts.key_order(order, info.page_size > 0)
    dtypes = (new.dtype, cache.dtype, *([angles.cos.dtype] if angles else []))
    heads = sum(each.new.shape[order.index("h")] for each in transfers)
    grid = info.rows * (1 if info.packed_q else info.b), -(-heads // (THREADS // 32))
    if not has_kernel(info.device, *dtypes) or grid[1] >= 2**16:
        return _in_pytorch(transfers, angles, info, order, keys_in, slot_mapping)
    operands = tuple(
        _Operand(
            source=Rows.of(x, order),
            to=Rows.of(to, axes),
            scale=address(scale),
            scale_stride=0 if scale is None else scale.dim(),
            heads=x.shape[order.index("h")],
            d=x.shape[-1],
            from_dtype=DTYPES.index(x.dtype),
            to_dtype=DTYPES.index(to.dtype),
        )
        for (x, to, scale), axes in zip(transfers, (keys_in, keys_in, order), strict=False)
    )
    rope = _Angles()
    if angles:
        cos, sin = layouts.as_plain(angles.cos), layouts.as_plain(angles.sin)
        (positions, pairs), dtype = cos.shape, DTYPES.index(cos.dtype)
        rope = _Angles(cos.data_ptr(), sin.data_ptr(), positions, pairs, angles.interleaved, dtype)
    slots = None if slot_mapping is None else slot_mapping.flatten()
    params = _Append(operands, rope, SeqlenParams.of(info), Column.of(slots))
    APPEND_KV.launch(info.device, params, *grid)


def _in_pytorch(
    transfers: list[Transfer],
    angles: Angles | None,
    info: SeqlenInfo,
    order: str,
    keys_in: str,
    slot_mapping: Tensor | None,
) -> None:
    q, slots = Spans.of_queries(info), Spans.of_keys(info._replace(lens_kv=None))
    sequence, position, real = q.locate()
    lens = slots.lens if info.lens_kv is None else info.lens_kv.long().clamp(-1, 2**40)
    position = position + (lens - q.lens)[sequence]
    fits = real & (position >= 0) & (position < slots.lens[sequence])
    entry, slot = sequence * (not info.packed_kv), slots.starts[sequence] + position
    if slot_mapping is not None:
        given, size = slot_mapping.reshape(real.shape).long(), info.page_size or info.keys
        entry, slot, fits = given // max(size, 1), given % max(size, 1), real & (size > 0)
    elif info.page_table is not None:
        entry = info.page_table[sequence, position.where(fits, 0) // info.page_size]
        slot = position % info.page_size
    elif info.kv_batch_index is not None:
        entry = info.kv_batch_index[sequence]
    fits &= (entry >= 0) & (entry < info.batch_kv)
    for which, (new, to, scale) in enumerate(transfers):
        new = layouts.as_bhsd(new, order).transpose(1, 2)
        new = apply_rope(new, position, *angles) if angles and which != 1 else new
        to = layouts.as_bhsd(to, order if which == 2 else keys_in).transpose(1, 2)
        if which == 2:
            to.copy_(new.where(real[..., None, None], 0))
        else:
            by_head = None if scale is None else layouts.along_heads(scale, "thd")
            stored = recast(new[fits], to.dtype, to_scale=by_head)
            to.view(torch.uint8)[entry[fits].long(), slot[fits]] = stored.view(torch.uint8)
