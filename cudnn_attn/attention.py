"""`attention`, the one call, and `describe`, which tells what that call would ask for."""

from typing import Any

from torch import Tensor

from . import calls, ops, values
from .descriptor import FADescriptor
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
    options = calls.parse_options(
        causal, window, align, scale, dropout_p, deterministic, layout, seqs
    )
    call = calls.parse_call(q, k, v, bias, rng, seqs, options)
    out, lse = ops.run(call, values.flag("return_lse", return_lse))
    return (out, lse) if return_lse else out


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
    """The descriptor of `attention` with these arguments, in the current grad and autocast mode."""
    options = calls.parse_options(
        causal, window, align, scale, dropout_p, deterministic, layout, seqs
    )
    call = calls.parse_call(q, k, v, bias, rng, seqs, options)
    values.flag("return_lse", return_lse)
    return calls.descriptor_of(call, *calls.needs_gradients(call))
