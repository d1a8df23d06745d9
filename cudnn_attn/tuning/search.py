"""The search for one pass's fastest kernel."""

import contextlib
import functools
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from cudnn_attn.descriptor import FADescriptor, resolve
from cudnn_attn.engines import dispatch as selection
from cudnn_attn.engines.base import Choice, Pass, Variant
from cudnn_attn.engines.cudnn import engine as cudnn
from cudnn_attn.engines.cudnn.knobs import offered_pins, turned_pins
from cudnn_attn.engines.rules import COMPOSITE, INTERVALS, RULES
from cudnn_attn.engines.tunings import Timing, Tuning
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.plans.inputs import Inputs
from cudnn_attn.plans.plan import BuiltPass, Plan
from cudnn_attn.plans.plan_checks import fit_plan
from cudnn_attn.runtime.target import Site
from cudnn_attn.tuning.samples import Sample
from cudnn_attn.tuning.timing import Times, race

_IN_REACH = 1.15  # of the best so far, for an engine to have its other plans and knobs tried
_CLEARLY = 1.01  # how much faster than the default a winner must be
_TOLERANCE = 0.02  # of a result's size, in norm; two bf16 kernels differ by about 0.003
_SPARE_BYTES = 2**28  # a winner's workspace may be twice the default's, and this much more


@dataclass
class _Entrant:
    ready: Pass
    plan: Plan
    times: Times | None = None
    failure: str | None = None


