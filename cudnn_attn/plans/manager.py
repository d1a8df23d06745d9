"""`PlanManager`: a thread's plans and cuDNN handles, as users reach them."""

import threading
from typing import TYPE_CHECKING

import torch

from cudnn_attn.checks import values
from cudnn_attn.checks.values import Device
from cudnn_attn.descriptor import FADescriptor, resolve
from cudnn_attn.engines.cudnn import handles
from cudnn_attn.errors import invalid
from cudnn_attn.plans.cache import PlanCache, caches, thread_cache
from cudnn_attn.plans.plan import Plan
from cudnn_attn.runtime.launches import forget_all
from cudnn_attn.runtime.torch_private import current_stream

if TYPE_CHECKING:
    import cudnn

_local = threading.local()


class PlanManager:
    """A thread's cuDNN handles and its most recently used plans. Get it from `plan_manager()`."""

    def __init__(self) -> None:
        self._cache, self._handles = thread_cache(), handles.of_this_thread()

    def get(self, desc: FADescriptor, device: Device = None) -> Plan:
        """The plan for a descriptor, with its forward built.

        `device` defaults to the current GPU, or to the CPU when there is none.
        """
        resolve(desc)
        return self._cache.get(desc, as_device(device))

    def handle(self, device: Device = None) -> "cudnn.Handle":
        """This manager's cuDNN handle for a GPU, set to the current stream."""
        where = as_device(device)
        if where.type != "cuda":
            raise invalid("device", where, "a CUDA device")
        torch.cuda.init()
        return self._handles.on_stream(where.index, current_stream(where.index))


def plan_manager() -> PlanManager:
    """The calling thread's manager. It ends with the thread."""
    try:
        manager: PlanManager = _local.manager
    except AttributeError:
        manager = _local.manager = PlanManager()
    return manager


def clear_cache(all_threads: bool = False) -> None:
    """Drops the cached plans and zeroes the counters. A plan that you hold keeps working."""
    for cache in caches(all_threads):
        cache.clear()
    forget_all()


def set_cache_capacity(n: int) -> None:
    """Sets how many plans every thread keeps, and evicts the least recently used beyond that."""
    PlanCache.capacity = values.integer("n", n, 0)
    for cache in caches(all_threads=True):
        cache.evict()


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
