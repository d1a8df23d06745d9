"""Which index past its tensor a value depends on, found by more steps of its program.

Such an index is a stray. No tensor is empty, so a stray is never 0, and 0 stands for none. A guard
keeps one from counting: the other side of a `where`, or an operand that decides a result by itself.
"""

import functools
import math
from typing import NamedTuple

from cudnn_attn.functions.program import INPUTS, LOADS, Step, parse

_DECIDING = {
    **{("bitwise_or", "bool"): 1, ("add", "bool"): 1},
    **{("add", "float"): -math.inf, ("add", "double"): -math.inf},
    **{("bitwise_and", kind): 0 for kind in ("bool", "int", "long")},
    **{("mul", kind): 0 for kind in ("bool", "int", "long", "float", "double")},
}


class Strays(NamedTuple):
    steps: tuple[Step, ...]  # the given ones, and then more
    of: tuple[int | None, ...]  # for each given value, the one with its stray, if it can have one


@functools.lru_cache(maxsize=256)
def strays_of_program(text: str) -> Strays:
    return strays(parse(text))


def strays(given: tuple[Step, ...]) -> Strays:
    writer = _Writer(given)
    for step in given:
        writer.of.append(writer.stray_of(step))
    return Strays(tuple(writer.steps), tuple(writer.of))


class _Writer:
    def __init__(self, given: tuple[Step, ...]) -> None:
        self.steps = list(given)
        self.of: list[int | None] = [None] * len(INPUTS)
        self.none = self.add("literal", "int", 0)

    def add(self, op: str, kind: str, *args: float) -> int:
        self.steps.append(Step(op, kind, args))
        return len(INPUTS) + len(self.steps) - 1

    def stray_of(self, step: Step) -> int | None:
        found = [self.of[value] for value in step.reads]
        if step.op in LOADS and step.reads:
            found.append(self.add("stray", "int", *step.args))
        elif step.op == "where" and any(found[1:]):
            sides = (stray or self.none for stray in found[1:])
            found[1:] = [self.add("where", "int", step.args[0], *sides)]
        elif step[:2] in _DECIDING:
            found = [x and self.unless_decided(x, step, 1 - i) for i, x in enumerate(found)]
        present = [stray for stray in found if stray]
        return functools.reduce(self.first, present) if present else None

    def first(self, a: int, b: int) -> int:
        return self.add("where", "int", self.add("eq", "bool", a, self.none), b, a)

    def unless_decided(self, stray: int, step: Step, side: int) -> int:
        deciding = self.add("literal", step.kind, _DECIDING[step.op, step.kind])
        decides = self.add("eq", "bool", step.args[side], deciding)
        if own := self.of[step.args[side]]:
            decides = self.add(
                "bitwise_and", "bool", decides, self.add("eq", "bool", own, self.none)
            )
        return self.add("where", "int", decides, self.none, stray)
