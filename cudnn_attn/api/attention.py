"""`attention`, the one call, and `describe` and `plan_for`, which tell what it would use."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from cudnn_attn.api import call as calls
from cudnn_attn.api import copies, dtensor, eager, op_arguments, operators, tangents
from cudnn_attn.api.call import Call
from cudnn_attn.api.keys import key_of, plan_of
from cudnn_attn.api.views import AS_GIVEN, Operands, Views
from cudnn_attn.checks import values
from cudnn_attn.checks.tensors import has_memory
from cudnn_attn.checks.values import Window
from cudnn_attn.descriptor import FADescriptor
from cudnn_attn.errors import invalid
from cudnn_attn.functions.program import Pending
from cudnn_attn.functions.tracing import trace_score_mod, with_trace
from cudnn_attn.plans.inputs import AnyMask, Inputs, ScoreMod
from cudnn_attn.plans.options import Options
from cudnn_attn.plans.plan import Plan
from cudnn_attn.runtime.launches import entry_point, step, stop_recording
from cudnn_attn.runtime.torch_private import is_in_forward_mode, is_traced
from cudnn_attn.scales import Scales
from cudnn_attn.sequences import Packed, Paged, Seqs

P = ParamSpec("P")
T = TypeVar("T")


def _arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    sink_tokens: int = 0,
    align: str | int = "bottom_right",
    mask: AnyMask | None = None,
    seqs: Seqs | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | bool | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    rng: Tensor | None = None,
    scales: Scales | None = None,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    layout: str = "bshd",
    return_lse: bool = False,
    engine: str | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    max_scores: Tensor | None = None,
    q_rope: Tensor | None = None,
) -> Any:
    """Scaled dot-product attention, with autograd and autocast.

    Args:
        q: `(b, s_q, h, d)`, or `(tokens, h, d)` when packed. Strided views are read in place.
            q, k and v may be `DTensor`s that are sharded over the batch or the heads.
        k: `(b, s_kv, hg, d)`, or `(tokens, hg, d)`. `hg` divides `h`.
        v: Like k, with any head size `d_v`.
        causal: Hides the keys to the right of the diagonal.
        window: How many keys a query sees to the `(left, right)` of the diagonal, besides the one
            on it. None on a side is unbounded.
        sink_tokens: How many of the first keys stay visible to the left of the window.
        align: Where the diagonal is: "bottom_right", "top_left", or its offset in keys.
        mask: One of `ca.masks`, or a bool tensor that is shaped like a bias and True where visible.
            A key must pass both it and the arguments above.
        seqs: A `Padded` or a `Packed`, when the sequences differ in length, or a `Paged`.
        bias: `(1|b, 1|h, 1|s_q, s_kv)`, added to the scaled scores, indexed within each sequence.
        alibi_slopes: `(h,)` or `(b, h)`, or True for the usual ones. A score loses its head's slope
            times its distance from the diagonal.
        softcap: Turns each scaled score `x` into `softcap * tanh(x / softcap)`, before any bias.
        sink_logits: `(h,)`. Each head's softmax has this logit too, with no value. Differentiable.
        scale: The factor on the scores; `1 / sqrt(d)` by default.
        dropout_p: The share of attention weights to drop.
        rng: Dropout's seed and offset, int64 `(2,)` on the device. Drawn from PyTorch's generator
            by default.
        scales: A `Scales`, for FP8. With it, q, k and v are FP8 or are quantised to it, unless only
            k and v are FP8, as in a cache.
        out_dtype: The dtype of an output that is computed in FP8; q's, or else bf16, by default.
        deterministic: Makes the gradients bitwise repeatable, at some cost. It is also set by
            `torch.use_deterministic_algorithms(True)`.
        sm_margin: Leaves at least this many of a GPU's multiprocessors free for other kernels.
        layout: The order of the axes of q, k, v and the output: "bshd", "bhsd" or "sbhd".
        return_lse: Also returns each row's log-sum-exp: fp32 `(b, h, s_q)`, or `(h, tokens)`.
        engine: "cudnn", "sm90", "sm80", "cudnn_intervals", "torch" or "reference" runs both passes
            on that engine, or raises `UnsupportedError`. By default each gets the fastest that
            takes it.
        batch_invariant: Gives a row the same bits in any batch, chunk or decode step. No keys are
            split then, so a small batch over long caches is slow. It needs sm_80 or later.
        out: A buffer to write the output into, which is then returned. No gradient may be needed.
        score_mod: FlexAttention's `(score, b, h, q_idx, kv_idx) -> score`, which comes after the
            bias. Tensors that it captures are read at each call, and get gradients.
        max_scores: A buffer shaped like the LSE. It receives each row's largest visible score, or
            -inf if the row has none, also in training.
        q_rope: The rest of each query, as if it were concatenated to q along the head size. With
            MLA's 512 and 64 columns, inference copies neither.

    Returns:
        The output, shaped like q with head size `d_v`, or `(out, lse)`. Both are differentiable
        once. A row that sees no key has output 0 and LSE -inf, or its sink logit.
    """


_DEFAULTS = dict(_arguments.__kwdefaults__ or {})


def _declared_by(declaration: Callable[P, Any]) -> Callable[[Callable[..., T]], Callable[P, T]]:
    """Shows its signature for a function that takes `**options`, and so gets only those given."""

    def decorate(function: Any) -> Any:
        returns = inspect.signature(function).return_annotation
        function.__signature__ = inspect.signature(declaration).replace(return_annotation=returns)
        function.__doc__ = function.__doc__ or declaration.__doc__
        return function

    return decorate


def _refuse_unknown(function: str, options: dict[str, Any]) -> None:
    for name in options:
        if name not in _DEFAULTS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


@_declared_by(_arguments)
@entry_point
def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    _refuse_unknown("attention", options)
    if dtensor.is_among(q, k, v):
        return dtensor.attend_locally(attention, q, k, v, _DEFAULTS | options)
    return _attend((q, k, v), options, AS_GIVEN)


@entry_point
def attention_by_head(q: Tensor, k: Tensor, v: Tensor, by_token: bool, **options: Any) -> Any:
    """For the adapters: the output of `attention` on `(b, h, s, d)` tensors.

    It is `(b, s, h, d)` if `by_token`, and else lies in memory as q does. So a model's own
    transpose is free. Under a `Packed`, the batch's entries are one run of tokens.
    """
    packed = isinstance(options.get("seqs"), Packed)
    # Under one query, a cache is read in place in its own order.
    if packed or (q.shape[2] > 1 and (by_token or q.stride(1) < q.stride(2))):
        views, options["layout"] = Views(True, not by_token, packed), "bshd"
    else:
        views, options["layout"] = Views(False, by_token), "bhsd"
    if dtensor.is_among(q, k, v) or is_in_forward_mode():
        return views.to_output(attention(*views.of_inputs((q, k, v)), **options), q)
    return _attend((q, k, v), options, views)


@entry_point
def _attend(operands: Operands, given: dict[str, Any], views: Views) -> Any:
    if calls.needs_autocast(operands):
        return step(_attend_under_autocast, operands, given, views)
    call = calls.checked_call(*views.of_inputs(operands), given)
    if call.inputs.q_rope is not None and not _is_plain_inference(call, call.inputs.q_rope):
        return _attend(*calls.joined(operands, given), views)
    operands = call[:3] if views == AS_GIVEN else operands
    rest = call.options, views, bool(given.get("return_lse")), given.get("out")
    if is_traced() or not all(map(has_memory, operands)):
        return _traced(operands, call, *rest[1:])
    if calls.is_incomplete(call.inputs, draws=False):  # only a draw can be recorded
        return step(_complete_and_run, call.h, operands, call.inputs, *rest)
    return _complete_and_run(call.h, operands, call.inputs, *rest)


def _attend_under_autocast(operands: Operands, given: dict[str, Any], views: Views) -> Any:
    operands, given = calls.joined(operands, given)
    return _attend(calls.autocast(operands), given, views)


def _is_plain_inference(call: Call, q_rope: Tensor) -> bool:
    learns = torch.is_grad_enabled() and (q_rope.requires_grad or call.inputs.score_mod is not None)
    if (
        learns
        or is_traced()
        or call.options.dropout_p
        or not all(map(has_memory, (*call[:3], q_rope)))
    ):
        return False
    return not calls.needs_gradients(call)[0]


def _complete_and_run(
    h: int, operands: Operands, inputs: Inputs, options: Options, *rest: Any
) -> Any:
    inputs = calls.completed(inputs, operands[0], h, options, options.dropout_p > 0)
    return eager.run(operands, inputs, options, *rest)


def _whole(call: Call, draws: bool) -> Call:
    """As its plan takes it. With no `draws` it gets no `rng`, and so can only be described."""
    draws = draws and call.options.dropout_p > 0
    if calls.is_incomplete(call.inputs, draws):
        stop_recording()
        call = call._replace(
            inputs=calls.completed(call.inputs, call.q, call.h, call.options, draws)
        )
    return copies.made(call) if copies.are_needed(call) else call


def _traced(operands: Operands, given: Call, views: Views, return_lse: bool, out: Any) -> Any:
    if calls.has_function(given.inputs):

        def with_program(traced: Any) -> Any:
            call = given._replace(inputs=given.inputs._replace(score_mod=traced))
            return _traced(operands, call, views, return_lse, out)

        stop_recording()
        return with_trace(with_program, given.inputs.score_mod, "score_mod", given.q.device)
    call = _whole(given, draws=True)
    if views != AS_GIVEN and call.k is not given.k:  # it has been copied
        return views.to_output(_traced(call[:3], call, AS_GIVEN, False, None), operands[0])
    calls.check_out(out, call)
    named = op_arguments.flatten(call, calls.needs_gradients(call)[0], views)
    operands = call[:3] if views == AS_GIVEN else operands
    if isinstance(traced := call.inputs.score_mod, Pending):
        from cudnn_attn.api import dynamo

        found, lse, *maxima = dynamo.attend(traced.handle, *operands, *op_arguments.encode(named))
    elif is_in_forward_mode():
        found, lse, *maxima = tangents.attend(call, named)
    else:
        found, lse, *maxima = operators.attend(*operands, named)
    if call.inputs.max_scores is not None:
        call.inputs.max_scores.copy_(maxima[0])
    found = found if out is None else out.copy_(found)
    return (found, lse) if return_lse else found


@_declared_by(_arguments)
@entry_point
def describe(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> FADescriptor:
    """The exact descriptor of `attention` with these arguments, in the current grad mode."""
    call = _call_of("describe", (q, k, v), options)
    return key_of(call, *calls.needs_gradients(call), with_ranges=True).exact()


@entry_point
def plan_for(q: Tensor, k: Tensor, v: Tensor, *, is_training: bool = True, **options: Any) -> Plan:
    """The plan that `attention` would run these arguments on, with its forward built.

    So it is a flexible one once shapes keep changing. `options` are those of `attention`, and
    `is_training` asks for a plan with a backward, whatever the grad mode.
    """
    training = values.flag("is_training", is_training)
    if training and isinstance(options.get("seqs"), Paged):
        raise invalid("is_training", True, "False with a Paged")
    if (function := options.get("score_mod")) is not None and isinstance(q, Tensor):
        stop_recording()
        with torch.set_grad_enabled(training):
            options["score_mod"] = trace_score_mod(function, q.device)
    with torch.no_grad():  # that only steers the checks, so it can be recorded
        call = _call_of("plan_for", (q, k, v), options)
    bias_grad = training and call.inputs.bias is not None and call.inputs.bias.requires_grad
    return plan_of(call, training, bias_grad, bool(options.get("return_lse")))


def _call_of(function: str, operands: Operands, options: dict[str, Any]) -> Call:
    _refuse_unknown(function, options)
    operands, options = calls.joined(operands, options)
    q, k, v = calls.autocast(operands)
    call = _whole(calls.checked_call(q, k, v, options), draws=False)
    calls.check_out(options.get("out"), call)
    return call
