"""Proves by interval arithmetic that a score_mod's indices stay within its tensors."""

import functools
from collections.abc import Callable, Sequence

import torch

from cudnn_attn.functions.dtypes import DTYPES
from cudnn_attn.functions.program import FLOATS, INPUTS, KINDS, LOADS, Step, Traced, parse

Interval = tuple[int, int]  # the least and the most


def stays_in_range(traced: Traced, sizes: tuple[int, int, int, int]) -> bool:
    """For so many sequences, heads, queries and keys. False means only that it is not certain."""
    if not traced.tensors:
        return True
    return _stays_in_range(
        traced.text, traced.numbers, tuple(x.shape for x in traced.tensors), sizes
    )


@functools.lru_cache(maxsize=256)
def _stays_in_range(
    text: str, numbers: Sequence[float], shapes: Sequence[Sequence[int]], sizes: Sequence[int]
) -> bool:
    found: list[Interval | None] = [None, *((0, max(size - 1, 0)) for size in sizes)]
    for step in (steps := parse(text)):
        args = [found[value] for value in step.reads]
        if step.op == "where" and step.args[0] >= len(INPUTS):
            condition = steps[step.args[0] - len(INPUTS)]
            args[1:] = (_given(condition, i == 1, step.args[i], found) for i in (1, 2))
        if step.op in LOADS:
            for index, size in zip(args, shapes[step.args[0]], strict=True):
                if index is None or index[0] < -size or index[1] >= size:
                    return False
        found.append(None if step.result in FLOATS else _interval(step, args, numbers))
    return True


def _given(
    condition: Step, holds: bool, value: int, found: list[Interval | None]
) -> Interval | None:
    """A value's interval on one side of a `where`. That is what a `clamp` is made of."""
    own = found[value]
    if condition.op not in ("lt", "le", "gt", "ge") or condition.args[0] != value:
        return own
    if not own or not (bound := found[condition.args[1]]):
        return own
    is_below = holds == (condition.op in ("lt", "le"))
    return (own[0], min(own[1], bound[1])) if is_below else (max(own[0], bound[0]), own[1])


def _interval(step: Step, args: list[Interval | None], numbers: Sequence[float]) -> Interval:
    """Of an integer or a bool. Floats have none."""
    known, whole, found = [x for x in args if x], _whole(step.kind), None
    if step.op in ("number", "literal"):
        found = (int(numbers[step.args[0]] if step.op == "number" else step.args[0]),) * 2
    elif step.op in _RULES and len(known) == len(args):
        found = _RULES[step.op](*known)
    fits = found is not None and whole[0] <= found[0] and found[1] <= whole[1]  # or else it wraps
    return found if found and fits else whole


@functools.cache
def _whole(kind: str) -> Interval:
    if kind == "bool":
        return 0, 1
    limits = torch.iinfo(DTYPES[kind] if kind in KINDS else getattr(torch, kind))
    return limits.min, limits.max


def _at_corners(op: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    results = [op(x, y) for x in a for y in b]
    return min(results), max(results)


def _masked(*sides: Interval) -> Interval | None:
    limits = [most for least, most in sides if least >= 0]
    return (0, min(limits)) if limits else None


_RULES: dict[str, Callable[..., Interval | None]] = {
    "cast": lambda a: a,
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    "where": lambda _, a, b: (min(a[0], b[0]), max(a[1], b[1])),
    "add": functools.partial(_at_corners, int.__add__),
    "sub": functools.partial(_at_corners, int.__sub__),
    "mul": functools.partial(_at_corners, int.__mul__),
    "minimum": functools.partial(_at_corners, min),
    "maximum": functools.partial(_at_corners, max),
    "floor_divide": lambda a, b: _at_corners(int.__floordiv__, a, b) if b[0] > 0 else None,
    "remainder": lambda a, b: (0, b[1] - 1) if b[0] > 0 else None,
    "bitwise_right_shift": lambda a, b: _at_corners(int.__rshift__, a, b) if b[0] >= 0 else None,
    "bitwise_and": _masked,
}
