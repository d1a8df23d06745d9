"""Sums up a checked call as the key that finds its plan."""

from cudnn_attn.api.call import Call
from cudnn_attn.checks import values
from cudnn_attn.checks.tensors import E4M3
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.buckets import Sizes
from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.engines import dispatch
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.top_k import LIST_UNIT
from cudnn_attn.masks.forms import Form, is_transient
from cudnn_attn.masks.info import key_of_mask
from cudnn_attn.masks.ranges import MaskKey
from cudnn_attn.masks.toggles import Toggles
from cudnn_attn.plans.cache import cache_for
from cudnn_attn.plans.call_key import BiasKey, CallKey, LayerKey
from cudnn_attn.plans.plan import Plan
from cudnn_attn.plans.routing import has_tuned_sizes
from cudnn_attn.runtime.launches import assumed, fixed, stop_recording
from cudnn_attn.runtime.target import Target
from cudnn_attn.sequences.lengths import is_capturing
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans


def plan_of(
    call: Call, training: bool, bias_grad: bool, with_lse: bool, counts: bool = True
) -> Plan:
    key = key_of(call, training, bias_grad)
    return cache_for(key).serve(key, with_lse, counts)


def key_of(call: Call, training: bool, bias_grad: bool, with_ranges: bool = False) -> CallKey:
    """Bounding a mask's ranges reads the device, so it is done only if asked for or needed."""
    key = _key(call, training, bias_grad, tight=False)
    key = _key(call, training, bias_grad, tight=True) if _needs_maxima(key) else key
    if (mask := call.inputs.mask) is not None and _needs_ranges(key, mask, with_ranges):
        return key._replace(layer=key.layer._replace(mask=assumed(key_of_mask, mask)))
    return key


def _needs_ranges(key: CallKey, mask: Form, asked: bool) -> bool:
    target = Target.of(key.layer.device)
    if asked or not target.sm or not all(key.sizes[:3]):
        return asked or isinstance(mask, Toggles)
    if is_transient(mask):  # each call would find them again, so any kernel that needs none wins
        is_slow = dispatch.falls_back(key.flexible(), target)
        return is_slow and not assumed(is_capturing, key.layer.device)
    is_tuned = has_tuned_sizes(key) and not assumed(is_capturing, key.layer.device)
    return is_tuned or dispatch.needs_mask_ranges(key.flexible(), target)


def _needs_maxima(key: CallKey) -> bool:
    """Where memory grows with the declared lengths, the token count is too loose a bound.

    A dropout mask depends on them, so with dropout the answer must not depend on the grad mode.
    """
    layer, options = key.layer, key.layer.options
    if options.order != "thd" or layer.top_k or not (key.training or options.dropout_p):
        return False
    target = Target.of(layer.device)
    grows = key.bias_grad and not (
        target.sm and dispatch.ignores_declared_sizes(key.flexible(), target)
    )
    grows = grows or (layer.bias is not None and options.dropout_p > 0 and key.must_be_exact)
    grows = grows or (options.deterministic and key.must_be_exact)
    return grows or dispatch.needs_maxima(target)


def _key(call: Call, training: bool, bias_grad: bool, tight: bool) -> CallKey:
    q, k, v, inputs, options = call
    seqs, bias, _, mask, slopes, sinks, scales, score_mod, _, tree, indices, rope = inputs
    q_shape: Shape = q.shape
    q_strides, heads = q.stride(), layouts.head_axis(options.order)
    if rope is not None:  # as if the two were joined
        q_strides = layouts.contiguous_strides(q_shape := (*q_shape[:-1], k.shape[-1]))
    shapes = q_shape, k.shape, v.shape
    info = SeqlenInfo.of(q, k, seqs, options.order)
    b, rows, keys, page_size = info.b, info.rows, info.keys, info.page_size
    same = rows == keys and info.shared
    b_kv = info.batch_kv if page_size or info.kv_batch_index is not None else 0
    if info.packed_q:
        s_q, s_kv = _longest(call, info, same, tight)
        sizes = Sizes(b, s_q, s_kv, b_kv, rows, keys if info.packed_kv else b * keys)
        same = same and s_q == s_kv
    else:
        sizes = Sizes(b, rows, keys, b_kv, b * rows, b * keys)
    dtype = E4M3 if scales is not None and k.dtype == q.dtype else q.dtype
    bias_key = None
    if bias is not None:
        bias_key = BiasKey(bias.shape[0] != 1, bias.shape[1], bias.shape[2] != 1, bias.dtype)
    h, hg, d, d_v = shapes[0][heads], shapes[1][heads], shapes[0][-1], shapes[2][-1]
    layer = LayerKey(
        *(q.device, dtype, h, hg, d, d_v, options, seqs is not None, same, bias_key),
        mask=None if mask is None else MaskKey(*mask.shape[:2], 0, 0, mask.causal),
        slope_axes=0 if slopes is None else 2 if slopes.numel() > h else 1,
        sink_logits=sinks is not None,
        page_size=page_size,
        fp8_cache=k.dtype != q.dtype,
        token_scales=scales is not None and scales._are_by_token,
        tree_drafts=0 if tree is None else tree.shape[1],
        top_k=0 if indices is None else values.round_up(indices.shape[-1], LIST_UNIT),
        top_k_h=0 if indices is None else indices.shape[1],
        score_mod=score_mod and score_mod.text,
    )
    return CallKey(
        fixed(layer), training, bias_grad, sizes, shapes, (q_strides, k.stride(), v.stride())
    )


def _longest(call: Call, info: SeqlenInfo, same: bool, tight: bool) -> tuple[int, int]:
    """The longest lengths to declare for packed queries. If `tight`, they may be read back."""
    bias, mask = call.inputs.bias, call.inputs.mask

    def declared(keys: bool) -> int:
        given, most = (
            (info.max_len_kv, info.longest_kv) if keys else (info.max_len_q, info.longest_q)
        )
        if given is not None or not tight or not (info.b and info.rows and info.keys):
            return most
        stop_recording()
        if is_capturing(info.device):
            expected = "a length, as none can be read back during a graph capture"
            raise invalid("max_len_kv" if keys else "max_len_q", None, expected)
        lens = (Spans.of_keys if keys else Spans.of_queries)(info).lens
        return min(values.round_up(int(lens.max()), 128), most)

    if mask is not None:
        return mask.shape[2:]
    if bias is not None:
        s_q, s_kv = bias.shape[2:]
        return (s_q if s_q != 1 else s_kv if same else declared(False)), s_kv
    s_q = declared(False)
    return s_q, s_q if same else declared(True) if info.packed_kv else info.keys
