"""`Recording`: the source code of one launch, as it is being written."""

import dataclasses
import functools
import itertools
import logging
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

from cudnn_attn.runtime.launches.symbols import UNKNOWN, Stage, StandIn, Symbol, refuse

# Takes a call's positional and named arguments. If a guard fails it does nothing, and gives MISS.
Launch = Callable[..., Any]
MISS = NotImplemented

log = logging.getLogger("cudnn_attn.launches")

# No constant stands in the text, so calls that differ only in their sizes share the compiled code.
_SOURCE = """def make({constants}):
 last = state = None
 def resize(sizes):
  nonlocal last, state
  try:
   {resize}
   last = None
   {size_writes}
  except Exception:
   return NotImplemented
  last, state = sizes, ({exported})
 def launch(args, named, is_hit=True):
  {launch}
 return launch
"""


class _Thread(threading.local):
    recording: "Recording | None" = None


thread = _Thread()


class Recording:
    def __init__(self) -> None:
        self.constants: list[Any] = []
        self.signature: list[str] = []  # takes the arguments apart, and tests them
        self.lines: dict[Stage, list[str]] = {stage: [] for stage in Stage}
        self.size_writes: list[str] = []  # into the kernels' params
        # A container of the arguments, by the id of its copy: the copy, and the original's symbol.
        self.originals: dict[int, tuple[object, Symbol]] = {}
        self.structs: dict[int, tuple[object, Any]] = {}  # likewise, with the memory of each
        self._names = itertools.count()
        self._known: dict[tuple[Any, ...], Any] = {}  # common subexpressions
        self._exported: dict[str, None] = {}  # what later stages read of the first
        self._resize_at: int | None = None  # among the guards: ahead of the first that reads a size

    def new_name(self) -> str:
        return f"x{next(self._names)}"

    def constant(self, value: object) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def express(
        self,
        form: str,
        operands: Sequence[Any],
        function: Callable[..., Any] | None,
        stage: Stage = Stage.SIZES,
        kind: type[Symbol] = Symbol,
    ) -> Any:
        """A symbol for `form` of the operands, or the value if no call can change it.

        `function` computes that value from theirs. None is for a value that only a launch has.
        """
        operands, stage, key = self._lifted(form, operands, stage)
        if stage is None:
            return function(*operands) if function else refuse()
        if key not in self._known or stage is Stage.STEPS:
            is_known = function and stage is not Stage.STEPS
            value = function(*map(_value, operands)) if function and is_known else UNKNOWN
            symbol = self._known[key] = kind(self, stage, value)
            self.add(stage, f"{symbol.name} = {form}", operands)
        return self._known[key]

    def test(self, form: str, operands: Sequence[Any], function: Callable[..., Any]) -> bool:
        """Whether a condition holds for this call. The launch serves only calls that agree."""
        operands, stage, key = self._lifted(f"if {form}", operands, Stage.SIZES)
        if stage is Stage.STEPS:
            refuse()
        if stage is None or key not in self._known:
            holds = self._known[key] = bool(function(*map(_value, operands)))
            if stage is not None:
                self.add(stage, f"if {'not ' * holds}{form}: return NotImplemented", operands)
        return bool(self._known[key])

    def pin(self, symbol: Symbol) -> Any:
        """Its value, to which the launch is held from now on."""
        value = symbol.known()
        if not (symbol.is_given or symbol.is_pinned):
            sign = "is not" if value is None or type(value) is bool else "!="
            self.add(symbol.stage, f"if {{}} {sign} {{}}: return NotImplemented", (symbol, value))
        symbol.is_pinned = True
        return value

    def add(self, stage: Stage, form: str, operands: Sequence[Any]) -> None:
        """A line. The operands are symbols and constants."""
        line = self.line(stage, form, operands)
        self.lines[stage].append(line)

    def line(self, stage: Stage, form: str, operands: Sequence[Any]) -> str:
        names = []
        for x in operands:
            is_symbol = issubclass(type(x), Symbol)
            names.append(x.name if is_symbol else self.constant(x))
            if is_symbol and x.stage is Stage.SIZES is not stage:
                self._exported[x.name] = None
                if stage is Stage.GUARDS and self._resize_at is None:
                    self._resize_at = len(self.lines[stage])
        return form.format(*names)

    def lift(self, x: Any) -> Any:
        """One symbol for an object with stand-ins anywhere in it, and else the object itself."""
        kind = type(x)
        if issubclass(kind, StandIn):
            symbol = x.symbol()
            return symbol.value if symbol.is_pinned else symbol
        if id(x) in self.originals:
            return self.originals[id(x)][1]
        if issubclass(kind, tuple | list):
            items = "{}, " * len(x)
            if kind in (tuple, list):
                form = f"({items})" if kind is tuple else f"[{items}]"
                return self.express(form, x, lambda *parts: kind(parts))
            if hasattr(kind, "_fields"):
                operands = tuple.__new__, kind, *x
                return self.express(f"{{}}({{}}, ({items}))", operands, _new_tuple)
        elif kind is dict:
            form = "{{" + "{}: {}, " * len(x) + "}}"
            return self.express(form, [*itertools.chain(*x.items())], _new_dict)
        elif dataclasses.is_dataclass(kind):
            return self.express("{}({}, {})", (rebuilt, kind, vars(x)), operator.call)
        return x

    def _lifted(
        self, form: str, operands: Sequence[Any], stage: Stage
    ) -> tuple[list[Any], Any, tuple[Any, ...]]:
        """The operands, the stage or None if all is constant, and what identifies the result."""
        lifted: list[Any] = [x if type(x) is int else self.lift(x) for x in operands]
        stages = [x.stage for x in lifted if issubclass(type(x), Symbol)]
        key = form, *(x if type(x) is int else (id(x),) for x in lifted)
        return lifted, max([stage, *stages]) if stages or stage else None, key

    def finish(self, result: object, sizes: list[str], unpacking: list[str]) -> Launch:
        """`sizes` are the expressions that may vary, and `unpacking` gives them their names."""
        self.add(Stage.STEPS, "return {}", [self.lift(result)])
        of_sizes, guards, steps = self.lines.values()
        exported = "".join(f"{name}, " for name in self._exported)
        if of_sizes or exported or self.size_writes:
            at = len(guards) if self._resize_at is None else self._resize_at
            guards[at:at] = (
                f"sizes = ({''.join(f'{each}, ' for each in sizes)})",
                "if sizes != last and resize(sizes) is not None: return NotImplemented",
                f"({exported}) = state",
            )
        source = _SOURCE.format(
            constants=", ".join(f"c{i}" for i in range(len(self.constants))),
            resize="\n   ".join([*unpacking, *of_sizes]),
            size_writes="\n   ".join(self.size_writes),
            exported=exported,
            launch="\n  ".join([*self.signature, *guards, *steps]),
        )
        launch: Launch = _compiled(source)(*self.constants)
        return launch

    def release(self) -> None:
        """Symbols refer to their recording, and so would keep tensors until a collection."""
        vars(self).clear()


def rebuilt(kind: type, fields: dict[str, Any]) -> Any:
    """A dataclass from fields that have passed its checks already."""
    made: Any = object.__new__(kind)
    vars(made).update(fields)
    return made


def _value(x: Any) -> Any:
    return x.value if issubclass(type(x), Symbol) else x


def _new_tuple(new: Callable[..., Any], kind: type, *parts: Any) -> Any:
    return new(kind, parts)


def _new_dict(*parts: Any) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> Any:
    log.debug("a new kind of launch:\n%s", source)
    names: dict[str, Any] = {}
    exec(compile(source, "<cudnn_attn launch>", "exec"), names)
    return names["make"]
