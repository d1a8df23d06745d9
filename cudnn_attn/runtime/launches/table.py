"""Each thread's table of launches."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from cudnn_attn.errors import InvalidInputError
from cudnn_attn.runtime.launches.primitives import assumed, inline
from cudnn_attn.runtime.launches.recording import MISS, Launch, Recording, thread
from cudnn_attn.runtime.launches.signature import History, Signature
from cudnn_attn.runtime.launches.symbols import UnrecordableError
from cudnn_attn.runtime.memo import Memo
from cudnn_attn.runtime.torch_private import forward_mode_level, is_traced

P = ParamSpec("P")
T = TypeVar("T")

_KEYS, _LAUNCHES = 1024, 128  # in a table, and under one key


class _Launches(list[Launch]):
    """Those of one function, called with the same names. The last that served a call is first."""

    def __init__(self) -> None:
        self.history: History = {}


class _Table(threading.local):
    def __init__(self) -> None:
        self.launches = Memo[tuple[Any, ...], _Launches](_KEYS)
        with _lock:
            _tables[id(self.launches)] = self.launches


_lock = threading.RLock()  # a finalizer may take it
_tables = weakref.WeakValueDictionary[int, Memo[tuple[Any, ...], _Launches]]()
_table = _Table()


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """`recorded`, for a function that a tracer or a dispatch mode must see as it is written."""
    return _through_table(function, True)


def recorded(function: Callable[P, T]) -> Callable[P, T]:
    """A call takes the launch of an earlier one, if it passes that launch's guards."""
    return _through_table(function, False)


def _through_table(function: Callable[P, T], is_entry: bool) -> Callable[P, T]:
    def call(*args: Any, **named: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **named)
        if thread.recording is not None:
            return inline(thread.recording, function, args, named)
        launches = _table.launches.get(key := (function, len(args), *named), ())
        for launch in launches:
            if (result := launch(args, named)) is not MISS:
                if launch not in launches[:1]:
                    _move_to_front(launch, launches)
                return result
        if is_entry and is_traced():  # it fails every guard, so a hit need not ask
            return function(*args, **named)
        return _miss(function, key, args, named)

    # Dynamo limits how often it compiles one code object, so each function gets its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    vars(call)["is_recordable"] = True
    return functools.wraps(function)(call)


def _move_to_front(launch: Launch, launches: Any) -> None:
    with contextlib.suppress(ValueError):  # it has been forgotten meanwhile
        launches.remove(launch)
        launches.insert(0, launch)


def _miss(function: Any, key: tuple[Any, ...], args: Any, named: dict[str, Any]) -> Any:
    if (launches := _table.launches.get(key)) is None:
        launches = _table.launches.keep(key, _Launches())
    if (launch := _record(function, launches.history, args, named)) is not None:
        launches[:] = launch, *launches[: _LAUNCHES - 1]
        if (result := launch(args, named, False)) is not MISS:
            return result
    return function(*args, **named)


def _record(function: Any, history: History, args: Any, named: dict[str, Any]) -> Launch | None:
    """None leaves the call to real tensors. They are unusual, or an error must describe them."""
    recording = thread.recording = Recording()
    try:
        signature = Signature(recording, history)
        stand_ins = signature.arguments(args, named)
        assumed(torch.is_grad_enabled)
        assumed(forward_mode_level)
        launch = signature.finish(inline(recording, function, *stand_ins))
        vars(launch)["holds"] = set(map(id, recording.constants))
        return launch
    except (UnrecordableError, InvalidInputError):
        return None
    finally:
        thread.recording = None
        recording.release()


def forget(held: Iterable[object]) -> None:
    """Drops each thread's launches that hold any of these objects."""
    if ids := set(map(id, held)):
        with _lock:
            tables = list(_tables.values())
        for launches in [each for table in tables for each in list(table.values())]:
            launches[:] = [x for x in launches[:] if ids.isdisjoint(vars(x)["holds"])]


def forget_all() -> None:
    """Drops this thread's launches, and what it has learned of the sizes that vary."""
    _table.launches.clear()
