"""Rewrites that copy q, k or v: for their strides, their head sizes, or the sign of the scale."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.engines.args import Args, Name, Tensors
from cudnn_attn.engines.base import A, Runner
from cudnn_attn.engines.rewrites.base import Kind, Lower, Quirk, S
from cudnn_attn.engines.spec import Spec


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy with the same strides, at an address that is a multiple of 16."""
    if tensor.data_ptr() % 16 == 0:
        return tensor
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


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


def move_sign_into_queries(spec: S, lower: Lower[S, A]) -> Runner[A]:
    sign = -1 if spec.scale < 0 else 0
    inner = lower(spec.replace(scale=-spec.scale or 1.0).copied("q"))

    def run(args: A) -> None:
        inner(args | {"q": (args.q * sign).contiguous()})
        if spec.backward:
            args["dq"].mul_(sign)

    return run


SCALE_SIGN: Quirk[Spec, Args] = Quirk(
    "a scale that is not positive gives NaN",
    "its sign moves into q",
    kind=Kind.WRONG,
    applies=lambda s: s.scale <= 0,
    remedy=move_sign_into_queries,
    test="negative_scale",
)
