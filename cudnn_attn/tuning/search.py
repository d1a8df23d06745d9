"""The search for one pass's fastest kernel."""

import contextlib
import functools
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from cudnn_attn.descriptor import resolve
from cudnn_attn.engines import dispatch
from cudnn_attn.engines.args import GRADIENTS, Tensors
from cudnn_attn.engines.base import Choice, Pass
from cudnn_attn.engines.registry import ENGINES, FALLBACKS
from cudnn_attn.engines.spec import Spec
from cudnn_attn.engines.tunings import Timing, Tuning
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.plans.executor import Executor
from cudnn_attn.plans.inputs import Inputs
from cudnn_attn.plans.plan_checks import fit_plan
from cudnn_attn.runtime.target import Target
from cudnn_attn.tuning.samples import Sample
from cudnn_attn.tuning.timing import Times, race

_IN_REACH = 1.15  # of the best so far, for a family to have its other configs tried
_CLEARLY = 1.01  # how much faster than the default a winner must be
_TOLERANCE = 0.02  # of a result's size, in norm; two bf16 kernels differ by about 0.003
_SPARE_BYTES = 2**28  # a winner's workspace may be twice the default's, and this much more


@dataclass
class _Entrant:
    ready: Pass
    plan: Executor
    times: Times | None = None
    failure: str | None = None


class Search:
    """Each candidate must give the default's results, on plain and on very negative scores."""

    def __init__(self, spec: Spec, target: Target, samples: list[Sample]) -> None:
        self.spec, self.target = spec, target
        self.desc, self.device = resolve(spec.descriptor), samples[0].device
        self.entrants: dict[Choice, _Entrant] = {}
        self.calls = [(sample, self.inputs_of(sample)) for sample in samples]
        forward = self.new_plan()
        self.saved = [
            forward.forward(sample.q, sample.k, sample.v, inputs, True)
            for sample, inputs in (self.calls if spec.backward else ())
        ]
        self.wanted: list[list[Tensor]] = []  # the default's results on each sample

    @property
    def default(self) -> _Entrant:
        return next(iter(self.entrants.values()))

    def new_plan(self) -> Executor:
        return Executor(self.spec.descriptor, self.device, Counter())

    def inputs_of(self, sample: Sample) -> Inputs:
        operands = {"q": sample.q, "k": sample.k, "v": sample.v}
        return fit_plan(self.desc, self.device, operands | sample.inputs)

    def run(self) -> Tuning:
        among = dispatch.defaults(self.spec, self.target)
        first = dispatch.choose(self.spec, self.target, dry=True, among=among)
        if first.engine in FALLBACKS and not self.desc.engine:
            raise UnsupportedError(first.refusals)
        self.enter(default := Choice(first.engine))
        # Some kernels take seconds to compile, so each family starts with only its first config.
        families = [(self.enter(choices[0]), choices[1:]) for choices in self.families(default)]
        self.time(self.sound(), 3)
        near = self.in_reach()
        for choice in (each for leader, rest in families if leader in near for each in rest):
            self.enter(choice)
        self.time([choice for choice in self.sound() if not self.entrants[choice].times], 3)
        finalists = list(dict.fromkeys([default, *self.in_reach()]))
        self.time(finalists, 15)
        winner = min(finalists, key=lambda c: self.cost(c) / (_CLEARLY if c == default else 1))
        return Tuning(winner, tuple(self.timing(choice, winner) for choice in self.entrants))

    def families(self, default: Choice) -> list[list[Choice]]:
        """Every config of the engines that take the pass. Dropout ties it to the default's."""
        found: dict[tuple[str, str], list[Choice]] = {}
        for name, engine in ENGINES.items():
            if name == default.engine or not (name in FALLBACKS or self.spec.dropout):
                with contextlib.suppress(UnsupportedError):
                    dispatch.check(engine, self.spec, self.target)
                    for config in engine.configs(self.spec, self.target):
                        found.setdefault((name, config.family), []).append(Choice(name, config))
        return list(found.values())

    def enter(self, choice: Choice) -> Choice | None:
        """Returns the entrant that stands for it: an earlier one, if that launches the same."""
        try:
            found = dispatch.choose(self.spec, self.target, dry=True, among={choice: ""})
        except UnsupportedError:
            return None
        for other, entrant in self.entrants.items():
            if (entrant.ready.kernel, entrant.ready.launched) == (found.kernel, found.launched):
                return other
        entrant = _Entrant(found, self.new_plan())
        try:
            self.try_out(choice, entrant)
        except Exception as error:  # a kernel that is experimental fails in its own ways
            if not self.entrants:
                raise
            entrant.failure = f"failed: {' '.join(str(error).split())[:160]}"
        self.entrants[choice] = entrant
        return choice

    def try_out(self, choice: Choice, entrant: _Entrant) -> None:
        entrant.ready = ready = dispatch.build(self.spec, self.target, {choice: ""})
        for same in (False, True):
            entrant.plan.passes[self.spec.kind._replace(same_lengths=same)] = ready
        if not self.entrants:
            self.wanted = [self.results(entrant, i) for i in range(len(self.calls))]
        elif ready.workspace_bytes > 2 * self.default.ready.workspace_bytes + _SPARE_BYTES:
            entrant.failure = "its workspace is too large"
        else:
            faults = (self.fault(self.results(entrant, i), i) for i in (0, 0, 1))
            entrant.failure = next(filter(None, faults), None)

    def results(self, entrant: _Entrant, which: int, poisoned: bool = True) -> list[Tensor]:
        (sample, inputs), plan, spec = self.calls[which], entrant.plan, self.spec
        operands = sample.q, sample.k, sample.v

        def buffer(like: Tensor, dtype: torch.dtype) -> Tensor:
            x = like.new_empty(like.shape, dtype=dtype)
            return x.fill_(torch.nan) if poisoned else x

        if not spec.backward:
            out = buffer(sample.dout, self.desc.out_dtype)
            return [x for x in plan.forward(*operands, inputs, spec.lse, out) if x is not None]
        each = zip(GRADIENTS, operands, strict=True)
        buffers: Tensors = {name: buffer(x, plan.gradient_dtype(x)) for name, x in each}
        out, lse = self.saved[which]
        assert lse is not None
        found = plan.backward(*operands, inputs, out, lse, sample.dout, None, spec.dbias, buffers)
        return [found[name] for name in found.present(("dv", "dq", "dk", "dbias"))]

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
        return Timing(
            engine=entrant.ready.engine,
            kernel=", ".join(filter(None, (entrant.ready.kernel, choice.config.family))),
            microseconds=entrant.times and round(entrant.times.gpu, 1),
            host_microseconds=entrant.times and round(entrant.times.host, 1),
            workspace_bytes=entrant.ready.workspace_bytes,
            failure=entrant.failure,
            chosen=choice == winner,
        )
