"""Top-k attention, in which each query names its keys."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.ranges import checked_indices
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans


@dataclass(frozen=True, eq=False)
class TopKMask:
    """What `top_k` returns. As `mask=`, its tensor is read afresh at each call."""

    indices: Tensor


def top_k(indices: Tensor) -> TopKMask:
    """A mask that shows each query only the keys that it names, in any order.

    Args:
        indices: int32 `(b, 1 or hg, s_q, k)`, or `(tokens, 1 or hg, k)` when q is packed, in any
            layout of q. They are distinct, and count from the first key of the query's sequence.
            A negative one names no key.
    """
    return TopKMask(checked(indices))


def checked(indices: object) -> Tensor:
    given = tensor_checks.plain_tensor("indices", indices)
    if given.dtype is not torch.int32:
        raise invalid("indices", given.dtype, "dtype torch.int32")
    if given.dim() not in (3, 4) or not given.shape[-1]:
        expected = "shape (b, 1 or hg, s_q, k) or (tokens, 1 or hg, k), with k of 1 or more"
        raise invalid("indices", f"shape {tuple(given.shape)}", expected)
    return given


def named_keys(indices: Tensor, info: SeqlenInfo) -> Tensor:
    """Their places along k's token axis, or -1: int64 `(b, heads, rows, k)`, with b = 1 if packed.

    It checks the indices of each real query, as kernels/csrc/top_k.cu does.
    """
    indices = indices.transpose(0, 1)[None] if info.packed_q else indices
    kv = Spans.of_keys(info)
    sequence, _, is_real = (x[:, None, :, None] for x in Spans.of_queries(info).locate())
    named = indices.where(is_real & (indices >= 0), -1).sort().values
    is_stray, is_repeated = named >= kv.lens[sequence], named[..., 1:] == named[..., :-1]
    checked_indices(named, 0, Fault.TOP_K, is_stray, least=-1)
    checked_indices(named[..., 1:], 0, Fault.TOP_K_TWICE, is_repeated, least=-1)
    return (named + kv.starts[sequence]).where((named >= 0) & ~is_stray, -1)


def shown_among(named: Tensor, keys: slice) -> Tensor:
    """Which of these keys each row of `named_keys` has."""
    count, columns = keys.stop - keys.start, named - keys.start
    columns = columns.where((columns >= 0) & (columns < count), count)
    shown = named.new_zeros((*named.shape[:-1], count + 1), dtype=torch.bool)
    return shown.scatter_(-1, columns, True)[..., :count]
