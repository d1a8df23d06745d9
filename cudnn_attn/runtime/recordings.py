"""Launches that are worked out once, and then made on tensors at any addresses.

A model's layers share their shapes, but not their addresses. So the structs are built on
placeholders, and each call adds its own addresses to the words that came from those. Any other
number of 64 bits that differs from call to call can go as an address too.
"""

import functools
import operator
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

from cudnn_attn.runtime.jit import Kernel, Launcher, enqueue
from cudnn_attn.runtime.params import integer_words, packed

# Placeholders are far above any address, size or stride. They are 2^52 apart, so a placeholder plus
# an offset still identifies its argument.
_FIRST, _APART = 2**62, 2**52
_REMEMBERED = 256


class Launch(NamedTuple):
    kernel: Kernel[Any]
    params: Any
    grid: int
    overlaps: bool = False  # as for `Kernel.launcher`


class Recording(NamedTuple):
    index: int  # type: ignore[assignment]
    words: "array[int]"  # each struct, and then a pointer to each
    places: list[int]  # of the words that an address is added to
    terms: list[int]  # what those words hold
    pick: Callable[[Sequence[int]], Any]  # gives the address for each
    launchers: list[Launcher]

    def launch(self, stream: int, addresses: Sequence[int]) -> None:
        """Null addresses at the end may be left out."""
        index, words, places, terms, pick, launchers = self
        words = words[:]
        first, count = words.buffer_info()
        sums = map(operator.add, terms, pick((*addresses, first)))
        any(map(words.__setitem__, places, sums))  # twice as quick as a loop in Python
        enqueue(launchers, first + 8 * (count - len(launchers)), index, stream)


def recorded(build: Callable[..., list[Launch]], index: int) -> Callable[..., Recording]:
    """From `build(addresses, *key)`, gives a `launch(stream, addresses, *key)` on GPU `index`.

    `build` may test an address for null, and add to it. It runs again only for another key.
    """

    @functools.lru_cache(maxsize=_REMEMBERED)
    def record(present: tuple[bool, ...], key: tuple[Hashable, ...]) -> Recording:
        placeholders = [(_FIRST + i * _APART) * given for i, given in enumerate(present)]
        words, patches, starts, launchers = array("q"), [], [], []
        for kernel, params, grid, overlaps in build(placeholders, *key):
            starts.append(start := len(words))
            words.frombytes(cast(bytes, packed(params)))
            for i in integer_words(cast(Hashable, kernel.params)):
                if words[start + i] > _FIRST - _APART:
                    number = (words[start + i] - _FIRST + _APART // 2) // _APART
                    words[start + i] -= placeholders[number]
                    patches.append((start + i, number))
            launchers.append(kernel.launcher(index, grid, overlaps=overlaps))
        patches += [(len(words) + i, -1) for i in range(len(starts))]
        words.extend(8 * start for start in starts)
        places, numbers = map(list, zip(*patches, strict=True))
        terms = [words[i] for i in places]
        return Recording(index, words, places, terms, operator.itemgetter(*numbers), launchers)

    def launch(stream: int, addresses: Sequence[int], *key: Hashable) -> Recording:
        recording = record(tuple(map(bool, addresses)), key)
        recording.launch(stream, addresses)
        return recording

    return launch
