"""Python's names for a program's operations, and the functions that are made of several here.

PyTorch decomposes any other. It has no decomposition for these, or one that would hide an index's
bounds or take more operations. Each takes the recorder, and then PyTorch's arguments.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cudnn_attn.functions.dtypes import NARROW, default_float
from cudnn_attn.functions.program import OPERATIONS

ALIASES = {
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"min": "minimum", "max": "maximum", "clamp_min": "clamp"},
    **dict.fromkeys(("type", "_to_copy", "convert_element_type", "scalar_tensor"), "to"),
    **dict.fromkeys(("pos", "alias"), "clone"),
}


def is_known(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    has_options = name in ("gelu", "softplus") and bool(kwargs or args[1:])
    return is_operation(name, args, kwargs) or (name in COMPOSITES and not has_options)


def is_operation(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return name in OPERATIONS and not kwargs and len(args) == OPERATIONS[name][0]


def _to(r: Any, x: Any, *args: Any, dtype: Any = None, **placement: Any) -> Any:
    for given in (dtype, *args):
        given = given if isinstance(given, torch.dtype) else getattr(given, "dtype", None)
        if given is not None:
            return r.cast(x, given)
    return x


def _clamp(r: Any, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else r.apply("where", r.apply("lt", x, min), min, x)
    return x if max is None else r.apply("where", r.apply("gt", x, max), max, x)


def _divide(r: Any, a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode == "trunc":
        if r.promoted("fmod", [r.scalar(a), r.scalar(b)]).is_floating_point:
            return r.apply("trunc", r.apply("div", a, b))
        a = r.apply("sub", a, r.apply("fmod", a, b))
    return r.apply("floor_divide" if rounding_mode else "div", a, b)


def _full(r: Any, size: Any, fill_value: Any, *, dtype: Any = None, **placement: Any) -> Any:
    if size:
        r.refuse("a new tensor with axes")
    return r.cast(fill_value, dtype or default_float())


def _full_like(r: Any, like: Any, fill_value: Any, *, dtype: Any = None, **placement: Any) -> Any:
    return r.cast(fill_value, dtype or like.dtype)


def _rounded_once(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def composite(r: Any, x: Any) -> Any:
        is_half = x.dtype in NARROW and x.dtype.is_floating_point
        return r.cast(function(r.cast(x, torch.float32)), x.dtype) if is_half else function(x)

    return composite


def _reflected(op: str) -> Callable[..., Any]:
    return lambda r, a, b: r.apply(op, b, a)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "to": _to,
    "clone": lambda r, x, memory_format=None: r.scalar(x).copy(),
    "clamp": _clamp,
    "clamp_max": lambda r, x, max: _clamp(r, x, None, max),
    "div": _divide,
    "full": _full,
    "full_like": _full_like,
    "square": lambda r, x: x * x,
    "reciprocal": lambda r, x: 1 / x,
    "sign": lambda r, x: r.cast(r.cast(x > 0, torch.int32) - r.cast(x < 0, torch.int32), x.dtype),
    "log10": _rounded_once(lambda x: x.log() / math.log(10)),
    # Descriptor files hold the steps of these two, and PyTorch's differ.
    "gelu": _rounded_once(lambda x: x * (1 + (x * math.sqrt(0.5)).erf()) * 0.5),
    "softplus": _rounded_once(lambda x: torch.where(x > 20, x, x.clamp(max=20).exp().log1p())),
    "isfinite": lambda r, x: x.abs() < math.inf,
    **{"rsub": _reflected("sub"), "rdiv": _reflected("div"), "rpow": _reflected("pow")},
}
