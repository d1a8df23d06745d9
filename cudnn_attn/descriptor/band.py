"""The diagonal band of keys that a query sees: causal masks, windows and sinks, in one form."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cudnn_attn.descriptor.resolved import Resolved

_ANY_LENGTH = 2**29


@dataclass(frozen=True)
class Band:
    """Query `i` sees key `j` when `low <= j - i <= high`; None is unbounded.

    `low` does not hold for the first `sinks` keys. With ALiBi, distances count from the diagonal
    `j - i == origin`. With `per_sequence_offset`, the band is aligned bottom-right in a batch whose
    lengths only the device knows: each sequence adds its own `len_kv - len_q` to all three.
    """

    low: int | None = None
    high: int | None = None
    per_sequence_offset: bool = False
    sinks: int = 0
    origin: int | None = None

    @staticmethod
    def of(desc: Resolved, same_lengths: bool = False) -> "Band":
        """The descriptor's band. `same_lengths` promises that `len_q == len_kv` throughout."""
        return Band._given(desc, same_lengths).within(desc.s_q, desc.s_kv)

    @staticmethod
    def of_window(left: int, right: int, sinks: int = 0) -> "Band":
        """Around the top-left diagonal. A negative side is unbounded."""
        return Band(None if left < 0 else -left, None if right < 0 else right, sinks=sinks)

    @staticmethod
    def needs_bounds(desc: Resolved) -> bool:
        """Whether the band that `of` gives is right only up to the descriptor's lengths."""
        return any(
            Band.of(desc, same) != Band._given(desc, same).within(_ANY_LENGTH, _ANY_LENGTH)
            for same in {False, desc.s_q == desc.s_kv}
        )

    @staticmethod
    def _given(desc: Resolved, same_lengths: bool) -> "Band":
        corner, offset = desc.align
        varying = desc.has_lengths or desc.flexible
        per_sequence_offset = corner == "bottom_right" and varying and not same_lengths
        if corner == "bottom_right" and not varying:
            offset = desc.s_kv - desc.s_q
        window = Band.of_window(desc.window_size_left, desc.window_size_right).shifted(offset)
        origin = offset if desc.alibi_b else None
        return Band(window.low, window.high, per_sequence_offset, desc.sink_tokens, origin)

    def within(self, s_q: int, s_kv: int) -> "Band":
        """The same band for sequences of at most these lengths, less any bound that hides nothing.

        The bounds that remain are no larger than the lengths, so they fit a kernel's integers.
        """
        above, below = (s_q, s_kv) if self.per_sequence_offset else (s_kv, s_q)
        low = None if self.low is None or self.low <= 1 - below else min(self.low, above)
        low = None if self.sinks >= s_kv else low
        high = None if self.high is None or self.high >= above - 1 else max(self.high, -below)
        per_sequence_offset = self.per_sequence_offset and (low, high, self.origin) != (
            None,
            None,
            None,
        )
        return Band(low, high, per_sequence_offset, 0 if low is None else self.sinks, self.origin)

    def shifted(self, by: int) -> "Band":
        low, high, origin = (
            None if x is None else x + by for x in (self.low, self.high, self.origin)
        )
        return Band(low, high, self.per_sequence_offset, self.sinks, origin)

    def fixed(self, s_q: int, s_kv: int) -> "Band":
        """The band of a sequence with just these lengths."""
        band = self.shifted(s_kv - s_q) if self.per_sequence_offset else self
        return replace(band, per_sequence_offset=False).within(s_q, s_kv)

    @property
    def hull(self) -> "Band":
        """The narrowest band with no sinks that holds this one."""
        return replace(self, low=None, sinks=0) if self.sinks else self

    @property
    def bounded(self) -> bool:
        return self.low is not None or self.high is not None

    @property
    def holds_diagonal(self) -> bool:
        return (self.low or 0) <= 0 <= (self.high or 0)

    def live(self, s_q: int, s_kv: int) -> tuple[range, range]:
        """The queries that see some key, and the span of the keys that some query sees."""
        low = -s_q if self.low is None or self.sinks else self.low
        high = s_kv if self.high is None else self.high
        rows = range(max(0, -high), min(s_q, s_kv - low))
        keys = range(max(0, low), min(s_kv, s_q + high))
        return (rows, keys) if rows and keys and low <= high else (range(0), range(0))

    def shows_every_key(self, s_q: int, s_kv: int) -> bool:
        """Whether each key of a sequence with these lengths is seen by some query."""
        band = self.fixed(s_q, s_kv)
        return len(band.live(s_q, s_kv)[1]) == s_kv and (band.low or 0) <= band.sinks

    def bounds(self, s_q: int, s_kv: int, device: torch.device) -> Tensor:
        """Each row's start and end of keys, after those of its sinks: int32 `(s_q, 2 or 4)`."""
        low = -s_q if self.low is None else self.low
        high = s_kv if self.high is None else self.high
        start, end = (
            torch.arange(first, first + s_q, dtype=torch.int32, device=device).clamp_(0, s_kv)
            for first in (low, high + 1)
        )
        if not self.sinks:
            return torch.stack([start, end], -1)
        sinks = end.clamp(max=self.sinks)
        return torch.stack([torch.zeros_like(end), sinks, start.clamp_(min=sinks), end], -1)
