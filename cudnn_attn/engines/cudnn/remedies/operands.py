"""Remedies that copy q, k, v, the bias or dropout's seed into a form that cuDNN takes."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import INPUTS, KEY_SIDE, Name, Tensors
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.engines.rewrites.operands import copy_inputs, pad_heads

_LARGE_ODD_NUMBER = 0x2545F4914F6CDD1D
_FAR = 2**30  # elements. Some kernels hold a stride in 32 bits


def unreadable(spec: GraphSpec) -> list[Name]:
    """The inputs whose rows are not contiguous, distinct and a multiple of 16 bytes apart, or
    whose tokens or heads are too far apart."""

    def is_readable(name: Name) -> bool:
        stride = spec.stride(name)
        *outer, element = stride[spec.order_of(name) == "thd" :]  # it has no batch
        is_near = max(stride.head, stride.token) < _FAR or name not in dict(spec.strided)
        return element == 1 and 0 not in outer and math.gcd(*outer) % 8 == 0 and is_near

    return [name for name in INPUTS if not is_readable(name)]


def copy_unreadable(spec: GraphSpec, lower: Lower) -> Runner:
    return copy_inputs(spec, lower, unreadable(spec))


def copy_queries(spec: GraphSpec, lower: Lower) -> Runner:
    return copy_inputs(spec, lower, ["q"])


def head_multiple(spec: GraphSpec) -> int:
    # A backward sizes its workspace by tokens only at multiples of 16.
    return 16 if spec.by_tokens and (spec.backward or spec.dropout) else 8


def round_head_sizes(spec: GraphSpec, lower: Lower) -> Runner:
    multiple = head_multiple(spec)
    return pad_heads(spec, lower, round_up(spec.d, multiple), round_up(spec.d_v, multiple))


def widen_values(spec: GraphSpec, lower: Lower) -> Runner:
    return pad_heads(spec, lower, spec.d, 256)


def widen_keys(spec: GraphSpec, lower: Lower) -> Runner:
    return pad_heads(spec, lower, spec.d_v, spec.d_v)


def widen_both(spec: GraphSpec, lower: Lower) -> Runner:
    return pad_heads(spec, lower, 256, 256)


def stage_bias(spec: GraphSpec, lower: Lower) -> Runner:
    bias = spec.bias
    assert bias
    factor = spec.scale if bias.pre_scale else 1
    dtype = spec.dtype if bias.dtype == spec.dtype and factor == 1 else torch.float32
    inner = lower(spec.replace(bias=bias._replace(dtype=dtype, pre_scale=False)))

    def run(args: GraphArgs) -> None:
        given = args["bias"].to(dtype)
        staged: Tensors = {
            "bias": layouts.aligned((given if factor == 1 else given * factor).contiguous())
        }
        if spec.dbias:
            staged["dbias"] = args.q.new_zeros((bias.b, bias.h, spec.declared_rows, spec.s_kv))
        inner(args | staged)
        if spec.dbias:
            dbias = staged["dbias"]
            if bias.one_row:
                dbias = dbias.sum(2, keepdim=True, dtype=torch.float32)
            args["dbias"].copy_(dbias)
            if factor != 1:
                args["dbias"].mul_(factor)

    return run


def add_hidden_key(spec: GraphSpec, lower: Lower) -> Runner:
    """A ragged graph only declares the second key. A dense one gets it, under a bias of -inf."""
    names = [] if spec.ragged else [name for name in spec.operands if name in KEY_SIDE]
    inner = lower(spec.viewed(s_kv=2).copied(*names))
    axis = layouts.token_axis(spec.order)

    def run(args: GraphArgs) -> None:
        doubled: Tensors = {name: torch.cat([args[name]] * 2, axis).contiguous() for name in names}
        doubled["bias"] = pad(args["bias"], (0, 1), value=-math.inf).contiguous()
        if spec.dbias:
            doubled["dbias"] = pad(args["dbias"], (0, 1)).contiguous()
        inner(args | doubled)
        for name in [name for name in doubled if name.startswith("d")]:
            args[name].copy_(doubled[name].narrow(3 if name == "dbias" else axis, 0, 1))

    return run


def for_part(seed: Tensor, number: int) -> Tensor:
    """A graph numbers its own heads and entries from 0, so each part of a call needs a seed."""
    return seed + number * _LARGE_ODD_NUMBER % 2**62 if number else seed


def mix_offset_into_seed(spec: GraphSpec, lower: Lower) -> Runner:
    inner = lower(spec)

    def run(args: GraphArgs) -> None:
        seed, offset = args["rng"][:1], args["rng"][1:]
        seed = seed.add(offset, alpha=_LARGE_ODD_NUMBER)
        seed = for_part(seed, args.first_head << 32)
        inner(args.bind({"seed": seed, "offset": offset}))

    return run
