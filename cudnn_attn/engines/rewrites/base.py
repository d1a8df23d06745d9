"""The remedies that the table of workarounds names.

A remedy takes a spec and `lower`, which turns the specs that it derives into runners. It returns
a runner for the original spec, which adapts the tensors on the way in and out.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.spec import Spec

Lower = Callable[[Spec], Runner]
Remedy = Callable[[Spec, Lower], Runner]


@dataclass(frozen=True)
class Switch:
    """A remedy that only writes the graph another way."""

    flag: str

    def apply(self, spec: Spec) -> Spec:
        return spec.but(**{self.flag: True})

    def __call__(self, spec: Spec, lower: Lower) -> Runner:
        return lower(self.apply(spec))
