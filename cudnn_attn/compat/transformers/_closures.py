"""Reads what a nested function holds, also while `torch.compile` traces it."""

from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import NestedUserFunctionVariable, TupleVariable

_TRACES_CLOSURES = torch.__version__ >= "2.14"


def held_by(function: Any) -> dict[str, Any]:
    values: tuple[Any, ...] | None = None
    if not _TRACES_CLOSURES:
        comptime(_fill_in_values)
    if values is None:
        values = tuple(cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def _fill_in_values(context: Any) -> None:
    """Runs only inside an older compiler, which cannot trace the closure of a function it made."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if isinstance(function := tracer.symbolic_locals["function"], NestedUserFunctionVariable):
        cells = getattr(function.closure, "items", [])
        values = [tracer.output.side_effects.load_cell(cell) for cell in cells]
        tracer.symbolic_locals["values"] = TupleVariable(values)
