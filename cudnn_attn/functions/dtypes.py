"""PyTorch's dtypes in a program, which computes in five kinds and narrows with casts."""

from collections.abc import Sequence

import torch

from cudnn_attn.functions import program
from cudnn_attn.functions.program import INPUTS, KIND_OF, KINDS, Step

DTYPES = dict(
    zip(KINDS, (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64), strict=True)
)
NAMES = {getattr(torch, name): name for name in KIND_OF}
KIND_OF_DTYPE = {dtype: KIND_OF[name] for dtype, name in NAMES.items()}
NARROW = frozenset(NAMES) - frozenset(DTYPES.values())
_LIMITS = {
    dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for dtype, kind in KIND_OF_DTYPE.items()
    if kind in ("int", "long")
}

# Those that a rounding of their arguments can change by a whole step.
_DISCRETE = {*program.COMPARISONS, *program.DIVISIONS, *program.ROUNDINGS}


def default_float() -> torch.dtype:
    return torch.float64 if torch.get_default_dtype() is torch.float64 else torch.float32


def holds(dtype: torch.dtype, number: int) -> bool:
    least, most = _LIMITS[dtype]
    if isinstance(number, torch.SymInt):  # one from `item` has no value to guard on
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # it is slow to import

        return dtype is torch.int64 or guard_or_false((least <= number) & (number <= most))
    return least <= number <= most


def wrapped(dtype: torch.dtype, number: int) -> int:
    if holds(dtype, number):
        return number
    least, most = _LIMITS[dtype]
    return (number - least) % (most + 1 - least) + least


def without_idle_roundings(steps: Sequence[Step]) -> list[Step]:
    """Keeps a rounding to 16 bits only if a comparison, an integer or the like depends on it.

    Any other would only cost time and digits.
    """
    deciding: set[int] = set()
    for number, step in reversed(list(enumerate(steps, len(INPUTS)))):
        if number in deciding or step.op in _DISCRETE or step.result not in program.FLOATS:
            deciding.update(step.reads)
    kept: list[Step] = []
    moved = list(range(len(INPUTS)))
    for number, step in enumerate(steps, len(INPUTS)):
        if step.op == "cast" and step.kind in program.HALVES and number not in deciding:
            moved.append(moved[step.args[0]])
        else:
            moved.append(len(INPUTS) + len(kept))
            fixed = step.args[: len(step.args) - len(step.reads)]
            kept.append(step._replace(args=(*fixed, *(moved[i] for i in step.reads))))
    return kept
