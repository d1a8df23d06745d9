"""A score_mod's derivatives, as more steps of its program."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cudnn_attn.functions.program import FLOATS, INPUTS, LEARNS, Step, parse
from cudnn_attn.functions.tracing import Recorder


def _share_of_larger(g: Any, a: Any, b: Any) -> Any:
    return torch.where(a == b, g * 0.5, torch.where(a > b, g, 0.0))


def _unless_left_out(g: Any, term: Any) -> Any:
    return torch.where(g == 0, 0.0, term)


# For each argument: its gradient, from the result's gradient `g`, the result `y` and the arguments.
_RULES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "cast": (lambda g, y, a: g,),
    "neg": (lambda g, y, a: -g,),
    "abs": (lambda g, y, a: g * a.sign(),),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "remainder": (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a / b).trunc()),
    "pow": (
        lambda g, y, a, b: torch.where(b == 0, 0.0, g * b * a ** (b - 1)),
        lambda g, y, a, b: torch.where(a == 0, 0.0, g * y * a.log()),
    ),
    "maximum": (
        lambda g, y, a, b: _share_of_larger(g, a, b),
        lambda g, y, a, b: _share_of_larger(g, b, a),
    ),
    "minimum": (
        lambda g, y, a, b: _share_of_larger(g, b, a),
        lambda g, y, a, b: _share_of_larger(g, a, b),
    ),
    "where": (
        None,
        lambda g, y, c, a, b: torch.where(c, g, 0.0),
        lambda g, y, c, a, b: torch.where(c, 0.0, g),
    ),
    "exp": (lambda g, y, a: g * y,),
    "exp2": (lambda g, y, a: g * y * math.log(2),),
    "expm1": (lambda g, y, a: g * (y + 1),),
    "log": (lambda g, y, a: g / a,),
    "log2": (lambda g, y, a: g / (a * math.log(2)),),
    "log1p": (lambda g, y, a: g / (a + 1),),
    "sqrt": (lambda g, y, a: g / (y * 2),),
    "rsqrt": (lambda g, y, a: g * y * y * y * -0.5,),
    "tanh": (lambda g, y, a: g * (1 - y * y),),
    "sigmoid": (lambda g, y, a: g * y * (1 - y),),
    "sin": (lambda g, y, a: g * a.cos(),),
    "cos": (lambda g, y, a: -g * a.sin(),),
    "erf": (lambda g, y, a: g * (-a * a).exp() * (2 / math.sqrt(math.pi)),),
}


# At a finite argument, the derivative of these may be infinite.
_UNBOUNDED = ("div", "pow", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt")


class Derivative(NamedTuple):
    """A program's own steps, followed by those that find its derivatives."""

    steps: tuple[Step, ...]
    result: int
    slope: int  # the value that is the result's derivative by the score
    by_loads: tuple[tuple[Step, int], ...]  # each `learn` step, with the derivative by it


@functools.lru_cache(maxsize=256)
def derivative(text: str) -> Derivative:
    steps, recorder = parse(text), Recorder("score_mod", torch.device("cpu"), bakes_numbers=True)
    values = recorder.inputs + [recorder.add(op, kind, *args) for op, kind, args in steps]
    varies = [i == 0 for i in range(len(INPUTS))]
    for step in steps:
        passes_on = step.result in FLOATS and step.op in _RULES
        varies.append(step.op in LEARNS or (passes_on and any(varies[i] for i in step.args)))
    result = len(values) - 1
    gradients, by_loads = {result: recorder.cast(1.0, torch.float32)}, []
    selected: set[int] = set()  # values that a `where` may leave out, as `elu` does a large `exp`
    for number, step in reversed(list(enumerate(steps, len(INPUTS)))):
        if number not in gradients or not varies[number]:
            continue
        if step.op in LEARNS:
            by_loads.append((step, gradients[number].number))
            continue
        for i, rule in zip(step.args, _RULES[step.op], strict=True):
            if rule and varies[i]:
                term = rule(gradients[number], values[number], *(values[j] for j in step.args))
                if number in selected and step.op in _UNBOUNDED:
                    term = _unless_left_out(gradients[number], term)
                if number in selected or step.op == "where":
                    selected.add(i)
                gradients[i] = gradients[i] + term if i in gradients else term
    slope = recorder.cast(gradients.get(0, 0.0), torch.float32).number
    return Derivative(tuple(recorder.steps), result, slope, tuple(by_loads))
