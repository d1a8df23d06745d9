"""Which of a cache's plans serves a call, and which one to build when none does."""

import operator
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from cudnn_attn.descriptor import FADescriptor, buckets
from cudnn_attn.engines import tunings
from cudnn_attn.engines.dispatch import falls_back
from cudnn_attn.plans.call_key import CallKey, LayerKey
from cudnn_attn.plans.executor import Executor
from cudnn_attn.runtime.launches import derived
from cudnn_attn.runtime.target import Target

EXACT_SHAPES = 3  # how many shapes of one layer get plans of their own
_REMEMBERED = 1024

_Key = tuple[FADescriptor, torch.device]


@dataclass
class _History:
    """What one layer has been asked for."""

    # By whether it was training: the exact shapes so far, and the most tokens on each side.
    shapes: dict[bool, set[Hashable]] = field(default_factory=lambda: {False: set(), True: set()})
    tokens_q: int = 0
    tokens_kv: int = 0


class Router:
    """Indexes a cache's plans. Changes happen under the cache's lock; look-ups need none."""

    def __init__(self) -> None:
        self._plans: dict[_Key, Executor] = {}
        self._sizes: Counter[buckets.Sizes] = Counter()  # of the exact plans
        # By bucket, the smallest token capacity first.
        self._flexible: dict[_Key, list[Executor]] = {}
        self._history: dict[LayerKey, _History] = {}

    def exact(self, desc: FADescriptor, device: torch.device) -> Executor | None:
        return self._plans.get((desc, device))

    def find(self, key: CallKey) -> Executor | None:
        """It can be recorded. The launch then holds until `outdated_by` names its plan."""
        sizes, device = key.sizes, key.layer.device
        is_known = derived(operator.contains, self._sizes, sizes)
        if is_known and (plan := self.exact(key.exact(), device)):
            return plan
        if self._flexible and not key.must_be_exact and not _is_tuned(key):
            for plan in self._flexible.get((key.flexible(), device), ()):
                capacity = plan.desc.tokens_q, plan.desc.tokens_kv
                if not key.training or (
                    sizes.tokens_q <= capacity[0] and sizes.tokens_kv <= capacity[1]
                ):
                    return plan
        return None

    def choose(self, key: CallKey) -> FADescriptor:
        """What to build for a call that `find` has nothing for."""
        if key.must_be_exact or _is_tuned(key):
            return key.exact()
        past = self._history.get(key.layer) or _History()
        seen, flexible = past.shapes[key.training], key.flexible()
        outgrown = (flexible, key.layer.device) in self._flexible
        # A paged graph is ragged anyway, so an exact one would be no faster.
        early = len(seen) < EXACT_SHAPES and not outgrown and not key.layer.page_size
        if key in seen or early:
            return key.exact()
        # Some GPUs take less in a ragged graph than in a dense one, and a build beats a fallback.
        target, smallest = Target.of(key.layer.device), buckets.with_token_capacity(flexible, 1, 1)
        if not outgrown and target.sm and falls_back(smallest, target):
            return key.exact()
        # The capacity covers every batch so far, so their order does not multiply the plans.
        tokens_q = max(key.sizes.tokens_q, past.tokens_q)
        return buckets.with_token_capacity(
            flexible, tokens_q, max(key.sizes.tokens_kv, past.tokens_kv)
        )

    def sibling(self, plan: Executor) -> Executor | None:
        """A plan that differs only in its token capacity, and so has the same forward."""
        siblings = self._flexible.get(_bucket(plan), ()) if plan.descriptor.flexible else ()
        # With a capacity of 0, a forward only writes zeros.
        return next((p for p in siblings if p.desc.tokens_q and p.desc.tokens_kv), None)

    def knows(self, layer: LayerKey) -> bool:
        return layer in self._history

    def outdated_by(self, plan: Executor) -> list[Executor]:
        """The plans that may lose calls to this new one."""
        if plan.descriptor.flexible:
            return self._flexible.get(_bucket(plan), [])
        return [each for siblings in self._flexible.values() for each in siblings]

    def add(self, plan: Executor, key: CallKey | None) -> None:
        self._plans[plan.descriptor, plan.device] = plan
        if plan.descriptor.flexible:
            siblings = [*self._flexible.get(_bucket(plan), ()), plan]
            siblings.sort(key=lambda each: each.desc.tokens_q + each.desc.tokens_kv)
            self._flexible[_bucket(plan)] = siblings
        else:
            self._sizes[buckets.Sizes.of(plan.desc)] += 1
        if key is not None:
            self._note(key, plan)

    def remove(self, plan: Executor) -> None:
        del self._plans[plan.descriptor, plan.device]
        if plan.descriptor.flexible:
            siblings = [each for each in self._flexible.pop(_bucket(plan)) if each is not plan]
            if siblings:
                self._flexible[_bucket(plan)] = siblings
        else:
            self._sizes -= Counter([buckets.Sizes.of(plan.desc)])

    def _note(self, key: CallKey, plan: Executor) -> None:
        if key.layer not in self._history and len(self._history) >= _REMEMBERED:
            del self._history[next(iter(self._history))]
        past = self._history.setdefault(key.layer, _History())
        seen = past.shapes[key.training]
        if not key.must_be_exact and not plan.descriptor.flexible and len(seen) < EXACT_SHAPES:
            seen.add(key)
        if key.training:
            past.tokens_q = max(past.tokens_q, key.sizes.tokens_q)
            past.tokens_kv = max(past.tokens_kv, key.sizes.tokens_kv)


def _is_tuned(key: CallKey) -> bool:
    """Such a shape is worth its own plan, however many came before it."""
    target = Target.of(key.layer.device)
    return has_tuned_sizes(key) and tunings.find(key.exact(), False, target) is not None


def has_tuned_sizes(key: CallKey) -> bool:
    target = Target.of(key.layer.device)
    tuned = None if target.index is None else tunings.sizes_on(target)
    return bool(tuned) and derived(operator.contains, tuned, key.sizes)


def _bucket(plan: Executor) -> _Key:
    return buckets.without_token_capacity(plan.descriptor), plan.device
