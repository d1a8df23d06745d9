"""Rewrites that copy q, k or v: for their strides, their head sizes, or the scale."""

import math
from collections.abc import Sequence

from torch.nn.functional import pad

from cudnn_attn.checks.values import round_up
from cudnn_attn.engines.args import Args, Name, Names, Tensors
from cudnn_attn.engines.base import A, Runner
from cudnn_attn.engines.rewrites.base import Kind, Lower, Quirk, S
from cudnn_attn.engines.spec import Spec

SMALLEST_SCALE = 2.0**-40  # that a fused kernel is given


def copy_inputs(spec: S, lower: Lower[S, A], names: Sequence[Name]) -> Runner[A]:
    inner = lower(spec.copied(*names))
    return lambda args: inner(args | {name: args[name].contiguous() for name in names})


def pad_heads(spec: S, lower: Lower[S, A], d: int, d_v: int) -> Runner[A]:
    """Pads the head sizes to these with zeros, which changes no result."""
    wide = spec.replace(d=d, d_v=d_v)
    sizes = {n: wide.dims(n)[3] for n in spec.operands if wide.dims(n) != spec.dims(n)}
    inner = lower(wide.copied(*sizes))

    def run(args: A) -> None:
        padded: Tensors = {}
        for name, size in sizes.items():
            tensor = args[name]
            if name in spec.results:
                padded[name] = tensor.new_empty((*tensor.shape[:-1], size))
            else:
                padded[name] = pad(tensor, (0, size - tensor.shape[-1])).contiguous()
        inner(args | padded)
        for name in [name for name in sizes if name in spec.results]:
            args[name].copy_(padded[name][..., : args[name].shape[-1]])

    return run


def move_scale_into_queries(spec: S, lower: Lower[S, A]) -> Runner[A]:
    """q takes the sign and a power of 2, which changes none of its digits short of an underflow."""
    scale = abs(spec.scale) or 1.0
    if scale < SMALLEST_SCALE:
        scale = 2 * math.frexp(scale)[0] * SMALLEST_SCALE
    factor, inner = spec.scale / scale, lower(spec.replace(scale=scale).copied("q"))

    def run(args: A) -> None:
        names: Names = ("q", "dq") if spec.tangent else ("q",)
        inner(args | {name: (args[name] * factor).contiguous() for name in names})
        if spec.backward:
            args["dq"].mul_(factor)

    return run


SCALE_SIGN: Quirk[Spec, Args] = Quirk(
    "a scale that is negative, 0 or nearly 0 gives NaN",
    "its sign and its exponent move into q",
    kind=Kind.WRONG,
    applies=lambda s: s.scale < SMALLEST_SCALE,
    remedy=move_scale_into_queries,
    test="negative_scale",
)


def overflows(spec: Spec) -> list[str]:
    """A refusal of the numbers that a fused kernel cannot multiply by log2(e) or by a score."""
    extreme = abs(spec.scale) > 1 / SMALLEST_SCALE
    if spec.softcap:
        ratio = abs(spec.scale) / spec.softcap
        extreme |= spec.softcap > 1 / SMALLEST_SCALE or ratio > 1 / SMALLEST_SCALE
    return ["takes no scale, softcap or ratio of the two above 2**40"] if extreme else []


HEADS_OF_EIGHT: Quirk[Spec, Args] = Quirk(
    "head sizes must be multiples of 8",
    "they are padded with zeros",
    kind=Kind.REFUSED,
    applies=lambda s: s.d % 8 or s.d_v % 8,
    remedy=lambda s, lower: pad_heads(s, lower, round_up(s.d, 8), round_up(s.d_v, 8)),
    test="odd_head_size",
)
