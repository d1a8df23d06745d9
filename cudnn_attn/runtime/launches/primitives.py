"""What recorded code does explicitly. With no recording, each of these is a plain call."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch

from cudnn_attn.runtime.launches.recording import Recording, log, thread
from cudnn_attn.runtime.launches.symbols import Stage, StandIn, Symbol, UnrecordableError, refuse

P = ParamSpec("P")
T = TypeVar("T")


def current() -> Recording | None:
    return None if torch.compiler.is_dynamo_compiling() else thread.recording


def is_recording() -> bool:
    return current() is not None


def stop_recording() -> None:
    """Leaves the innermost recordable function to run on real tensors, at each call."""
    if is_recording():
        refuse()


def recordable(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that can run on placeholders. If it turns out not to, it becomes a step."""

    @functools.wraps(function)
    def inlined(*args: P.args, **named: P.kwargs) -> T:
        recording = current()
        if recording is None:
            return function(*args, **named)
        return cast(T, inline(recording, function, args, named))

    vars(inlined)["is_recordable"] = True
    return inlined


def inline(recording: Recording, function: Any, args: Any, named: dict[str, Any]) -> Any:
    steps = recording.lines[Stage.STEPS]
    count, structs = len(steps), recording.structs.copy()
    try:
        return function(*args, **named)
    except UnrecordableError:
        log.debug("%s runs on real tensors at each call", function.__name__, exc_info=True)
        del steps[count:]
        recording.structs = structs
    return _call(recording, Stage.STEPS, function, args, named)


def step(function: Callable[P, T], *args: P.args, **named: P.kwargs) -> T:
    """A call that the launch makes on the real arguments. Its result can only be passed on."""
    recording = current()
    if recording is None or getattr(function, "is_recordable", False):
        return function(*args, **named)
    return cast(T, _call(recording, Stage.STEPS, function, args, named))


def step_if(condition: object, function: Callable[..., object], *args: object) -> None:
    """A step that the launch takes if an earlier step's result, or a mutable object, is true."""
    if (recording := current()) is not None:
        operands = [recording.lift(x) for x in (condition, function, *args)]
        recording.add(Stage.STEPS, f"if {{}}: {{}}({'{}, ' * len(args)})", operands)
    elif condition:
        function(*args)


def on_hit(function: Callable[..., object], *args: object) -> None:
    """A step for the later calls alone, which repeats what this call has done while recorded."""
    if (recording := current()) is not None:
        form = f"if is_hit: {{}}({'{}, ' * len(args)})"
        recording.add(Stage.STEPS, form, (function, *args))


def assumed(function: Callable[..., T], *args: object) -> T:
    """Reads some state, such as the current stream. The launch serves calls that read the same."""
    recording = current()
    if recording is None:
        return function(*args)
    return cast(T, recording.pin(_call(recording, Stage.GUARDS, function, args, {})))


def derived(function: Callable[..., T], *args: object) -> T:
    """A pure function of sizes. Its branches add no guards, since a launch calls it for new sizes.

    The integers in its result, a tuple at any depth, may vary. All else in it is `fixed`.
    """
    recording = current()
    if recording is None:
        return function(*args)
    return cast(T, _spread(_call(recording, Stage.SIZES, function, args, {})))


def fixed(x: T) -> T:
    """With plain values for its symbols, at any depth of tuples. The launch is held to those."""
    return _mapped(x, lambda each: each.recording.pin(each.symbol())) if is_recording() else x


def actual(x: T) -> T:
    """Like `fixed`, but with no guard. The caller must add those that its use of them needs."""
    return _mapped(x, lambda each: each.symbol().known()) if is_recording() else x


def unrecorded(function: Callable[P, T], *args: P.args, **named: P.kwargs) -> T:
    """Runs now and for real, as the build of a plan does. It is not part of the launch."""
    recording, thread.recording = thread.recording, None
    try:
        return function(*args, **named)
    finally:
        thread.recording = recording


def _call(
    recording: Recording, stage: Stage, function: Any, args: Any, named: dict[str, Any]
) -> Any:
    form = f"{{}}({'{}, ' * len(args)}{'**{}' * bool(named)})"
    return recording.express(form, (function, *args, *[named] * bool(named)), unrecorded, stage)


def _spread(x: Any) -> Any:
    if type(x) is not Symbol or type(x.value) is int:
        return x
    if not isinstance(x.value, tuple):
        return x.recording.pin(x)
    if type(x.value) is tuple:
        x.recording.pin(x.recording.express("len({})", (x,), len))
    return tuple.__new__(type(x.value), [_spread(x[i]) for i in range(len(x.value))])


def _mapped(x: Any, function: Callable[[Any], Any]) -> Any:
    kind = type(x)
    if issubclass(kind, StandIn):
        return function(x)
    if kind is tuple or hasattr(kind, "_fields"):
        return tuple.__new__(kind, [_mapped(each, function) for each in x])
    return x
