"""Building plans ahead of time, and carrying the list of them from one program to another."""

import os
import warnings
from collections.abc import Iterable

from cudnn_attn.checks.values import Device
from cudnn_attn.descriptor import FADescriptor, read_descriptors, resolve, write_descriptors
from cudnn_attn.engines.spec import PassKind
from cudnn_attn.errors import invalid
from cudnn_attn.plans.cache import PlanCache
from cudnn_attn.plans.inspection import cached_plans
from cudnn_attn.plans.manager import plan_manager
from cudnn_attn.plans.plan import Plan, executor_of


def warm(descs: FADescriptor | Iterable[FADescriptor], *, device: Device = None) -> list[Plan]:
    """Builds each descriptor's forward, and its backward if it is for training.

    The plans go to the calling thread's cache, where `attention` finds them, and to the disk store.
    """
    if not isinstance(descs, Iterable) or isinstance(descs, str):
        descs = [descs]
    descs = list(descs)
    for i, desc in enumerate(descs):
        if not isinstance(desc, FADescriptor):
            raise invalid(f"descs[{i}]", type(desc).__name__, "an FADescriptor")
    if (count := len(set(descs))) > PlanCache.capacity:
        message = (
            f"warm was given {count} descriptors, but a cache holds {PlanCache.capacity} plans, so"
            " the first ones are evicted again; call set_cache_capacity first"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    plans = []
    for desc in descs:
        plans.append(plan_manager().get(desc, device))
        if desc.is_training:
            executor_of(plans[-1]).build(PassKind.usual(resolve(desc), backward=True))
    return plans


def save_descriptors(path: str | os.PathLike[str]) -> None:
    """Writes the descriptors of every thread's cached plans to a file."""
    descs = dict.fromkeys(record.descriptor for record in cached_plans(all_threads=True))
    write_descriptors(path, descs)


def load_descriptors(path: str | os.PathLike[str]) -> list[FADescriptor]:
    """Reads a file written by `save_descriptors` or by `FADescriptor.to_file`."""
    return read_descriptors(path)
