"""The buffers that a caller gives a plan to write into."""

from typing import TypeVar

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.descriptor.layouts import Shape, is_plain
from cudnn_attn.plans import call_checks
from cudnn_attn.runtime.launches import assumed, step

Result = TypeVar("Result", bound=Tensor | None)
Wanted = tuple[Tensor | None, Shape, torch.dtype]


class Buffers:
    """The caller's result buffers.

    An engine writes only to plain memory that none of its inputs shares. Any other buffer gets its
    result by a copy.
    """

    def __init__(
        self, wanted: dict[str, Wanted], device: torch.device, inputs: tuple[Tensor | None, ...]
    ) -> None:
        self.given: dict[str, Tensor] = {}
        self.direct: dict[str, Tensor] = {}
        read = [x for x in inputs if x is not None]
        for name, (buffer, shape, dtype) in wanted.items():
            if buffer is not None:
                tensor_checks.tensor(name, buffer, shape, dtype, device)
                call_checks.writable(name, buffer, self.given.items())
                self.given[name] = buffer
                if is_plain(buffer) and not assumed(_shares_memory, buffer, *read):
                    self.direct[name] = buffer.detach()

    def deliver(self, name: str, result: Result) -> Result | Tensor:
        buffer = self.given.get(name)
        if buffer is None or result is None:
            return result
        if result is not self.direct.get(name):
            step(Tensor.copy_, buffer.detach(), result)
        step(torch.autograd.graph.increment_version, buffer)
        return buffer


def _shares_memory(buffer: Tensor, *others: Tensor) -> bool:
    return buffer.untyped_storage().data_ptr() in [x.untyped_storage().data_ptr() for x in others]
