"""Runs a function on `torch.fx` proxies, and records what it does as steps.

That takes some tens of microseconds for each operation, and so is done at every call. Whatever the
function reads, from a closure, a global or an attribute, is then that call's own.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from cudnn_attn.errors import UnsupportedError, invalid
from cudnn_attn.functions import program
from cudnn_attn.functions.composites import ALIASES, COMPOSITES
from cudnn_attn.functions.program import INPUTS, KIND_OF, KINDS, OPERATIONS, Step, Traced

DTYPES = dict(zip(KINDS, (torch.bool, torch.int32, torch.int64, torch.float32), strict=True))
_NO_GRAPH = fx.Graph()  # a proxy asks it for names, and no node is added to it


class Value(fx.Proxy):
    """One number of each score. To the function it looks like a tensor with no axes."""

    shape, ndim = torch.Size(), 0

    def __init__(self, recorder: "Recorder", number: int, kind: str) -> None:
        self.tracer, self.number, self.kind = recorder, number, kind
        self.dtype, self.device = DTYPES[kind], recorder.device or torch.device("cpu")

    def __repr__(self) -> str:
        return f"a traced {self.kind}"


class _Indexed(fx.Proxy):
    """A captured tensor that still lacks some of its indices, as `table[h]` in `table[h][q]`."""

    def __init__(self, recorder: "Recorder", tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tracer, self.tensor, self.indices = recorder, tensor, indices

    def __repr__(self) -> str:
        return f"a part of a tensor of shape {tuple(self.tensor.shape)}"


class Recorder(fx.proxy.TracerBase):
    graph = _NO_GRAPH

    def __init__(self, name: str, device: torch.device | None, bakes_numbers: bool = False) -> None:
        """`name` is the function's argument. With no `device`, a captured tensor sets it."""
        self.name, self.device, self.bakes_numbers = name, device, bakes_numbers
        self.inputs = [Value(self, i, kind) for i, kind in enumerate(INPUTS)]
        self.steps: list[Step] = []
        self.numbers: list[float] = []
        self.tensors: list[Tensor] = []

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
        name = ALIASES.get(name, name)
        if name in OPERATIONS and not kwargs and len(args) == OPERATIONS[name][0]:
            is_method = name == "where" and kind == "call_method"
            return self.apply(name, *((args[1], args[0], args[2]) if is_method else args))
        try:
            if name in COMPOSITES:
                return COMPOSITES[name](self, *args, **kwargs)
        except TypeError:
            pass
        is_known = name in OPERATIONS or name in COMPOSITES
        self.refuse(f"the operation `{name}`" + " with these arguments" * is_known)

    def add(self, op: str, kind: str, *args: float) -> Value:
        self.steps.append(Step(op, kind, args))
        return Value(self, len(INPUTS) + len(self.steps) - 1, KIND_OF.get(kind, kind))

    def apply(self, op: str, *given: Any) -> Value:
        """With PyTorch's promotion of types."""
        args = [self.scalar(x) for x in given]
        condition = [self.cast(args.pop(0), "bool")] if op == "where" else []
        kind = max(map(_kind_of, args), key=KINDS.index)
        if op in ("floor", "ceil", "trunc", "round") and kind != "float":
            return self.cast(args[0], kind)
        if kind == "float" and op.startswith("bitwise"):
            self.refuse(f"`{op}` on a float")
        if op == "pow" and type(power := args[1]) is int and 0 < power <= 8:
            return self.apply(
                "mul", args[0], self.apply(op, args[0], power - 1) if power > 1 else 1
            )
        if op in program.OF_FLOATS or op == "div" or (op == "pow" and kind == "float"):
            kind = "float"
        elif op == "pow":  # exact for as long as a float is
            return self.cast(self.apply(op, self.cast(args[0], "float"), args[1]).round(), kind)
        elif kind == "bool" and op in ("sub", "neg", *program.DIVISIONS, *program.BITWISE[3:]):
            self.refuse(f"`{op}` on a bool")
        # A division by an integer that the compiler knows costs a tenth as much.
        bakes = op in program.DIVISIONS and kind != "float"
        values = condition + [self.cast(x, kind, bakes and i == 1) for i, x in enumerate(args)]
        return self.add(
            op, "bool" if op in program.COMPARISONS else kind, *(x.number for x in values)
        )

    def scalar(self, x: Any) -> Any:
        """A `Value` or a Python number."""
        if isinstance(x, Value | bool | int | float):
            return x
        if isinstance(x, numbers.Real):  # such as NumPy's
            return int(x) if isinstance(x, numbers.Integral) else float(x)
        if isinstance(x, Tensor) and x.numel() == 1:
            if x.device != self.device and x.device.type == "cpu" and not x.requires_grad:
                return x.item()
            return self.index(x if x.dim() else x.to(self.device or x.device), (0,) * x.dim())
        if isinstance(x, Tensor | _Indexed):
            tensor = x if isinstance(x, Tensor) else x.tensor
            self.refuse(f"a tensor of shape {tuple(tensor.shape)} with an axis that has no index")
        self.refuse(f"a value of type {type(x).__name__}")

    def cast(self, x: Any, kind: str, bakes: bool = False) -> Value:
        if isinstance(x := self.scalar(x), Value):
            return x if x.kind == kind else self.add("cast", kind, x.number)
        if kind in ("int", "long") and not -(2**63) < x < 2**63:
            self.refuse(f"{x} as an integer")
        number = float(x) if kind == "float" else int(bool(x) if kind == "bool" else x)
        if bakes or self.bakes_numbers or len(self.numbers) == program.MOST_NUMBERS:
            return self.add("literal", kind, number)
        self.numbers.append(number)
        return self.add("number", kind, len(self.numbers) - 1)

    def index(self, source: Any, indices: Any) -> Any:
        indices = indices if isinstance(indices, tuple) else (indices,)
        if isinstance(source, _Indexed):
            source, indices = source.tensor, (*source.indices, *indices)
        if not isinstance(source, Tensor) or len(indices) > source.dim():
            self.refuse("more indices than a tensor has axes")
        if len(indices) < source.dim():
            return _Indexed(self, source, indices)
        places = [self.scalar(x) for x in indices]
        if any(_kind_of(x) not in ("int", "long") for x in places):
            self.refuse("an index that is no integer")
        values = [self.cast(x, _kind_of(x)).number for x in places]
        op = "learn" if source.requires_grad and torch.is_grad_enabled() else "load"
        return self.add(op, str(source.dtype).removeprefix("torch."), self.capture(source), *values)

    def capture(self, tensor: Tensor) -> int:
        for i, known in enumerate(self.tensors):
            if known is tensor:
                return i
        name, self.device = f"{self.name}'s captured tensor", self.device or tensor.device
        program.check_captured(name, tensor, self.device)
        if len(self.tensors) == program.MOST_TENSORS:
            self.refuse(f"more than {program.MOST_TENSORS} captured tensors")
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def _kind_of(x: Any) -> str:
    if isinstance(x, Value):
        return x.kind
    if isinstance(x, bool | float):
        return "bool" if isinstance(x, bool) else "float"
    return "int" if -(2**31) <= x < 2**31 else "long"


