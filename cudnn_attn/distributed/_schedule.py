"""What one rank of a ring computes and sends at each step. It is all found on the host."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ._layout import Runs, count, joined, local

_FAR = 2**62


class RingSide(NamedTuple):
    """The queries or the keys: each document's real tokens, and each rank's runs."""

    documents: tuple[range, ...]
    held: tuple[Runs, ...]


class Band(NamedTuple):
    left: int | None
    right: int | None
    align: str | int
    sink_tokens: int
    alibi: bool


@dataclass(frozen=True)
class Block:
    """Rows of the rank's queries over a range of keys, with the arguments of their band."""

    rows: range
    keys: range
    window: tuple[int | None, int | None] = (None, None)
    align: str | int = "bottom_right"

    @property
    def band(self) -> dict[str, Any]:
        return {"window": self.window, "align": self.align}


class RingStep(NamedTuple):
    """The rank sends to the one `distance` after it, and receives from the one as far before."""

    distance: int
    sent: Runs  # rows of its own keys
    received: Runs  # rows of the other's keys, which arrive as one tensor for each run
    blocks: list[Block]  # their keys count through what was received


class Schedule(NamedTuple):
    diagonal: list[tuple[int, int]]  # each piece's first row and length, for one packed launch
    own: list[Block]
    steps: list[RingStep]


class _Piece(NamedTuple):
    """Tokens of one document that lie together on a rank."""

    positions: range
    first_row: int

    def rows(self, positions: range) -> range:
        first = self.first_row + positions.start - self.positions.start
        return range(first, first + len(positions))


@functools.lru_cache(maxsize=64)
def schedule(queries: RingSide, keys: RingSide, band: Band, rank: int) -> Schedule:
    size = len(queries.held)
    of_queries = [_pieces(queries, i) for i in range(size)]
    of_keys = of_queries if keys == queries else [_pieces(keys, i) for i in range(size)]
    diagonal = []

    def blocks(asking: int, holding: int) -> list[Block]:
        found: list[Block] = []
        for i in sorted(of_queries[asking].keys() & of_keys[holding].keys()):
            offset = _offset(band, len(queries.documents[i]), len(keys.documents[i]))
            for q in of_queries[asking][i]:
                for k in of_keys[holding][i]:
                    # Within a piece the band is the whole call's, unless sinks lie before it.
                    if q is k and not (band.sink_tokens and q.positions.start):
                        diagonal.append((q.first_row, len(q.positions)))
                    else:
                        found += _blocks(q, k, band, offset)
        return found if band.alibi else _coalesced(found)

    own, steps = blocks(rank, rank), []
    for distance in range(1, size):
        mine, theirs = (
            blocks(rank, (rank - distance) % size),
            blocks((rank + distance) % size, rank),
        )
        sent, received = (joined(block.keys for block in each) for each in (theirs, mine))
        mine = [replace(block, keys=local(received, block.keys)) for block in mine]
        steps.append(RingStep(distance, sent, received, mine))
    return Schedule(sorted(diagonal), own, steps)


def _pieces(side: RingSide, rank: int) -> dict[int, list[_Piece]]:
    """By document."""
    pieces, runs = defaultdict(list), side.held[rank]
    for number, run in enumerate(runs):
        first_row = count(runs[:number])
        first = bisect.bisect_right(side.documents, run.start, key=lambda each: each.start) - 1
        for i in range(max(first, 0), len(side.documents)):
            document = side.documents[i]
            if document.start >= run.stop:
                break
            if tokens := _common(run, document):
                positions = range(tokens.start - document.start, tokens.stop - document.start)
                pieces[i].append(_Piece(positions, first_row + tokens.start - run.start))
    return pieces


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _offset(band: Band, len_q: int, len_kv: int) -> int:
    if isinstance(band.align, int):
        return band.align
    return len_kv - len_q if band.align == "bottom_right" else 0


def _blocks(q: _Piece, k: _Piece, band: Band, offset: int) -> Iterator[Block]:
    """Query `i` sees key `j` when `low <= j - i <= high`."""
    high = _FAR if band.right is None else offset + band.right
    for part, low in (
        (range(band.sink_tokens), -_FAR),
        (range(band.sink_tokens, _FAR), -_FAR if band.left is None else offset - band.left),
    ):
        keys = _common(k.positions, part)
        live = _common(q.positions, range(keys.start - high, keys.stop - low)) if keys else range(0)
        # Rows are cut where an edge of the band enters or leaves the keys. Each edge then meets a
        # corner of its block, so that blocks of any offset share their plans.
        cuts = {live.start, live.stop} if live else set()
        cuts |= {cut for cut in (keys.start - low, keys.stop - high) if cut - 1 in live[:-1]}
        for first, past in zip(sorted(cuts), sorted(cuts)[1:], strict=False):
            seen = _common(keys, range(first + low, past + high))
            has_low, has_high = first + low >= keys.start, past + high <= keys.stop
            block = Block(q.rows(range(first, past)), k.rows(seen))
            if band.alibi:  # its distances count from the diagonal, wherever that is
                window = band.left if has_low else None, band.right if has_high else None
                yield replace(block, window=window, align=first + offset - seen.start)
            elif has_low:
                yield replace(block, window=(0, high - low if has_high else None), align="top_left")
            else:
                yield replace(block, window=(None, 0 if has_high else None))


def _coalesced(blocks: Sequence[Block]) -> list[Block]:
    """Joins plain rectangles that share an edge."""
    kept: list[Block] = []
    for block in blocks:
        last = kept[-1] if kept else None
        if last and last.window == block.window == (None, None):
            if last.rows == block.rows and last.keys.stop == block.keys.start:
                block = replace(kept.pop(), keys=range(last.keys.start, block.keys.stop))
            elif last.keys == block.keys and last.rows.stop == block.rows.start:
                block = replace(kept.pop(), rows=range(last.rows.start, block.rows.stop))
        kept.append(block)
    return kept
