"""`attention`, the one call, and `describe` and `plan_for`, which tell what it would use."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api import autograd, custom_ops, derivatives, dtensor, fast_path
from cudnn_attn.api import call as calls
from cudnn_attn.api.dropout import draw_rng
from cudnn_attn.api.keys import key_of, reads_lengths
from cudnn_attn.checks import values
from cudnn_attn.checks.tensors import has_memory, tensor
from cudnn_attn.checks.values import Window
from cudnn_attn.descriptor import FADescriptor
from cudnn_attn.errors import invalid
from cudnn_attn.functions.tracing import trace_score_mod
from cudnn_attn.plans.buffers import Buffers
from cudnn_attn.plans.executor import Executor
from cudnn_attn.plans.inputs import ARGUMENTS, NO_INPUTS, AnyMask, Inputs, ScoreMod
from cudnn_attn.plans.plan import Plan, executor_of
from cudnn_attn.runtime.torch_private import is_in_forward_mode, is_traced
from cudnn_attn.scales import Scales
from cudnn_attn.sequences import Paged, Seqs


def attention(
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
        engine: "cudnn", "sm90", "cudnn_intervals", "torch" or "reference" runs both passes on that
            engine, or raises `UnsupportedError`. By default each gets the fastest that takes it.
        batch_invariant: Makes the bits of a sequence's results the same in any batch. No keys are
            split then, so a small batch over long caches is slow. It needs a Hopper GPU.
        out: A buffer to write the output into, which is then returned. No gradient may be needed.
        score_mod: FlexAttention's `(score, b, h, q_idx, kv_idx) -> score`, which comes after the
            bias. Tensors that it captures are read at each call, and get gradients.

    Returns:
        The output, shaped like q with head size `d_v`, or `(out, lse)`. Both are differentiable
        once. A row that sees no key has output 0 and LSE -inf, or its sink logit.
    """
    plain = (
        layout,
        causal,
        window,
        sink_tokens,
        align,
        softcap,
        scale,
        dropout_p,
        deterministic,
        sm_margin,
        out_dtype,
        engine,
        batch_invariant,
    )
    if not (type(q) is type(k) is type(v) is Tensor) and dtensor.is_among(q, k, v):
        extras: dict[str, Any] = {"mask": mask, "bias": bias, "alibi_slopes": alibi_slopes}
        extras |= {"sink_logits": sink_logits, "rng": rng, "scales": scales, "out": out}
        extras["score_mod"] = score_mod
        rest = dict(zip(_PLAIN, plain, strict=True)) | {"seqs": seqs, "return_lse": return_lse}
        return dtensor.attend_locally(attention, q, k, v, rest | extras)
    traced = is_traced()
    plan = fingerprint = None
    inputs = NO_INPUTS if seqs is None else Inputs(seqs)
    if not traced and rng is score_mod is None:  # type: ignore[comparison-overlap]
        extra = None
        if not (mask is bias is alibi_slopes is sink_logits is scales is None):  # type: ignore[comparison-overlap]
            inputs, extra = fast_path.of_others(seqs, bias, mask, alibi_slopes, sink_logits, scales)
        if extra is not fast_path.UNUSUAL:
            plan, fingerprint = fast_path.recall(q, k, v, seqs, plain, return_lse, extra)
    if plan is None:
        given = seqs, bias, rng, mask, alibi_slopes, sink_logits, scales, score_mod
        call = _parse(q, k, v, plain, given, return_lse)
        if call.options.dropout_p and rng is None:
            rng = draw_rng(call.q.device)
            call = call._replace(inputs=call.inputs._replace(rng=rng))
        if traced and not torch.compiler.is_compiling() and is_in_forward_mode():
            call = derivatives.carrying_tangents(call)
        elif traced or not all(map(has_memory, call[:3])):
            _check_out(out, call)
            found, lse = custom_ops.run(call, *calls.needs_gradients(call))
            found = found if out is None else out.copy_(found)
            return (found, lse) if return_lse else found
        _check_out(out, call)
        training, bias_grad = calls.needs_gradients(call)
        plan = autograd.plan_for(call, training, bias_grad, return_lse)
        as_given = call.q is q and call.k is k and call.v is v and rng is None
        as_given = as_given and fast_path.are_same(call.inputs, inputs)
        if fingerprint and as_given and not reads_lengths(call, training, bias_grad):
            fast_path.remember(fingerprint, plan)
        q, k, v, inputs, _ = call
    executor = executor_of(plan)
    if out is not None:
        results = _forward_into(out, executor, (q, k, v), inputs, bool(return_lse))
    elif executor.desc.is_training:
        captured = () if inputs.score_mod is None else inputs.score_mod.tensors
        results = autograd.Attention.apply(
            q, k, v, inputs.bias, inputs.sink_logits, inputs, executor, *captured
        )
    else:
        results = executor.forward(q, k, v, inputs, bool(return_lse))
    return results if return_lse else results[0]


