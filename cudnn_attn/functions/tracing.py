"""Runs a function on `torch.fx` proxies, and records what it does as steps.

That takes some tens of microseconds for each operation, and so is done at every call. Whatever the
function reads, from a closure, a global or an attribute, is then that call's own.
"""

import contextlib
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx
from torch.nn import functional

from cudnn_attn.checks.tensors import has_memory
from cudnn_attn.errors import UnsupportedError, invalid
from cudnn_attn.functions import dtypes, program
from cudnn_attn.functions.composites import ALIASES, COMPOSITES, is_known, is_operation
from cudnn_attn.functions.decompositions import IrreducibleError, Operand, decomposed
from cudnn_attn.functions.dtypes import DTYPES, KIND_OF_DTYPE, NAMES, NARROW
from cudnn_attn.functions.indexing import Indexed, embedding
from cudnn_attn.functions.program import INPUTS, Step, Traced

T = TypeVar("T")

_NO_GRAPH = fx.Graph()  # a proxy asks it for names, and no node is added to it
# Beside a float of 16 bits, PyTorch keeps a number in fp32 for these.
_KEEP_NUMBERS = {
    "cpu": ("mul", "div", "floor_divide"),
    "cuda": ("add", "sub", "mul", "div", "floor_divide"),
}
# Their results need no narrowing.
_CLOSED = ("where", "minimum", "maximum", "detach", *program.BITWISE[:3])
_FLOATS = float, torch.SymFloat
_INTEGERS = int, torch.SymInt
_NUMBERS = bool, *_FLOATS, *_INTEGERS
_OF_PARTS = ("detach", "to", "float", "double")  # these may come before a tensor's last index
_IGNORED = ("device", "inplace")


class Value(fx.Proxy):
    """One number of each score. To the function it looks like a tensor with no axes."""

    shape, ndim, is_overwritten = torch.Size(), 0, False

    def __init__(
        self, recorder: "Recorder", number: int, dtype: torch.dtype, may_grow: bool = False
    ) -> None:
        """`may_grow` marks an int32 that eager PyTorch would hold as an int64, such as an index."""
        self.tracer, self.number, self.may_grow = recorder, number, may_grow
        self.dtype, self.device = dtype, recorder.device or torch.device("cpu")

    def __repr__(self) -> str:
        return f"a traced {self.dtype}"

    def copy(self) -> "Value":
        return Value(self.tracer, self.number, self.dtype, self.may_grow)  # type: ignore[arg-type]


