"""`Views`: how an adapter's `(b, h, s, d)` tensors become a call's, with no autograd node."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Operands = tuple[Tensor, Tensor, Tensor]


class Views(NamedTuple):
    transposes_inputs: bool = False  # their axes 1 and 2, and likewise their gradients'
    transposes_output: bool = False
    joins_batch: bool = False  # its entries become one run of packed tokens

    def of_inputs(self, operands: Sequence[Tensor]) -> Operands:
        q, k, v = (self._inward(x, self.transposes_inputs) for x in operands)
        return q, k, v

    def of_output(self, x: Tensor) -> Tensor:
        """From the adapter's output, or from its gradient."""
        return self._inward(x, self.transposes_output)

    def to_output(self, x: Tensor, q: Tensor) -> Tensor:
        return self._outward(x, q, self.transposes_output)

    def to_result(self, x: Tensor, q: Tensor) -> Tensor:
        """The same outside autograd, where it must not count as a view."""
        return x if self == AS_GIVEN else self.to_output(x, q).detach()

    def to_gradient(self, x: Tensor, operand: Tensor) -> Tensor:
        return x if self == AS_GIVEN else self._outward(x, operand, self.transposes_inputs).detach()

    def _inward(self, x: Tensor, transposes: bool) -> Tensor:
        x = x.transpose(1, 2) if transposes else x
        return x.flatten(0, 1) if self.joins_batch else x

    def _outward(self, x: Tensor, operand: Tensor, transposes: bool) -> Tensor:
        x = x.unflatten(0, (operand.shape[0], operand.shape[2])) if self.joins_batch else x
        return x.transpose(1, 2) if transposes else x


AS_GIVEN = Views()
