"""Checks and conversions of plain arguments: numbers, flags and names."""

import difflib
import math
import numbers
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, Self

import numpy as np
import torch

from cudnn_attn.errors import invalid

Device = torch.device | str | int | None
Window = tuple[int | None, int | None]

_LARGEST = float(np.finfo(np.float32).max)  # kernels take their scalars as fp32
_SMALLEST = float(np.finfo(np.float32).tiny)


def integer(name: str, value: object, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise invalid(name, repr(value), "an integer")
    if least is not None and int(value) < least:
        raise invalid(name, value, f"an integer of at least {least}")
    if most is not None and int(value) > most:
        raise invalid(name, value, f"an integer of at most {most}")
    return int(value)


def size(name: str, value: object) -> int:
    """A size, which a tracer may hold as a symbol."""
    is_plain = isinstance(value, int) and not isinstance(value, bool) and value >= 0
    return value if is_plain or isinstance(value, torch.SymInt) else integer(name, value, 0)  # type: ignore[return-value]


def window(name: str, value: object) -> tuple[int, int]:
    """The left and right sides, with -1 for no bound."""
    if value is None:
        return -1, -1
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise invalid(name, repr(value), "a pair (left, right)")
    return _window_side(f"{name}[0]", value[0]), _window_side(f"{name}[1]", value[1])


def _window_side(name: str, side: object) -> int:
    if side is None:
        return -1
    size = integer(name, side)
    if size < 0:
        raise invalid(name, size, "a size of at least 0, or None for no bound")
    return size


def real(name: str, value: object) -> float:
    is_number = isinstance(value, float | numbers.Real) and not isinstance(value, bool)
    number: Any = value if isinstance(value, int) else float(value) if is_number else math.nan  # type: ignore[arg-type]
    if not (is_number and -_LARGEST <= number <= _LARGEST):  # torch.compile cannot trace isfinite
        raise invalid(name, repr(value), "a finite number")
    return float(number)


def positive(name: str, value: object) -> float:
    number = real(name, value)
    if not number >= _SMALLEST:
        raise invalid(name, number, "a number above 0, or None")
    return number


def probability(name: str, value: object) -> float:
    number = real(name, value)
    if not 0 <= number < 1:
        raise invalid(name, number, "a probability of at least 0 and below 1")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise invalid(name, repr(value), "True or False")
    return bool(value)


def alignment(name: str, value: object) -> str | int:
    if isinstance(value, str) and value.strip().lower() in ("bottom_right", "top_left"):
        return value.strip().lower()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise invalid(name, repr(value), "'bottom_right', 'top_left' or an integer offset")
    return int(value)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


def suggestion(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A hint that names the choice nearest to `word`, or nothing if none is near."""
    nearest = difflib.get_close_matches(word[:100], list(choices), n=1, cutoff=cutoff)
    return f" (did you mean '{nearest[0]}'?)" if nearest else ""


class NamedEnum(StrEnum):
    """An enum of strings that accepts its names in any letter case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return cls.__members__.get(value.strip().upper()) if isinstance(value, str) else None

    @classmethod
    def _parse(cls, name: str, value: object) -> Self:
        member = cls._missing_(value)
        if member is None:
            hint = suggestion(str(value).lower(), [choice.value for choice in cls])
            raise invalid(name, f"{value!r}{hint}", "one of " + ", ".join(cls))
        return member

    def __repr__(self) -> str:
        return repr(self.value)
