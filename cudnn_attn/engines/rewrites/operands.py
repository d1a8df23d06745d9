"""Remedies that copy q, k, v or the bias into a form that cuDNN takes."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.base import Runner, Tensors
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import KEY_SIDE, Spec

_INPUTS = ("q", "k", "v")
_LARGE_ODD_NUMBER = 0x2545F4914F6CDD1D


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy with the same strides, at an address that is a multiple of 16."""
    if tensor.data_ptr() % 16 == 0:
        return tensor
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def unreadable(spec: Spec) -> list[str]:
    """The inputs whose rows are not contiguous, distinct and a multiple of 16 bytes apart."""

    def is_readable(name: str) -> bool:
        *outer, element = spec.stride(name)[spec.order_of(name) == "thd" :]  # it has no batch
        return element == 1 and 0 not in outer and math.gcd(*outer) % 8 == 0

    return [name for name in _INPUTS if not is_readable(name)]


def copy_unreadable(spec: Spec, lower: Lower) -> Runner:
    return _copy(spec, lower, unreadable(spec))


def copy_queries(spec: Spec, lower: Lower) -> Runner:
    return _copy(spec, lower, ["q"])


def _copy(spec: Spec, lower: Lower, names: list[str]) -> Runner:
    inner = lower(spec.copied(*names))
    return lambda tensors: inner(tensors | {name: tensors[name].contiguous() for name in names})


def head_multiple(spec: Spec) -> int:
    # A backward sizes its workspace by tokens only at multiples of 16.
    return 16 if spec.by_tokens and (spec.backward or spec.dropout) else 8


def round_head_sizes(spec: Spec, lower: Lower) -> Runner:
    multiple = head_multiple(spec)
    return pad_heads(spec, lower, round_up(spec.d, multiple), round_up(spec.d_v, multiple))


def widen_values(spec: Spec, lower: Lower) -> Runner:
    return pad_heads(spec, lower, spec.d, 256)


def pad_heads(spec: Spec, lower: Lower, d: int, d_v: int) -> Runner:
    wide = spec.but(d=d, d_v=d_v)
    sizes = {n: wide.dims(n)[3] for n in spec.operands if wide.dims(n) != spec.dims(n)}
    inner = lower(wide.copied(*sizes))

    def run(tensors: Tensors) -> None:
        padded = {}
        for name, size in sizes.items():
            tensor = tensors[name]
            if name in spec.results:
                padded[name] = tensor.new_empty((*tensor.shape[:-1], size))
            else:
                padded[name] = pad(tensor, (0, size - tensor.shape[-1])).contiguous()
        inner(tensors | padded)
        for name in sizes.keys() & spec.results:
            tensors[name].copy_(padded[name][..., : tensors[name].shape[-1]])

    return run


def move_sign_into_queries(spec: Spec, lower: Lower) -> Runner:
    sign = -1 if spec.scale < 0 else 0
    inner = lower(spec.but(scale=-spec.scale or 1.0).copied("q"))

    def run(tensors: Tensors) -> None:
        inner(tensors | {"q": (tensors["q"] * sign).contiguous()})
        if spec.backward:
            tensors["dq"].mul_(sign)

    return run


def stage_bias(spec: Spec, lower: Lower) -> Runner:
    bias = spec.bias
    assert bias
    factor = spec.scale if bias.pre_scale else 1
    dtype = spec.dtype if bias.dtype == spec.dtype and factor == 1 else torch.float32
    inner = lower(spec.but(bias=bias._replace(dtype=dtype, pre_scale=False)))

    def run(tensors: Tensors) -> None:
        given = tensors["bias"].to(dtype)
        staged = {"bias": aligned((given if factor == 1 else given * factor).contiguous())}
        if spec.dbias:
            staged["dbias"] = tensors["q"].new_zeros(
                (bias.b, bias.h, spec.declared_rows, spec.s_kv)
            )
        inner(tensors | staged)
        if spec.dbias:
            dbias = staged["dbias"]
            if bias.one_row:
                dbias = dbias.sum(2, keepdim=True, dtype=torch.float32)
            tensors["dbias"].copy_(dbias)
            if factor != 1:
                tensors["dbias"].mul_(factor)

    return run


def add_hidden_key(spec: Spec, lower: Lower) -> Runner:
    """A ragged graph only declares the second key. A dense one gets it, under a bias of -inf."""
    names = () if spec.ragged else [name for name in spec.operands if name in KEY_SIDE]
    inner = lower(spec.viewed(s_kv=2).copied(*names))
    axis = layouts.token_axis(spec.order)

    def run(tensors: Tensors) -> None:
        doubled = {name: torch.cat([tensors[name]] * 2, axis).contiguous() for name in names}
        doubled["bias"] = pad(tensors["bias"], (0, 1), value=-math.inf).contiguous()
        if spec.dbias:
            doubled["dbias"] = pad(tensors["dbias"], (0, 1)).contiguous()
        inner(tensors | doubled)
        for name in doubled.keys() & ("dk", "dv", "dbias"):
            tensors[name].copy_(doubled[name].narrow(3 if name == "dbias" else axis, 0, 1))

    return run


def mix_offset_into_seed(spec: Spec, lower: Lower) -> Runner:
    inner = lower(spec)

    def run(tensors: Tensors) -> None:
        seed, offset = tensors["rng"][:1], tensors["rng"][1:]
        inner(tensors | {"seed": seed.add(offset, alpha=_LARGE_ODD_NUMBER), "offset": offset})

    return run
