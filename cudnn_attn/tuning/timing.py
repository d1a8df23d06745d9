"""Times calls against one another."""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

import torch

K = TypeVar("K", bound=Hashable)

# The L2 cache is flushed many times before each call, which also keeps the host ahead of the GPU.
_FEWEST_FLUSHES, _MOST_FLUSHES = 16, 128
_LEAD = 30e-6  # seconds that the host gains with each, at least


class Times(NamedTuple):
    """Median microseconds."""

    gpu: float
    host: float

    @property
    def cost(self) -> float:
        """Host time counts by half, since it also overlaps with a layer's other kernels."""
        return max(self.gpu, self.host / 2)


def race(calls: Mapping[K, Callable[[], object]], rounds: int) -> dict[K, Times]:
    """A busy GPU lowers its clock, so the calls take turns, in a new order on each round."""
    flush = torch.zeros(64 * 2**20, device="cuda")  # read, since a write would leave dirty lines
    order, draw = list(calls), random.Random(0)
    runs: dict[K, list[tuple[torch.cuda.Event, torch.cuda.Event, float]]] = {
        key: [] for key in calls
    }
    flushes = _FEWEST_FLUSHES
    for _ in range(rounds):
        draw.shuffle(order)
        for _ in range(_FEWEST_FLUSHES):  # the host is slow to wake from a wait
            flush.sum()
        for key in order:
            began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for _ in range(flushes):
                flush.sum()
            began.record()
            clock = time.perf_counter()
            calls[key]()
            runs[key].append((began, ended, time.perf_counter() - clock))
            ended.record()
        torch.cuda.synchronize()  # a full queue would count as host time
        slowest = max((each[-1][2] for each in runs.values()), default=0)
        flushes = min(max(int(slowest / _LEAD), _FEWEST_FLUSHES), _MOST_FLUSHES)
    return {
        key: Times(
            1e3 * statistics.median(began.elapsed_time(ended) for began, ended, _ in each),
            1e6 * statistics.median(seconds for _, _, seconds in each),
        )
        for key, each in runs.items()
    }
