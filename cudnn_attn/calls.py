"""Checks the arguments of `attention`, and sums them up as a request for a plan."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import layouts, tensor_checks, values
from .alibi import default_slopes
from .buckets import Sizes
from .engines.cudnn import sizes_by_declared_lengths
from .errors import invalid
from .masks.structure import structure_of
from .masks.toggles import Toggles
from .plans import checks
from .plans.inputs import Inputs, as_dense, has_ranges, hide, unexpanded
from .plans.requests import BiasForm, Form, Options, Request
from .sequences import Packed, Padded, Seqs, Side
from .spans import Spans
from .tensor_checks import FLOATS, plain_tensor


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    inputs: Inputs
    options: Options


def parse_options(
    layout: object,
    causal: object,
    window: object,
    sink_tokens: object,
    align: object,
    softcap: object,
    scale: object,
    dropout_p: object,
    deterministic: object,
    sm_margin: object,
    seqs: object,
) -> Options:
    left, right = values.window("window", window)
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
        values.integer("sink_tokens", sink_tokens, 0),
        None if softcap is None else values.positive("softcap", softcap),
        values.integer("sm_margin", sm_margin, 0),
    )


def parse_order(layout: object) -> str:
    if not isinstance(layout, str) or layout.lower() not in ("bshd", "bhsd", "sbhd"):
        raise invalid("layout", repr(layout), "'bshd', 'bhsd' or 'sbhd'")
    return layout.lower()


def parse_call(q: Any, k: Any, v: Any, given: tuple[Any, ...], options: Options) -> Call:
    """Applies autocast, and checks the tensors. `given` is in the order of `Inputs`."""
    seqs, bias, rng, mask, slopes, sinks = given
    q, k, v = plain_tensor("q", q), plain_tensor("k", k), plain_tensor("v", v)
    device, order = q.device, options.order
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        q, k, v = (x.to(dtype) if x.dtype in FLOATS[:3] else x for x in (q, k, v))
    tensor_checks.floats("q", q)
    checks.agree(q, k, v, seqs, order)
    if rng is not None:
        tensor_checks.tensor("rng", rng, (2,), torch.int64, device)
    if sinks is not None:
        checks.per_head("sink_logits", sinks, q, order)
    if bias is not None:
        tensor_checks.on_device("bias", tensor_checks.floats("bias", bias), device)
        checks.table_agrees("bias", bias.shape, q, k, seqs, order)
        bias = bias if bias.requires_grad else unexpanded(bias)
    if mask is not None:
        if not isinstance(mask, Toggles):
            mask = mask._toggles if has_ranges(mask) else as_dense(mask)
        checks.mask_agrees(mask, bias, q, k, seqs, order)
    if slopes is not None:
        slopes = _parse_slopes(slopes, q, seqs, order)
    if isinstance(mask, Tensor):
        bias, mask = hide(mask, bias, q.shape[order.index("h")], q.dtype), None
    inputs = Inputs(seqs, bias, rng if options.dropout_p else None, mask, slopes, sinks)
    return Call(q, k, v, inputs, options)


def _parse_slopes(slopes: object, q: Tensor, seqs: Seqs | None, order: str) -> Tensor | None:
    if isinstance(slopes, bool):
        return default_slopes(q.shape[order.index("h")], q.dtype, q.device) if slopes else None
    slopes = checks.per_head("alibi_slopes", slopes, q, order, checks.batch_of(q, seqs, order))
    if slopes.requires_grad and torch.is_grad_enabled():
        expected = "a detached tensor, as slopes get no gradient"
        raise invalid("alibi_slopes", "one that requires a gradient", expected)
    return slopes


def needs_gradients(call: Call) -> tuple[bool, bool]:
    """Whether a backward will follow, and whether it must give the bias's gradient."""
    if not torch.is_grad_enabled():
        return False, False
    q, k, v, (_, bias, _, _, _, sinks), _ = call
    for_bias = bias is not None and bias.requires_grad
    for_sinks = sinks is not None and sinks.requires_grad
    return for_bias or for_sinks or q.requires_grad or k.requires_grad or v.requires_grad, for_bias


def request_of(call: Call, training: bool, bias_grad: bool) -> Request:
    q, k, v, (seqs, bias, _, mask, slopes, sinks), options = call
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
    form = Form(
        *(q.device, q.dtype, h, hg, d, d_v, options, seqs is not None, same, bias_form),
        mask=None if mask is None else structure_of(mask).form,
        slope_axes=0 if slopes is None else 2 if slopes.numel() > h else 1,
        sink_logits=sinks is not None,
    )
    return Request(form, training, bias_grad, sizes, shapes, (q.stride(), k.stride(), v.stride()))


def _packing(
    call: Call, seqs: Packed, same: bool, training: bool, bias_grad: bool
) -> tuple[int, int, int]:
    """A packed batch's number of sequences, and the longest lengths to declare for it."""
    q, k, _, (_, bias, _, mask, _, _), options = call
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

    if mask is not None:
        return b, *mask.shape[2:]
    if bias is not None:
        s_q, s_kv = bias.shape[2:]
        if s_q == 1:
            s_q = s_kv if same else declared("max_len_q", sides.q, len(q))
        return b, s_q, s_kv
    s_q = declared("max_len_q", sides.q, len(q))
    return b, s_q, s_q if same else declared("max_len_kv", sides.kv, len(k))
