"""What the caches hold, as records that print as tables."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cudnn_attn.descriptor import FADescriptor, resolve
from cudnn_attn.descriptor.summary import summary
from cudnn_attn.plans.cache import PlanCache, caches
from cudnn_attn.plans.tables import byte_size, table


@dataclass(frozen=True, kw_only=True)
class PlanRecord:
    """One built pass of a cached plan."""

    descriptor: FADescriptor
    direction: str  # "forward", "backward", or "tangent" for a forward-mode derivative
    engine: str
    kernel: str
    hits: int  # for a forward, the lookups that found its plan; for a backward, its later runs
    build_seconds: float
    workspace_bytes: int
    device: torch.device
    thread: str  # the name of the thread whose manager holds it
    workarounds: tuple[str, ...]


class PlanRecords(list[PlanRecord]):
    def __repr__(self) -> str:
        if not self:
            return "no cached plans"
        header = ["problem", "direction", "engine", "kernel", "hits", "build", "workspace"]
        rows = [
            [
                *(summary(resolve(r.descriptor)), r.direction, r.engine, r.kernel, r.hits),
                *(f"{1000 * r.build_seconds:.0f} ms", byte_size(r.workspace_bytes)),
                *(r.device, r.thread),
            ]
            for r in self
        ]
        return table([*header, "device", "thread"], rows)


class CacheInfo(NamedTuple):
    """Counts since the cache was last cleared. `builds` counts passes, and `size` plans."""

    hits: int
    misses: int
    builds: int
    evictions: int
    size: int
    capacity: int

    def __str__(self) -> str:
        return table(self._fields, [self])


def cached_plans(all_threads: bool = False) -> list[PlanRecord]:
    """A record for each built pass, in the order of the descriptors' keys."""
    records = PlanRecords()
    for cache in caches(all_threads):
        for plan in cache.snapshot()[0]:
            records += (
                PlanRecord(
                    descriptor=plan.descriptor,
                    direction=kind.direction,
                    engine=built.engine,
                    kernel=built.kernel,
                    hits=plan.backward_hits[kind] if kind.backward else plan.hits,
                    build_seconds=built.build_seconds,
                    workspace_bytes=built.workspace_bytes,
                    device=plan.device,
                    thread=cache.thread,
                    workarounds=built.workarounds,
                )
                for kind, built in plan.passes.copy().items()
            )
    records.sort(key=lambda r: (r.descriptor, str(r.device), r.thread, r.direction != "forward"))
    return records


def cache_info(all_threads: bool = False) -> CacheInfo:
    """The cache's counters, summed over the living threads if asked. Capacity is per thread."""
    total: Counter[str] = Counter()
    for cache in caches(all_threads):
        plans, counts = cache.snapshot()
        total += counts + Counter(size=len(plans))
    total["capacity"] = PlanCache.capacity
    return CacheInfo(*(total[name] for name in CacheInfo._fields))
