"""PyTorch's other names for a program's operations, and the functions that are made of several.

Each of `COMPOSITES` takes the recorder, and then the arguments of PyTorch's function.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from cudnn_attn.functions.dtypes import NARROW

ALIASES = {
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
    **{"truediv": "div", "true_divide": "div", "divide": "div", "floordiv": "floor_divide"},
    **{"mod": "remainder", "subtract": "sub", "multiply": "mul", "negative": "neg"},
    **{"min": "minimum", "max": "maximum", "absolute": "abs", "clip": "clamp"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{"type": "to", "type_as": "to"},
}


def _to(r: Any, x: Any, *args: Any, dtype: Any = None, device: Any = None) -> Any:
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


def _full(r: Any, like: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return _to(r, fill_value, dtype or like.dtype)


def _new_full(r: Any, like: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    return r.refuse("a new tensor with axes") if size else _full(r, like, fill_value, **options)


def _logical(op: str) -> Callable[..., Any]:
    return lambda r, *args: r.apply(f"bitwise_{op}", *(r.cast(x, torch.bool) for x in args))


def _converter(dtype: torch.dtype) -> Callable[..., Any]:
    return lambda r, x: r.cast(x, dtype)


def _rounded_once(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def composite(r: Any, x: Any, *, inplace: bool = False) -> Any:
        is_half = x.dtype in NARROW and x.dtype.is_floating_point
        return r.cast(function(x.float()), x.dtype) if is_half else function(x)

    return composite


def _reflected(op: str) -> Callable[..., Any]:
    return lambda r, a, b: r.apply(op, b, a)


def _softplus(x: Any) -> Any:
    return torch.where(x > 20, x, x.clamp(max=20).exp().log1p())


COMPOSITES: dict[str, Callable[..., Any]] = {
    "to": _to,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda r, x, max: _clamp(r, x, None, max),
    "div": _divide,
    "masked_fill": lambda r, x, mask, value: r.apply("where", mask, value, x),
    "relu": lambda r, x, inplace=False: torch.where(x <= 0, 0, x),
    "silu": _rounded_once(lambda x: x * x.sigmoid()),
    "gelu": _rounded_once(lambda x: x * (1 + (x * math.sqrt(0.5)).erf()) * 0.5),
    "softplus": _rounded_once(_softplus),
    "square": lambda r, x: x * x,
    "reciprocal": lambda r, x: 1 / x,
    "sign": lambda r, x: ((x > 0).int() - (x < 0).int()).to(x),
    "log10": _rounded_once(lambda x: x.log() / math.log(10)),
    "isnan": lambda r, x: x != x,
    "isinf": lambda r, x: x.abs() == math.inf,
    "isfinite": lambda r, x: x.abs() < math.inf,
    "full_like": _full,
    "zeros_like": lambda r, x, **options: _full(r, x, 0, **options),
    "ones_like": lambda r, x, **options: _full(r, x, 1, **options),
    "new_full": _new_full,
    "new_zeros": lambda r, x, size, **options: _new_full(r, x, size, 0, **options),
    "new_ones": lambda r, x, size, **options: _new_full(r, x, size, 1, **options),
    **dict.fromkeys(("pos", "contiguous"), lambda r, x: x),
    "clone": lambda r, x: type(x)(r, r.scalar(x).number, x.dtype, x.may_grow),
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
    **{name: _converter(getattr(torch, name)) for name in ("bool", "short", "int", "long")},
    **{name: _converter(getattr(torch, name)) for name in ("half", "bfloat16", "float", "double")},
    **{"byte": _converter(torch.uint8), "char": _converter(torch.int8)},
    **{"rsub": _reflected("sub"), "rdiv": _reflected("div"), "rpow": _reflected("pow")},
}
