"""A user's score_mod as pointwise operations of a graph.

What is the same for all of a head's scores is found by PyTorch, and comes as an operand. So numbers
and tensors indexed by the head are read at each call. The rest must be among cuDNN's operations.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import cudnn

from cudnn_attn.functions import program
from cudnn_attn.functions.derivative import derivative
from cudnn_attn.functions.program import INPUTS

_SCORE, _HEAD, _QUERY, _KEY = 0, 2, 3, 4
_TYPES = {"float": cudnn.data_type.FLOAT, "int": cudnn.data_type.INT32}
_OF_NUMBERS = {name: name for name in ("add", "sub", "mul", "neg", "abs")}
_OF_NUMBERS |= {"minimum": "min", "maximum": "max", "where": "binary_select", "cast": "add"}
_OF_FLOATS = ("div", "exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos")
_NAMES = {
    "int": _OF_NUMBERS,
    "float": _OF_NUMBERS | {name: name for name in _OF_FLOATS},
    "bool": {name: f"cmp_{name}" for name in program.COMPARISONS}
    | {"ne": "cmp_neq"}
    | {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "not")},
}
# cuDNN has no fp64. These lose no more in fp32 than the rounding of their results would.
_WELL_CONDITIONED = ("cast", "mul", "div", "neg", "abs", "where", "minimum", "maximum")


class Operand(NamedTuple):
    value: int
    kind: str
    by_head: bool

    @property
    def name(self) -> str:
        return f"score_mod_{self.value}"


class Outline(NamedTuple):
    kinds: list[str]  # of every value
    operands: list[Operand]
    refusal: str | None


@functools.lru_cache(maxsize=256)
def outline(text: str, backward: bool) -> Outline:
    found = derivative(text)
    inputs = program.dependencies(found.steps)
    exact = program.kinds_of(found.steps)
    kinds = ["float" if kind == "double" else kind for kind in exact]
    needed, operands, refusal = {found.result, *[found.slope] * backward}, [], None
    for value in reversed(range(len(kinds))):
        if value not in needed or value in (_SCORE, _QUERY, _KEY):
            continue
        if inputs[value] <= {_HEAD} and kinds[value] in _TYPES:
            operands.append(Operand(value, kinds[value], bool(inputs[value])))
        elif value < len(INPUTS):
            refusal = "the batch entry"
        else:
            op, kind, args = step = found.steps[value - len(INPUTS)]
            kind = "float" if kind == "double" else kind
            of_bools = op == "cast" or op in program.COMPARISONS
            if op in program.LOADS:
                refusal = "a tensor that is indexed by anything but the head"
            elif "double" in (exact[i] for i in step.reads) and not _fits_fp32(found.steps, value):
                refusal = f"`{op}` in fp64"
            elif op not in _NAMES.get(kind, ()) or (of_bools and kinds[args[0]] == "bool"):
                refusal = f"`{op}` with a result of type {kind}"
            elif op == "cast" and (kinds[args[0]], kind) == ("float", "int"):
                refusal = "a cast to an integer"
            needed.update(step.reads)
    if backward and found.by_loads:
        refusal = "a tensor that needs a gradient"
    return Outline(kinds, operands, refusal)


def _fits_fp32(steps: tuple[program.Step, ...], value: int) -> bool:
    """A sum does if it adds to the score itself, and goes nowhere but back into fp32."""
    step = steps[value - len(INPUTS)]
    if step.op not in ("add", "sub") or step.kind == "float":
        return step.op in _WELL_CONDITIONED or step.kind == "float"
    of_score = any(steps[i - len(INPUTS)] == ("cast", "double", (_SCORE,)) for i in step.args)
    return of_score and all(x[:2] == ("cast", "float") for x in steps if value in x.reads)


class ProgramWriter:
    """Adds each value to the graph when it is first needed."""

    def __init__(self, text: str, graph: Any, scores: Any, operands: Mapping[int, Any]) -> None:
        self.found, self.kinds = derivative(text), outline(text, False).kinds
        self.graph, self.operands, self.values = graph, operands, {_SCORE: scores}

    def result(self) -> Any:
        return self.computed(self.found.result)

    def gradient(self, graph: Any, of_result: Any) -> Any:
        """A hidden score's derivative may be NaN."""
        self.graph = graph
        product = self.apply("mul", "float", of_result, self.value(self.found.slope))
        shown = self.apply("cmp_neq", "bool", of_result, self.zero("float"))
        return self.apply("binary_select", "float", product, self.zero("float"), shown)

    def value(self, number: int) -> Any:
        if number not in self.operands and number not in self.values:
            self.values[number] = self.write(number)
        return self.operands.get(number) or self.values[number]

    def computed(self, number: int) -> Any:
        """An operation's first operand must have an entry for each score."""
        if number not in self.operands:
            return self.value(number)
        kind = self.kinds[number]
        zeros = self.apply(
            "mul", kind, self.value(_KEY if kind == "int" else _SCORE), self.zero(kind)
        )
        return self.apply("add", kind, zeros, self.operands[number])

    def write(self, number: int) -> Any:
        if number in (_QUERY, _KEY):
            return self.apply("gen_index", "int", self.values[_SCORE], axis=number - 1)
        (op, _, args), kind = self.found.steps[number - len(INPUTS)], self.kinds[number]
        if op == "cast":
            source = self.computed(args[0])
            is_same = self.kinds[args[0]] == kind
            return source if is_same else self.apply("add", kind, source, self.zero(kind))
        if op == "where":
            args = (*args[1:], args[0])
        elif op in ("add", "mul") and args[0] in self.operands:
            args = args[::-1]
        return self.apply(
            _NAMES[kind][op], kind, self.computed(args[0]), *map(self.value, args[1:])
        )

    def apply(self, name: str, kind: str, *tensors: Any, **options: Any) -> Any:
        data_type = _TYPES.get(kind, cudnn.data_type.BOOLEAN)
        of_floats = kind == "bool" and tensors[-1].get_data_type() != _TYPES["int"]
        computed_in = _TYPES["float"] if of_floats else data_type
        result = getattr(self.graph, name)(*tensors, compute_data_type=computed_in, **options)
        return result.set_data_type(data_type)

    def zero(self, kind: str) -> Any:
        scalar = self.graph.tensor_scalar(
            0.0 if kind == "float" else 0, cudnn.scalar_type.RUNTIME_PARAM
        )
        return scalar.set_dim([1, 1, 1, 1]).set_stride([1, 1, 1, 1])
