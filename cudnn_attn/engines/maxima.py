"""The longest lengths of a packed batch, for an engine whose grid is sized by them.

Where a batch gives no `max_len`, a forward starts a copy of its lengths to the host. Whoever needs
them waits for that copy alone, so a backward leaves the GPU all the work that was queued since.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.runtime.memo import Memo
from cudnn_attn.runtime.torch_private import version_of
from cudnn_attn.sequences.lengths import is_capturing
from cudnn_attn.sequences.seqlen_info import SeqlenInfo, SeqlenSide

Bounds = tuple[int, int]  # on the queries and on the keys of a sequence


class _Copy(NamedTuple):
    source: Tensor  # held, so that no other tensor gets its id
    version: int | None
    values: Tensor
    done: torch.cuda.Event


_copies = Memo[int, _Copy](64)


def lacks_maxima(info: SeqlenInfo) -> bool:
    return info.packed_q and None in (info.max_len_q, info.max_len_kv)


def start_reading(info: SeqlenInfo) -> None:
    """Every forward does so anew, since a tensor's version does not count every write."""
    columns = (_column(side) for side in _unknown(info) if side is not None)
    for column in {id(x): x for x in columns}.values():
        _start_copy(column)


def longest(info: SeqlenInfo) -> Bounds:
    """Of the queries and of the keys. In a capture, the token count stands in for a missing one."""
    of_q, of_kv = _unknown(info)
    s_q = info.longest_q if of_q is None else _read(of_q)
    if of_kv is None:
        return s_q, info.longest_kv
    return s_q, s_q if of_q is not None and info.shared else _read(of_kv)


class Guess:
    """For a forward that needs the maxima itself. It launches on the last call's bounds before it
    waits for this call's, so that the GPU has work meanwhile, and launches again if they differ."""

    def __init__(self) -> None:
        self._last: Bounds | None = None

    def run(
        self,
        info: SeqlenInfo,
        rounded: Callable[[int, int], Bounds],
        launch: Callable[[Bounds], None],
    ) -> None:
        start_reading(info)
        if (guess := self._last if any(_unknown(info)) else None) is not None:
            launch(guess)
        self._last = bounds = rounded(*longest(info))
        if bounds != guess:
            launch(bounds)


def _unknown(info: SeqlenInfo) -> tuple[SeqlenSide | None, SeqlenSide | None]:
    if not lacks_maxima(info) or info.device.type != "cuda" or is_capturing(info.device):
        return None, None
    of_q, of_kv = info.max_len_q is None, info.max_len_kv is None
    return info.side_q if of_q else None, info.side_kv if of_kv else None


def _column(side: SeqlenSide) -> Tensor:
    column = side.starts if side.lens is None else side.lens
    assert column is not None
    return column


def _start_copy(column: Tensor) -> _Copy:
    values = column.to("cpu", non_blocking=True)
    copy = _Copy(column, version_of(column), values, torch.cuda.Event())
    copy.done.record(torch.cuda.current_stream(column.device))
    return _copies.keep(id(column), copy)


def _read(side: SeqlenSide) -> int:
    copy = _copies.get(id(column := _column(side)))
    if copy is None or copy.version != version_of(column):
        copy = _start_copy(column)
    values = copy.values.numpy()
    copy.done.synchronize()
    found = values[1:] - values[:-1] if side.lens is None else values
    return min(max(int(found.max()), 0), side.rows)
