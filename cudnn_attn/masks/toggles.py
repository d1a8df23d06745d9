"""`Toggles`: a mask as the places where each of its rows, or each of its columns, flips."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# Masks of few ranges all get this width, so that `torch.compile` sees one shape for them.
USUAL_WIDTH = 8


class Toggles(NamedTuple):
    """A line is a query's row of keys when `by_row`, and else a key's column of queries.

    Each line starts visible, and flips at each of its ascending entries of `at`. Spare entries
    hold `size`. When `causal`, key `j` is also hidden from every query `i < j`, whatever `at` says.
    """

    at: Tensor  # int32 (b, h, lines, width)
    size: int  # the length of a line
    by_row: bool
    causal: bool = False

    @staticmethod
    def of_bounds(bounds: Tensor, size: int, by_row: bool, causal: bool = False) -> "Toggles":
        """From each line's visible ranges, as an ascending start, end, start, end..."""
        return Toggles(pad(bounds.int(), (1, 0)), size, by_row, causal)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        b, h, lines, _ = self.at.shape
        return (b, h, lines, self.size) if self.by_row else (b, h, self.size, lines)

    @property
    def device(self) -> torch.device:
        return self.at.device

    def lines(self) -> Tensor:
        """Each line's number, `(lines, 1)`."""
        return torch.arange(self.at.shape[2], dtype=torch.int32, device=self.at.device)[:, None]

    def widened(self, width: int) -> "Toggles":
        spare = width - self.at.shape[3]
        return self._replace(at=pad(self.at, (0, spare), value=self.size)) if spare > 0 else self

    def narrowed(self) -> "Toggles":
        """A copy with no more spare entries than it must have. It reads the device."""
        width = int((self.at < self.size).sum(-1).max()) if self.at.numel() else 0
        return self._replace(at=self.at[..., : max(width, 1)].clone())

    def bounds(self) -> Tensor:
        """Each line's visible ranges, as for `of_bounds`. Some of them may be empty."""
        bounds = pad(self.widened(self.at.shape[3] | 1).at, (1, 0))
        if not self.causal:
            return bounds
        if self.by_row:
            return bounds.clamp_(max=self.lines() + 1)
        return bounds.clamp_(min=self.lines().clamp_(max=self.size))

    def explicit(self) -> "Toggles":
        """The same mask, with its causality written into the toggles."""
        return Toggles.of_bounds(self.bounds(), self.size, self.by_row) if self.causal else self

    def parity(self, positions: Tensor) -> Tensor:
        """Whether `at` alone shows `positions`, which broadcast to `(b, h, lines, n)`."""
        shape = torch.broadcast_shapes(positions.shape[:-1], self.at.shape[:-1])
        at, positions = (x.expand(*shape, -1).contiguous() for x in (self.at, positions))
        return torch.searchsorted(at, positions, right=True, out_int32=True) % 2 == 0

    def shows(self, entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """By indices of four axes that are in bounds and broadcast together."""
        seen = (key <= query) | (not self.causal)
        if self.by_row:
            at = self.at[entry[..., 0], head[..., 0], query[..., 0]]
            return seen & self._replace(at=at).parity(key.int())
        flips = sum(at[entry, head, key] <= query for at in self.at.unbind(-1))
        return seen & (flips % 2 == 0)

    def hull(self) -> tuple[Tensor, Tensor]:
        """Each line's first visible place and the one past its last, `(b, h, lines)`."""
        starts, ends = self.bounds().unflatten(-1, (-1, 2)).unbind(-1)
        filled = starts < ends
        return starts.where(filled, self.size).amin(-1), ends.where(filled, 0).amax(-1)

    def count_visible(self) -> int:
        bounds = self.bounds()
        return int((bounds[..., 1::2] - bounds[..., ::2]).sum())

    def dense(self) -> Tensor:
        seen = self.parity(torch.arange(self.size, dtype=torch.int32, device=self.at.device))
        seen = seen if self.by_row else seen.mT.contiguous()
        return seen.tril() if self.causal else seen


def listed(positions: Tensor, seen: Tensor, size: int) -> Tensor:
    """The toggles of lines that are `seen` or not from each of these ascending positions on."""
    flips = (seen != pad(seen, (1, 0), value=True)[..., :-1]) & (positions < size)
    slots = flips.cumsum(-1)
    width = int(slots[..., -1].max()) if slots.numel() else 0
    at = seen.new_full((*seen.shape[:-1], max(width, 1) + 1), size, dtype=torch.int32)
    return at.scatter_(-1, slots.mul_(flips), positions.int().expand_as(seen))[..., 1:]


def concatenated(parts: Sequence[Toggles], axis: int) -> Toggles:
    width = max(part.at.shape[3] for part in parts)
    return parts[0]._replace(at=torch.cat([part.widened(width).at for part in parts], axis))


def combined(
    a: Toggles, b: Toggles, join: Callable[[Tensor, Tensor], Tensor], causal: bool
) -> Toggles:
    """`join` of two masks along the same axis. With `causal`, only below the diagonal."""
    if not causal:
        a, b = a.explicit(), b.explicit()
    shape = torch.broadcast_shapes(a.at.shape[:3], b.at.shape[:3])
    either = torch.cat([x.at.expand(*shape, -1) for x in (a, b)], -1)
    positions = probes = pad(either.sort().values, (1, 0))
    if causal:  # what lies above the diagonal copies it, and so needs no toggles
        probes = positions.clamp(max=a.lines()) if a.by_row else positions.clamp(min=a.lines())
    seen = join(a.parity(probes), b.parity(probes))
    return Toggles(listed(positions, seen, a.size), a.size, a.by_row, causal)
