"""Chooses the engine for one pass, and builds it."""

import contextlib
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from cudnn_attn.descriptor import FADescriptor, resolve
from cudnn_attn.engines import tunings
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import DEFAULT, Choice, Engine, Pass, Runner
from cudnn_attn.engines.binding import binder
from cudnn_attn.engines.native.engine import TESTED_ON
from cudnn_attn.engines.registry import CUDNN, ENGINES, FALLBACKS, REFERENCE, SM80
from cudnn_attn.engines.rewrites import sm_margin
from cudnn_attn.engines.rules import RULES
from cudnn_attn.engines.self_check import cases, verdicts
from cudnn_attn.engines.spec import PassKind, Spec
from cudnn_attn.errors import FallbackWarning, UnsupportedError, invalid
from cudnn_attn.runtime import settings
from cudnn_attn.runtime.target import Target
from cudnn_attn.runtime.torch_private import constant_when_compiled

if TYPE_CHECKING:
    import cudnn

Candidates = dict[Choice, str]  # in order, each with the reason for its place

_warned: set[str] = set()


def defaults(spec: Spec, target: Target) -> Candidates:
    """The engine that is asked for by name, or else those of the rules that hold."""
    if spec.descriptor.engine:
        return {Choice(spec.descriptor.engine): "it was asked for"}
    found = Candidates()
    for rule in RULES:
        if rule.holds(spec, target):
            found.setdefault(Choice(rule.engine.name), rule.reason)
    return found


def candidates(spec: Spec, target: Target) -> Candidates:
    tuned = tunings.find(spec.descriptor, spec.backward, target)
    first, usual = {tuned.choice: "tune chose it"} if tuned else {}, defaults(spec, target)
    # It may have been tuned among fewer engines, and an untuned pass must draw the same mask,
    # or quantise in the same way.
    if (
        tuned
        and (spec.dropout or spec.fp8)
        and choose(spec, target, dry=True, among=usual).engine != tuned.choice.engine
    ):
        return usual
    return first | usual | first


def choose(spec: Spec, target: Target, *, dry: bool, among: Candidates | None = None) -> Pass:
    """The pass of the first candidate that takes it, with the refusals of those ahead."""
    refusals: dict[str, str] = {}
    for (name, config), reason in (candidates(spec, target) if among is None else among).items():
        engine, committed = ENGINES[name], False
        try:
            check(engine, spec, target)
            for other in _tied_passes(spec):
                check(engine, other, target)
                engine.build(other, target, DEFAULT, dry=True)
            committed = spec.dropout > 0 and config == DEFAULT
            chosen = engine.build(spec, target, config, dry=dry)
            verdicts.require(engine, chosen, target)
        except UnsupportedError as error:
            refusals |= error.reasons
            if committed:  # no other engine draws the dropout mask that it draws in the other pass
                break
        else:
            refusals.pop(name, None)
            return dataclasses.replace(chosen, config=config, reason=reason, refusals=refusals)
    raise UnsupportedError(refusals)


def check(engine: Engine, spec: Spec, target: Target) -> None:
    """Raises unless the engine is permitted, has every feature of the pass, and does not object."""
    if engine.name not in ([named] if (named := spec.descriptor.engine) else settings.engines()):
        reasons = ["engine= or CUDNN_ATTN_ENGINES leaves it out"]
    elif lacks := [feature for feature in spec.features if feature not in engine.features]:
        reasons = ["takes no " + " and no ".join(lacks)]
    else:
        reasons = engine.refusals(spec, target)
    if reasons:
        raise UnsupportedError({engine.name: "; ".join(reasons)})


def _tied_passes(spec: Spec) -> list[Spec]:
    """The passes that must run on the same engine as this one.

    cuDNN draws a dropout mask of its own. That ties an inference forward to a backward too, since
    a checkpointed layer runs first as inference and then as training, when its bias may need a
    gradient. And `sm90` quantises wide inputs in a way of its own.
    """
    desc = resolve(spec.descriptor)
    tied = spec.dropout or ((desc.engine or spec.fp8) and desc.is_training)
    kinds = [PassKind.usual(desc, backward) for backward in (False, True)] if tied else []
    passes = [Spec.of(spec.descriptor, kind) for kind in kinds]
    if spec.dropout and spec.bias and not (desc.engine or desc.bias_never_learns):
        learning = dataclasses.replace(spec.descriptor, is_training=True, bias_requires_grad=None)
        passes += [Spec.of(learning, PassKind(True, dbias=True))]
    return passes


def build(spec: Spec, target: Target, among: Candidates | None = None) -> Pass:
    """A pass ready to run, with what any engine gets around it on a GPU."""
    began, descriptor = time.perf_counter(), spec.descriptor
    chosen = choose(spec, target, dry=False, among=among)
    run = chosen.run
    if target.index is not None:
        if descriptor.sm_margin and not chosen.keeps_margin:
            run = sm_margin.confined(run, target.index, descriptor.sm_margin)
        if chosen.can_capture:
            run = _with_stand_in(run, chosen.can_capture, spec, target, chosen.engine)
        if chosen.engine in FALLBACKS:
            run = _unless_strict(run, chosen)
        if chosen.engine == REFERENCE.name and not descriptor.engine:
            _warn(spec, chosen)
    chosen = dataclasses.replace(chosen, run=run, build_seconds=time.perf_counter() - began)
    return dataclasses.replace(chosen, bind=binder(chosen, spec))


