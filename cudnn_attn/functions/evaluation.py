"""Runs a program in PyTorch, on tensors that broadcast together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cudnn_attn.functions.dtypes import DTYPES
from cudnn_attn.functions.program import FLOATS, INPUTS, KINDS, LOADS, OPERATIONS, Step, Traced


class Evaluation:
    """Finds each value when it is first asked for. A `float` has the score's dtype."""

    def __init__(self, steps: Sequence[Step], traced: Traced, inputs: Sequence[Tensor]) -> None:
        score, *indices = inputs
        self.steps, self.traced, self.device = steps, traced, score.device
        self.dtypes = DTYPES | {"float": score.dtype}
        self.values = dict(enumerate((score, *(x.int() for x in indices))))

    def __getitem__(self, number: int) -> Tensor:
        needed = {number}
        for i in range(number, len(INPUTS) - 1, -1):
            if i in needed and i not in self.values:
                needed.update(self.steps[i - len(INPUTS)].reads)
        for i in sorted(needed - self.values.keys()):
            step = self.steps[i - len(INPUTS)]
            self.values[i] = self._run(step).to(self.dtypes[step.result])
        return self.values[number]

    def offsets(self, load: Step) -> Tensor:
        """Into the flattened tensor. A negative index counts from the end, and any is clamped."""
        offset = torch.zeros((), dtype=torch.int64, device=self.device)
        for number, size in zip(load.reads, self.traced.tensors[load.args[0]].shape, strict=True):
            index = self[number].long()
            offset = offset * size + index.where(index >= 0, index + size).clamp(0, size - 1)
        return offset

    def _stray(self, step: Step) -> Tensor:
        found = torch.zeros((), dtype=torch.int64, device=self.device)
        for number, size in zip(step.reads, self.traced.tensors[step.args[0]].shape, strict=True):
            index = self[number].long()
            found = found.where((-size <= index) & (index < size), index)
        return found.clamp(1 - 2**31, 2**31 - 1)

    def _run(self, step: Step) -> Tensor:
        op, kind, args = step
        if op == "stray":
            return self._stray(step)
        if op in LOADS:
            tensor: Tensor = self.traced.tensors[args[0]]
            return tensor.detach().take(self.offsets(step))
        if op == "cast" and kind not in KINDS:
            return self.values[args[0]].to(getattr(torch, kind))
        if op in OPERATIONS:
            return OPERATIONS[op][1](*(self.values[i] for i in args))
        number = self.traced.numbers[args[0]] if op == "number" else args[0]
        wide = torch.float64 if kind in FLOATS else torch.int64
        return torch.full((), number, dtype=wide, device=self.device)
