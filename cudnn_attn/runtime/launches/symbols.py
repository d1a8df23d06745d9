"""`Symbol`: a value that may differ between the calls that one launch serves."""

import operator
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from cudnn_attn.runtime.launches.recording import Recording

UNKNOWN = object()  # the value of what only a launch computes


class UnrecordableError(Exception):
    """The code needs real tensors. The launch then calls it, in place of what it had recorded."""


def refuse(*_: object, **__: object) -> NoReturn:
    raise UnrecordableError


class Stage(IntEnum):
    """When a launch computes a value."""

    SIZES = 0  # only if the sizes differ from those of its last call
    GUARDS = 1  # at each call, before any side effect
    STEPS = 2  # after the last guard


class StandIn:
    """What recorded code gets in place of a real object. Any use that it cannot record raises."""

    __slots__ = ()

    def symbol(self) -> "Symbol":
        raise NotImplementedError

    __getattr__ = __hash__ = __call__ = __iter__ = refuse
    __torch_function__ = classmethod(refuse)  # type: ignore[var-annotated]


class Symbol(StandIn):
    """Arithmetic on it is recorded. A comparison gives this call's answer, and adds a guard."""

    __slots__ = ("is_given", "is_pinned", "name", "recording", "stage", "value")

    def __init__(self, recording: "Recording", stage: Stage, value: Any) -> None:
        self.recording, self.name, self.stage = recording, recording.new_name(), stage
        self.value = value
        self.is_given = False  # a size, a stride or an integer of the arguments
        self.is_pinned = False  # a guard holds it to this value

    def symbol(self) -> "Symbol":
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self.known())

    def known(self) -> Any:
        return refuse() if self.value is UNKNOWN else self.value

    def __repr__(self) -> str:
        return repr(self.value)

    def __bool__(self) -> bool:
        return self.recording.test("{}", (self,), bool)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if self.value == other if self.is_given and type(other) is int else False:
            self.is_pinned = True
        return self.recording.test("{} == {}", (self, other), operator.eq)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __index__(self) -> int:
        is_address = self.stage is not Stage.SIZES and type(self.value) is int
        return refuse() if is_address else int(self.recording.pin(self))

    def __float__(self) -> float:
        return float(self.recording.pin(self))

    def __getitem__(self, index: int) -> Any:
        return self.recording.express("{}[{}]", (self, index), operator.getitem)

    def __neg__(self) -> Any:
        return self.recording.express("-{}", (self,), operator.neg)

    __int__, __hash__ = __index__, refuse


class FreshAddress(Symbol):
    """That of a tensor which the launch allocates. It is aligned, and no other tensor's."""

    __slots__ = ()

    def __mod__(self, alignment: int) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = refuse


def _arithmetic(sign: str, function: Callable[..., Any], is_reflected: bool) -> Any:
    neutral = {"+": 0, "*": 1}.get(sign)

    def method(self: Symbol, other: Any) -> Any:
        if type(other) in (int, bool) and other in (neutral, 0) and neutral is not None:
            return self if other == neutral else 0
        operands = (other, self) if is_reflected else (self, other)
        return self.recording.express(f"{{}} {sign} {{}}", operands, function)

    return method


def _comparison(sign: str, function: Callable[..., Any]) -> Any:
    return lambda self, other: self.recording.test(f"{{}} {sign} {{}}", (self, other), function)


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "or": "|"}
for _name, _sign in _ARITHMETIC.items():
    _function = getattr(operator, f"__{_name}__")
    setattr(Symbol, f"__{_name}__", _arithmetic(_sign, _function, False))
    setattr(Symbol, f"__r{_name}__", _arithmetic(_sign, _function, True))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Symbol, f"__{_name}__", _comparison(_sign, getattr(operator, _name)))
for _name in [*_ARITHMETIC, "and", "xor", "truediv", "pow", "lshift", "rshift", "matmul"]:
    setattr(StandIn, f"__{_name}__", refuse)
    setattr(StandIn, f"__r{_name}__", refuse)
for _name in "lt le gt ge eq ne neg abs invert index float bool len getitem".split():  # noqa: SIM905
    setattr(StandIn, f"__{_name}__", refuse)
