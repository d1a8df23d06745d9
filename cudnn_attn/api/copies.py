"""Trees, pages and FP8 caches take no derivative or dropout, so PyTorch copies them out first."""

import dataclasses

from torch import Tensor

from cudnn_attn.api.call import Call, needs_gradients
from cudnn_attn.checks.tensors import E4M3, widened
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.unpage import unpaged
from cudnn_attn.masks import trees
from cudnn_attn.plans.options import Options
from cudnn_attn.runtime.launches import stop_recording
from cudnn_attn.runtime.torch_private import needs_tangents
from cudnn_attn.scales import along_keys
from cudnn_attn.sequences import Padded, Paged
from cudnn_attn.sequences.seqlen_info import SeqlenInfo


def are_needed(call: Call) -> bool:
    q, k, _, inputs, options = call
    if (training := needs_gradients(call)[0]) and inputs.scales is not None:
        _refuse_fp8_gradients(call)
    serves = inputs.tree is not None or isinstance(inputs.seqs, Paged) or k.dtype != q.dtype
    return serves and (training or options.dropout_p > 0 or needs_tangents())


def made(call: Call) -> Call:
    stop_recording()
    return _without_tree(_without_cache(call))


def _refuse_fp8_gradients(call: Call) -> None:
    for name, x in zip("qkv", call[:3], strict=True):
        if x.dtype is E4M3 and x.requires_grad:
            expected = "a wider dtype, which scales= quantises, as autograd cannot scale a gradient"
            raise invalid(name, "an FP8 tensor that requires a gradient", expected)
    if call.options.out_dtype is E4M3:
        raise invalid("out_dtype", E4M3, "a wider dtype, since the output needs a gradient")


def _without_tree(call: Call) -> Call:
    """It joins the bias."""
    q, k, v, inputs, options = call
    if inputs.tree is None:
        return call
    seqs, band = inputs.seqs, _band_of(options)
    info = SeqlenInfo.of(q, k, seqs, options.order)
    drafts = trees.Drafts(inputs.tree, info, band, *trees.lengths_for(info, inputs.bias))
    bias = drafts.as_bias(inputs.bias, inputs.alibi_slopes, widened(q.dtype))
    if (left := options.window[0]) is not None:
        k, v, _ = drafts.without_unseen_keys(k, v, options.order)
        seqs = dataclasses.replace(seqs, kv_batch_index=None) if isinstance(seqs, Padded) else seqs
        window = left + trees.slack(inputs.tree.shape[1]), options.window[1]
        options = options._replace(window=window)
    inputs = inputs._replace(seqs=seqs, bias=bias, alibi_slopes=None, tree=None)
    return Call(q, k, v, inputs, options)


def _without_cache(call: Call) -> Call:
    q, k, v, inputs, options = call
    seqs, scales = inputs.seqs, inputs.scales
    if scales is not None and k.dtype != q.dtype:
        keys_in = layouts.key_order(options.order, isinstance(seqs, Paged))
        k, v = (
            (x.float() * (along_keys(s, keys_in) if isinstance(s, Tensor) else 1)).to(q.dtype)
            for x, s in ((k, scales.k), (v, scales.v))
        )
        scales = None
    if isinstance(seqs, Paged):
        info = SeqlenInfo.of(q, k, seqs, options.order)
        k, v, seqs = unpaged(k, v, info, _band_of(options), options.order)
    return Call(q, k, v, inputs._replace(seqs=seqs, scales=scales), options)


def _band_of(options: Options) -> Band:
    offset, (left, right) = options.align if isinstance(options.align, int) else 0, options.window
    low = None if left is None else offset - left
    high = offset if options.causal else None if right is None else offset + right
    return Band(low, high, options.align == "bottom_right", options.sink_tokens, offset)
