"""`PlanCache`: the inside of a `PlanManager`, a thread's bounded cache of plans."""

import itertools
import threading
import weakref
from collections import Counter, OrderedDict

import torch

from cudnn_attn.checks import values
from cudnn_attn.descriptor import FADescriptor
from cudnn_attn.descriptor.summary import summary
from cudnn_attn.engines.spec import PassKind
from cudnn_attn.plans.call_key import CallKey
from cudnn_attn.plans.executor import Executor, log
from cudnn_attn.plans.plan import Plan, executor_of
from cudnn_attn.plans.routing import Router
from cudnn_attn.runtime.launches import (
    actual,
    assumed,
    fixed,
    forget,
    is_recording,
    on_hit,
    stop_recording,
    unrecorded,
)
from cudnn_attn.runtime.torch_private import is_in_backward

_local = threading.local()
_caches: "weakref.WeakSet[PlanCache]" = weakref.WeakSet()
_caches_lock = threading.Lock()


class PlanCache:
    capacity = 256  # of every thread's cache

    def __init__(self) -> None:
        self.thread = threading.current_thread().name
        self.router = Router()
        self._plans: OrderedDict[Executor, Plan] = OrderedDict()  # the least recently used first
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()  # other threads inspect and clear; never held over a build

    def get(self, desc: FADescriptor, device: torch.device) -> Plan:
        return self._hit(self.router.exact(desc, device)) or self._add(desc, device, False)

    def serve(self, key: CallKey, with_lse: bool, counts: bool = True) -> Plan:
        """The plan for a call: an exact one, or a flexible one once shapes keep changing.

        It can be recorded. `counts` is whether finding a plan is a hit.
        """
        if not self.capacity:
            stop_recording()
        plan = unrecorded(self._serve, actual(key), with_lse, counts)
        if is_recording() and self.router.find(key) is not executor_of(plan):  # adds the guards
            fixed(key)
        if counts:
            on_hit(self._count, executor_of(plan))
        return plan

    def _serve(self, key: CallKey, with_lse: bool, counts: bool) -> Plan:
        found = self._hit(self.router.find(key), counts)
        return found or self._add(self.router.choose(key), key.layer.device, with_lse, key)

    def _hit(self, executor: Executor | None, counts: bool = True) -> Plan | None:
        """A plan that the router has found, unless it has been evicted since."""
        if (plan := self._plans.get(executor)) and executor and counts:  # type: ignore[arg-type]
            self._count(executor)
        return plan

    def _count(self, executor: Executor) -> None:
        try:
            self._plans.move_to_end(executor)
        except KeyError:  # another thread has cleared the cache
            return
        self._counts["hits"] += 1
        executor.hits += 1

    def _add(
        self, desc: FADescriptor, device: torch.device, with_lse: bool, key: CallKey | None = None
    ) -> Plan:
        self._counts["misses"] += 1
        plan = Plan(desc, device, self._counts)
        executor = executor_of(plan)
        if sibling := self.router.sibling(executor):
            executor.passes = {k: x for k, x in sibling.passes.copy().items() if not k.backward}
        executor.build(PassKind(False, lse=with_lse or desc.is_training))
        with self._lock:
            if twin := self.router.exact(desc, device):  # autograd's thread added it meanwhile
                return self._plans[twin]
            self._plans[executor] = plan
            forget(self.router.outdated_by(executor))
            self.router.add(executor, key)
        self.evict()
        return plan

    def evict(self) -> None:
        evicted = []
        with self._lock:
            while len(self._plans) > self.capacity:
                evicted.append(self._plans.popitem(last=False))
                self.router.remove(evicted[-1][0])
                self._counts["evictions"] += 1
        forget(itertools.chain(*evicted))
        for executor, _ in evicted:
            log.info("evicted [%s] from a full cache of %d", summary(executor.desc), self.capacity)

    def forget_launches(self) -> None:
        with self._lock:
            forget([*self._plans, *self._plans.values()])

    def snapshot(self) -> tuple[list[Executor], Counter[str]]:
        with self._lock:
            return list(self._plans), self._counts.copy()

    def clear(self) -> None:
        self.forget_launches()
        with self._lock:
            self._plans, self._counts, self.router = OrderedDict(), Counter(), Router()


def thread_cache() -> PlanCache:
    try:
        cache: PlanCache = _local.cache
    except AttributeError:
        cache = _local.cache = PlanCache()
        with _caches_lock:
            _caches.add(cache)
        # A stray reference to the cache, as from a traceback, must not keep its plans alive.
        _local.lifetime = _Lifetime()
        weakref.finalize(_local.lifetime, cache.clear)
    return cache


class _Lifetime:
    """Only its thread refers to one."""


def caches(all_threads: bool) -> list[PlanCache]:
    if not values.flag("all_threads", all_threads):
        return [thread_cache()]
    with _caches_lock:
        return list(_caches)


def cache_for(key: CallKey) -> PlanCache:
    """The calling thread's cache, or during a backward the one that ran this layer's forward.

    Autograd has a thread of its own, on which compiled and checkpointed layers ask for plans.
    """
    own = thread_cache()
    if not assumed(is_in_backward):
        return own
    key = actual(key)

    def claim(cache: PlanCache) -> tuple[bool, bool, bool]:
        return cache.router.find(key) is not None, cache.router.knows(key.layer), cache is own

    return unrecorded(max, caches(all_threads=True), key=claim)
