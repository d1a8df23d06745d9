"""Which of a manager's plans serves a call, and which one to build when none does."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import torch

from cudnn_attn.descriptor import FADescriptor, buckets
from cudnn_attn.engines import tunings
from cudnn_attn.engines.dispatch import stays_on_cudnn
from cudnn_attn.plans.call_key import Form, Request
from cudnn_attn.plans.plan import Plan
from cudnn_attn.runtime.target import Site

EXACT_SHAPES = 3  # how many shapes of one layer get plans of their own
_REMEMBERED = 1024

_Key = tuple[FADescriptor, torch.device]


@dataclass
class _History:
    """What one form has been asked for."""

    # By whether it was training: the exact shapes so far, and the most tokens on each side.
    shapes: dict[bool, set[Hashable]] = field(default_factory=lambda: {False: set(), True: set()})
    tokens_q: int = 0
    tokens_kv: int = 0


class Router:
    """Indexes a manager's plans. Changes happen under the manager's lock; look-ups need none."""

    def __init__(self) -> None:
        self.recalled: dict[Hashable, Plan] = {}  # by the fingerprint of a whole call
        self._plans: dict[_Key, Plan] = {}
        self._sizes: Counter[buckets.Sizes] = Counter()  # spares most calls a descriptor
        self.exact_key_counts: set[int] = set()
        self._flexible: dict[_Key, list[Plan]] = {}  # by bucket, the least room first
        self._history: dict[Form, _History] = {}

    def exact(self, desc: FADescriptor, device: torch.device) -> Plan | None:
        return self._plans.get((desc, device))

    def find(self, request: Request) -> Plan | None:
        sizes, device = request.sizes, request.form.device
        if sizes in self._sizes and (plan := self.exact(request.exact(), device)):
            return plan
        if self._flexible and not request.must_be_exact and not _is_tuned(request):
            for plan in self._flexible.get((request.general(), device), ()):
                room = plan._desc.tokens_q, plan._desc.tokens_kv
                fits = sizes.tokens_q <= room[0] and sizes.tokens_kv <= room[1]
                if fits or not request.training:
                    return plan
        return None

    def choose(self, request: Request) -> FADescriptor:
        """What to build for a request that `find` has nothing for."""
        if request.must_be_exact or _is_tuned(request):
            return request.exact()
        past = self._history.get(request.form) or _History()
        seen, general = past.shapes[request.training], request.general()
        outgrown = (general, request.form.device) in self._flexible
        # A paged graph is ragged anyway, so an exact one would be no faster.
        early = len(seen) < EXACT_SHAPES and not outgrown and not request.form.page_size
        if request in seen or early:
            return request.exact()
        # Some GPUs take less in a ragged graph than in a dense one, and a build beats a fallback.
        if not outgrown and not stays_on_cudnn(
            buckets.with_room(general, 1, 1), request.form.device
        ):
            return request.exact()
        # Room only grows, so that a run of batches takes few plans whatever their order.
        tokens_q = max(request.sizes.tokens_q, past.tokens_q)
        return buckets.with_room(general, tokens_q, max(request.sizes.tokens_kv, past.tokens_kv))

    def sibling(self, plan: Plan) -> Plan | None:
        """A plan that differs only in its room for tokens, and so has the same forward."""
        siblings = self._flexible.get(_bucket(plan), ()) if plan.descriptor.flexible else ()
        # With no room, a forward only writes zeros.
        return next((p for p in siblings if p._desc.tokens_q and p._desc.tokens_kv), None)

    def knows(self, form: Form) -> bool:
        return form in self._history

    def remember(self, fingerprint: Hashable, plan: Plan) -> None:
        if len(self.recalled) >= _REMEMBERED:
            self.recalled.clear()
        self.recalled[fingerprint] = plan

    def add(self, plan: Plan, why: Request | None) -> None:
        self.recalled.clear()
        self._plans[plan.descriptor, plan.device] = plan
        if plan.descriptor.flexible:
            siblings = [*self._flexible.get(_bucket(plan), ()), plan]
            siblings.sort(key=lambda each: each._desc.tokens_q + each._desc.tokens_kv)
            self._flexible[_bucket(plan)] = siblings
        else:
            self._sizes[buckets.Sizes.of(plan._desc)] += 1
            self.exact_key_counts.add(plan._desc.s_kv)
        if why is not None:
            self._note(why, plan)

    def remove(self, plan: Plan) -> None:
        self.recalled.clear()
        del self._plans[plan.descriptor, plan.device]
        if plan.descriptor.flexible:
            siblings = [each for each in self._flexible.pop(_bucket(plan)) if each is not plan]
            if siblings:
                self._flexible[_bucket(plan)] = siblings
        else:
            self._sizes -= Counter([buckets.Sizes.of(plan._desc)])
            self.exact_key_counts = {sizes.s_kv for sizes in self._sizes}

    def _note(self, request: Request, plan: Plan) -> None:
        if request.form not in self._history and len(self._history) >= _REMEMBERED:
            del self._history[next(iter(self._history))]
        past = self._history.setdefault(request.form, _History())
        seen = past.shapes[request.training]
        if not request.must_be_exact and not plan.descriptor.flexible and len(seen) < EXACT_SHAPES:
            seen.add(request)
        if request.training:
            past.tokens_q = max(past.tokens_q, request.sizes.tokens_q)
            past.tokens_kv = max(past.tokens_kv, request.sizes.tokens_kv)


def _is_tuned(request: Request) -> bool:
    """Such a shape is worth its own plan, however many came before it."""
    device = request.form.device
    if device.type != "cuda" or request.sizes not in tunings.sizes_on(device.index):
        return False
    return tunings.find(request.exact(), False, Site.of_gpu(device.index)) is not None


def _bucket(plan: Plan) -> _Key:
    return replace(plan.descriptor, tokens_q=None, tokens_kv=None), plan.device
