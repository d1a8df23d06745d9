"""`attention`, the one call, and `describe`, which tells what that call would ask for."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import calls, values
from .descriptor import FADescriptor
from .ops import eager, library, shortcut
from .sequences import Seqs

Window = tuple[int | None, int | None]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    align: str | int = "bottom_right",
    seqs: Seqs | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    rng: Tensor | None = None,
    deterministic: bool = False,
    layout: str = "bshd",
    return_lse: bool = False,
) -> Any:
    """Scaled dot-product attention, with autograd and autocast.

    Args:
        q: `(b, s_q, h, d)`, or `(tokens, h, d)` when packed. Strided views are read in place.
        k: `(b, s_kv, hg, d)`, or `(tokens, hg, d)`. `hg` divides `h`.
        v: Like k, with any head size `d_v`.
        causal: Hides the keys to the right of the diagonal.
        window: How many keys a query sees to the `(left, right)` of the diagonal, besides the one
            on it. None on a side is unbounded.
        align: Where the diagonal is: "bottom_right", "top_left", or its offset in keys.
        seqs: A `Padded` or a `Packed`, when the sequences differ in length.
        bias: `(1|b, 1|h, 1|s_q, s_kv)`, added to the scaled scores, indexed within each sequence.
        scale: The factor on the scores; `1 / sqrt(d)` by default.
        dropout_p: The share of attention weights to drop.
        rng: Dropout's seed and offset, int64 `(2,)` on the device. Drawn from PyTorch's generator
            by default.
        deterministic: Makes the gradients bitwise repeatable, for more memory. It is also set by
            `torch.use_deterministic_algorithms(True)`.
        layout: The order of the axes of q, k, v and the output: "bshd", "bhsd" or "sbhd".
        return_lse: Also returns each row's log-sum-exp: fp32 `(b, h, s_q)`, or `(h, tokens)`.

    Returns:
        The output, shaped like q with head size `d_v`, or `(out, lse)`. Both are differentiable.
        A row that sees no key has output 0 and LSE -inf.
    """
    traced = torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch._C._is_tracing()
    plan = fingerprint = None
    if not traced and seqs is None and bias is None and rng is None:
        given = (layout, causal, window, align, scale, dropout_p, deterministic, return_lse)
        plan, fingerprint = shortcut.recall(q, k, v, given)
    if plan is None:
        options = calls.parse_options(
            causal, window, align, scale, dropout_p, deterministic, layout, seqs
        )
        call = calls.parse_call(q, k, v, bias, rng, seqs, options)
        values.flag("return_lse", return_lse)
        if options.dropout_p and rng is None:
            # Drawn on the device, so that each replay of a captured graph draws anew.
            call = call._replace(rng=torch.randint(2**62, (2,), device=call.q.device))
        if traced or not all(map(_has_memory, call[:3])):
            out, lse = library.run(call, *calls.needs_gradients(call))
            return (out, lse) if return_lse else out
        plan = eager.plan_for(call, *calls.needs_gradients(call), return_lse)
        if fingerprint and call.q is q and call.k is k and call.v is v and call.rng is None:
            shortcut.remember(fingerprint, plan)
        q, k, v, bias, rng, _, _ = call
    if plan._desc.is_training:
        results = eager.Attention.apply(q, k, v, bias, rng, seqs, plan)
    else:
        results = plan._forward(q, k, v, seqs, bias, rng, bool(return_lse))
    return results if return_lse else results[0]


def _has_memory(x: Tensor) -> bool:
    """Meta tensors and subclasses that handle their own operators must go by the dispatcher."""
    return not x.is_meta and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    align: str | int = "bottom_right",
    seqs: Seqs | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    rng: Tensor | None = None,
    deterministic: bool = False,
    layout: str = "bshd",
    return_lse: bool = False,
) -> FADescriptor:
    """The exact descriptor of `attention` with these arguments, in the current grad mode."""
    options = calls.parse_options(
        causal, window, align, scale, dropout_p, deterministic, layout, seqs
    )
    call = calls.parse_call(q, k, v, bias, rng, seqs, options)
    values.flag("return_lse", return_lse)
    return calls.request_of(call, *calls.needs_gradients(call)).exact()
