"""A kernel's parameter struct, declared in Python as a `NamedTuple` with the same field names.

| Annotation | C type |
|---|---|
| `int`, `bool` or an `IntEnum` | Any 64-bit integer or pointer |
| `Int32`, `float` | `int`, `float` |
| Another `NamedTuple` | A nested struct |
| `Annotated[tuple[T, ...], n]` | `T[n]`. Entries that are left out are zero |
"""

import ctypes
import functools
import typing
from collections.abc import Iterator
from typing import Annotated, Any, NewType

Int32 = NewType("Int32", int)


@functools.cache
def c_type(annotation: Any) -> Any:
    if typing.get_origin(annotation) is Annotated:
        entries, count = typing.get_args(annotation)
        return c_type(typing.get_args(entries)[0]) * count
    if annotation in (Int32, float):
        return ctypes.c_float if annotation is float else ctypes.c_int32
    if issubclass(annotation, int):
        return ctypes.c_int64
    hints = typing.get_type_hints(annotation, include_extras=True)
    fields = [(name, c_type(hint)) for name, hint in hints.items()]
    return type(annotation.__name__, (ctypes.Structure,), {"_fields_": fields})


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
    if issubclass(kind, ctypes.Structure):
        for name, field, *_ in kind._fields_:
            yield from _leaves(field, f"{path}.{name}", offset + getattr(kind, name).offset)
    elif issubclass(kind, ctypes.Array):
        entry: Any = kind._type_
        for i in range(len(kind())):
            yield from _leaves(entry, f"{path}[{i}]", offset + i * ctypes.sizeof(entry))
    else:
        yield path, offset, ctypes.sizeof(kind)
