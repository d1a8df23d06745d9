"""`Options`: the arguments of `attention` that are plain values, each declared once."""

import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import torch

from cudnn_attn.checks import values
from cudnn_attn.checks.values import Window
from cudnn_attn.descriptor.enums import engine_name
from cudnn_attn.errors import invalid
from cudnn_attn.runtime.launches import assumed

Check = Callable[[str, Any], Any]  # of an argument's name and value. It gives the normal form


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _count(name: str, value: object) -> int:
    return values.integer(name, value, 0)


def _window(name: str, value: object) -> Window:
    left, right = values.window(name, value)
    return None if left < 0 else left, None if right < 0 else right


def _deterministic(name: str, value: object) -> bool:
    return values.flag(name, value) or assumed(torch.are_deterministic_algorithms_enabled)


def _dtype(name: str, value: object) -> torch.dtype:
    if not isinstance(value, torch.dtype):
        raise invalid(name, repr(value), "a torch.dtype or None")
    return value


class Options(NamedTuple):
    """Each has its check, and the descriptor's field that takes it as it is, if there is one."""

    order: str  # of q's axes, which follows from `layout` and `seqs`
    causal: Annotated[bool, values.flag] = False
    window: Annotated[Window, _window] = (None, None)
    align: Annotated[str | int, values.alignment] = "bottom_right"
    sink_tokens: Annotated[int, _count, "sink_tokens"] = 0
    softcap: Annotated[float | None, _optional(values.positive), "softcap"] = None
    scale: Annotated[float | None, _optional(values.real), "attn_scale"] = None
    dropout_p: Annotated[float, values.probability, "dropout_probability"] = 0.0
    out_dtype: Annotated[torch.dtype | None, _optional(_dtype), "out_tensor_type"] = None
    deterministic: Annotated[bool, _deterministic, "deterministic"] = False
    sm_margin: Annotated[int, _count, "sm_margin"] = 0
    engine: Annotated[str | None, _optional(engine_name), "engine"] = None
    batch_invariant: Annotated[bool, values.flag, "batch_invariant"] = False
    has_max_scores: Annotated[bool, values.flag, "has_max_scores"] = False  # by `max_scores`
    bias_never_learns: Annotated[bool, values.flag, "bias_never_learns"] = False  # by a bool mask

    def descriptor_fields(self) -> dict[str, Any]:
        return {row[1]: getattr(self, name) for name, row in _ROWS.items() if len(row) > 1}


_HINTS = typing.get_type_hints(Options, include_extras=True)
_ROWS = {name: _HINTS[name].__metadata__ for name in Options._fields[1:]}
DEFAULTS = dict(Options._field_defaults)


def checked_options(given: Mapping[str, Any], order: str) -> Options:
    """From arguments by name. Those that are left out have their defaults."""
    checked = [row[0](name, given.get(name, DEFAULTS[name])) for name, row in _ROWS.items()]
    return Options(order, *checked)
