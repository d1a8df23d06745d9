"""Takes a function through Dynamo. Import this only while it traces, since it imports the compiler.

Dynamo inlines the function on tensors with no axes. So it guards all that the function reads, and
makes its captured tensors inputs of the graph. When the compiler then runs that graph, `_inputs`
gives `Value`s in place of those tensors, and the nodes record a program just as the function would.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from cudnn_attn.functions import tracing
from cudnn_attn.functions.program import COMPARISONS, Pending, Traced
from cudnn_attn.runtime.torch_private import node_in_dynamo, with_side_effects

T = TypeVar("T")

# The methods that a mode sees for `+=` and its kin, with their operators.
_AUGMENTED = {f"{name}_": name for name in ("add", "sub", "mul", "pow")}
_AUGMENTED |= {"div_": "truediv", "floor_divide_": "floordiv", "remainder_": "mod"}
_AUGMENTED |= {f"__i{name}__": name for name in ("and", "or", "xor", "lshift", "rshift", "pow")}
# A number that goes to one of these may stay a symbol. Any other is part of the program, and Dynamo
# must guard on it: the compiler's cache would lose a later guard on a float.
_ARITHMETIC = frozenset(
    spelling.format(op)
    for op in ("add", "sub", "mul", "div", "truediv", *COMPARISONS, "where", "clamp", "getitem")
    for spelling in ("{}", "{}_", "r{}", "i{}", "__{}__", "__r{}__")
)


def with_trace(use: Callable[[Traced | Pending], T], function: Any, name: str, *options: Any) -> T:
    with _Unbroken():
        if not torch.compiler.is_dynamo_compiling():  # it has given up on this frame
            return use(torch.compiler.disable(tracing.trace)(function, name, *options))
        inputs = _inputs(name, *options)
        with torch.set_grad_enabled(torch.is_grad_enabled() and name == "score_mod"):
            handle = _finish(inputs, with_side_effects(_call, function, inputs))
        return use(Pending(handle))


def _call(function: Any, inputs: tuple[Any, ...]) -> Any:
    with _AsOnValues():
        result = function(*inputs)
    return _guarded(result, bool)


def _guarded(x: Any, kinds: Any) -> Any:
    return guard_scalar(x) if isinstance(x, kinds) else x


class _Unbroken:
    """No `Value` may leave its graph. Dynamo cannot resume inside a context manager that it does
    not know, so at a graph break it runs the whole frame in Python."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


class _AsOnValues(TorchFunctionMode):
    """PyTorch would read the value of an index with no axes, and run `+=` in place."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_arithmetic = name in _ARITHMETIC and all(x in ("min", "max") for x in kwargs)
        kinds = bool if is_arithmetic else (bool, int, float)
        args = [_guarded(x, kinds) for x in args]
        kwargs = {key: _guarded(x, kinds) for key, x in kwargs.items()}
        if name in _AUGMENTED and len(args) == 2 and not kwargs:
            return _augmented(_AUGMENTED[name], *args)
        if name in ("__getitem__", "getitem"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(x, Tensor) for x in indices):
                return _index(args[0], *indices)
        return func(*args, **kwargs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _inputs(name: str, *options: Any) -> tuple[Any, ...]:
    values = tracing.inputs_of(name, *options)
    if node_in_dynamo() is None:
        return values
    return tuple(torch.empty((), dtype=x.dtype, device=x.device) for x in values)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _index(source: Any, *indices: Any) -> Any:
    def is_number(x: Any) -> bool:
        return isinstance(x, Tensor) and not x.dim() and x.dtype is not torch.bool

    if node_in_dynamo() is not None:
        return source[tuple(0 if is_number(x) else x for x in indices)].clone()
    if isinstance(source, Tensor) and all(is_number(x) or isinstance(x, int) for x in indices):
        return source[tuple(x[None] if is_number(x) else x for x in indices)][0]  # none is traced
    return source[indices]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _augmented(name: str, x: Any, other: Any) -> Any:
    if node_in_dynamo() is not None:
        return getattr(operator, f"__{name}__")(x, other)
    result = getattr(operator, f"i{name}")(x, other)
    if isinstance(x, tracing.Value):  # it may as well have been `x.add_(other)`
        x.is_overwritten = True
    return result


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _finish(inputs: tuple[Any, ...], result: Any) -> Any:
    """The `Traced`, or for Dynamo a `Pending`'s handle."""
    if (node := node_in_dynamo()) is None:
        return tracing.finish(inputs[0].tracer, result)
    given, last = node.args
    used = _sources(last)
    shape = [1 + (x in used) for x in given[-4:-2]]
    return (result.sum() if isinstance(result, Tensor) else inputs[0]).expand(shape).clone()


def _sources(last: Any) -> set[fx.Node]:
    """The nodes that it may depend on. `and_masks` starts from `b.new_ones(())`."""
    found, pending = set(), [last] if isinstance(last, fx.Node) else []
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if node.target in ("new_ones", "new_zeros") else node.all_input_nodes
    return found
