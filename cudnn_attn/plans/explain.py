"""What a descriptor would run on, found without compiling anything."""

from collections.abc import Mapping
from dataclasses import dataclass

import cudnn
import torch

from cudnn_attn.checks import values
from cudnn_attn.descriptor import FADescriptor, resolve
from cudnn_attn.engines import dispatch as selection
from cudnn_attn.engines import tunings
from cudnn_attn.engines.cudnn.engine import single_graph
from cudnn_attn.engines.tunings import Timing
from cudnn_attn.errors import invalid
from cudnn_attn.plans.manager import as_device
from cudnn_attn.plans.tables import table
from cudnn_attn.runtime.target import Site


@dataclass(frozen=True, kw_only=True)
class PassExplanation:
    engine: str
    kernel: str  # the first that cuDNN offers; several launches are joined by " + "
    workarounds: tuple[str, ...]
    refusals: Mapping[str, str]  # why each better engine was not chosen
    reason: str = ""  # why this one was
    timings: tuple[Timing, ...] = ()  # of each candidate, if the descriptor has been tuned


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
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


def explain_on(desc: FADescriptor, where: Site | torch.device) -> Explanation:
    resolved = resolve(desc)

    def one(backward: bool) -> PassExplanation:
        variant = selection.usual_variant(resolved, backward)
        chosen = selection.choose(desc, variant, where, dry=True)
        tuned = tunings.find(desc, backward, where) if isinstance(where, Site) else None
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
        device=str(where),
        forward=one(False),
        backward=one(True) if resolved.is_training else None,
    )


def build_graph(
    desc: FADescriptor, *, backward: bool = False, target: str | None = None
) -> cudnn.pygraph:
    """One pass of a descriptor as a validated, unbuilt graph, for the current GPU or a `target`.

    Its tensors are named q, k, v, out, lse, dout, dq and so on; docs/graphs.md lists them all.
    Raises `UnsupportedError` where one graph cannot express the descriptor.
    """
    resolved, where = resolve(desc), _where(target)
    if values.flag("backward", backward) and not resolved.is_training:
        raise invalid("backward", True, "False, since the descriptor's is_training is False")
    if not isinstance(where, Site):
        raise invalid("target", None, "a GPU's name, such as 'h100', on a machine with no GPU")
    return single_graph(resolved, selection.usual_variant(resolved, backward), where)


def _where(target: str | None) -> Site | torch.device:
    if target is not None:
        return Site.of_target(target)
    device = as_device(None)
    return Site.of_gpu(device.index) if device.type == "cuda" else device
