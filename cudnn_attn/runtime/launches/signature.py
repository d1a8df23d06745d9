"""Takes a call's arguments apart: into stand-ins for the recording, and guards for the launch."""

import dataclasses
import enum
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import has_memory
from cudnn_attn.runtime.launches.placeholders import Memory, Placeholder
from cudnn_attn.runtime.launches.recording import Launch, Recording, rebuilt
from cudnn_attn.runtime.launches.symbols import Stage, Symbol, refuse
from cudnn_attn.runtime.torch_private import tensor_guard

# By place in the arguments: the sizes, strides or integer there. One that has varied is None.
History = dict[str, tuple[int | None, ...]]

_MISS = "return NotImplemented"


class Signature:
    """A size, a stride or an integer is a constant until it has varied, and a symbol from then on.

    Tuples, lists, dicts and dataclasses are taken apart, and so is an object whose class names its
    attributes in `_recorded`. Of any other object only the type is tested, and it can be passed on.
    """

    def __init__(self, recording: Recording, history: History) -> None:
        self._recording, self._history, self._lines = recording, history, recording.signature
        self._tensors: dict[int, tuple[Symbol, Placeholder]] = {}
        self._numbers: list[tuple[str, tuple[Any, ...]]] = []  # an expression, with its stand-ins
        self._integers: list[tuple[str, Symbol]] = []
        self._objects = 0  # how often a tensor, or an object that is not taken apart, has occurred

    def arguments(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, Any]:
        """The table's key holds how many there are, and their names."""
        parts = self._items(args, "args", "")
        return parts, {n: self._walk(x, f"named[{n!r}]", n) for n, x in named.items()}

    def finish(self, result: object) -> Launch:
        recording, unpacking = self._recording, []
        sizes: list[str] = []
        for code, symbol in self._integers:
            if symbol.is_pinned:
                self._lines.append(f"if {code} != {recording.constant(symbol.value)}: {_MISS}")
        for code, numbers in self._numbers:
            symbols = [(i, x) for i, x in enumerate(numbers) if type(x) is Symbol]
            for i, x in symbols:
                value = recording.constant(x.value) if x.is_pinned else f"sizes[{len(sizes)}][{i}]"
                unpacking.append(f"{x.name} = {value}")
            sizes += [code] * any(not x.is_pinned for _, x in symbols)
        tensors = self._tensors.values()
        guard = tensor_guard(
            [tensor.value for tensor, _ in tensors],
            [_constants(x.shape) for _, x in tensors],
            [_constants(x.stride()) for _, x in tensors],
        )
        names = ", ".join(tensor.name for tensor, _ in tensors)
        self._lines.append(f"if not {recording.constant(guard)}({names}): {_MISS}")
        return recording.finish(result, sizes, unpacking)

    def _walk(self, x: Any, code: str, place: str) -> Any:
        kind, lines, constant = type(x), self._lines, self._recording.constant
        if x is None or kind is bool or issubclass(kind, torch.dtype | enum.Enum):
            lines.append(f"if {code} is not {x if x is None else constant(x)}: {_MISS}")
            return x
        symbol = Symbol(self._recording, Stage.GUARDS, x)
        name = symbol.name = code if code.isidentifier() else symbol.name
        lines += [f"{name} = {code}"] * (name != code)
        if issubclass(kind, Tensor):
            return self._tensor(x, symbol, place)
        if kind is int and (number := self._varying((x,), f"({name},)", place)[0]) is not x:
            lines.append(f"if type({name}) is not int: {_MISS}")
            self._integers.append((name, number))
            return number
        if kind in (int, float, str, bytes, torch.device):
            # 1 equals True and 5.0 equals 5, but the checks take only one of each.
            differs = f"type({name}) is not {constant(kind)} or {name} != {constant(x)}"
            lines.append(f"if {name} is not {constant(x)} and ({differs}): {_MISS}")
            return x
        objects, first = (self._objects, len(self._numbers)), len(lines)
        lines.append(f"if type({name}) is not {constant(kind)}: {_MISS}")
        if (copy := self._container(x, name, place)) is None:
            self._objects += 1
            return symbol
        if self._objects > objects[0]:
            self._recording.originals[id(copy)] = copy, symbol
        elif len(self._numbers) == objects[1] and _is_immutable(x):
            lines[first:] = f"if {name} is not {constant(x)}:", *(f" {y}" for y in lines[first:])
        return copy

    def _container(self, x: Any, name: str, place: str) -> Any:
        kind = type(x)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return tuple.__new__(kind, self._items(x, name, place))
        if kind in (tuple, list, torch.Size):
            self._lines.append(f"if len({name}) != {len(x)}: {_MISS}")
            return (list if kind is list else tuple)(self._items(x, name, place))
        if kind is dict:
            self._lines.append(f"if [*{name}] != {self._recording.constant([*x])}: {_MISS}")
            return dict(zip(x, self._items([*x.values()], f"{name}.values()", place), strict=True))
        if dataclasses.is_dataclass(kind):
            fields = [field.name for field in dataclasses.fields(kind)]
        elif not (fields := getattr(kind, "_recorded", [])):
            return None
        parts = {n: self._walk(getattr(x, n), f"{name}.{n}", f"{place}.{n}") for n in fields}
        return rebuilt(kind, parts)

    def _items(self, items: Any, code: str, place: str) -> list[Any]:
        names = [self._recording.new_name() for _ in items]
        self._lines += [f"{', '.join(names)}, = {code}"] * bool(names)
        return [self._walk(x, names[i], f"{place}[{i}]") for i, x in enumerate(items)]

    def _tensor(self, x: Tensor, symbol: Symbol, place: str) -> Placeholder:
        self._objects += 1
        if id(x) in self._tensors:  # the guard of the tensors refuses one that it gets twice
            first, placeholder = self._tensors[id(x)]
            self._lines.append(f"if {symbol.name} is not {first.name}: {_MISS}")
            return placeholder
        if not has_memory(x) or x.layout is not torch.strided or x.is_nested:
            refuse()
        shape = self._varying(tuple(x.shape), f"{symbol.name}.shape", f"{place}.shape")
        strides = self._varying(x.stride(), f"{symbol.name}.stride()", f"{place}.stride")
        memory = Memory(symbol, type(x), (shape, strides))
        memory.requires_grad = x.requires_grad
        placeholder = Placeholder(memory, x.dtype, x.device, x.is_neg())
        self._tensors[id(x)] = symbol, placeholder
        return placeholder

    def _varying(self, numbers: tuple[int, ...], code: str, place: str) -> tuple[Any, ...]:
        seen = self._history.setdefault(place := f"{place}/{len(numbers)}", numbers)
        if seen == numbers:
            return numbers
        seen = tuple(n if n == past else None for n, past in zip(numbers, seen, strict=True))
        self._history[place] = seen
        found = tuple(self._given(n) if seen[i] is None else n for i, n in enumerate(numbers))
        self._numbers.append((code, found))
        return found

    def _given(self, number: int) -> Symbol:
        symbol = Symbol(self._recording, Stage.SIZES, number)
        symbol.is_given = True
        return symbol


def _is_immutable(x: object) -> bool:
    if isinstance(x, tuple):
        return all(map(_is_immutable, x))
    return x is None or isinstance(x, int | float | str | torch.dtype)


def _constants(numbers: tuple[Any, ...]) -> list[int | None]:
    """None for those that may vary."""
    return [x if type(x) is int else x.value if x.is_pinned else None for x in numbers]
