"""The kernel of append.cu, beside what it computes in PyTorch for other devices."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.kernels.casts import DTYPES, has_kernel, recast
from cudnn_attn.kernels.rope import turned
from cudnn_attn.kernels.structs import Rows, page_table_words, sides_words
from cudnn_attn.runtime.jit import THREADS, launch
from cudnn_attn.sequences import Sides
from cudnn_attn.sequences.spans import Extent


class Transfer(NamedTuple):
    new: Tensor
    to: Tensor
    scale: Tensor | None = None


class Angles(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool


def append(transfers: list[Transfer], angles: Angles | None, sides: Sides, order: str) -> None:
    """`transfers` are those of k, v and perhaps q. Every last axis is contiguous."""
    new, cache, _ = transfers[0]
    extent = Extent.of(new, cache, sides, order)
    keys_in = layouts.key_order(order, extent.page_size > 0)
    dtypes = (new.dtype, cache.dtype, *([angles.cos.dtype] if angles else []))
    if not has_kernel(new.device, *dtypes):
        return _in_pytorch(transfers, angles, sides, extent, order, keys_in)
    words: list[int] = []
    for (x, to, scale), axes in zip(transfers, (keys_in, keys_in, order), strict=False):
        words += (*Rows(x, order).words(), *Rows(to, axes).words())
        words += (0 if scale is None else scale.data_ptr(), x.shape[layouts.head_axis(order)])
        words += (x.shape[-1], DTYPES.index(x.dtype), DTYPES.index(to.dtype))
    words += [0] * (len(words) // 2 * (len(transfers) == 2))
    if angles:
        cos, sin = angles.cos.contiguous(), angles.sin.contiguous()
        words += (
            cos.data_ptr(),
            sin.data_ptr(),
            *cos.shape,
            angles.interleaved,
            DTYPES.index(cos.dtype),
        )
    else:
        words += (0, 0, 1, 0, 0, 0)
    words += (extent.count, *sides_words(sides, extent, (extent.rows, extent.keys)))
    words += page_table_words(sides, extent)
    heads = sum(each.new.shape[layouts.head_axis(order)] for each in transfers)
    grid = extent.rows * (1 if extent.packed_q else extent.count), -(-heads // (THREADS // 32))
    with torch.cuda.device(new.device):
        launch("append.cu", "append_kv", new.device.index, grid, words)


def _in_pytorch(
    transfers: list[Transfer],
    angles: Angles | None,
    sides: Sides,
    extent: Extent,
    order: str,
    keys_in: str,
) -> None:
    whole = sides._replace(kv=sides.kv._replace(lens=None))
    q, room = extent.spans(whole, (extent.rows, extent.keys), transfers[0].new.device)
    sequence, position, real = q.locate(extent.rows, extent.packed_q)
    lens = room.lens if sides.kv.lens is None else sides.kv.lens.long().clamp(-1, 2**40)
    position = position + (lens - q.lens)[sequence]
    fits = real & (position >= 0) & (position < room.lens[sequence])
    entry, slot = sequence * (not extent.packed_kv), room.starts[sequence] + position
    if sides.page_table is not None:
        entry = sides.page_table[sequence, position.where(fits, 0) // extent.page_size]
        slot = position % extent.page_size
    elif sides.kv_batch_index is not None:
        entry = sides.kv_batch_index[sequence]
    fits &= (entry >= 0) & (entry < extent.batch_kv)
    for which, (new, to, scale) in enumerate(transfers):
        new = layouts.as_bhsd(new, order).transpose(1, 2)
        new = turned(new, position, *angles) if angles and which != 1 else new
        to = layouts.as_bhsd(to, order if which == 2 else keys_in).transpose(1, 2)
        if which == 2:
            to.copy_(new.where(real[..., None, None], 0))
        else:
            stored = recast(new[fits], to.dtype, to_scale=scale)
            to.view(torch.uint8)[entry[fits].long(), slot[fits]] = stored.view(torch.uint8)
