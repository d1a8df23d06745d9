"""Checks the arguments of `attention`, and sums them up as a request for a plan."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import layouts, values
from .buckets import Sizes
from .engines.cudnn import sizes_by_declared_lengths
from .errors import invalid
from .plans import checks
from .plans.requests import BiasForm, Form, Options, Request
from .sequences import Packed, Padded, Seqs, Side
from .spans import Spans

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    rng: Tensor | None
    seqs: Seqs | None
    options: Options


def parse_options(
    causal: object,
    window: object,
    align: object,
    scale: object,
    dropout_p: object,
    deterministic: object,
    layout: object,
    seqs: object,
) -> Options:
    left = right = -1
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise invalid("window", repr(window), "a pair (left, right)")
        left, right = _window_side("window[0]", window[0]), _window_side("window[1]", window[1])
    if seqs is not None and not isinstance(seqs, Padded | Packed):
        raise invalid("seqs", type(seqs).__name__, "a Padded, a Packed or None")
    order = parse_order(layout)
    if isinstance(seqs, Packed):
        if order != "bshd":
            raise invalid(
                "layout", repr(layout), "the default, as packed tensors are (tokens, h, d)"
            )
        order = "thd"
    return Options(
        values.flag("causal", causal),
        left,
        right,
        values.alignment("align", align),
        None if scale is None else values.real("scale", scale),
        values.probability("dropout_p", dropout_p),
        values.flag("deterministic", deterministic) or torch.are_deterministic_algorithms_enabled(),
        order,
    )


def parse_order(layout: object) -> str:
    if not isinstance(layout, str) or layout.lower() not in ("bshd", "bhsd", "sbhd"):
        raise invalid("layout", repr(layout), "'bshd', 'bhsd' or 'sbhd'")
    return layout.lower()


def _window_side(name: str, side: object) -> int:
    if side is None:
        return -1
    size = values.integer(name, side)
    if size < 0:
        raise invalid(name, size, "a size of at least 0, or None for no bound")
    return size


def parse_call(
    q: Any, k: Any, v: Any, bias: Any, rng: Any, seqs: Seqs | None, options: Options
) -> Call:
    """Applies autocast, and checks the tensors against one another."""
    q, k, v = checks.plain_tensor("q", q), checks.plain_tensor("k", k), checks.plain_tensor("v", v)
    device = q.device
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        q, k, v = (x.to(dtype) if x.dtype in _DTYPES[:3] else x for x in (q, k, v))
    if q.dtype not in _DTYPES:
        raise invalid("q", q.dtype, "dtype bfloat16, float16, float32 or float64")
    checks.agree(q, k, v, seqs, options.order)
    if bias is not None:
        bias = _parse_bias(bias, q, k, seqs, options.order)
    if rng is not None:
        checks.tensor("rng", rng, (2,), torch.int64, device)
    return Call(q, k, v, bias, rng if options.dropout_p else None, seqs, options)


def _parse_bias(bias: object, q: Tensor, k: Tensor, seqs: Seqs | None, order: str) -> Tensor:
    bias = checks.plain_tensor("bias", bias)
    if bias.dtype not in _DTYPES:
        raise invalid("bias", bias.dtype, "dtype bfloat16, float16, float32 or float64")
    checks.bias_agrees(bias, q, k, seqs, order)
    if not bias.requires_grad:  # an expanded bias need not be written out
        for dim in (0, 1):
            if bias.stride(dim) == 0 and bias.shape[dim] > 1:
                bias = bias.narrow(dim, 0, 1)
    return bias


def needs_gradients(call: Call) -> tuple[bool, bool]:
    """Whether a backward will follow, and whether it must give the bias's gradient."""
    if not torch.is_grad_enabled():
        return False, False
    for_bias = call.bias is not None and call.bias.requires_grad
    return (
        for_bias or call.q.requires_grad or call.k.requires_grad or call.v.requires_grad,
        for_bias,
    )


def request_of(call: Call, training: bool, bias_grad: bool) -> Request:
    q, k, v, bias, _, seqs, options = call
    shapes, order = (q.shape, k.shape, v.shape), options.order
    axis, heads = layouts.token_axis(order), order.index("h")
    rows, keys = shapes[0][axis], shapes[1][axis]
    same = rows == keys and (seqs is None or seqs._sides().shared)
    if isinstance(seqs, Packed):
        b, s_q, s_kv = _packing(call, seqs, same, training, bias_grad)
        sizes, same = Sizes(b, s_q, s_kv, 0, rows, keys), same and s_q == s_kv
    else:
        b, b_kv = shapes[0][order.index("b")], shapes[1][order.index("b")]
        indexed = seqs is not None and seqs.kv_batch_index is not None
        sizes = Sizes(b, rows, keys, b_kv if indexed else 0, b * rows, b * keys)
    bias_form = None
    if bias is not None:
        bias_form = BiasForm(bias.shape[0] != 1, bias.shape[1], bias.shape[2] != 1, bias.dtype)
    h, hg, d, d_v = shapes[0][heads], shapes[1][heads], shapes[0][-1], shapes[2][-1]
    form = Form(q.device, q.dtype, h, hg, d, d_v, options, seqs is not None, same, bias_form)
    return Request(form, training, bias_grad, sizes, shapes, (q.stride(), k.stride(), v.stride()))


def _packing(
    call: Call, seqs: Packed, same: bool, training: bool, bias_grad: bool
) -> tuple[int, int, int]:
    """A packed batch's number of sequences, and the longest lengths to declare for it."""
    q, k, _, bias, _, _, options = call
    b, sides = len(seqs.cu_seqlens_q) - 1, seqs._sides()
    # Where memory grows with the declared lengths, the token count is too loose a bound. A dropout
    # mask depends on them, so with dropout the choice must not depend on the grad mode.
    costly = options.deterministic or bias_grad or (bias is not None and options.dropout_p > 0)
    costly = costly or (q.is_cuda and sizes_by_declared_lengths(q.device.index))
    tight = costly and (training or options.dropout_p > 0)

    def declared(name: str, side: Side, tokens: int) -> int:
        if side.max_len is not None:
            return min(side.max_len, tokens)
        if not tight or not b:
            return tokens
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise invalid(name, None, "a length, as none can be read back during a graph capture")
        lens = Spans.of(side, packed=True, b=b, rows=tokens, limit=tokens, device=q.device).lens
        return min(values.round_up(int(lens.max()), 128), tokens)

    if bias is not None:
        s_q, s_kv = bias.shape[2:]
        if s_q == 1:
            s_q = s_kv if same else declared("max_len_q", sides.q, len(q))
        return b, s_q, s_kv
    s_q = declared("max_len_q", sides.q, len(q))
    return b, s_q, s_q if same else declared("max_len_kv", sides.kv, len(k))
