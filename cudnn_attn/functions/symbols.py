"""A traced function as an operator's arguments. A compiler may hold its numbers as symbols.

A symbol stays one, so that a new value needs no new graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.functions import program
from cudnn_attn.functions.dtypes import DTYPES, NAMES
from cudnn_attn.functions.program import FLOATS, Step, Traced

SYMBOLS = torch.SymInt, torch.SymFloat


class Encoded(NamedTuple):
    """What `Traced.checked` takes."""

    text: str
    numbers: str  # a tuple's `repr`, with "?" for each of `integers`
    tensors: Sequence[Tensor]
    integers: Sequence[Any] = ()


def encoded(traced: Traced, device: torch.device) -> Encoded:
    """No operator takes a symbolic float, so that becomes a captured tensor, if there is room."""
    if not any(isinstance(x, SYMBOLS) for x in traced.numbers):
        return Encoded(traced.text, repr(traced.numbers), traced.tensors)
    steps, tensors, integers = [*program.parse(traced.text)], [*traced.tensors], []
    numbers: list[Any] = [*traced.numbers]
    for place, (op, kind, (i, *_)) in enumerate(steps):
        if op != "number" or not isinstance(x := numbers[i], SYMBOLS):
            continue
        if kind not in FLOATS:
            integers.append(x)
            numbers[i] = "?"
        elif len(tensors) < program.MOST_TENSORS:
            load = "far_load" if program.has_far_loads(traced.text) else "load"
            steps[place], numbers[i] = Step(load, NAMES[DTYPES[kind]], (len(tensors),)), 0
            tensors.append(torch.zeros((), dtype=DTYPES[kind], device=device) + x)
        else:
            numbers[i] = float(x)
    return Encoded(program.as_text(steps), f"({', '.join(map(str, numbers))})", tensors, integers)


def specialized(x: Any) -> Any:
    """A symbol's present value, to which the compiler then holds its graph."""
    if isinstance(x, torch.SymFloat):
        return float(x)
    return int(x) if isinstance(x, torch.SymInt) else bool(x) if isinstance(x, torch.SymBool) else x
