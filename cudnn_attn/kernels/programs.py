"""A traced function in CUDA: its statements, and the struct with what it has captured."""

import functools
import struct
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.functions import program
from cudnn_attn.functions.derivative import derivative
from cudnn_attn.functions.program import FLOATS, INPUTS, KINDS, LOADS, Step, Traced
from cudnn_attn.functions.strays import strays_of_program
from cudnn_attn.runtime.faults import reporter
from cudnn_attn.runtime.params import packed

_TYPES = {"bool": "bool", "int": "int", "long": "i64", "float": "float", "double": "double"}
_STORED = {
    **{"float16": "Half", "bfloat16": "Brain", "float32": "float", "float64": "double"},
    **{"uint8": "unsigned char", "int8": "signed char", "int16": "short", "int32": "int"},
    **{"int64": "i64", "bool": "unsigned char"},
}
_INFIX = {"div": "/", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX |= {"eq": "==", "ne": "!=", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}

# Any other operation is the function of csrc/program.cuh that has its name after "op_".
_EXACT = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{name: f"{name}({{0}})" for name in program.OF_FLOATS if name != "sigmoid"},
    **{"cast": "{0}", "detach": "{0}", "where": "{0} ? {1} : {2}", "round": "rint({0})"},
}
# For what depends on the score. What comes of positions alone may become an index, so it is exact.
_QUICK = {"div": "__fdividef({0}, {1})", "exp": "__expf({0})", "log": "__logf({0})"}
_QUICK |= {
    "mul": "{0} * {1}",
    "tanh": "quick_tanh({0})",
    "sigmoid": "__fdividef(1, 1 + __expf(-{0}))",
}


class Axis(NamedTuple):
    size: int
    stride: int


class Captured(NamedTuple):
    data: int
    gradient: int
    axes: Annotated[tuple[Axis, ...], program.MOST_AXES]


class Number(NamedTuple):
    bits: int


class ProgramParams(NamedTuple):
    tensors: Annotated[tuple[Captured, ...], program.TENSOR_SLOTS] = ()
    numbers: Annotated[tuple[Number, ...], program.MOST_NUMBERS] = ()
    fault: int = 0

    @staticmethod
    def of(
        traced: Traced,
        fault: Fault,
        held: list[Tensor],
        gradients: Mapping[int, Tensor] | None = None,
    ) -> "ProgramParams":
        """`held` gets any copies. `gradients` are contiguous, and in fp32."""
        tensors = []
        for i, x in enumerate(traced.tensors):
            gradient = gradients[i].data_ptr() if gradients and i in gradients else 0
            if x.is_neg() or (gradient and not x.is_contiguous()):  # the two share their offsets
                held.append(x := x.detach().resolve_neg().contiguous())
            axes = (Axis(n, step * (n > 1)) for n, step in zip(x.shape, x.stride(), strict=True))
            tensors.append(Captured(x.data_ptr(), gradient, tuple(axes)))
        kinds = _kinds_of_numbers(traced.text)
        numbers = tuple(Number(_bits(x, kinds.get(i))) for i, x in enumerate(traced.numbers))
        report = reporter(traced.tensors[0].device, fault) if tensors else 0
        return ProgramParams(tuple(tensors), numbers, report)


NO_PROGRAM = packed(ProgramParams())


@functools.lru_cache(maxsize=256)
def _kinds_of_numbers(text: str) -> dict[int, str]:
    return {step.args[0]: step.kind for step in program.parse(text) if step.op == "number"}


def _bits(x: float, kind: str | None) -> int:
    """Of the nearest number of that kind."""
    if kind == "float":
        x = struct.unpack("i", struct.pack("f", x * (1 if abs(x) < 3.4028235e38 else 1e308)))[0]
    return int(struct.unpack("q", struct.pack("d", x))[0] if kind == "double" else x)


def defines_of(text: str, checks_indices: bool) -> dict[str, str]:
    """What csrc/program.cuh is compiled with."""
    defines = {"PROGRAM": _statements(text)}
    defines |= {"FAR_LOADS": "1"} if program.has_far_loads(text) else {}
    steps, strays = strays_of_program(text)
    if checks_indices and strays[-1]:
        defines["STRAYS"] = " ".join([*_declarations(steps), f"return v{strays[-1]};"])
    return defines


def _declarations(steps: tuple[Step, ...]) -> list[str]:
    on_score = [0 in inputs for inputs in program.dependencies(steps)]
    return [
        f"const {_TYPES[step.result]} v{i} = {_expression(step, on_score[i])};"
        for i, step in enumerate(steps, len(INPUTS))
    ]


@functools.lru_cache(maxsize=256)
def _statements(text: str) -> str:
    """The body of `evaluate`, on one line."""
    steps, result, slope, by_loads = derivative(text)
    lines = _declarations(steps)
    for site, (load, by) in enumerate(by_loads):
        lines.append(f"add({site}, p.tensors[{load.args[0]}].gradient, {_offset(load)}, v{by});")
    return " ".join([*lines, f"return {{float(v{result}), v{slope}}};"])


def _expression(step: Step, on_score: bool) -> str:
    op, kind, args = step
    if op in LOADS:
        return f"p.tensors[{args[0]}].at<{_STORED[kind]}>({_offset(step)})"
    if op == "stray":
        return f"p.tensors[{args[0]}].stray({_indices(step)})"
    if op not in program.OPERATIONS:
        bits = f"p.numbers[{args[0]}].bits" if op == "number" else f"{_bits(args[0], kind)}ll"
        source = "int" if kind == "float" else "longlong"
        return f"__{source}_as_{kind}({bits})" if kind in FLOATS else bits
    if kind not in KINDS:
        return f"narrowed<{_STORED[kind]}>(v{args[0]})"
    names = [f"v{i}" for i in args]
    if form := (on_score and kind == "float" and _QUICK.get(op)) or _EXACT.get(op):
        return form.format(*names)
    return f"op_{op}({', '.join(f'{_TYPES[kind]}({name})' for name in names)})"


def _offset(load: Step) -> str:
    return f"p.tensors[{load.args[0]}].offset({_indices(load)})"


def _indices(load: Step) -> str:
    return ", ".join(f"v{i}" for i in load.reads)