def describe(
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
) -> FADescriptor:
    """The exact descriptor of `attention` with these arguments, in the current grad mode."""
    call = _parse_named(locals())
    return key_of(call, *calls.needs_gradients(call), with_ranges=True).exact()


def plan_for(q: Tensor, k: Tensor, v: Tensor, *, is_training: bool = True, **options: Any) -> Plan:
    """The plan that `attention` would run these arguments on, with its forward built.

    So it is a flexible one once shapes keep changing. `options` are those of `attention`, and
    `is_training` asks for a plan with a backward, whatever the grad mode.
    """
    defaults = describe.__kwdefaults__ or {}
    for name in options.keys() - defaults.keys():
        raise TypeError(f"plan_for() got an unexpected keyword argument {name!r}")
    training = values.flag("is_training", is_training)
    if training and isinstance(options.get("seqs"), Paged):
        raise invalid("is_training", True, "False with a Paged")
    if (function := options.get("score_mod")) is not None and isinstance(q, Tensor):
        with torch.set_grad_enabled(training):
            options["score_mod"] = trace_score_mod(function, q.device)
    with torch.no_grad():
        call = _parse_named(defaults | options | {"q": q, "k": k, "v": v})
    bias_grad = training and call.inputs.bias is not None and call.inputs.bias.requires_grad
    return autograd.plan_for(call, training, bias_grad, bool(options.get("return_lse")))


def _check_out(out: object, call: calls.Call) -> None:
    if out is not None:
        q, _, v, _, options = call
        _refuse_gradients(out, calls.needs_gradients(call)[0])
        tensor("out", out, (*q.shape[:-1], v.shape[-1]), options.out_dtype or q.dtype, q.device)


def _refuse_gradients(out: Any, training: bool) -> None:
    if training or (torch.is_grad_enabled() and getattr(out, "requires_grad", False)):
        raise invalid("out", "a buffer", "None, or a call under torch.no_grad()")


def _forward_into(
    out: Tensor, executor: Executor, operands: tuple[Tensor, ...], inputs: Inputs, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    (q, k, v), desc = operands, executor.desc
    _refuse_gradients(out, desc.is_training)
    read: tuple[Tensor | None, ...] = q, k, v, inputs.bias, inputs.alibi_slopes, inputs.sink_logits
    read += () if inputs.score_mod is None else inputs.score_mod.tensors
    buffers = Buffers({"out": (out, (*q.shape[:-1], desc.d_v), desc.out_dtype)}, q.device, read)
    found, lse = executor.forward(q, k, v, inputs, with_lse, **buffers.direct)
    return buffers.deliver("out", found), lse


def _parse(
    q: Any, k: Any, v: Any, plain: tuple[Any, ...], given: tuple[Any, ...], return_lse: object
) -> calls.Call:
    """`plain` is in the order of `_PLAIN`, and `given` in that of `ARGUMENTS`."""
    layout, seqs = plain[0], given[0]
    options = calls.parse_options(*plain, seqs=seqs)
    k, v = calls.in_key_order(k, layout, seqs), calls.in_key_order(v, layout, seqs)
    values.flag("return_lse", return_lse)
    return calls.parse_call(q, k, v, given, options)


def _parse_named(given: dict[str, Any]) -> calls.Call:
    """From every argument of `attention`, by name."""
    q, k, v = given["q"], given["k"], given["v"]
    call = _parse(q, k, v, _plain(given), _inputs(given), given["return_lse"])
    _check_out(given["out"], call)
    return call


_PLAIN = tuple(inspect.signature(calls.parse_options).parameters)[:-1]
_plain, _inputs = operator.itemgetter(*_PLAIN), operator.itemgetter(*ARGUMENTS)
