"""What the values in `Padded` and `Packed` mean, in PyTorch: clamped to the tensors, or checked.

kernels/ragged.cu clamps in the same way.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .errors import invalid
from .sequences import Packed, Seqs, Side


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


def check_values(
    seqs: Seqs, *, rows: tuple[int, int], limits: tuple[int, int], batch_kv: int
) -> None:
    """Reads the values back, and names the first that would be clamped.

    `rows` and `limits` are as in `Spans.of`, for the queries and then the keys.
    """
    sides = seqs._sides()
    check = _check_packed if isinstance(seqs, Packed) else _check_padded
    check("q", sides.q, rows[0], limits[0])
    check("kv", sides.kv, rows[1], limits[1])
    if sides.kv_batch_index is not None:
        for i, entry in enumerate(sides.kv_batch_index.tolist()):
            _within(f"kv_batch_index[{i}]", entry, 0, batch_kv - 1, "a batch entry of k")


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
