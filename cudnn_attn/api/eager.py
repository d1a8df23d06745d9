"""Runs a checked call on its plan, with autograd when it needs gradients."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.api import copies, shared_values
from cudnn_attn.api.call import Call, check_out, needs_gradients
from cudnn_attn.api.derivatives import differentiable_once
from cudnn_attn.api.keys import plan_of
from cudnn_attn.api.views import AS_GIVEN, Operands, Views
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.engines.args import GRADIENTS
from cudnn_attn.kernels.merge import sink_gradient
from cudnn_attn.plans.buffers import Buffers
from cudnn_attn.plans.executor import Executor
from cudnn_attn.plans.inputs import Inputs
from cudnn_attn.plans.options import Options
from cudnn_attn.plans.plan import executor_of
from cudnn_attn.runtime.launches import entry_point, fixed, step, stop_recording
from cudnn_attn.runtime.torch_private import bare_apply
from cudnn_attn.sequences import columns

_SAVED = "bias", "rng", "alibi_slopes", "sink_logits", "indices"


class _Forward(NamedTuple):
    """What a backward needs besides the forward's plan and the saved tensors."""

    views: Views
    inputs: Inputs  # less those that are saved, which a checkpoint may free
    saved: tuple[str, ...]  # the names of those. A score_mod's tensors follow them
    captured: int
    learned: tuple[str, ...]  # the saved ones that get a gradient
    v_in_k: bool = False


@entry_point
def run(
    operands: Operands, inputs: Inputs, options: Options, views: Views, return_lse: bool, out: Any
) -> Any:
    call = Call(*views.of_inputs(operands), inputs, options)
    if copies.are_needed(call):
        q, k, v, inputs, options = copies.made(call)
        results = run((q, k, v), inputs, options, AS_GIVEN, return_lse, out)
        return results if views == AS_GIVEN else views.to_output(results, operands[0])
    check_out(out, call)
    training, bias_grad = needs_gradients(call)
    executor = executor_of(plan_of(call, training, bias_grad, return_lse))
    if out is None:
        out, lse = executor.forward(*call[:4], training or return_lse)
        out = views.to_result(out, operands[0])
    else:
        out, lse = _forward_into(out, executor, call, return_lse)
    if training:
        return _with_backward(executor, views, operands, inputs, (out, lse, return_lse))
    return (out, lse) if return_lse else out


def _forward_into(
    out: Tensor, executor: Executor, call: Call, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v, inputs, _ = call
    read: tuple[Tensor | None, ...] = q, k, v, inputs.bias, inputs.alibi_slopes, inputs.sink_logits
    read += (
        (inputs.q_rope,) if inputs.score_mod is None else (inputs.q_rope, *inputs.score_mod.tensors)
    )
    buffers = Buffers({"out": (out, out.shape, out.dtype)}, q.device, read)
    found, lse = executor.forward(q, k, v, inputs, with_lse, **buffers.direct)
    return buffers.deliver("out", found), lse


def _with_backward(
    executor: Executor, views: Views, operands: Operands, inputs: Inputs, results: tuple[Any, ...]
) -> Any:
    saved = {name: x for name in _SAVED if (x := getattr(inputs, name)) is not None}
    learned = tuple(name for name, x in saved.items() if x.requires_grad)
    inputs = inputs._replace(max_scores=None, **dict.fromkeys(saved))
    captured: tuple[Tensor, ...] = ()
    if (traced := inputs.score_mod) is not None:
        inputs, captured = inputs._replace(score_mod=traced._replace(tensors=())), traced.tensors
    # Saving lengths and scales makes autograd object if they change before the backward.
    lengths = () if inputs.seqs is None else columns(inputs.seqs).values()
    scales = () if inputs.scales is None else inputs.scales._of_forward()
    forward = _Forward(views, inputs, tuple(saved), len(captured), learned)
    tensors = *operands, *saved.values(), *captured, *lengths, *scales
    return step(_attach, (executor, forward, *results), *tensors)


class _Attention(torch.autograd.Function):
    """It is given its results, so that one launch holds all of a forward."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *tensors: Tensor) -> Any:
        ctx.executor, ctx.call, out, lse, return_lse = done
        ctx.save_for_backward(out, lse, *tensors)
        if not return_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> Any:
        forward, saved = ctx.call, ctx.saved_tensors
        if "indices" in forward.saved and shared_values.is_v_in_k(ctx, saved[3]):
            found = _backward(ctx.executor, forward._replace(v_in_k=True), dout, dlse, *saved)
            return shared_values.with_one_gradient(found, 2)
        return _backward(ctx.executor, forward, dout, dlse, *saved)


_attach = bare_apply(_Attention)


@entry_point
def _backward(executor: Executor, forward: _Forward, *tensors: Any) -> Any:
    """The launch holds on to the forward's plan, on whichever thread it runs."""
    return differentiable_once(
        functools.partial(_differentiate, fixed(executor), forward), *tensors
    )


def _differentiate(executor: Executor, forward: _Forward, *tensors: Any) -> Any:
    dout, dlse, out, lse, q, k, v, *rest = tensors
    inputs = forward.inputs._replace(**dict(zip(forward.saved, rest, strict=False)))
    if (traced := inputs.score_mod) is not None:
        captured = rest[len(forward.saved) :][: forward.captured]
        inputs = inputs._replace(score_mod=traced._replace(tensors=tuple(captured)))
    given = forward.views, (q, k, v), inputs, (dout, dlse, out, lse), forward.learned
    found = gradients(executor, *given, forward.v_in_k)
    names = *"qkv", *forward.saved, *(f"captured_{i}" for i in range(forward.captured))
    return None, *map(found.get, names), *[None] * (3 + len(rest) - len(names))


def gradients(
    executor: Executor,
    views: Views,
    operands: Operands,
    inputs: Inputs,
    results: tuple[Any, ...],
    learned: tuple[str, ...],
    v_in_k: bool,
) -> dict[str, Any]:
    """From dout, dlse, out and the LSE, by their inputs' names. A score_mod's are not rounded."""
    (dout, dlse, out, lse), desc = results, executor.desc
    q, k, v = views.of_inputs([x.detach() for x in operands])
    if not desc.flexible:
        q, k, v = map(_restrided, (q, k, v), (desc.q_strides, desc.k_strides, desc.v_strides))
    out = views.of_output(out.detach())
    dout = out.new_zeros(out.shape) if dout is None else views.of_output(dout.detach())
    rest = dlse, "bias" in learned, None, True, v_in_k
    found = executor.backward(q, k, v, inputs, out, lse, dout, *rest)
    each = zip("qkv", GRADIENTS, operands, strict=True)
    named: dict[str, Any] = {name: views.to_gradient(found[of], x) for name, of, x in each}
    if "sink_logits" in learned:
        given = found["dout"], dlse, out, lse, found["sink_logits"]
        named["sink_logits"] = sink_gradient(*given, desc.order)
    return named | {"bias": found.dbias} | {f"captured_{i}": x for i, x in found.dcaptured.items()}


def _restrided(saved: Tensor, strides: Shape) -> Tensor:
    """Hooks that offload saved tensors may hand them back with strides that the plan lacks."""
    if layouts.same_strides(saved.shape, saved.stride(), strides):
        return saved
    stop_recording()
    restored = torch.empty_strided(saved.shape, strides, dtype=saved.dtype, device=saved.device)
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in strides)
    restored[once].copy_(saved[once])
    return restored
