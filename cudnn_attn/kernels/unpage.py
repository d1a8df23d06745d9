"""A paged cache as a plain one, in PyTorch."""

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.kernels.ranges import checked_pages
from cudnn_attn.sequences import Packed, Padded, Seqs
from cudnn_attn.sequences.seqlen_info import SeqlenInfo


def unpaged(
    k: Tensor, v: Tensor, info: SeqlenInfo, band: Band, order: str
) -> tuple[Tensor, Tensor, Seqs]:
    """Differentiable copies with a whole row of the page table for each sequence."""
    keys_in = layouts.key_order(order, paged=True)
    axes = keys_in.index("b"), keys_in.index("s")
    table = checked_pages(info, band)
    k, v = (x.movedim(axes, (0, 1))[table].flatten(1, 2) for x in (k, v))
    if info.starts_q is None:
        return k.movedim((0, 1), axes), v.movedim((0, 1), axes), Padded(None, info.lens_kv)
    b, keys = k.shape[:2]
    bounds = torch.arange(b + 1, device=k.device) * keys
    packed = Packed(
        info.starts_q, bounds, used_kv=info.lens_kv, max_len_q=info.max_len_q, max_len_kv=keys
    )
    return k.flatten(0, 1), v.flatten(0, 1), packed
