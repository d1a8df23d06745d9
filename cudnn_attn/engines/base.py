"""What every engine is asked for, and what it hands back."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cudnn_attn.engines.spec import Pin, Spec

# One call's values by name: q, k, v, out, lse, dout, dlse, dq, dk, dv, bias, dbias, rng, sides,
# alibi_slopes, sink_logits, scales and mask, a `Structure`. Those that do not apply are absent.
# Only the forward's inputs may be strided or misaligned. There is a sequence, a query and a key.
Tensors = dict[str, Any]

# Computes one pass into the result tensors that it is given, writing every element of them.
Runner = Callable[[Tensors], None]


class Variant(NamedTuple):
    """Which pass of a descriptor is wanted. A call decides these, not the descriptor."""

    backward: bool
    lse: bool = True
    dbias: bool = False
    dlse: bool = False
    same_lengths: bool = False

    @property
    def direction(self) -> str:
        return "backward" if self.backward else "forward"


class Choice(NamedTuple):
    """One way to run a pass."""

    engine: str
    composite: bool = False  # graphs of several queries are written as separate operations
    pin: Pin | None = None
    graph: int = 0  # which of the pass's graphs the pin is for


@dataclass(frozen=True)
class Pass:
    engine: str
    kernel: str
    run: Runner
    workspace_bytes: int = 0
    shared: bool = False  # all its graphs were already in memory, so nothing was built
    workarounds: tuple[str, ...] = ()
    refusals: Mapping[str, str] = field(default_factory=dict)
    graphs: tuple[Spec, ...] = ()
    choice: Choice | None = None
    reason: str = ""  # for that choice


def write_empty(tensors: Tensors, backward: bool) -> None:
    """The results when no query sees any key."""
    for name in tensors.keys() & (("dq", "dk", "dv", "dbias") if backward else ("out", "lse")):
        tensors[name].fill_(-math.inf if name == "lse" else 0)
