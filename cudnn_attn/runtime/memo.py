"""Remembers values whose keys cannot make them, as `functools.lru_cache` would need."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """It forgets everything when it is full, so a look-up needs no lock and no bookkeeping."""

    def __init__(self, most: int) -> None:
        self._most = most

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self._most:
            self.clear()
        self[key] = value
        return value
