"""`Tiled`: a mask as tiles of 64 x 64, of which only the distinct partial ones are stored."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.kernels.mask_tiles import TILE, WORDS, tiles_of
from cudnn_attn.masks.toggles import Toggles, concatenated, listed

Shows = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_AT_A_TIME = 2**22  # scores that PyTorch looks at


class Tiled(NamedTuple):
    """Pattern 0 is empty, and pattern 1 full. kernels/csrc/mask_source.cuh has the order of bits.

    Bits beyond the lengths mean nothing, and neither do patterns that no tile has.
    """

    index: Tensor  # type: ignore[assignment]  # int32 (b, h, tiles down, tiles over): their patterns
    patterns: Tensor  # int32 (count, 128)
    rows: int
    keys: int
    # Each call prepares it anew and keeps nothing, as Inductor's CUDA graphs require of a mask that
    # compiled code has made.
    transient: bool = False

    @staticmethod
    def of_whole_tiles(visible: Tensor, rows: int, keys: int) -> "Tiled":
        patterns = -torch.arange(2, dtype=torch.int32, device=visible.device)[:, None]
        return Tiled(visible.int().contiguous(), patterns.repeat(1, WORDS), rows, keys)

    @staticmethod
    def in_pytorch(shows: Shows, shape: Sequence[int], device: torch.device) -> "Tiled":
        """What kernels/csrc/patterns.cu does, for a function of indices that broadcast together."""
        b, h, down, over = tiles_of(shape)
        entry, head, query, key = indices(b, h, down * TILE, over * TILE, device)
        query, key = query.clamp(max=shape[2] - 1), key.clamp(max=shape[3] - 1)
        found = [Tiled.of_whole_tiles(key[:0], 0, 0).patterns]
        index, count = torch.empty((b, h, down, over), dtype=torch.int32, device=device), 2
        weights = (1 << torch.arange(32, device=device)).int()
        for i, rows in enumerate(query.split(TILE, 2)):
            seen = shows(entry, head, rows, key).expand(b, h, TILE, over * TILE)
            seen = seen.unflatten(3, (over, TILE))
            full = seen.all(4).all(2)
            partial = seen.any(4).any(2) & ~full
            bits = seen.transpose(2, 3)[partial].view(-1, 4, 2, 8, 8, 4, 2)
            words = bits.permute(0, 1, 3, 5, 4, 2, 6).reshape(-1, WORDS, 32) * weights
            distinct, numbers = words.sum(-1, dtype=torch.int32).unique(dim=0, return_inverse=True)
            index[:, :, i] = full.int().masked_scatter(partial, numbers.int() + count)
            found.append(distinct)
            count += len(distinct)
        distinct, numbers = torch.cat(found)[2:].unique(dim=0, return_inverse=True)
        index = torch.cat([torch.arange(2, device=device), numbers + 2]).int()[index]
        return Tiled(index, torch.cat([found[0], distinct]), shape[2], shape[3])

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.index.shape[0], self.index.shape[1], self.rows, self.keys

    @property
    def device(self) -> torch.device:
        return self.index.device

    @property
    def causal(self) -> bool:
        return False

    def shows(self, entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """By indices that are in bounds and broadcast together."""
        number = self.index[entry, head, query // TILE, key // TILE]
        return _bit(self.patterns, number, query % TILE, key % TILE)

    def dense_rows(self, queries: Tensor) -> Iterator[Tensor]:
        """These rows as bool `(b, h, rows, keys)`, a few at a time."""
        b, h, _, keys = self.shape
        entry, head, _, key = indices(b, h, 0, keys, self.device)
        for part in queries.split(max(_AT_A_TIME // (b * h * keys), 1)):
            yield self.shows(entry, head, part[:, None], key)

    def dense(self) -> Tensor:
        return torch.cat(list(self.dense_rows(torch.arange(self.rows, device=self.device))), 2)

    def toggles(self, limit: int) -> Toggles | None:
        """None if some row would need more than `limit` of them. It reads the device."""
        keys, parts = torch.arange(self.keys, dtype=torch.int32, device=self.device), []
        for seen in self.dense_rows(torch.arange(self.rows, device=self.device)):
            parts.append(Toggles(listed(keys, seen, self.keys), self.keys, by_row=True))
            if parts[-1].at.shape[3] > limit:
                return None
        return concatenated(parts, 2)

    def count_visible(self) -> int:
        total, place = 0, torch.arange(TILE, device=self.device)
        for down, rows in _whole_and_last(self.rows):
            for over, keys in _whole_and_last(self.keys):
                numbers, counts = self.index[:, :, down, over].unique(return_counts=True)
                for number, count in zip(numbers.split(1024), counts.split(1024), strict=True):
                    seen = _bit(
                        self.patterns, number[:, None, None], place[:rows, None], place[:keys]
                    )
                    total += int((seen.sum((1, 2)) * count).sum())
        return total

    def blocks(self, down: int, over: int) -> tuple[Tensor, Tensor]:
        """The partial ones and the full ones, among blocks of so many tiles."""
        b, h, rows, keys = self.index.shape
        rows, keys = -(-rows // down), -(-keys // over)

        def by_block(tiles: Tensor) -> Tensor:
            margins = 0, keys * over - tiles.shape[3], 0, rows * down - tiles.shape[2]
            return pad(tiles, margins).reshape(b, h, rows, down, keys, over)

        full = by_block(self.index[:, :, : self.rows // TILE, : self.keys // TILE] == 1).all((3, 5))
        return by_block(self.index != 0).any((3, 5)) & ~full, full

    def row_hull(self) -> tuple[Tensor, Tensor]:
        """Bounds on each row's visible keys, `(b, h, rows)`."""
        first, shown = torch.arange(0, self.keys, TILE, device=self.device), self.index != 0
        hull = first.where(shown, self.keys).amin(3), (first + TILE).where(shown, 0).amax(3)
        starts, ends = (x.repeat_interleave(TILE, 2)[..., : self.rows] for x in hull)
        return starts, ends


def indices(b: int, h: int, rows: int, keys: int, device: torch.device) -> list[Tensor]:
    """Along each of four axes."""
    counts = [torch.arange(n, device=device) for n in (b, h, rows, keys)]
    return [x.view([len(x) if i == axis else 1 for i in range(4)]) for axis, x in enumerate(counts)]


def stacked(parts: Sequence[Tiled]) -> Tiled:
    heads, index, before = max(part.shape[1] for part in parts), [], 0
    for part in parts:
        index.append(
            part.index.where(part.index < 2, part.index + before).expand(-1, heads, -1, -1)
        )
        before += len(part.patterns)
    patterns = torch.cat([part.patterns for part in parts])
    return parts[0]._replace(index=torch.cat(index), patterns=patterns)


def _bit(patterns: Tensor, number: Tensor, row: Tensor, column: Tensor) -> Tensor:
    word = row // 16 * 32 + row % 8 * 4 + column % 8 // 2
    bit = column // 8 * 4 + row % 16 // 8 * 2 + column % 2
    return (patterns[number, word] >> bit.int() & 1).bool()


def _whole_and_last(length: int) -> list[tuple[slice, int]]:
    """The tiles along a side that have all their tokens, and the one that may not."""
    return [(slice(length // TILE), TILE), (slice(length // TILE, None), length % TILE)]