def trace_score_mod(function: object, device: torch.device) -> Traced:
    return _outside_dynamo(_trace_score_mod)(function, device)


def trace_mask_mod(function: object, device: torch.device | None) -> Traced:
    return _outside_dynamo(_trace_mask_mod)(function, device)


def _outside_dynamo(trace: Callable[..., Traced]) -> Callable[..., Traced]:
    """As a decorator, `disable` would import the compiler along with this package."""
    return torch.compiler.disable(trace) if torch.compiler.is_dynamo_compiling() else trace


def _trace_score_mod(function: object, device: torch.device) -> Traced:
    recorder = Recorder("score_mod", device)
    return _finish(recorder, _call(recorder, function, recorder.inputs), "float")


def _trace_mask_mod(function: object, device: torch.device | None) -> Traced:
    recorder = Recorder("mask_mod", device)
    with torch.no_grad():
        result = _call(recorder, function, recorder.inputs[1:])
    if _kind_of(result) != "bool":
        raise invalid("mask_mod", f"one that returns a {_kind_of(result)}", "a result that is bool")
    return _finish(recorder, result, "bool")


def _call(recorder: Recorder, function: Any, inputs: Sequence[Value]) -> Any:
    names = ", ".join(("score", "b", "h", "q_idx", "kv_idx")[-len(inputs) :])
    if not callable(function):
        raise invalid(recorder.name, type(function).__name__, f"a function of ({names})")
    call: Callable[..., Any] = function
    try:
        result = call(*inputs)
    except TypeError as error:  # such as a wrong signature, or `math.exp` of a traced value
        raise invalid(
            recorder.name, f"one that raises: {error}", f"a function of ({names})"
        ) from error
    return recorder.scalar(result)


def _finish(recorder: Recorder, result: Any, kind: str) -> Traced:
    recorder.add("cast", kind, recorder.cast(result, kind).number)  # so that it is the last value
    return Traced(program.as_text(recorder.steps), tuple(recorder.numbers), tuple(recorder.tensors))
