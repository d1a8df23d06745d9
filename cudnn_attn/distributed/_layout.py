"""Which rank holds which tokens.

A token costs its position in its document, as under a causal mask. Picture the tokens that are
left as a ring. Some stretch of it has both a rank's share of the tokens and its share of the cost,
since stretches of that length average to it. Each rank takes one in turn. So there are at most two
cuts for each rank, however many documents there are, and one sequence is dealt in mirrored pairs
of chunks.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import cudnn_attn as ca

from ..compat._arguments import invalid

Runs = tuple[range, ...]  # ascending, with gaps between them
Held = tuple[tuple[Runs, ...], tuple[Runs, ...]]  # the queries and the keys on each rank

_FEW = 12  # fair stretches to choose from
_read = WeakIdKeyDictionary()


def read(column: Tensor) -> tuple[int, ...]:
    """Its values. Reading them waits for the GPU, so that is done once for all layers."""
    if column.is_inference() or column.is_cpu:
        return tuple(column.tolist())
    if _read.get(column, (None,))[0] != column._version:
        _read[column] = column._version, tuple(column.tolist())
    values: tuple[int, ...] = _read[column][1]
    return values


def bounds_of(seqs: object, tokens: int, *, keys: bool = False) -> tuple[int, ...]:
    """Where the documents of one side begin and end."""
    if not isinstance(seqs, ca.Packed):
        return 0, tokens
    name = "cu_seqlens_kv" if keys and seqs.cu_seqlens_kv is not None else "cu_seqlens_q"
    bounds = read(getattr(seqs, name))
    for i, (before, bound) in enumerate(itertools.pairwise((0, *bounds))):
        if not before <= bound <= tokens:
            expected = (
                f"a value from {before} to {tokens} (the bounds of the whole batch, in order)"
            )
            raise invalid(f"seqs.{name}[{i}]", bound, expected)
    return bounds


def held_by(
    name: str, sizes: Sequence[int], seqs: object, *, keys: bool = False
) -> tuple[Runs, ...]:
    """The layout of shards that have these sizes."""
    tokens = sum(sizes)
    runs = layout(bounds_of(seqs, tokens, keys=keys), tokens, len(sizes))
    wanted = [count(each) for each in runs]
    if wanted != list(sizes):
        raise invalid(name, list(sizes), f"{wanted} tokens on the ranks, as shard() deals them")
    return runs


@functools.lru_cache(maxsize=64)
def layout(bounds: tuple[int, ...], tokens: int, ranks: int) -> tuple[Runs, ...]:
    """Each rank's tokens. The first ranks get one more where they do not divide evenly."""
    cost, left, dealt = _Cost(bounds), joined([range(tokens)]), []
    for rank in range(ranks):
        size, remaining = tokens // ranks + (rank < tokens % ranks), count(left)
        start = _fair_start(cost, left, size) if 0 < size < remaining else 0
        dealt.append(joined(_stretch(left, start, size)))
        left = joined(_stretch(left, start + size, remaining - size))
    return tuple(dealt)


def count(runs: Iterable[range]) -> int:
    return sum(map(len, runs))


def joined(runs: Iterable[range]) -> Runs:
    """The union of ranges."""
    union: list[range] = []
    for run in sorted(filter(None, runs), key=lambda run: run.start):
        if union and run.start <= union[-1].stop:
            run = range(union[-1].start, max(union.pop().stop, run.stop))
        union.append(run)
    return tuple(union)


def local(runs: Runs, part: range) -> range:
    """Where a part of one of the runs is, when they lie end to end."""
    before = [run for run in runs if run.start <= part.start]
    first = count(before[:-1]) + part.start - before[-1].start
    return range(first, first + len(part))


def rows(x: Tensor, span: range, axis: int = 0) -> Tensor:
    return x.narrow(axis, span.start, len(span))


class _Cost:
    def __init__(self, bounds: tuple[int, ...]) -> None:
        self.bounds = bounds
        self.sums = [0, *itertools.accumulate((b - a) ** 2 for a, b in itertools.pairwise(bounds))]

    def before(self, token: int) -> int:
        token = min(max(token, self.bounds[0]), self.bounds[-1])
        i = bisect.bisect_right(self.bounds, token) - 1
        return self.sums[i] + (token - self.bounds[i]) ** 2

    def length_around(self, token: int) -> int:
        i = bisect.bisect_right(self.bounds, token)
        return self.bounds[i] - self.bounds[i - 1] if 0 < i < len(self.bounds) else 0

    def of(self, runs: Iterable[range]) -> int:
        return sum(self.before(run.stop) - self.before(run.start) for run in runs)


def _stretch(runs: Runs, start: int, size: int) -> list[range]:
    """Of the runs as a ring."""
    parts, start = [], start % max(count(runs), 1)
    for run in runs * 2:
        parts.append(run[start : start + size])
        start, size = max(start - len(run), 0), size - len(parts[-1])
    return parts


def _fair_start(cost: _Cost, left: Runs, size: int) -> int:
    """Of a few fair stretches, the one that cuts the shortest documents."""
    remaining, total, first = count(left), cost.of(left), -(size // 2)

    def excess(start: int) -> int:
        return cost.of(_stretch(left, start, size)) * remaining - total * size

    def crossing(between: range) -> int:
        above = excess(between.start) > 0
        return between.start + bisect.bisect_left(
            between, True, key=lambda x: (excess(x) > 0) != above
        )

    def harm(start: int) -> int:
        ends = (_stretch(left, start + offset, 1) for offset in (0, size))
        return sum(cost.length_around(next(filter(None, end)).start) for end in ends)

    # Both ends of one sequence are fair together, but for rounding.
    if len(cost.bounds) <= 2 and abs(excess(first)) * 100 <= total * size:
        return first
    starts = range(first, first + remaining + 1, max(min(size, remaining // 32), 1))
    signs = [(start, excess(start) > 0) for start in starts]
    spans = [range(a, b) for (a, x), (b, y) in itertools.pairwise(signs) if x != y]
    fair = [crossing(between) for between in spans[:_FEW]]
    return min(fair, key=harm) if fair else min(starts, key=lambda start: abs(excess(start)))
