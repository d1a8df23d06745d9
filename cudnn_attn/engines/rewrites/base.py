"""Rewrites turn a pass that an engine's kernels cannot run into passes that they can.

A remedy takes a spec and `lower`, which turns the specs that it derives into runners. It returns
a runner for the original spec, which adapts the tensors on the way in and out. A `Quirk` says when
a remedy is needed, and a `Lowering` takes a spec down an engine's table of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import Any, Generic, NamedTuple, TypeVar

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import A, Pass, Runner, not_built
from cudnn_attn.engines.spec import Spec
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.target import Target

S = TypeVar("S", bound=Spec)
Lower = Callable[[S], Runner[A]]


class Kind(StrEnum):
    """What happens without the remedy, in the order of the tables of docs/workarounds.md."""

    WRONG = "wrong result"
    REFUSED = "refused"
    SLOW = "slow"


@dataclass(frozen=True)
class Quirk(Generic[S, A]):
    reason: str
    fix: str
    _: KW_ONLY
    kind: Kind
    applies: Callable[[S], object]
    remedy: Callable[[S, Lower[S, A]], Runner[A]]
    test: str  # the case in tests/support/workaround_cases.py that shows it
    kernels: tuple[Kernel[Any], ...] = ()  # that the remedy launches; a build loads them
    since: tuple[int, int] | None = None  # the first cuDNN version that may need it
    below: tuple[int, int] | None = None  # the first cuDNN version known not to need it
    frontend: str | None = None  # the one minor version of the frontend that it is for
    gpus: tuple[int, ...] | None = None  # major compute capabilities; None is every GPU

    def holds(self, spec: S, target: Target) -> bool:
        version = divmod(target.cudnn_version // 100, 100)
        if (self.since and version < self.since) or (self.below and version >= self.below):
            return False
        if self.frontend and not target.frontend_version.startswith(f"{self.frontend}."):
            return False
        return (not self.gpus or target.sm // 10 in self.gpus) and bool(self.applies(spec))

    def __str__(self) -> str:
        return f"{self.reason}: {self.fix}"


class Launch(NamedTuple, Generic[A]):
    """What an engine makes of a spec that needs no more rewriting."""

    spec: Spec
    kernel: str
    run: Runner[A] = not_built
    workspace_bytes: int = 0
    shared: bool = False


class Lowering(Generic[S, A]):
    """One pass on its way down a table. Each remedy sees only the rows below its own."""

    def __init__(self, target: Target, bottom: Callable[[S, int], Launch[A]], *, dry: bool) -> None:
        """`bottom` gets each spec that no row applies to, and how many came before it."""
        self.target, self.bottom, self.dry = target, bottom, dry
        self.applied: list[str] = []
        self.launches: list[Launch[A]] = []

    def lower(self, spec: S, rows: Sequence[Quirk[Any, Any]]) -> Runner[A]:
        if spec.is_empty and not spec.sink_logits:
            return lambda args: None if spec.tangent else args.write_empty(spec.backward)
        for position, quirk in enumerate(rows):
            if not quirk.holds(spec, self.target):
                continue
            applied, launches = len(self.applied), len(self.launches)
            try:
                return self.apply(quirk, spec, rows[position + 1 :])
            except UnsupportedError:
                if quirk.kind is not Kind.SLOW:
                    raise
                del self.applied[applied:], self.launches[launches:]  # slow is better than refused
        self.launches.append(self.bottom(spec, len(self.launches)))
        return self.launches[-1].run

    def apply(self, quirk: Quirk[S, A], spec: S, below: Sequence[Quirk[Any, Any]]) -> Runner[A]:
        self.applied.append(str(quirk))
        if not self.dry and self.target.index is not None:
            for kernel in quirk.kernels:
                kernel.load(self.target.index)
        return quirk.remedy(spec, lambda inner: self.lower(inner, below))

    def finish(
        self,
        engine: str,
        run: Runner[Args],
        *,
        needs_bounds: bool = True,
        checks_lengths: bool = False,
    ) -> Pass:
        """The flags describe the engine's kernels. Bounds of 0 make a pass that launches none."""
        launches = self.launches
        return Pass(
            engine=engine,
            kernel=" + ".join(each.kernel for each in launches) or "none: no query sees a key",
            run=run,
            workspace_bytes=max((each.workspace_bytes for each in launches), default=0),
            shared=bool(launches) and all(each.shared for each in launches),
            workarounds=tuple(dict.fromkeys(self.applied)),
            launched=tuple(each.spec for each in launches),
            needs_bounds=needs_bounds or not launches,
            checks_lengths=checks_lengths and bool(launches),
        )
