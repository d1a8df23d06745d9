"""Trees of drafts, as speculative decoding checks them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.ranges import check_lengths, checked_indices
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans


@dataclass(frozen=True, eq=False)
class TreeMask:
    """What `tree` returns. As `mask=`, its tensor is read afresh at each call."""

    visible: Tensor


def tree(visible: Tensor) -> TreeMask:
    """A mask over each sequence's last queries and last keys. All other scores are visible.

    For ALiBi and a window's left edge, a draft's position is the first draft's plus its depth,
    which is the number of other drafts that it sees.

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


def depths(visible: Tensor) -> Tensor:
    """Contiguous int32 `(b or 1, drafts)`."""
    seen = visible.sum(2, dtype=torch.int32)
    return seen.add_(visible.diagonal(0, 1, 2), alpha=-1).contiguous()


def slack(drafts: int) -> int:
    """A window that is wider by this, and goes by slots, holds the one that goes by depths."""
    return 2 * drafts


def lengths_for(info: SeqlenInfo, bias: Tensor | None) -> tuple[int, int]:
    """The rows and keys of a tree's bias. One row would be taken for every query's."""
    rows, keys = (1, info.longest_kv) if bias is None else bias.shape[2:]
    return max(info.longest_q, min(info.rows, 2), 1) if rows == 1 else rows, keys


class Drafts:
    """A tree over a batch, as tensors `(b, 1, s_q, s_kv)` that are indexed within each sequence."""

    def __init__(self, visible: Tensor, info: SeqlenInfo, band: Band, s_q: int, s_kv: int) -> None:
        self.info, self.band, self.visible = info, band, visible
        queries, keys = (
            of(info).lens[:, None, None, None] for of in (Spans.of_queries, Spans.of_keys)
        )
        query, key = (torch.arange(size, device=info.device) for size in (s_q, s_kv))
        self.query, self.key, self.is_real = query[:, None], key, query[:, None] < queries
        self.shift = (keys - queries) * band.per_sequence_offset
        count = visible.shape[1]
        self.row, self.column = self.query + (count - queries), key + (count - keys)
        self.tree = torch.arange(info.b, device=info.device)[:, None, None, None] % len(visible)
        held = visible[self.tree, self.row.clamp(0, count - 1), self.column.clamp(0, count - 1)]
        self.shown = held | (self.row < 0) | (self.column < 0)
        if band.low is not None:
            self.shown &= (self._distances() >= band.low) | (key < band.sinks)

    def as_bias(self, bias: Tensor | None, slopes: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The bias, or zeros in `dtype`, with -inf where the tree or the window hides a key.

        With `slopes` it has ALiBi's term too, and is in fp32 or wider.
        """
        bias = self.visible.new_zeros((), dtype=dtype) if bias is None else bias
        if slopes is not None:
            wide = torch.promote_types(bias.dtype, torch.float32)
            distances = (self._distances() - (self.band.origin or 0)).abs()
            bias = bias - slopes.to(wide).reshape(-1, slopes.shape[-1], 1, 1) * distances
        return bias.where(self.shown, -math.inf)

    def without_unseen_keys(
        self, k: Tensor, v: Tensor, order: str
    ) -> tuple[Tensor, Tensor, SeqlenInfo]:
        """Copies with zeros behind the window, where a cache may hold NaN or name no page."""
        info, entries = self.info, None
        sequence, position, is_real = Spans.of_keys(info).locate()
        seen = (self.shown & self.is_real).any(2)[:, 0]
        seen = is_real & seen[sequence, position.clamp(0, seen.shape[1] - 1)]
        if info.page_table is not None:
            seen, table = seen.view(-1, info.page_size), info.page_table.flatten()
            entries = checked_indices(table, info.batch_kv, Fault.PAGE_TABLE, seen.any(1))
            table = torch.arange(len(table), device=info.device).view(info.b, -1)
            info = info._replace(page_table=table, batch_kv=len(entries))
        elif info.kv_batch_index is not None:
            check_lengths(info)
            entries, info = info.kv_entries(), info._replace(kv_batch_index=None, batch_kv=info.b)
        axes = layouts.key_order(order, info.page_size > 0)
        seen = seen[:, None, :, None].permute(["bhsd".index(x) for x in axes.replace("t", "bs")])

        def copied(x: Tensor) -> Tensor:
            bits = x.view(torch.uint8) if x.element_size() == 1 else x
            bits = bits if entries is None else bits.index_select(axes.index("b"), entries)
            bits = bits.where(seen[0] if info.packed_kv else seen, 0).contiguous()
            return bits.view(x.dtype) if x.element_size() == 1 else bits

        return copied(k), copied(v), info

    def _distances(self) -> Tensor:
        """From each query's diagonal to each key, by their positions."""
        count = self.visible.shape[1]
        lags = torch.arange(count, device=self.info.device) - depths(self.visible)
        query, key = (
            slot - lags[self.tree, draft.clamp(0, count - 1)].where(draft >= 0, 0)
            for slot, draft in ((self.query, self.row), (self.key, self.column))
        )
        return key - (query + self.shift)
