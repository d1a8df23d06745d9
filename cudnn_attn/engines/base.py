"""What every engine is asked for, and what it hands back. docs/development.md has the steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.spec import Feature, Spec
from cudnn_attn.errors import AttentionError
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.target import Target

if TYPE_CHECKING:
    from cudnn_attn.engines.rewrites.base import Quirk

A = TypeVar("A", bound=Args)

# Computes one pass into the result tensors that it is given, writing every element of them.
Runner = Callable[[A], None]


class Config(NamedTuple):
    """One of an engine's ways to run a pass. With nothing set, it is the engine's default.

    Configs of one `family` share a kernel, so `tune` times the rest only if the first is fast.
    """

    family: str = ""
    knobs: tuple[tuple[str, int], ...] = ()


DEFAULT = Config()


class Choice(NamedTuple):
    engine: str
    config: Config = DEFAULT


def not_built(args: Args) -> None:
    raise AttentionError("a pass that was only checked cannot run")


@dataclass(frozen=True, kw_only=True)
class Pass:
    """A forward or a backward, ready to run unless it came from a dry build."""

    engine: str
    kernel: str
    run: Runner[Args]
    workspace_bytes: int = 0
    shared: bool = False  # all its kernels were already in memory, so nothing was built
    workarounds: tuple[str, ...] = ()
    launched: tuple[Spec, ...] = ()  # what the rewrites turned its spec into
    keeps_margin: bool = False  # its kernels themselves leave `sm_margin` multiprocessors free
    needs_bounds: bool = True  # it cannot take a packed sequence longer than its plan's lengths
    untested: tuple[Kernel[Any], ...] = ()  # kernels that no test has run on this kind of GPU
    checks_lengths: bool = False  # its kernels report lengths that are out of range
    q_rope_from: int = 0  # it reads a `q_rope` in place, after a q of this head size
    can_capture: Callable[[], bool] | None = None  # given if a CUDA graph cannot always hold it

    # Dispatch fills in the rest.
    config: Config = DEFAULT
    reason: str = ""  # for choosing this engine
    refusals: Mapping[str, str] = field(default_factory=dict)  # of those ahead of it
    build_seconds: float = 0.0
    # Makes the pass part of the launch that is being recorded, or else runs it.
    bind: Runner[Args] = not_built


class Engine(Protocol):
    name: str
    version: int  # keys its stored plans and tunings: raise it when what they describe changes
    ignores_declared_sizes: bool  # so that a call gives the same bits on any plan that it fits
    needs_mask_ranges: bool  # a bound on them in the descriptor, which takes a read of the device
    features: frozenset[Feature]  # dispatch refuses any other, so a new option is never ignored
    rewrites: "Sequence[Quirk[Any, Any]]"  # shared rows, and its own

    def refusals(self, spec: Spec, target: Target) -> list[str]:
        """Why it cannot serve a pass whose features it has."""

    def needs_maxima(self, target: Target) -> bool:
        """Whether its packed backward takes memory for all the lengths that a plan declares."""

    def configs(self, spec: Spec, target: Target) -> Sequence[Config]:
        """The default first. `tune` times them all."""

    def build(self, spec: Spec, target: Target, config: Config, *, dry: bool) -> Pass:
        """A `dry` build compiles nothing. Either kind may raise `UnsupportedError`."""