class Recorder(fx.proxy.TracerBase):
    graph = _NO_GRAPH

    def __init__(self, name: str, device: torch.device | None, bakes_numbers: bool = False) -> None:
        """`name` is the function's argument. With no `device`, a captured tensor sets it."""
        self.name, self.device, self.bakes_numbers = name, device, bakes_numbers
        self.inputs = [Value(self, i, DTYPES[kind], True) for i, kind in enumerate(INPUTS)]
        self.integer = torch.int32  # the dtype of the indices, and of what Python's integers make
        self.most_tensors = program.MOST_TENSORS
        self.steps: list[Step] = []
        self.numbers: list[float] = []
        self.tensors: list[Tensor] = []
        self.symbols: dict[tuple[str, torch.dtype], Tensor] = {}

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError({self.name: f"cannot use {what}"})

    def to_bool(self, obj: fx.Proxy) -> NoReturn:
        self.refuse("a traced value in `if`, `and`, `or`, `min` or `max`: use torch.where, & and |")

    def iter(self, obj: fx.Proxy) -> NoReturn:
        self.refuse("a loop over a traced value")

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        name = (target if isinstance(target, str) else target.__name__).strip("_")
        if isinstance(target, str) and target.endswith("_") and not target.endswith("__"):
            self.refuse(f"the in-place operation `{target}`")
        if name == "getitem":
            return self.index(*args)
        if target is functional.embedding:
            return embedding(self, *args, **kwargs)
        if name in _OF_PARTS and isinstance(args[0], Indexed):
            rest = [x.dtype if isinstance(x, Value) else x for x in args[1:]]
            return args[0].pointwise(getattr(Tensor, name), *rest, **kwargs)
        if name == "where" and kind == "call_method" and len(args) == 3:
            args, target = (args[1], args[0], args[2]), torch.where
        if is_known(name := ALIASES.get(name, name), args, kwargs):
            return self.call(name, args, kwargs)
        function = getattr(Tensor, target, None) if isinstance(target, str) else target
        if not callable(function) or function is getattr:
            self.refuse(f"the operation `{args[1] if function is getattr else name}`")
        return self.decompose(name, function, args, kwargs)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_operation(name, args, kwargs):
            return self.apply(name, *args)
        try:
            return COMPOSITES[name](self, *args, **kwargs)
        except TypeError:
            self.refuse(f"the operation `{name}` with these arguments")

    def decompose(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Value:
        values: list[Any] = []

        def described(x: Any) -> Any:
            x = self.scalar(x) if isinstance(x, Tensor | fx.Proxy | numbers.Real) else x
            if isinstance(x, Value):
                values.append(x)
                return Operand(len(values) - 1, x.dtype)
            return tuple(x) if isinstance(x, list) else self.settled(x)

        def actual(x: Any) -> Any:
            return values[x.number] if isinstance(x, Operand) else x

        args = [*map(described, args)]
        kwargs = {key: described(x) for key, x in kwargs.items() if key not in _IGNORED}
        try:
            calls, result = decomposed(function, torch.get_default_dtype(), *args, **kwargs)
        except IrreducibleError as error:
            self.refuse(
                f"the operation `{name}`" + f", which needs `{error}`" * (str(error) != name)
            )
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            self.refuse(f"the operation `{name}` with these arguments: {error}")
        for step, given, named in calls:
            named = {key: actual(x) for key, x in named.items()}
            values.append(self.call(step, [*map(actual, given)], named))
        return self.cast(actual(result), result.dtype)

    def add(self, op: str, kind: str, *args: float) -> Value:
        self.steps.append(step := Step(op, kind, args))
        return Value(self, len(INPUTS) + len(self.steps) - 1, DTYPES[step.result])

    def apply(self, op: str, *given: Any) -> Value:
        """With PyTorch's promotion of types."""
        args = [self.scalar(x) for x in given]
        if op == "pow" and isinstance(args[1], torch.SymInt):  # a small one is written out
            args[1] = int(args[1])
        condition = [self.cast(args.pop(0), torch.bool)] if op == "where" else []
        dtype = self.promoted(op, args)
        if (op in program.ROUNDINGS or op == "detach") and not dtype.is_floating_point:
            return self.cast(args[0], dtype)
        if dtype.is_floating_point and op.startswith("bitwise"):
            self.refuse(f"`{op}` on a float")
        if dtype is torch.bool and op in ("sub", "neg", *program.DIVISIONS, *program.BITWISE[3:]):
            self.refuse(f"`{op}` on a bool")
        if op == "pow":
            result = self.power(args[0], args[1], dtype)
        else:
            # A division by an integer that the compiler knows costs a tenth as much.
            bakes = op in program.DIVISIONS and not dtype.is_floating_point
            values = [self.operand(op, x, dtype, bakes and i == 1) for i, x in enumerate(args)]
            kind = "bool" if op in program.COMPARISONS else KIND_OF_DTYPE[dtype]
            result = self.add(op, kind, *(x.number for x in condition + values))
        if op in program.COMPARISONS:
            return result
        result = Value(self, result.number, dtype) if op in _CLOSED else self.cast(result, dtype)
        result.may_grow = _may_grow(args)
        return result

    def promoted(self, op: str, args: Sequence[Any]) -> torch.dtype:
        """The dtype that an operation works in. A Python number changes only its category."""
        dtype = torch.bool
        for x in args:
            dtype = torch.promote_types(dtype, x.dtype) if isinstance(x, Value) else dtype
        if dtype.is_floating_point:
            return dtype
        makes_floats = op == "div" or (op in program.OF_FLOATS and op not in program.ROUNDINGS)
        if makes_floats or any(type(x) in _FLOATS for x in args):
            return dtypes.default_float()
        integers = [x for x in args if type(x) in _INTEGERS]
        dtype = self.integer if dtype is torch.bool and integers else dtype
        if dtype is torch.int32 and _may_grow(args):
            if not all(dtypes.holds(dtype, x) for x in integers):
                return torch.int64
            if op == "pow" and not _is_small_power(args[1]) and self.depend_on_positions(args):
                return torch.int64
        return dtype

    def depend_on_positions(self, args: Sequence[Any]) -> bool:
        inputs = program.dependencies(self.steps)
        return any(inputs[x.number] & {3, 4} for x in args if isinstance(x, Value))

    def operand(self, op: str, x: Any, dtype: torch.dtype, bakes: bool = False) -> Value:
        if not isinstance(x, Value) and dtype is not torch.bool:
            if dtype.is_floating_point:
                keeps = op in _KEEP_NUMBERS.get(self.device.type if self.device else "cpu", ())
                dtype = DTYPES[KIND_OF_DTYPE[dtype]] if keeps else dtype
            elif op != "where" and dtypes.holds(torch.int64, x):
                x = dtypes.wrapped(dtype, x)
        return self.cast(x, dtype, bakes)

    def power(self, base: Any, exponent: Any, dtype: torch.dtype) -> Value:
        """Not yet narrowed to `dtype`."""
        kind = KIND_OF_DTYPE[dtype]
        if _is_small_power(exponent):
            base, product = self.cast(base, dtype), self.cast(1, DTYPES[kind])
            for _ in range(exponent):
                product = self.add("mul", kind, base.number, product.number)
            return product
        if not dtype.is_floating_point:
            if dtype is torch.bool:
                self.refuse("`pow` on a bool")
            if type(exponent) is int and exponent < 0:
                self.refuse("a negative power of an integer")
        return self.add("pow", kind, *(self.cast(x, dtype).number for x in (base, exponent)))

    def scalar(self, x: Any) -> Any:
        """A `Value` or a Python number, which a compiler may hold as a symbol."""
        if type(x) is Value:
            return self.refuse("a value after an in-place operation") if x.is_overwritten else x
        if type(x) in _NUMBERS:
            return x
        if isinstance(x, torch.SymBool):
            return bool(x)
        if isinstance(x, numbers.Real):  # such as NumPy's
            return int(x) if isinstance(x, numbers.Integral) else float(x)
        if isinstance(x, Tensor) and x.numel() == 1:
            if x.device != self.device and x.device.type == "cpu" and not x.requires_grad:
                if has_memory(x):
                    return self.from_host(x)
                x = x.reshape(())
            return self.index(x, (0,) * x.dim())
        if isinstance(x, Indexed) and x.shape.numel() == 1:
            return x.squeeze()
        if isinstance(x, Tensor | Indexed):
            tensor = x if isinstance(x, Tensor) else x.tensor
            self.refuse(f"a tensor of shape {tuple(tensor.shape)} with an axis that has no index")
        self.refuse(f"a value of type {type(x).__name__}")

    def from_host(self, x: Tensor) -> Value:
        """A CPU tensor's one element goes as a number, and keeps its dtype."""
        number = x.item()
        if x.dtype is torch.int64 and dtypes.holds(self.integer, int(number)):
            return Value(self, self.cast(number, self.integer).number, self.integer, True)
        return self.cast(number, x.dtype)

    def cast(self, x: Any, dtype: torch.dtype, bakes: bool = False) -> Value:
        kind = KIND_OF_DTYPE.get(dtype) or self.refuse(f"dtype {dtype}")
        given = self.scalar(x)
        value = given if isinstance(given, Value) else self.constant(given, dtype, bakes)
        if value is not given and not dtype.is_floating_point:
            return Value(self, value.number, dtype)
        if value.dtype is dtype:
            return value
        if KIND_OF_DTYPE[value.dtype] != kind:
            value = self.add("cast", kind, value.number)
        if dtype in NARROW:
            value = self.add("cast", NAMES[dtype], value.number)
        return Value(self, value.number, dtype)

    def constant(self, x: Any, dtype: torch.dtype, bakes: bool) -> Value:
        bakes = bakes or self.bakes_numbers or len(self.numbers) == program.MOST_NUMBERS
        if dtype.is_floating_point and type(x) in (torch.SymFloat, torch.SymInt):
            return self.load(self.as_tensor(x, DTYPES[KIND_OF_DTYPE[dtype]]), ())
        x = self.settled(x) if bakes or type(x) is torch.SymFloat else x
        if dtype.is_floating_point:
            x = float(x)
        elif dtype is torch.bool:
            x = int(bool(x))
        else:
            x = x if isinstance(x, torch.SymInt) or not abs(x) < 2**64 else int(x)
            if not dtypes.holds(dtype, x):
                self.refuse(f"{x} as an integer of {dtype}")
        if bakes:
            return self.add("literal", KIND_OF_DTYPE[dtype], x)
        self.numbers.append(x)
        return self.add("number", KIND_OF_DTYPE[dtype], len(self.numbers) - 1)

    def as_tensor(self, symbol: Any, dtype: torch.dtype) -> Tensor:
        """No operator takes a symbolic float."""
        if (key := (str(symbol), dtype)) not in self.symbols:
            self.symbols[key] = torch.zeros((), dtype=dtype, device=self.device) + symbol
        return self.symbols[key]

    def settled(self, x: Any) -> Any:
        """A symbol's value, as a guard. The compiler's cache would lose one on a float."""
        if isinstance(x, torch.SymFloat):
            self.refuse("a float that the compiler holds as a symbol, except in arithmetic")
        return int(x) if isinstance(x, torch.SymInt) else x

    def index(self, source: Any, indices: Any) -> Any:
        if not isinstance(source, Tensor | Indexed):
            self.refuse("more indices than a tensor has axes")
        indices = indices if isinstance(indices, tuple) else (indices,)
        if isinstance(source, Indexed):
            return source.at(indices)
        if len(indices) == source.dim() and all(type(x) in (Value, int) for x in indices):
            return self.load(source, [*map(self.scalar, indices)])
        return Indexed(self, source).at(indices)

    def load(self, source: Tensor, places: Sequence[Any]) -> Value:
        kinds = [_dtype_of(x) for x in places]
        if any(x.is_floating_point or x is torch.bool for x in kinds):
            self.refuse("an index that is no integer")
        values = [self.cast(x, dtype).number for x, dtype in zip(places, kinds, strict=True)]
        op = "learn" if source.requires_grad and torch.is_grad_enabled() else "load"
        slot = self.capture(source)
        return Value(self, self.add(op, NAMES[source.dtype], slot, *values).number, source.dtype)

    def capture(self, tensor: Tensor) -> int:
        for i, known in enumerate(self.tensors):
            if known is tensor:
                return i
        if tensor.dim() or tensor.device.type != "cpu":
            self.device = self.device or tensor.device
        device = self.device if tensor.dim() else None  # `finish` moves one with no axes
        program.check_captured(f"{self.name}'s captured tensor", tensor, device or tensor.device)
        if len(self.tensors) == self.most_tensors:
            self.refuse(f"more than {program.MOST_TENSORS} captured tensors")
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def _dtype_of(x: Any) -> torch.dtype:
    if isinstance(x, Value):
        return x.dtype
    if isinstance(x, bool | float | torch.SymFloat):
        return torch.bool if isinstance(x, bool) else torch.float32
    return torch.int32 if dtypes.holds(torch.int32, x) else torch.int64


def _may_grow(args: Sequence[Any]) -> bool:
    """As soon as one int32 does, since that one would promote the others."""
    values = [x for x in args if isinstance(x, Value) and x.dtype is not torch.bool]
    return not values or any(x.may_grow and x.dtype is torch.int32 for x in values)


def _is_small_power(exponent: Any) -> bool:
    return type(exponent) is int and 0 < exponent <= 8


def trace_score_mod(function: object, device: torch.device) -> Traced:
    return _outside_dynamo(trace)(function, "score_mod", device)


def trace_mask_mod(function: object, device: torch.device | None) -> Traced:
    return _outside_dynamo(trace)(function, "mask_mod", device)


def _outside_dynamo(trace: Callable[..., Traced]) -> Callable[..., Traced]:
    """As a decorator, `disable` would import the compiler along with this package."""
    return torch.compiler.disable(trace) if torch.compiler.is_dynamo_compiling() else trace


def with_trace(use: Callable[[Any], T], function: object, name: str, *options: Any) -> T:
    """`use(trace(...))`, with no graph break. Under Dynamo, `use` gets a `Pending`."""
    if not torch.compiler.is_dynamo_compiling():
        return use(trace(function, name, *options))
    from cudnn_attn.functions import dynamo

    return dynamo.with_trace(use, function, name, *options)


def trace(function: Any, name: str, *options: Any) -> Traced:
    """With the arguments of `inputs_of`."""
    inputs = inputs_of(name, *options)
    names = ", ".join(("score", "b", "h", "q_idx", "kv_idx")[-len(inputs) :])
    if not callable(function):
        raise invalid(name, type(function).__name__, f"a function of ({names})")
    with contextlib.nullcontext() if name == "score_mod" else torch.no_grad():
        try:
            result = function(*inputs)
        except TypeError as error:  # such as a wrong signature, or `math.exp` of a traced value
            raise invalid(name, f"one that raises: {error}", f"a function of ({names})") from error
        return finish(inputs[0].tracer, result)


def inputs_of(
    name: str, device: torch.device | None, most_tensors: int = program.MOST_TENSORS
) -> tuple[Any, ...]:
    """Those of a "score_mod" or a "mask_mod", with a new recorder."""
    recorder = Recorder(name, device)
    recorder.most_tensors = most_tensors
    if name == "score_mod":
        return tuple(recorder.inputs)
    recorder.integer = torch.int64  # as in `create_mask`
    return tuple(recorder.cast(x, torch.int64) for x in recorder.inputs[1:])


def finish(recorder: Recorder, result: Any) -> Traced:
    result, dtype = recorder.scalar(result), torch.float32
    if recorder.name == "mask_mod" and (dtype := _dtype_of(result)) is not torch.bool:
        raise invalid("mask_mod", f"one that returns a {dtype}", "a result that is bool")
    last = recorder.cast(result, dtype).number
    recorder.add("cast", KIND_OF_DTYPE[dtype], last)  # so that it is the last value
    steps, device = recorder.steps, recorder.device
    tensors = tuple(x if device in (None, x.device) else x.to(device) for x in recorder.tensors)
    recorder.tensors.clear()  # it is in a reference cycle with its values
    if any(step.kind in program.HALVES and step.op == "cast" for step in steps):
        steps = dtypes.without_idle_roundings(steps)
    text = program.reaching(program.as_text(steps), tensors)
    return Traced(text, tuple(recorder.numbers), tensors)
