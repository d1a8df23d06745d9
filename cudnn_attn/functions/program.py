"""A traced function as a list of steps, and the text that stands for it in a descriptor.

Values 0 to 4 are the score, the batch entry, the head, the query and the key. Each step makes the
next value, and the last one is the result. `score * 0.5` reads "number:float 0; mul:float 0 5".

| Step | Its arguments |
|---|---|
| `number` | Which of the call's numbers it is |
| `literal` | The number itself |
| `load` | Which captured tensor, and the values that index it. The kind is its dtype |
| `learn` | The same, for a tensor that gets a gradient |
| `far_load`, `far_learn` | The same, where some tensor needs offsets of 64 bits |
| `stray` | Those of a load. Only strays.py makes it, and no text has it |
| Any of `OPERATIONS` | Earlier values. A `cast` to a narrow dtype wraps or rounds |
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import on_device, plain_tensor
from cudnn_attn.errors import invalid

MOST_TENSORS, MOST_AXES, MOST_NUMBERS = 16, 5, 24
TENSOR_SLOTS = MOST_TENSORS + 1  # the blocks of a `BlockMask` take one
KINDS = ("bool", "int", "long", "float", "double")
FLOATS, HALVES = ("float", "double"), ("float16", "bfloat16")
INPUTS = ("float", "int", "int", "int", "int")
LEARNS = ("learn", "far_learn")
LOADS = ("load", "far_load", *LEARNS)
KIND_OF = {
    **dict.fromkeys((*HALVES, "float32"), "float"),
    "float64": "double",
    **dict.fromkeys(("uint8", "int8", "int16", "int32"), "int"),
    "int64": "long",
    "bool": "bool",
}


def _by_nonzero(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """A hidden score may well divide an integer by 0, so that counts as 1."""
    return lambda a, b: divide(a, b if b.is_floating_point() else b + (b == 0))


ROUNDINGS = ("floor", "ceil", "trunc", "round")
OF_FLOATS = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt"),
    *("tanh", "sigmoid", "sin", "cos", "erf", *ROUNDINGS),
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
    "detach": (1, torch.detach),
}


class Step(NamedTuple):
    op: str
    kind: str
    args: tuple[Any, ...]

    @property
    def reads(self) -> tuple[int, ...]:
        """The values that it is made from."""
        return self.args if self.op in OPERATIONS else self.args[1:]

    @property
    def result(self) -> str:
        """Which of `KINDS` its value is held in."""
        return KIND_OF.get(self.kind, self.kind)

    def __str__(self) -> str:
        return " ".join((f"{self.op}:{self.kind}", *map(str, self.args)))


class Traced(NamedTuple):
    """A program, with what one call of the function has captured."""

    text: str
    numbers: tuple[float, ...]
    tensors: tuple[Tensor, ...]

    @property
    def learns(self) -> bool:
        return "learn:" in self.text

    @property
    def device(self) -> torch.device | None:
        return self.tensors[0].device if self.tensors else None

    @property
    def varies(self) -> tuple[bool, bool]:
        """Whether it depends on the batch entry, and on the head."""
        inputs = dependencies(parse(self.text))[-1]
        return 1 in inputs, 2 in inputs

    def encoded_numbers(self) -> tuple[str, list[Any]]:
        """Their `repr`, with "?" for each integer that a compiler holds as a symbol, and those."""
        integers = [x for x in self.numbers if isinstance(x, torch.SymInt)]
        if not integers:
            return repr(self.numbers), []
        words = ("?" if isinstance(x, torch.SymInt) else repr(x) for x in self.numbers)
        return f"({', '.join(words)})", integers

    @staticmethod
    def checked(
        name: str,
        text: str,
        numbers: str,
        tensors: Sequence[Tensor],
        device: torch.device,
        integers: Sequence[int] = (),
    ) -> "Traced":
        """From an operator's arguments, which anyone may give. See `encoded_numbers`."""
        words, rest = numbers.strip("(,)").split(", ") if numbers != "()" else [], iter(integers)
        if words.count("?") != len(integers):
            raise invalid(name, f"{len(integers)} integers", "those that its program reads")
        given = tuple(
            next(rest) if x == "?" else int(x) if x.lstrip("-").isdigit() else float(x)
            for x in words
        )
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
        return Traced(reaching(text, tensors), given, tuple(tensors))


class Pending(NamedTuple):
    """What Dynamo knows of a `Traced`. In its graph, the handle is that. See dynamo.py."""

    handle: Tensor

    @property
    def learns(self) -> bool:
        return self.handle.requires_grad

    @property
    def device(self) -> torch.device | None:
        return None if self.handle.device.type == "cpu" else self.handle.device

    @property
    def varies(self) -> tuple[bool, bool]:
        return self.handle.shape[0] > 1, self.handle.shape[1] > 1


def check_captured(name: str, x: Tensor, device: torch.device) -> None:
    on_device(name, plain_tensor(name, x), device)
    if str(x.dtype).removeprefix("torch.") not in KIND_OF:
        raise invalid(name, x.dtype, "dtype bool, an integer, or a float of 16 bits or more")
    if not x.numel() or x.dim() > MOST_AXES:
        raise invalid(
            name, f"shape {tuple(x.shape)}", f"at most {MOST_AXES} axes, none of them empty"
        )


def reaching(text: str, tensors: Sequence[Tensor]) -> str:
    """The program with far loads, if these tensors need them. Those are slower."""

    def is_far(x: Tensor) -> bool:
        # A contiguous copy, like a gradient, has strides of up to its number of elements.
        strides = (stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1)
        return any(n >= 2**31 for n in (x.numel(), *strides))

    if has_far_loads(text) or not any(map(is_far, tensors)):
        return text
    return text.replace("load:", "far_load:").replace("learn:", "far_learn:")


def has_far_loads(text: str) -> bool:
    return "far_" in text


def as_text(steps: list[Step]) -> str:
    return "; ".join(map(str, steps))


@functools.lru_cache(maxsize=256)
def parse(text: str) -> tuple[Step, ...]:
    """Raises a `ValueError` for anything but a program."""
    steps: list[Step] = []
    for part in text.split("; "):
        head, *words = part.split(" ")
        op, kind = head.split(":")
        step = Step(
            op, kind, tuple(map(float if op == "literal" and kind in FLOATS else int, words))
        )
        if not _is_valid(step, len(INPUTS) + len(steps)):
            raise ValueError(part)
        steps.append(step)
    return tuple(steps)


def _is_valid(step: Step, made: int) -> bool:
    op, kind, args = step
    kinds = KIND_OF if op in LOADS else (*KINDS, *KIND_OF) if op == "cast" else KINDS
    if not args or kind not in kinds:
        return False
    if op in LOADS:
        fits = 0 <= args[0] < TENSOR_SLOTS and len(args) <= 1 + MOST_AXES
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
    return sorted({step.args[0] for step in parse(text) if step.op in LEARNS})


def with_gradients(text: str) -> str:
    """For every captured tensor of floats."""
    return re.sub(r"load(?=:b?float)", "learn", text)


def without_gradients(text: str) -> str:
    return text.replace("learn:", "load:")


def kinds_of(steps: Sequence[Step]) -> list[str]:
    """Of every value."""
    return [*INPUTS, *(step.result for step in steps)]


def dependencies(steps: Sequence[Step]) -> list[frozenset[int]]:
    """For each value, the inputs that it depends on."""
    found = [frozenset({i}) for i in range(len(INPUTS))]
    for step in steps:
        found.append(frozenset().union(*(found[value] for value in step.reads)))
    return found
