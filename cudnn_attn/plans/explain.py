"""What a descriptor would run on, found without compiling anything."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cudnn_attn.checks import values
from cudnn_attn.descriptor import FADescriptor, resolve
from cudnn_attn.engines import dispatch, tunings
from cudnn_attn.engines.spec import PassKind, Spec
from cudnn_attn.engines.tunings import Timing
from cudnn_attn.errors import invalid
from cudnn_attn.plans.manager import as_device
from cudnn_attn.plans.tables import table
from cudnn_attn.runtime.target import Target

if TYPE_CHECKING:
    import cudnn


@dataclass(frozen=True, kw_only=True)
class PassExplanation:
    """What one pass would run on, and why."""

    engine: str
    kernel: str  # the first that cuDNN offers; several launches are joined by " + "
    workarounds: tuple[str, ...]
    refusals: Mapping[str, str]  # why each better engine was not chosen
    reason: str = ""  # why this one was
    timings: tuple[Timing, ...] = ()  # of each candidate, if the descriptor has been tuned


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    """What `explain` and `tune` return. It prints as a table."""

    descriptor: FADescriptor
    device: str
    forward: PassExplanation
    backward: PassExplanation | None  # None unless the descriptor is for training

    def __repr__(self) -> str:
        rows = []
        for direction, part in (("forward", self.forward), ("backward", self.backward)):
            if part is not None:
                rows += [[direction, "engine", part.engine], ["", "kernel", part.kernel]]
                rows += [["", "chosen as", part.reason]] * bool(part.reason)
                rows += [["", "timed", timing] for timing in map(str, part.timings)]
                rows += [["", "workaround", text] for text in part.workarounds]
                rows += [["", "refused", f"{name}: {why}"] for name, why in part.refusals.items()]
        return f"{self.descriptor!r}\non {self.device}\n{table(['pass', 'what', 'value'], rows)}"


def explain(desc: FADescriptor, *, target: str | None = None) -> Explanation:
    """The engine and kernel of each pass, the workarounds it needs, and why others refused.

    The answer is for the current device, or for a `target` such as "h100", which needs no GPU.
    """
    return explain_on(desc, _where(target))


def explain_on(desc: FADescriptor, target: Target) -> Explanation:
    resolved = resolve(desc)

    def one(backward: bool) -> PassExplanation:
        spec = Spec.of(desc, PassKind.usual(resolved, backward))
        chosen = dispatch.choose(spec, target, dry=True)
        tuned = tunings.find(desc, backward, target)
        return PassExplanation(
            engine=chosen.engine,
            kernel=chosen.kernel,
            workarounds=chosen.workarounds,
            refusals=chosen.refusals,
            reason=chosen.reason,
            timings=tuned.timings if tuned else (),
        )

    return Explanation(
        descriptor=desc,
        device=str(target),
        forward=one(False),
        backward=one(True) if resolved.is_training else None,
    )


def build_graph(
    desc: FADescriptor, *, backward: bool = False, target: str | None = None
) -> "cudnn.pygraph":
    """One pass of a descriptor as a validated, unbuilt graph, for the current GPU or a `target`.

    Its tensors are named q, k, v, out, lse, dout, dq and so on; docs/graphs.md lists them all.
    A flexible descriptor gives the ragged graph at its bounds.
    Raises `UnsupportedError` where one graph cannot express the descriptor.
    """
    resolved, where = resolve(desc), _where(target)
    if values.flag("backward", backward) and not resolved.is_training:
        raise invalid("backward", True, "False, since the descriptor's is_training is False")
    if not where.sm:
        raise invalid("target", None, "a GPU's name, such as 'h100', on a machine with no GPU")
    return dispatch.single_graph(desc, PassKind.usual(resolved, backward), where)


def _where(target: str | None) -> Target:
    return Target.of(as_device(None)) if target is None else Target.named(target)
