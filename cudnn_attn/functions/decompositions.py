"""What PyTorch's own decompositions make of a function, in the operations that a recorder knows."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.functions import composites
from cudnn_attn.runtime.torch_private import DispatchMode, decomposition_of


class Operand(NamedTuple):
    """One of the function's traced arguments, or after those, the result of a `Call`."""

    number: int
    dtype: torch.dtype


class Call(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Decomposition(NamedTuple):
    calls: list[Call]
    result: Operand


class IrreducibleError(Exception):
    """It holds the name of an operation that is neither known nor made of others."""


@functools.lru_cache(maxsize=1024, typed=True)
def decomposed(
    function: Callable[..., Any], default_dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Decomposition:
    """A thread of its own has none of the caller's modes, transforms and autocast."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_Decomposer().run, function, args, kwargs).result()


class _Decomposer(DispatchMode):
    """Runs the function on meta tensors, which have no value that it could bake in."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.tensors: list[Tensor] = []  # by their operands' numbers

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Decomposition:
        def given(x: Any) -> Any:
            if not isinstance(x, Operand):
                return x
            self.tensors.append(torch.empty((), dtype=x.dtype, device="meta"))
            return self.tensors[-1]

        args, kwargs = [*map(given, args)], {name: given(x) for name, x in kwargs.items()}
        with self:
            result = function(*args, **kwargs)
        if not isinstance(result, Tensor):
            raise TypeError(f"it gives a {type(result).__name__}")
        return Decomposition(self.calls, self.operand(result))

    def operand(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        for number, known in enumerate(self.tensors):
            if known is x:
                return Operand(number, x.dtype)
        raise TypeError("it makes a tensor of its own")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name == "detach":  # PyTorch's factories end in it
            name = "clone"
        if "out" in kwargs or (name.endswith("_") and not name.startswith("__")):
            raise IrreducibleError(name)
        if not composites.is_known(name := composites.ALIASES.get(name, name), args, kwargs):
            with self:
                rule = decomposition_of(func)
                result = rule(*args, **kwargs) if rule else func.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise IrreducibleError(name)
            return result
        named = {key: self.operand(x) for key, x in kwargs.items()}
        self.calls.append(Call(name, tuple(map(self.operand, args)), named))
        self.tensors.append(result := func(*args, **kwargs))
        return result
