"""A kernel's parameter struct, declared in Python as a `NamedTuple` with the same field names.

| Annotation | C type |
|---|---|
| `int`, `bool` or an `IntEnum` | Any 64-bit integer or pointer |
| `Int32`, `float` | `int`, `float` |
| Another `NamedTuple` | A nested struct. It may be given as `packed` has made it |
| `TensorMap` | A `CUtensorMap`, given as bytes. It comes first in its struct |
| `Annotated[tuple[T, ...], n]` | `T[n]` of structs. Entries that are left out are zero |
"""

import ctypes
import functools
import struct
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar, cast

P = TypeVar("P", bound=tuple[Any, ...])
_PADDING = "padding_to_64"

Int32 = Annotated[int, "int32"]

_SCALARS: dict[type, str] = {ctypes.c_int64: "q", ctypes.c_int32: "i", ctypes.c_float: "f"}
_SIZED = {Int32: ctypes.c_int32, float: ctypes.c_float}


class TensorMap(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_uint64 * 16),)


def packed(params: P) -> P:
    """The struct's bytes, which stand for it as a field of another. They are quicker to pass."""
    fields: Any = params
    if type(fields) is not bytes:
        pack, nested = _packer(type(params))
        fields = list(params)
        for i, is_array in nested:
            if type(field := fields[i]) is not bytes:
                fields[i] = b"".join(map(packed, field)) if is_array else packed(field)
        fields = pack(*fields)
    return cast(P, fields)


@functools.cache
def _packer(params: type) -> tuple[Callable[..., bytes], list[tuple[int, bool]]]:
    """Its `struct.pack`, and the places of its structs and arrays."""
    form, nested = "=", []
    for i, (offset, size, scalar, stride) in enumerate(fields_of(params)):
        form += f"{offset - struct.calcsize(form)}x{scalar or f'{size}s'}"
        nested += [] if scalar else [(i, stride > 0)]
    padding = ctypes.sizeof(c_type(params)) - struct.calcsize(form)
    return struct.Struct(f"{form}{padding}x").pack, nested


@functools.cache
def fields_of(params: type) -> list[tuple[int, int, str, int]]:
    """Each one's offset and size, its format if it is a scalar, and an array's stride."""
    kind = c_type(params)
    return [
        (
            getattr(kind, name).offset,
            ctypes.sizeof(field),
            _SCALARS.get(field, ""),
            ctypes.sizeof(field._type_) if issubclass(field, ctypes.Array) else 0,
        )
        for name, field in kind._fields_
        if name != _PADDING
    ]


@functools.cache
def c_type(annotation: Any) -> Any:
    if annotation in _SIZED:
        return _SIZED[annotation]
    if typing.get_origin(annotation) is Annotated:
        entries, count = typing.get_args(annotation)
        return c_type(typing.get_args(entries)[0]) * count
    if annotation is TensorMap:
        return TensorMap
    if issubclass(annotation, int):
        return ctypes.c_int64
    hints = typing.get_type_hints(annotation, include_extras=True)
    fields = [(name, c_type(hint)) for name, hint in hints.items()]
    plain = type(annotation.__name__, (ctypes.Structure,), {"_fields_": fields})
    if not _starts_with_map(plain):
        return plain
    padding = (_PADDING, ctypes.c_char * (-ctypes.sizeof(plain) % 64))  # C aligns such a struct
    return type(annotation.__name__, (ctypes.Structure,), {"_fields_": [*fields, padding]})


def _starts_with_map(kind: Any) -> bool:
    return kind is TensorMap or (
        hasattr(kind, "_fields_") and _starts_with_map(kind._fields_[0][1])
    )


@functools.cache
def assertions(entry: str, params: type) -> str:
    """C++ that compiles only if the kernel's argument is laid out as Python lays out `params`."""
    kind, name = c_type(params), f"{entry}_params"
    lines = [
        f"template <class P> P {name}_of(void (*)(P));",
        f"using {name} = decltype({name}_of({entry}));",
        f'static_assert(sizeof({name}) == {ctypes.sizeof(kind)}, "{entry}: the sizes differ");',
    ]
    for path, offset, leaf in _leaves(kind, "", 0):
        member, size = f"(({name} *)0)->{path[1:]}", ctypes.sizeof(leaf)
        # NVRTC has no offsetof, but its front end folds __INTADDR__ to a constant.
        holds = f"__INTADDR__(&{member}) == {offset} && sizeof({member}) == {size}"
        lines.append(f'static_assert({holds}, "{entry}: Python puts {path[1:]} elsewhere");')
    return "\n".join(lines)


def _leaves(kind: Any, path: str, offset: int) -> Iterator[tuple[str, int, Any]]:
    if issubclass(kind, ctypes.Structure) and kind is not TensorMap:
        for name, field, *_ in (each for each in kind._fields_ if each[0] != _PADDING):
            yield from _leaves(field, f"{path}.{name}", offset + getattr(kind, name).offset)
    elif issubclass(kind, ctypes.Array):
        entry: Any = kind._type_
        for i in range(len(kind())):
            yield from _leaves(entry, f"{path}[{i}]", offset + i * ctypes.sizeof(entry))
    else:
        yield path, offset, kind
