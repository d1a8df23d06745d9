"""The forward-mode derivative, for `torch.autograd.forward_ad` and `torch.func`."""

import functools
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api import operators, vmap
from cudnn_attn.api.call import Call
from cudnn_attn.api.derivatives import differentiable_once
from cudnn_attn.api.keys import plan_of
from cudnn_attn.api.op_arguments import (
    CAPTURED,
    Named,
    decode,
    encode,
    order_of,
    tensor_names,
    unflatten,
)
from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import GRADIENTS, Name, Tensors
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.plans.plan import executor_of

_NAMES: dict[str, Name] = {
    "q": "dq",
    "k": "dk",
    "v": "dv",
    "bias": "dbias",
    "alibi_slopes": "dslopes",
}


def attend(call: Call, named: Named) -> Any:
    """As `operators.attend`. The results keep their gradients."""
    if call.inputs.scales is not None:
        raise UnsupportedError({"attention": "has no forward-mode derivative in FP8"})
    if call.options.dropout_p and not call.options.engine:
        named = named | {"engine": "reference"}  # which must draw the forward's mask
    tensors, integers, options = encode(named)
    operator = operators.overload("attend", named)
    return _Attend.apply(operator, _Integers(integers), options, *call[:3], *tensors)


class _Integers(list[int]):
    """`torch.func` takes a plain list apart, but gives it only one tangent."""


class _Attend(operators.Attend):
    """Dynamo traces no function that has a `jvp`, so the usual one has none."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        operators.Attend.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*output[:2], *inputs[3:])
        ctx.spare_results = len(output) - 2

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        push = functools.partial(_push_forward, ctx.integers, ctx.options)
        found = differentiable_once(push, *ctx.saved_tensors, *tangents[3:])
        return *found, *[None] * ctx.spare_results


def _push_forward(integers: list[int], options: str, out: Tensor, lse: Tensor, *rest: Any) -> Any:
    """`rest` is q, k, v and the operator's tensors, and then a tangent or None for each."""
    names = ["q", "k", "v", *tensor_names(options)]
    given = dict(zip(names, rest, strict=False))
    moved = {n: x for n, x in zip(names, rest[len(names) :], strict=True) if x is not None}
    dsinks = moved.pop("sink_logits", None)
    for name in _NAMES:
        if name in given and name not in moved:
            moved[name] = given[name].new_zeros(()).expand(given[name].shape)
    encoded = [*rest[3 : len(names)]], list(integers), options
    operator = torch.ops.cudnn_attn.attend_tangent
    dout, dlse = operator(out, lse, [*moved.values()], " ".join(moved), *rest[:3], *encoded)
    if dsinks is None:
        return dout, dlse
    shares = (given["sink_logits"][:, None] - lse).exp().where(lse.isfinite(), 0) * dsinks[:, None]
    order = order_of(out, decode(*encoded))
    by_row = shares.permute([layouts.lse_axes(order).index(axis) for axis in order[:-1]])
    return (dout - by_row[..., None] * out).to(out.dtype), (dlse + shares).float()


@torch.library.custom_op("cudnn_attn::attend_tangent", mutates_args=())
def _tangent(
    out: Tensor,
    lse: Tensor,
    tangents: list[Tensor],
    moved: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: list[Tensor],
    integers: list[int],
    options: str,
) -> tuple[Tensor, Tensor]:
    """`moved` names the inputs whose tangents it is given."""
    call = unflatten((q, k, v), named := decode(tensors, integers, options))
    plan = plan_of(call, "training" in named, "bias_grad" in named, True, counts=False)
    of = dict(zip(moved.split(), tangents, strict=True))
    given: Tensors = {"out": out, "lse": lse}
    for x, name in _NAMES.items():
        if x in of:
            given[name] = of[x].to(q.dtype) if name in GRADIENTS else of[x]
    captured = {i: of[name] for i, name in enumerate(CAPTURED) if name in of}
    return executor_of(plan).tangent(*call[:3], call.inputs, given, captured)


_tangent.register_fake(lambda *x: tuple(result.new_empty(result.shape) for result in x[:2]))
_tangent.register_vmap(
    lambda info, axes, *arguments: vmap.one_by_one(_tangent, info.batch_size, axes, arguments)
)
