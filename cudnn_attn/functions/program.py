"""A traced function as a list of steps, and the text that stands for it in a descriptor.

Values 0 to 4 are the score, the batch entry, the head, the query and the key. Each step makes the
next value, and the last one is the result. `score * 0.5` reads "number:float 0; mul:float 0 5".

| Step | Its arguments |
|---|---|
| `number` | Which of the call's numbers it is |
| `literal` | The number itself |
| `load` | Which captured tensor, and the values that index it. The kind is its dtype |
| `learn` | The same, for a tensor that gets a gradient |
| Any of `OPERATIONS` | Earlier values |
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import on_device, plain_tensor
from cudnn_attn.errors import invalid

MOST_TENSORS, MOST_AXES, MOST_NUMBERS = 8, 5, 24
KINDS = ("bool", "int", "long", "float")  # in the order of promotion
INPUTS = ("float", "int", "int", "int", "int")
LOADS = ("load", "learn")
KIND_OF = {
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), "float"),
    **dict.fromkeys(("uint8", "int8", "int16", "int32"), "int"),
    "int64": "long",
    "bool": "bool",
}


def _by_nonzero(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """A hidden score may well divide an integer by 0, so that counts as 1."""
    return lambda a, b: divide(a, b if b.is_floating_point() else b + (b == 0))


OF_FLOATS = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt"),
    *("tanh", "sigmoid", "sin", "cos", "erf", "floor", "ceil", "trunc", "round"),
)
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift")
DIVISIONS = ("floor_divide", "remainder", "fmod")
_BINARY = ("add", "sub", "mul", "div", "pow", "minimum", "maximum", *COMPARISONS, *BITWISE)

# Each has its meaning in PyTorch, with the number of its arguments.
OPERATIONS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    **{name: (1, getattr(torch, name)) for name in ("neg", "abs", "bitwise_not", *OF_FLOATS)},
    **{name: (2, getattr(torch, name)) for name in _BINARY},
    **{name: (2, _by_nonzero(getattr(torch, name))) for name in DIVISIONS},
    "where": (3, torch.where),
    "cast": (1, torch.clone),
}


class Step(NamedTuple):
    op: str
    kind: str
    args: tuple[Any, ...]

    @property
    def reads(self) -> tuple[int, ...]:
        """The values that it is made from."""
        return self.args if self.op in OPERATIONS else self.args[1:]

    def __str__(self) -> str:
        return " ".join((f"{self.op}:{self.kind}", *map(str, self.args)))


class Traced(NamedTuple):
    """A program, with what one call of the function has captured."""

    text: str
    numbers: tuple[float, ...]
    tensors: tuple[Tensor, ...]

    @staticmethod
    def checked(
        name: str, text: str, numbers: str, tensors: Sequence[Tensor], device: torch.device
    ) -> "Traced":
        """From an operator's arguments, which anyone may give. `numbers` is their `repr`."""
        words = numbers.strip("(,)").split(", ") if numbers != "()" else []
        given = tuple(int(x) if x.lstrip("-").isdigit() else float(x) for x in words)
        for x in tensors:
            check_captured(f"{name}'s captured tensor", x, device)
        forms = [
            (f"torch.{kind}", len(args) - 1) for _, kind, args in parse(checked_text(name, text))
        ]
        for (op, _, (i, *_)), form in zip(parse(text), forms, strict=True):
            lacks = op == "number" and i >= len(given)
            if lacks or (
                op in LOADS and [(str(x.dtype), x.dim()) for x in tensors[i : i + 1]] != [form]
            ):
                raise invalid(name, "other numbers or tensors", "those that its program reads")
        return Traced(text, given, tuple(tensors))


def check_captured(name: str, x: Tensor, device: torch.device) -> None:
    on_device(name, plain_tensor(name, x), device)
    if str(x.dtype).removeprefix("torch.") not in KIND_OF:
        raise invalid(name, x.dtype, "dtype bool, an integer, or a float of 16 bits or more")
    if not x.numel() or x.dim() > MOST_AXES:
        raise invalid(
            name, f"shape {tuple(x.shape)}", f"at most {MOST_AXES} axes, none of them empty"
        )
    if max((*x.shape, *x.stride(), x.numel() * x.requires_grad)) >= 2**31:
        raise invalid(name, f"shape {tuple(x.shape)}", "sizes and strides below 2**31")


def as_text(steps: list[Step]) -> str:
    return "; ".join(map(str, steps))


@functools.lru_cache(maxsize=256)
def parse(text: str) -> tuple[Step, ...]:
    """Raises a `ValueError` for anything but a program."""
    steps: list[Step] = []
    for part in text.split("; "):
        head, *words = part.split(" ")
        op, kind = head.split(":")
        step = Step(op, kind, tuple(map(float if head == "literal:float" else int, words)))
        if not _is_valid(step, len(INPUTS) + len(steps)):
            raise ValueError(part)
        steps.append(step)
    return tuple(steps)


def _is_valid(step: Step, made: int) -> bool:
    op, kind, args = step
    if not args or kind not in (KIND_OF if op in LOADS else KINDS):
        return False
    if op in LOADS:
        fits = 0 <= args[0] < MOST_TENSORS and len(args) <= 1 + MOST_AXES
    elif op in OPERATIONS:
        fits = len(args) == OPERATIONS[op][0]
    else:
        fits = len(args) == 1 and (
            op == "literal" or (op == "number" and 0 <= args[0] < MOST_NUMBERS)
        )
    return fits and all(0 <= value < made for value in step.reads)


def checked_text(name: str, value: object) -> str:
    try:
        if isinstance(value, str) and parse(value):
            return value
    except ValueError:
        pass
    raise invalid(name, repr(value)[:80], "a program, as `describe` gives it for a function")


def learned(text: str) -> list[int]:
    """The captured tensors that get gradients."""
    return sorted({step.args[0] for step in parse(text) if step.op == "learn"})


def without_gradients(text: str) -> str:
    return text.replace("learn:", "load:")


def dependencies(steps: tuple[Step, ...]) -> list[frozenset[int]]:
    """For each value, the inputs that it depends on."""
    found = [frozenset({i}) for i in range(len(INPUTS))]
    for step in steps:
        found.append(frozenset().union(*(found[value] for value in step.reads)))
    return found