def _with_stand_in(
    inner: Runner[Args], can_capture: Callable[[], bool], spec: Spec, target: Target, engine: str
) -> Runner[Args]:
    """In a capture that the engine cannot be part of, the next candidate runs the pass."""

    @functools.cache
    def stand_in() -> Pass:
        if spec.descriptor.engine:
            raise UnsupportedError({engine: "must read the GPU back, which a capture forbids"})
        others = {c: why for c, why in candidates(spec, target).items() if c.engine != engine}
        return build(spec, target, others)

    def run(args: Args) -> None:
        stands_in = torch.cuda.is_current_stream_capturing() and not can_capture()
        (stand_in().run if stands_in else inner)(args)

    return run


def _unless_strict(inner: Runner[Args], chosen: Pass) -> Runner[Args]:
    def refuse_if_strict() -> None:
        if settings.strict():
            reason = "forbidden on a GPU by CUDNN_ATTN_STRICT=1"
            raise UnsupportedError({**chosen.refusals, chosen.engine: reason})

    def run(args: Args) -> None:
        refuse_if_strict()
        inner(args)

    refuse_if_strict()
    return run


def _warn(spec: Spec, chosen: Pass) -> None:
    reasons = "; ".join(f"{engine}: {reason}" for engine, reason in chosen.refusals.items())
    if reasons not in _warned:
        message = f"the {spec.kind.direction} pass runs on the slow reference engine ({reasons})"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _warned.add(reasons)


def falls_back(descriptor: FADescriptor, target: Target) -> bool:
    """Whether some pass would run on a safety net, or on no engine at all."""
    return _falls_back(descriptor, target, settings.engines())


@functools.lru_cache(maxsize=256)
def _falls_back(descriptor: FADescriptor, target: Target, permitted: tuple[str, ...]) -> bool:
    kinds = {PassKind.usual(resolve(descriptor), each) for each in (False, descriptor.is_training)}
    try:
        passes = [choose(Spec.of(descriptor, kind), target, dry=True) for kind in kinds]
    except UnsupportedError:
        return True
    return any(each.engine in FALLBACKS for each in passes)


def ignores_declared_sizes(descriptor: FADescriptor, target: Target) -> bool:
    """Whether both passes run on engines that give a call the same bits on any plan."""
    engines = _first_willing(descriptor, target, settings.engines())
    return all(name and ENGINES[name].ignores_declared_sizes for name in engines)


def draws_on_any_plan(descriptor: FADescriptor, target: Target) -> bool:
    """Whether dropout runs on the first of the default engines, and that ignores declared sizes.

    After a refusal, an exact plan and a flexible one may land on different engines.
    """
    return _draws_on_any_plan(descriptor, target, settings.engines())


@functools.lru_cache(maxsize=256)
def _draws_on_any_plan(
    descriptor: FADescriptor, target: Target, permitted: tuple[str, ...]
) -> bool:
    spec = Spec.of(descriptor, PassKind(False))
    first = next(iter(defaults(spec, target)))
    with contextlib.suppress(UnsupportedError):
        if ENGINES[first.engine].ignores_declared_sizes:
            return bool(choose(spec, target, dry=True, among={first: ""}))
    return False


def needs_mask_ranges(descriptor: FADescriptor, target: Target) -> bool:
    """Whether some pass runs only if the descriptor bounds its mask's ranges."""
    engines = _first_willing(descriptor, target, settings.engines())
    return any(not name or ENGINES[name].needs_mask_ranges for name in engines)


@constant_when_compiled
def takes_any_mask(named: str | None) -> bool:
    """Whether that engine, or some permitted one, takes a mask with no read of the device."""
    return not all(ENGINES[x].needs_mask_ranges for x in ([named] if named else settings.engines()))


def needs_maxima(target: Target) -> bool:
    """Whether a packed backward may take memory for all the lengths that its plan declares."""
    return any(engine.needs_maxima(target) for engine in ENGINES.values())


def self_checks(target: Target) -> dict[str, str]:
    """Runs a sample of the cases anew, if this GPU needs them. Each gets its fault, or nothing."""
    runs = target.sm in SM80.arch.gpus and target.sm not in TESTED_ON
    return {str(x): verdicts.fault_of(SM80, x, target, again=True) for x in cases.SAMPLE * runs}


def single_graph(descriptor: FADescriptor, kind: PassKind, target: Target) -> "cudnn.pygraph":
    """One pass as a validated cuDNN graph."""
    if descriptor.engine not in (None, CUDNN.name):
        raise invalid("desc.engine", repr(descriptor.engine), "None or 'cudnn', for a cuDNN graph")
    spec = Spec.of(dataclasses.replace(descriptor, engine=CUDNN.name), kind)
    check(CUDNN, spec, target)
    return CUDNN.single_graph(spec, target)


@functools.lru_cache(maxsize=256)
def _first_willing(
    descriptor: FADescriptor, target: Target, permitted: tuple[str, ...]
) -> frozenset[str | None]:
    """For each pass, the first of the default engines that does not object. Nothing is built."""

    def of_pass(backward: bool) -> str | None:
        spec = Spec.of(descriptor, PassKind.usual(resolve(descriptor), backward))
        for name, _ in defaults(spec, target):
            with contextlib.suppress(UnsupportedError):
                check(ENGINES[name], spec, target)
                return name
        return None

    return frozenset(map(of_pass, {False, descriptor.is_training}))
