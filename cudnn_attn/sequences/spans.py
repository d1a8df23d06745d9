"""What the values in `Padded`, `Packed` and `Paged` mean, in PyTorch: clamped, or checked.

kernels/common.cuh clamps in the same way.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.errors import invalid
from cudnn_attn.sequences import Side, Sides


class Extent(NamedTuple):
    """What the shapes of a call say about its batch."""

    count: int  # type: ignore[assignment]  # of sequences
    rows: int  # the size of q's token axis
    keys: int  # that of k's, or the room in a row of the page table
    batch_kv: int  # k's batch entries or pages
    page_size: int  # 0 unless paged
    packed_q: bool
    packed_kv: bool

    @staticmethod
    def of(q: Tensor, k: Tensor, sides: Sides, order: str) -> "Extent":
        table, packed = sides.page_table, order == "thd"
        keys_in = layouts.key_order(order, table is not None)
        count = sides.q.starts.shape[0] - 1 if packed else q.shape[order.index("b")]  # type: ignore[union-attr]
        rows, keys = q.shape[layouts.token_axis(order)], k.shape[layouts.token_axis(keys_in)]
        batch_kv = 1 if keys_in == "thd" else k.shape[keys_in.index("b")]
        if table is None:
            return Extent(count, rows, keys, batch_kv, 0, packed, packed)
        return Extent(count, rows, keys * table.shape[1], batch_kv, keys, packed, False)

    def spans(
        self, sides: Sides, limits: tuple[int, int], device: torch.device
    ) -> "tuple[Spans, Spans]":
        b = self.count
        q = Spans.of(
            sides.q, packed=self.packed_q, b=b, rows=self.rows, limit=limits[0], device=device
        )
        kv = Spans.of(
            sides.kv, packed=self.packed_kv, b=b, rows=self.keys, limit=limits[1], device=device
        )
        return q, kv


class Spans(NamedTuple):
    """Each sequence's first row and its length: `(b,)` int64, in bounds and never overlapping."""

    starts: Tensor
    lens: Tensor

    @staticmethod
    def of(
        side: Side, *, packed: bool, b: int, rows: int, limit: int, device: torch.device
    ) -> "Spans":
        """`rows` is the size of the tensor's token axis, and `limit` the plan's longest length."""
        if side.starts is None:
            starts = torch.zeros(b, dtype=torch.int64, device=device)
        else:
            starts = side.starts.long().clamp(0, rows)
        if packed:
            bounds = starts.cummax(0).values
            starts, lens = bounds[:-1], bounds.diff()
        else:
            lens = rows - starts
        if side.lens is not None:
            lens = torch.minimum(lens, side.lens.long().clamp(min=0))
        return Spans(starts, lens.clamp(max=longest(side, limit)))

    def locate(self, rows: int, packed: bool) -> tuple[Tensor, Tensor, Tensor]:
        """For each row of a tensor: its sequence, its position there, and whether it is real.

        Each has shape `(b, rows)`, or `(1, rows)` when packed.
        """
        row = torch.arange(rows, device=self.starts.device)[None]
        if packed:
            sequence = (torch.searchsorted(self.starts, row, right=True) - 1).clamp(min=0)
        else:
            sequence = torch.arange(len(self.starts), device=row.device)[:, None].expand(-1, rows)
        position = row - self.starts[sequence]
        return sequence, position, (position >= 0) & (position < self.lens[sequence])


def longest(side: Side, limit: int) -> int:
    return limit if side.max_len is None else min(limit, side.max_len)


def refuse_checks_in_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise invalid("CUDNN_ATTN_CHECK", 1, "0 while a CUDA graph is captured")


def check_values(sides: Sides, extent: Extent, limits: tuple[int, int]) -> None:
    """Reads the values back, and names the first that would be clamped."""
    (_check_packed if extent.packed_q else _check_padded)("q", sides.q, extent.rows, limits[0])
    if sides.page_table is not None:
        return _check_pages(sides, extent)
    (_check_packed if extent.packed_kv else _check_padded)("kv", sides.kv, extent.keys, limits[1])
    if sides.kv_batch_index is not None:
        for i, entry in enumerate(sides.kv_batch_index.tolist()):
            _within(f"kv_batch_index[{i}]", entry, 0, extent.batch_kv - 1, "a batch entry of k")


def _check_pages(sides: Sides, extent: Extent) -> None:
    assert sides.page_table is not None and sides.kv.lens is not None
    for i, (length, pages) in enumerate(
        zip(sides.kv.lens.tolist(), sides.page_table.tolist(), strict=True)
    ):
        _within(f"lens_kv[{i}]", length, 0, extent.keys, "the room in a row of page_table")
        for j, page in enumerate(pages[: -(-length // extent.page_size)]):
            _within(f"page_table[{i}, {j}]", page, 0, extent.batch_kv - 1, "a page of the pool")


def _check_packed(which: str, side: Side, rows: int, limit: int) -> None:
    assert side.starts is not None
    name, bounds = f"cu_seqlens_{which}", side.starts.tolist()
    for i, bound in enumerate(bounds):
        meaning = "no less than the entry before, and within the tokens"
        _within(f"{name}[{i}]", bound, bounds[i - 1] if i else 0, rows, meaning)
    used = None if side.lens is None else side.lens.tolist()
    for i in range(len(bounds) - 1):
        source, length = f"{name}[{i + 1}] - {name}[{i}]", bounds[i + 1] - bounds[i]
        if used is not None:
            _within(f"used_{which}[{i}]", used[i], 0, length, f"the room in {name}")
            source, length = f"used_{which}[{i}]", used[i]
        meaning = f"max_len_{which}, or the longest length that the plan or the bias holds"
        _within(source, length, 0, longest(side, limit), meaning)


def _check_padded(which: str, side: Side, rows: int, limit: int) -> None:
    starts = None if side.starts is None else side.starts.tolist()
    for i, start in enumerate(starts or []):
        _within(f"starts_{which}[{i}]", start, 0, rows, "the padded length")
    for i, length in enumerate([] if side.lens is None else side.lens.tolist()):
        room = min(limit, rows - (starts[i] if starts else 0))
        _within(f"lens_{which}[{i}]", length, 0, room, "the rows from its start on")


def _within(name: str, value: int, least: int, most: int, meaning: str) -> None:
    if not least <= value <= most:
        raise invalid(name, value, f"a value from {least} to {most} ({meaning})")
