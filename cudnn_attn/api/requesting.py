"""Sums up a checked call as a request for a plan."""

import torch

from cudnn_attn.api.call import Call
from cudnn_attn.checks import values
from cudnn_attn.checks.tensors import E4M3
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.buckets import Sizes
from cudnn_attn.engines.cudnn.engine import sizes_by_declared_lengths
from cudnn_attn.errors import invalid
from cudnn_attn.masks.structure import structure_of
from cudnn_attn.plans import call_checks
from cudnn_attn.plans.call_key import BiasForm, Form, Request
from cudnn_attn.sequences import WHOLE_BATCH, Side, Sides
from cudnn_attn.sequences.spans import Extent, Spans


def request_of(call: Call, training: bool, bias_grad: bool) -> Request:
    q, k, v, (seqs, bias, _, mask, slopes, sinks, scales), options = call
    shapes, heads = (q.shape, k.shape, v.shape), layouts.head_axis(options.order)
    sides = WHOLE_BATCH if seqs is None else seqs._sides()
    b, rows, keys, b_kv, page_size, packed_q, packed_kv = Extent.of(q, k, sides, options.order)
    same = rows == keys and sides.shared
    b_kv = b_kv if page_size or sides.kv_batch_index is not None else 0
    if packed_q:
        s_q, s_kv = _longest(call, sides, same, training, bias_grad, 0 if packed_kv else keys)
        sizes = Sizes(b, s_q, s_kv, b_kv, rows, keys if packed_kv else b * keys)
        same = same and s_q == s_kv
    else:
        sizes = Sizes(b, rows, keys, b_kv, b * rows, b * keys)
    dtype = E4M3 if scales is not None and k.dtype == q.dtype else q.dtype
    bias_form = None
    if bias is not None:
        bias_form = BiasForm(bias.shape[0] != 1, bias.shape[1], bias.shape[2] != 1, bias.dtype)
    h, hg, d, d_v = shapes[0][heads], shapes[1][heads], shapes[0][-1], shapes[2][-1]
    form = Form(
        *(q.device, dtype, h, hg, d, d_v, options, seqs is not None, same, bias_form),
        mask=None if mask is None else structure_of(mask).form,
        slope_axes=0 if slopes is None else 2 if slopes.numel() > h else 1,
        sink_logits=sinks is not None,
        page_size=page_size,
        fp8_cache=k.dtype != q.dtype,
    )
    return Request(form, training, bias_grad, sizes, shapes, (q.stride(), k.stride(), v.stride()))


def _longest(
    call: Call, sides: Sides, same: bool, training: bool, bias_grad: bool, paged_keys: int
) -> tuple[int, int]:
    """The longest lengths to declare for packed queries."""
    (q, k), bias, mask, options = call[:2], call.inputs.bias, call.inputs.mask, call.options
    b = call_checks.batch_of(q, call.inputs.seqs, options.order)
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
        return mask.shape[2:]
    if bias is not None:
        s_q, s_kv = bias.shape[2:]
        if s_q == 1:
            s_q = s_kv if same else declared("max_len_q", sides.q, len(q))
        return s_q, s_kv
    s_q = declared("max_len_q", sides.q, len(q))
    return s_q, s_q if same else paged_keys or declared("max_len_kv", sides.kv, len(k))
