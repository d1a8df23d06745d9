"""The rewrites that only cuDNN needs. `quirks` says when each applies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.kernels.ragged import RaggedOffsets


class GraphArgs(Args):
    """With what the remedies have made for a graph on the way down."""

    bound: Mapping[str, Tensor] = {}  # by name in the graph; these replace any tensor of `Args`
    ragged: RaggedOffsets
    first_head: int = 0  # of the call's heads, when a launch takes only some

    def bind(self, tensors: Mapping[str, Tensor]) -> Self:
        changed = self.copy()
        changed.bound = {**self.bound, **tensors}
        return changed

    def by_name(self) -> Mapping[str, object]:
        """Everything that a graph may read or write, by its name there."""
        return {**vars(self), **self.bound} if self.bound else vars(self)


Runner = Callable[[GraphArgs], None]
Lower = Callable[[GraphSpec], Runner]


@dataclass(frozen=True)
class Switch:
    """A remedy that only writes the graph another way, by setting a flag of `GraphSpec`."""

    flag: str

    def apply(self, spec: GraphSpec) -> GraphSpec:
        return spec.replace(**{self.flag: True})

    def __call__(self, spec: GraphSpec, lower: Lower) -> Runner:
        return lower(self.apply(spec))