class Trial:
    """Each candidate must give the default's results, on plain and on very negative scores."""

    def __init__(
        self, descriptor: FADescriptor, variant: Variant, site: Site, samples: list[Sample]
    ) -> None:
        self.descriptor, self.variant, self.site = descriptor, variant, site
        self.desc, self.device = resolve(descriptor), samples[0].device
        self.entrants: dict[Choice, _Entrant] = {}
        self.calls = [(sample, self.inputs_of(sample)) for sample in samples]
        forward = Plan(descriptor, self.device, Counter())
        self.saved = [
            forward._forward(sample.q, sample.k, sample.v, inputs, True)
            for sample, inputs in (self.calls if variant.backward else ())
        ]
        self.wanted: list[list[Tensor]] = []  # the default's results on each sample
        plain = selection.choose(descriptor, variant, site, dry=True, only=cudnn.PLAIN)
        self.graphs = () if self.desc.has_scales else plain.graphs

    @property
    def default(self) -> _Entrant:
        return next(iter(self.entrants.values()))

    def inputs_of(self, sample: Sample) -> Inputs:
        given = tuple(sample.inputs.get(name) for name in Inputs._fields)
        return fit_plan(self.desc, self.device, (sample.q, sample.k, sample.v), given)

    def run(self) -> Tuning:
        for rule in RULES:
            if not self.entrants and rule.holds(self.desc, self.variant, self.site):
                self.enter(rule.choice)
        if not self.entrants:
            raise UnsupportedError(
                selection.choose(self.descriptor, self.variant, self.site, dry=True).refusals
            )
        (default,) = self.entrants
        offers = self.offers()
        # The frontend's kernels take seconds to compile, so each starts with only its first plan.
        firsts = {(each.pin and each.pin.engine, each.graph): each for each in reversed(offers)}
        for choice in (cudnn.PLAIN, COMPOSITE, INTERVALS, *reversed(firsts.values())):
            self.enter(choice)
        self.time(self.sound(), 3)
        near = {self.engine_of(choice, offers) for choice in self.in_reach()}
        for choice in offers:
            if choice.pin and (choice.pin.engine, choice.graph) in near:
                for each in (choice, *self.turned(choice)):
                    self.enter(each)
        self.time([choice for choice in self.sound() if not self.entrants[choice].times], 3)
        finalists = list(dict.fromkeys([default, *self.in_reach()]))
        self.time(finalists, 15)
        winner = min(finalists, key=lambda c: self.cost(c) / (_CLEARLY if c == default else 1))
        return Tuning(winner, tuple(self.timing(choice, winner) for choice in self.entrants))

    def offers(self) -> list[Choice]:
        """The workarounds are for the backend, so the frontend's kernels get only plain graphs."""
        return [
            Choice(cudnn.NAME, pin=pin, graph=i)
            for i, spec in enumerate(self.graphs)
            for pin in offered_pins(spec, self.site)
            if not (
                pin.frontend and (spec.has_lengths or spec.written or spec.bias or spec.dropout)
            )
        ]

    def turned(self, choice: Choice) -> list[Choice]:
        if choice.pin is None:
            return []
        pins = turned_pins(self.graphs[choice.graph], self.site, choice.pin)
        return [choice._replace(pin=pin) for pin in pins]

    def engine_of(self, choice: Choice, offers: list[Choice]) -> tuple[int, int] | None:
        """With no pin, it is the backend's first."""
        if choice.pin is None and choice.engine == cudnn.NAME:
            choice = next((each for each in offers if each.pin and not each.pin.frontend), choice)
        return choice.pin and (choice.pin.engine, choice.graph)

    def enter(self, choice: Choice) -> None:
        with contextlib.suppress(UnsupportedError):
            found = selection.choose(
                self.descriptor, self.variant, self.site, dry=True, only=choice
            )
            known = [(each.ready.kernel, each.ready.graphs) for each in self.entrants.values()]
            if found.engine != choice.engine or (found.kernel, found.graphs) in known:
                return
            entrant = _Entrant(found, Plan(self.descriptor, self.device, Counter()))
            try:
                self.try_out(choice, entrant)
            except Exception as error:  # a kernel that is experimental fails in its own ways
                if not self.entrants:
                    raise
                entrant.failure = f"failed: {' '.join(str(error).split())[:160]}"
            self.entrants[choice] = entrant

    def try_out(self, choice: Choice, entrant: _Entrant) -> None:
        ready = selection.build(self.descriptor, self.variant, self.device, choice)
        if ready.engine != choice.engine:
            raise UnsupportedError(ready.refusals)
        entrant.ready = ready
        for same in (False, True):
            entrant.plan._passes[self.variant._replace(same_lengths=same)] = BuiltPass(ready, 0.0)
        if not self.entrants:
            self.wanted = [self.results(entrant, i) for i in range(len(self.calls))]
        elif ready.workspace_bytes > 2 * self.default.ready.workspace_bytes + _SPARE_BYTES:
            entrant.failure = "its workspace is too large"
        else:
            faults = (self.fault(self.results(entrant, i), i) for i in (0, 0, 1))
            entrant.failure = next(filter(None, faults), None)

    def results(self, entrant: _Entrant, which: int, poisoned: bool = True) -> list[Tensor]:
        (sample, inputs), plan = self.calls[which], entrant.plan
        operands = sample.q, sample.k, sample.v

        def buffer(like: Tensor, dtype: torch.dtype) -> Tensor:
            x = like.new_empty(like.shape, dtype=dtype)
            return x.fill_(torch.nan) if poisoned else x

        if not self.variant.backward:
            out = buffer(sample.dout, self.desc.out_dtype)
            found = plan._forward(*operands, inputs, self.variant.lse, out)
            return [x for x in found if x is not None]
        tensors, (out, lse) = plan._tensors(*operands, inputs), self.saved[which]
        for name, x in zip(("dq", "dk", "dv"), operands, strict=True):
            tensors[name] = buffer(x, plan._gradient_dtype(x))
        assert lse is not None
        plan._backward(tensors, sample.dout, out, lse, None, self.variant.dbias)
        return [tensors[name] for name in ("dv", "dq", "dk", "dbias") if name in tensors]

    def fault(self, results: list[Tensor], which: int) -> str | None:
        for i, (got, wanted) in enumerate(zip(results, self.wanted[which], strict=True)):
            got, wanted = got.float(), wanted.float()
            if not torch.equal(got.isfinite(), wanted.isfinite()):
                return "wrong: it gave NaN or infinity"
            got, wanted = (x.nan_to_num(0, 0, 0) for x in (got, wanted))
            if self.desc.deterministic and not torch.equal(got, wanted):
                return "its bits are not the default's"
            # On the hard sample, all but the first result is what is left of terms that cancel.
            off = float((got - wanted).norm() / wanted.norm().clamp(min=1e-30))
            if off > _TOLERANCE and not (which and i):
                return f"wrong: off by {off:.1%}"
        return None

    def sound(self) -> list[Choice]:
        return [choice for choice, entrant in self.entrants.items() if entrant.failure is None]

    def time(self, choices: list[Choice], rounds: int) -> None:
        calls = {
            choice: functools.partial(self.results, self.entrants[choice], 0, poisoned=False)
            for choice in choices
        }
        for choice, times in race(calls, rounds).items():
            self.entrants[choice].times = times

    def cost(self, choice: Choice) -> float:
        times = self.entrants[choice].times
        return times.cost if times else torch.inf

    def in_reach(self) -> list[Choice]:
        best = min(map(self.cost, self.entrants))
        return [choice for choice in self.entrants if self.cost(choice) <= _IN_REACH * best]

    def timing(self, choice: Choice, winner: Choice) -> Timing:
        entrant = self.entrants[choice]
        composite = any(spec.composite for spec in entrant.ready.graphs)
        return Timing(
            engine=entrant.ready.engine,
            kernel=entrant.ready.kernel + ", composite" * composite,
            microseconds=entrant.times and round(entrant.times.gpu, 1),
            host_microseconds=entrant.times and round(entrant.times.host, 1),
            workspace_bytes=entrant.ready.workspace_bytes,
            failure=entrant.failure,
            chosen=choice == winner,
        )
