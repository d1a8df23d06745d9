"""Trees of drafts, as speculative decoding checks them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.errors import invalid
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans


@dataclass(frozen=True, eq=False)
class TreeMask:
    """What `tree` returns. As `mask=`, its tensor is read afresh at each call."""

    visible: Tensor


def tree(visible: Tensor) -> TreeMask:
    """A mask over each sequence's last queries and last keys. All other scores are visible.

    Args:
        visible: bool `(b or 1, drafts, drafts)`, True where a draft sees another. Its last row
            and column are those of a sequence's last query and last key.
    """
    return TreeMask(checked(visible))


def checked(visible: object) -> Tensor:
    given = tensor_checks.plain_tensor("visible", visible)
    if given.dtype is not torch.bool:
        raise invalid("visible", given.dtype, "dtype torch.bool")
    if given.dim() != 3 or given.shape[1] != given.shape[2] or not given.shape[1]:
        raise invalid("visible", f"shape {tuple(given.shape)}", "shape (b, drafts, drafts)")
    return given


def as_bias(
    visible: Tensor,
    info: SeqlenInfo,
    bias: Tensor | None,
    dtype: torch.dtype,
    lengths: tuple[int, int] | None = None,
) -> Tensor:
    """The bias, or zeros in `dtype`, with -inf wherever the tree hides a key.

    With no `lengths`, it has the bias's rows and keys, or else the longest sequence's.
    """
    rows, keys = (1, info.longest_kv) if bias is None else bias.shape[2:]
    lengths = lengths or (max(info.longest_q, 1) if rows == 1 else rows, keys)
    bias = visible.new_zeros((), dtype=dtype) if bias is None else bias
    return bias.where(_to_dense(visible, info, *lengths), -math.inf)


def _to_dense(visible: Tensor, info: SeqlenInfo, s_q: int, s_kv: int) -> Tensor:
    """bool `(b, 1, s_q, s_kv)`, indexed within each sequence."""
    drafts, sequence = visible.shape[1], torch.arange(info.b, device=info.device)[:, None, None]
    row, column = (
        torch.arange(size, device=info.device) + (drafts - spans.lens[:, None])
        for size, spans in ((s_q, Spans.of_queries(info)), (s_kv, Spans.of_keys(info)))
    )
    row, column, last = row[:, :, None], column[:, None], drafts - 1
    held = visible[sequence % visible.shape[0], row.clamp(0, last), column.clamp(0, last)]
    return (held | (row < 0) | (column < 0))[:, None]
