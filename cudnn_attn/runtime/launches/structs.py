"""A kernel's params in a launch's own memory. The launch writes the fields that hold symbols."""

import ctypes
from array import array
from typing import Any, cast

from cudnn_attn.runtime.launches.primitives import current, step
from cudnn_attn.runtime.launches.recording import Recording
from cudnn_attn.runtime.launches.symbols import Stage, Symbol
from cudnn_attn.runtime.params import P, fields_of, packed

_Field = tuple[int, int, str, Symbol]  # its offset and size, its format or "" for a struct


def in_memory(params: tuple[Any, ...]) -> Any:
    """A ctypes pointer to the struct."""
    recording = current()
    if recording is None:
        return ctypes.c_char_p(cast(bytes, packed(params)))
    memory = _written(recording, params)
    return ctypes.pointer((ctypes.c_int64 * len(memory)).from_buffer(memory))


def as_bytes(params: P) -> P:
    """`packed`, for a struct that may hold symbols."""
    recording = current()
    return cast(
        P, packed(params) if recording is None else step(bytes, _written(recording, params))
    )


def _written(recording: Recording, params: tuple[Any, ...]) -> "array[int]":
    """Kernels that get the same struct share its memory."""
    if id(params) in recording.structs:
        return cast("array[int]", recording.structs[id(params)][1])
    fields: list[_Field] = []
    memory = array("q", cast(bytes, packed(_without_symbols(params, 0, fields))))
    raw = memoryview(memory).cast("B")
    views = {"q": memory, "i": raw.cast("i"), "f": raw.cast("f"), "": raw}
    for offset, size, form, symbol in fields:
        where = offset // size if form else slice(offset, offset + size)
        stage = Stage.SIZES if symbol.stage is Stage.SIZES else Stage.STEPS
        lines = recording.size_writes if stage is Stage.SIZES else recording.lines[stage]
        lines.append(recording.line(stage, "{}[{}] = {}", (views[form], where, symbol)))
    recording.structs[id(params)] = params, memory
    return memory


def _without_symbols(params: Any, start: int, found: list[_Field]) -> Any:
    values = list(params)
    for i, (offset, size, form, stride) in enumerate(fields_of(cast(Any, type(params)))):
        x, offset = values[i], start + offset
        if type(x) is int or type(x) is bytes:
            continue
        if issubclass(type(x), Symbol):
            found += [(offset, size, form, x)] * (not x.is_pinned)
            values[i] = x.value if x.is_pinned else 0 if form else b""
        elif stride:
            values[i] = [_without_symbols(y, offset + j * stride, found) for j, y in enumerate(x)]
        elif not form:
            values[i] = _without_symbols(x, offset, found)
    return packed(tuple.__new__(type(params), values))
