"""The plan managers: one for each thread, each with a bounded cache of plans."""

import threading
import weakref
from collections import Counter, OrderedDict

import cudnn
import torch

from cudnn_attn.checks import values
from cudnn_attn.checks.values import Device
from cudnn_attn.descriptor import FADescriptor, resolve
from cudnn_attn.descriptor.summary import summary
from cudnn_attn.engines.base import Variant
from cudnn_attn.engines.cudnn import handles
from cudnn_attn.errors import invalid
from cudnn_attn.plans.call_key import Request
from cudnn_attn.plans.plan import Plan, log
from cudnn_attn.plans.routing import Router

_capacity = 256
_local = threading.local()
_managers: "weakref.WeakSet[PlanManager]" = weakref.WeakSet()
_managers_lock = threading.Lock()


class PlanManager:
    """A thread's cuDNN handles and its most recently used plans. Get it from `plan_manager()`."""

    def __init__(self) -> None:
        self._thread = threading.current_thread().name
        self._handles = handles.of_this_thread()
        self._plans: OrderedDict[Plan, None] = OrderedDict()  # the least recently used first
        self._counts: Counter[str] = Counter()
        self._router = Router()
        self._lock = threading.Lock()  # other threads inspect and clear; never held over a build

    def get(self, desc: FADescriptor, device: Device = None) -> Plan:
        """The plan for a descriptor, with its forward built.

        `device` defaults to the current GPU, or to the CPU when there is none.
        """
        resolve(desc)
        where = as_device(device)
        return self._hit(self._router.exact(desc, where)) or self._add(desc, where, False)

    def handle(self, device: Device = None) -> cudnn.Handle:
        """This manager's cuDNN handle for a GPU, set to the current stream."""
        where = as_device(device)
        if where.type != "cuda":
            raise invalid("device", where, "a CUDA device")
        handle = self._handles.get(where.index)
        cudnn.set_stream(handle, torch.cuda.current_stream(where).cuda_stream)
        return handle

    def _serve(self, request: Request, with_lse: bool) -> Plan:
        """The plan for a call: an exact one, or a flexible one once shapes keep changing."""
        device = request.form.device
        return self._hit(self._router.find(request)) or self._add(
            self._router.choose(request), device, with_lse, request
        )

    def _hit(self, plan: Plan | None) -> Plan | None:
        with self._lock:
            if plan is None or plan not in self._plans:
                return None
            self._plans.move_to_end(plan)
            self._counts["hits"] += 1
            plan._hits += 1
        return plan

    def _add(
        self, desc: FADescriptor, device: torch.device, with_lse: bool, why: Request | None = None
    ) -> Plan:
        self._counts["misses"] += 1
        plan = Plan(desc, device, self._counts)
        if sibling := self._router.sibling(plan):
            plan._passes = {v: built for v, built in sibling._passes.copy().items() if not v[0]}
        plan._build(Variant(False, lse=with_lse or desc.is_training))
        with self._lock:
            if twin := self._router.exact(desc, device):  # autograd's thread added it meanwhile
                return twin
            self._plans[plan] = None
            self._router.add(plan, why)
        self._evict()
        return plan

    def _evict(self) -> None:
        evicted = []
        with self._lock:
            while len(self._plans) > _capacity:
                evicted.append(self._plans.popitem(last=False)[0])
                self._router.remove(evicted[-1])
                self._counts["evictions"] += 1
        for plan in evicted:
            log.info("evicted [%s] from a full cache of %d", summary(plan._desc), _capacity)

    def _snapshot(self) -> tuple[list[Plan], Counter[str]]:
        with self._lock:
            return list(self._plans), self._counts.copy()

    def _clear(self) -> None:
        with self._lock:
            self._plans, self._counts, self._router = OrderedDict(), Counter(), Router()


def plan_manager() -> PlanManager:
    """The calling thread's manager. It ends with the thread."""
    try:
        manager: PlanManager = _local.manager
    except AttributeError:
        manager = _local.manager = PlanManager()
        with _managers_lock:
            _managers.add(manager)
        # A stray reference to the manager, as from a traceback, must not keep its plans alive.
        _local.lifetime = _Lifetime()
        weakref.finalize(_local.lifetime, manager._clear)
    return manager


class _Lifetime:
    """Only its thread refers to one."""


def managers(all_threads: bool) -> list[PlanManager]:
    if not values.flag("all_threads", all_threads):
        return [plan_manager()]
    with _managers_lock:
        return list(_managers)


def manager_for(request: Request) -> PlanManager:
    """The calling thread's manager, or during a backward the one that ran this layer's forward.

    Autograd has a thread of its own, on which compiled and checkpointed layers ask for plans.
    """
    own = plan_manager()
    if torch._C._current_graph_task_id() == -1:
        return own

    def claim(manager: PlanManager) -> tuple[bool, bool, bool]:
        router = manager._router
        return router.find(request) is not None, router.knows(request.form), manager is own

    return max(managers(all_threads=True), key=claim)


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
