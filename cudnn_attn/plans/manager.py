"""The plan managers: one for each thread, each with a bounded cache of plans."""

import threading
import weakref
from collections import Counter, OrderedDict

import cudnn
import torch

from .. import values
from ..descriptor import FADescriptor, resolve
from ..engines.base import Variant
from ..errors import invalid
from ..graph import handles
from .plan import Plan

Device = torch.device | str | int | None

_capacity = 256
_local = threading.local()
_managers: "weakref.WeakSet[PlanManager]" = weakref.WeakSet()
_managers_lock = threading.Lock()


class PlanManager:
    """A thread's cuDNN handles and its most recently used plans. Get it from `plan_manager()`."""

    def __init__(self) -> None:
        self._thread = threading.current_thread().name
        self._handles = handles.of_this_thread()
        self._plans: OrderedDict[tuple[FADescriptor, torch.device], Plan] = OrderedDict()
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()  # other threads inspect and clear; never held over a build

    def get(self, desc: FADescriptor, device: Device = None) -> Plan:
        """The plan for a descriptor, with its forward built.

        `device` defaults to the current GPU, or to the CPU when there is none.
        """
        resolve(desc)
        return self._get(desc, as_device(device))

    def handle(self, device: Device = None) -> cudnn.Handle:
        """This manager's cuDNN handle for a GPU."""
        where = as_device(device)
        if where.type != "cuda":
            raise invalid("device", where, "a CUDA device")
        return self._handles.get(where.index)

    def _get(self, desc: FADescriptor, device: torch.device, lse: bool = False) -> Plan:
        key = desc, device
        with self._lock:
            plan = self._plans.get(key)
            if plan is not None:
                self._plans.move_to_end(key)
                self._counts["hits"] += 1
                plan._hits += 1
                return plan
            self._counts["misses"] += 1
        plan = Plan(desc, device, self._counts)
        plan._pass(Variant(False, lse=lse or desc.is_training))
        with self._lock:
            self._plans[key] = plan
        self._evict()
        return plan

    def _evict(self) -> None:
        with self._lock:
            while len(self._plans) > _capacity:
                self._plans.popitem(last=False)
                self._counts["evictions"] += 1

    def _snapshot(self) -> tuple[list[Plan], Counter[str]]:
        with self._lock:
            return list(self._plans.values()), self._counts.copy()

    def _clear(self) -> None:
        with self._lock:
            self._plans.clear()
            self._counts = Counter()


def plan_manager() -> PlanManager:
    """The calling thread's manager. It ends with the thread."""
    try:
        manager: PlanManager = _local.manager
    except AttributeError:
        manager = _local.manager = PlanManager()
        with _managers_lock:
            _managers.add(manager)
    return manager


def managers(all_threads: bool) -> list[PlanManager]:
    if not values.flag("all_threads", all_threads):
        return [plan_manager()]
    with _managers_lock:
        return list(_managers)


def capacity() -> int:
    return _capacity


def clear_cache(all_threads: bool = False) -> None:
    """Drops the cached plans and zeroes the counters. A plan that you hold keeps working."""
    for manager in managers(all_threads):
        manager._clear()


def set_cache_capacity(n: int) -> None:
    """Sets how many plans every thread keeps, and evicts the least recently used beyond that."""
    global _capacity
    _capacity = values.integer("n", n, 0)
    for manager in managers(all_threads=True):
        manager._evict()


def as_device(device: Device) -> torch.device:
    """The device that a tensor placed there would report."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        where = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise invalid("device", repr(device), "a device such as 'cuda:0' or 'cpu'") from None
    if where.type != "cuda":
        return torch.device("cpu") if where.type == "cpu" else where
    count = torch.cuda.device_count()
    if (where.index or 0) >= count:
        raise invalid("device", where, f"the CPU or one of this machine's {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if where.index is None else where
