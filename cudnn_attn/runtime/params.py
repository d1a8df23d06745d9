"""A kernel's parameter struct, declared in Python as a `NamedTuple` with the same field names.

| Annotation | C type |
|---|---|
| `int`, `bool` or an `IntEnum` | Any 64-bit integer or pointer |
| `Int32`, `float` | `int`, `float` |
| Another `NamedTuple` | A nested struct. One that `to_c` has converted is quicker to pass |
| `TensorMap` | A `CUtensorMap`. These come first |
| `Annotated[tuple[T, ...], n]` | `T[n]`. Entries that are left out are zero |
"""

import ctypes
import functools
import typing
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

P = TypeVar("P", bound=tuple[Any, ...])
_PADDING = "padding_to_64"

Int32 = Annotated[int, "int32"]


class TensorMap(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_uint64 * 16),)


def to_c(params: P) -> P:
    """It then serves only as a kernel's parameters, or as a field of them."""
    converted: P = c_type(type(params))(*params)
    return converted


@functools.cache
def c_type(annotation: Any) -> Any:
    if annotation in (Int32, float):
        return ctypes.c_float if annotation is float else ctypes.c_int32
    if typing.get_origin(annotation) is Annotated:
        entries, count = typing.get_args(annotation)
        return c_type(typing.get_args(entries)[0]) * count
    if annotation is TensorMap:
        return TensorMap
    if issubclass(annotation, int):
        return ctypes.c_int64
    hints = typing.get_type_hints(annotation, include_extras=True)
    fields = [(name, c_type(hint)) for name, hint in hints.items()]
    struct = type(annotation.__name__, (ctypes.Structure,), {"_fields_": fields})
    if TensorMap in hints.values():  # C aligns it to 64 bytes, and so rounds up the size
        padding = [(_PADDING, ctypes.c_char * (-ctypes.sizeof(struct) % 64))]
        return type(annotation.__name__, (ctypes.Structure,), {"_fields_": fields + padding})
    return struct


@functools.cache
def assertions(entry: str, params: type) -> str:
    """C++ that compiles only if the kernel's argument is laid out as Python lays out `params`."""
    struct, name = c_type(params), f"{entry}_params"
    lines = [
        f"template <class P> P {name}_of(void (*)(P));",
        f"using {name} = decltype({name}_of({entry}));",
        f'static_assert(sizeof({name}) == {ctypes.sizeof(struct)}, "{entry}: the sizes differ");',
    ]
    for path, offset, size in _leaves(struct, "", 0):
        member = f"(({name} *)0)->{path[1:]}"
        # NVRTC has no offsetof, but its front end folds __INTADDR__ to a constant.
        holds = f"__INTADDR__(&{member}) == {offset} && sizeof({member}) == {size}"
        lines.append(f'static_assert({holds}, "{entry}: Python puts {path[1:]} elsewhere");')
    return "\n".join(lines)


def _leaves(kind: Any, path: str, offset: int) -> Iterator[tuple[str, int, int]]:
    if issubclass(kind, ctypes.Structure) and kind is not TensorMap:
        for name, field, *_ in (each for each in kind._fields_ if each[0] != _PADDING):
            yield from _leaves(field, f"{path}.{name}", offset + getattr(kind, name).offset)
    elif issubclass(kind, ctypes.Array):
        entry: Any = kind._type_
        for i in range(len(kind())):
            yield from _leaves(entry, f"{path}[{i}]", offset + i * ctypes.sizeof(entry))
    else:
        yield path, offset, ctypes.sizeof(kind)
