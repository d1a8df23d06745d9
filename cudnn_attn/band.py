"""The diagonal band of keys that a query sees: causal masks and windows, in one form."""

from dataclasses import dataclass

from .descriptor import Resolved


@dataclass(frozen=True)
class Band:
    """Query `i` sees key `j` when `low <= j - i <= high`; None is unbounded.

    When `floating`, each sequence adds its own `len_kv - len_q` to both bounds, which only the
    device knows.
    """

    low: int | None = None
    high: int | None = None
    floating: bool = False

    @staticmethod
    def of(desc: Resolved, same_lengths: bool = False) -> "Band":
        """The descriptor's band. `same_lengths` promises that `len_q == len_kv` throughout."""
        corner, offset = desc.align
        varying = desc.has_lengths or desc.flexible
        floating = corner == "bottom_right" and varying and not same_lengths
        if corner == "bottom_right" and not varying:
            offset = desc.s_kv - desc.s_q
        low = None if desc.window_size_left < 0 else offset - desc.window_size_left
        high = None if desc.window_size_right < 0 else offset + desc.window_size_right
        return Band(low, high, floating).within(desc.s_q, desc.s_kv)

    def within(self, s_q: int, s_kv: int) -> "Band":
        """The same band for sequences of at most these lengths, less any bound that hides nothing.

        The bounds that remain are no larger than the lengths, so they fit a kernel's integers.
        """
        above, below = (s_q, s_kv) if self.floating else (s_kv, s_q)
        low = None if self.low is None or self.low <= 1 - below else min(self.low, above)
        high = None if self.high is None or self.high >= above - 1 else max(self.high, -below)
        return Band(low, high, self.floating and (low, high) != (None, None))

    def shifted(self, by: int) -> "Band":
        low, high = (None if bound is None else bound + by for bound in (self.low, self.high))
        return Band(low, high, self.floating)

    @property
    def bounded(self) -> bool:
        return self.low is not None or self.high is not None

    @property
    def holds_diagonal(self) -> bool:
        return (self.low or 0) <= 0 <= (self.high or 0)

    def live(self, s_q: int, s_kv: int) -> tuple[range, range]:
        """The queries that see some key, and the keys that some query sees."""
        low = -s_q if self.low is None else self.low
        high = s_kv if self.high is None else self.high
        rows = range(max(0, -high), min(s_q, s_kv - low))
        keys = range(max(0, low), min(s_kv, s_q + high))
        return (rows, keys) if rows and keys else (range(0), range(0))
