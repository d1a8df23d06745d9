"""Errors in the words of the interface that was called."""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import Tensor

import cudnn_attn as ca

P = ParamSpec("P")
T = TypeVar("T")


def invalid(name: str, got: object, expected: str) -> ca.InvalidInputError:
    return ca.InvalidInputError(f"{name}: expected {expected}, got {got}")


def tensor(name: str, value: object, axes: str | None = None) -> Tensor:
    """`axes` lists them with commas between. One that is a digit must have that size."""
    if not isinstance(value, Tensor):
        raise invalid(name, type(value).__name__, "a tensor")
    if axes is not None:
        names = axes.split(", ")
        sizes = zip(names, value.shape, strict=False)
        if value.dim() != len(names) or any(a.isdigit() and n != int(a) for a, n in sizes):
            raise invalid(name, f"shape {tuple(value.shape)}", f"shape ({axes})")
    return value


def renaming(**names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes an adapter's errors name its own arguments, where the core's have other names."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def renamed(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except ca.InvalidInputError as error:
                start = r"^(?:seqs\.)?(\w+)"
                error.args = (re.sub(start, lambda m: names.get(m[1], m[1]), str(error)),)
                raise

        return renamed

    return decorate
