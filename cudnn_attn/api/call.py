"""Checks the arguments of `attention`."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.tensors import E4M3, FLOATS, plain_tensor, widened
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.enums import engine_name
from cudnn_attn.errors import invalid
from cudnn_attn.functions.program import Traced
from cudnn_attn.functions.tracing import trace_score_mod
from cudnn_attn.kernels.unpage import unpaged
from cudnn_attn.masks import TreeMask, trees
from cudnn_attn.masks.tiled import Tiled
from cudnn_attn.masks.toggles import Toggles
from cudnn_attn.plans import call_checks
from cudnn_attn.plans.alibi import default_slopes
from cudnn_attn.plans.call_key import Options
from cudnn_attn.plans.inputs import Inputs, as_dense, has_ranges, hide, unexpanded
from cudnn_attn.scales import Scales, check_scales
from cudnn_attn.sequences import Packed, Padded, Paged, Seqs, query_bounds
from cudnn_attn.sequences.seqlen_info import SeqlenInfo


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
    out_dtype: object,
    engine: object,
    batch_invariant: object,
    *,
    seqs: object,
) -> Options:
    left, right = values.window("window", window)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise invalid("out_dtype", repr(out_dtype), "a torch.dtype or None")
    order = order_of(layout, seqs)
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
        out_dtype,
        None if engine is None else engine_name("engine", engine),
        values.flag("batch_invariant", batch_invariant),
    )


def order_of(layout: object, seqs: object) -> str:
    """The order of q's axes."""
    if seqs is not None and not isinstance(seqs, Seqs):
        raise invalid("seqs", type(seqs).__name__, "a Padded, a Packed, a Paged or None")
    order = parse_order(layout)
    if isinstance(seqs, Packed) and order != "bshd":
        raise invalid("layout", repr(layout), "the default, as packed tensors are (tokens, h, d)")
    return order if query_bounds(seqs) is None else "thd"


def in_key_order(x: Any, layout: str, seqs: Seqs | None) -> Any:
    """Under packed queries, a pool in any layout goes on as a view in "bshd"."""
    if (
        isinstance(seqs, Paged)
        and seqs.cu_seqlens_q is not None
        and layout.lower() != "bshd"
        and isinstance(x, Tensor)
        and x.dim() == 4
    ):
        return x.permute([layout.lower().index(axis) for axis in "bshd"])
    return x


def parse_order(layout: object) -> str:
    if not isinstance(layout, str) or layout.lower() not in ("bshd", "bhsd", "sbhd"):
        raise invalid("layout", repr(layout), "'bshd', 'bhsd' or 'sbhd'")
    return layout.lower()


def parse_call(q: Any, k: Any, v: Any, given: tuple[Any, ...], options: Options) -> Call:
    """Applies autocast, and checks the tensors. `given` is in the order of `ARGUMENTS`."""
    seqs, bias, rng, mask, slopes, sinks, scales, score_mod = given
    q, k, v = plain_tensor("q", q), plain_tensor("k", k), plain_tensor("v", v)
    device, order = q.device, options.order
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        q, k, v = (x.to(dtype) if x.dtype in FLOATS[:3] else x for x in (q, k, v))
    if q.dtype is not E4M3:
        tensor_checks.floats("q", q)
    call_checks.agree(q, k, v, seqs, order)
    if scales is not None or k.dtype is E4M3:
        scales = check_scales(scales, q, k, seqs, k.shape[layouts.head_axis(order)])
    if scales is not None or options.out_dtype is not None:
        options = options._replace(out_dtype=_out_dtype(options.out_dtype, q, k, scales))
    if rng is not None:
        tensor_checks.tensor("rng", rng, (2,), torch.int64, device)
    if sinks is not None:
        call_checks.per_head("sink_logits", sinks, q, order)
    if bias is not None:
        tensor_checks.on_device("bias", tensor_checks.floats("bias", bias), device)
        call_checks.table_agrees("bias", bias.shape, q, k, seqs, order)
        bias = bias if bias.requires_grad else unexpanded(bias)
    tree = None
    if isinstance(mask, TreeMask):
        tree, mask = call_checks.tree_of(mask, q, seqs, order), None
    if mask is not None:
        if not isinstance(mask, Toggles | Tiled):
            mask = mask._form if has_ranges(mask) else as_dense(mask)
        call_checks.mask_agrees(mask, bias, q, k, seqs, order)
    if slopes is not None:
        slopes = _parse_slopes(slopes, q, seqs, order)
    if isinstance(mask, Tensor):
        bias, mask = hide(mask, bias, q.shape[order.index("h")], widened(q.dtype)), None
    if score_mod is not None and not isinstance(score_mod, Traced):
        score_mod = trace_score_mod(score_mod, device)
    rng = rng if options.dropout_p else None
    inputs = Inputs(seqs, bias, rng, mask, slopes, sinks, scales, score_mod, tree)
    call = Call(q, k, v, inputs, options)
    if scales is not None or tree is not None or isinstance(seqs, Paged):
        training = needs_gradients(call)[0]
        if training:
            _refuse_fp8_gradients(call)
        if training or options.dropout_p:
            return _without_tree(_without_cache(call))
    return call


def _out_dtype(
    asked: torch.dtype | None, q: Tensor, k: Tensor, scales: Scales | None
) -> torch.dtype | None:
    """The output's dtype where the arithmetic is in FP8, and else None."""
    if scales is None or k.dtype != q.dtype:
        if asked not in (None, q.dtype):
            raise invalid("out_dtype", asked, f"None or q's {q.dtype}, unless q is computed in FP8")
        return None
    if asked not in (None, *FLOATS[:3], E4M3):
        raise invalid("out_dtype", asked, "bfloat16, float16, float32 or float8_e4m3fn")
    if asked is E4M3 and q.dtype is not E4M3 and scales.out is None and scales.v is None:
        raise invalid("scales.out", None, "a scale, without which an FP8 output cannot be read")
    if asked is E4M3 and scales.out is None and isinstance(scales.v, Tensor) and scales.v.dim():
        raise invalid("scales.out", None, "a scale, since v has one for each key head")
    return asked or widened(q.dtype)


def _refuse_fp8_gradients(call: Call) -> None:
    for name, x in zip("qkv", call[:3], strict=True):
        if x.dtype is E4M3 and x.requires_grad:
            expected = "a wider dtype, which scales= quantises, as autograd cannot scale a gradient"
            raise invalid(name, "an FP8 tensor that requires a gradient", expected)
    if call.options.out_dtype is E4M3:
        raise invalid("out_dtype", E4M3, "a wider dtype, since the output needs a gradient")


def _without_tree(call: Call) -> Call:
    """A tree takes no backward or dropout, so it joins the bias."""
    q, k, v, inputs, options = call
    if inputs.tree is None:
        return call
    seqs, band = inputs.seqs, _band_of(options)
    info = SeqlenInfo.of(q, k, seqs, options.order)
    drafts = trees.Drafts(inputs.tree, info, band, *trees.lengths_for(info, inputs.bias))
    bias = drafts.as_bias(inputs.bias, inputs.alibi_slopes, widened(q.dtype))
    if band.low is not None:
        k, v, _ = drafts.without_unseen_keys(k, v, options.order)
        seqs = dataclasses.replace(seqs, kv_batch_index=None) if isinstance(seqs, Padded) else seqs
        options = options._replace(left=options.left + trees.slack(inputs.tree.shape[1]))
    inputs = inputs._replace(seqs=seqs, bias=bias, alibi_slopes=None, tree=None)
    return Call(q, k, v, inputs, options)


def _without_cache(call: Call) -> Call:
    """Pages and an FP8 cache take no backward or dropout, so PyTorch copies them out first."""
    q, k, v, inputs, options = call
    seqs, scales = inputs.seqs, inputs.scales
    if scales is not None and k.dtype != q.dtype:
        k, v = (
            (
                x.float() * (layouts.along_heads(s, options.order) if isinstance(s, Tensor) else 1)
            ).to(q.dtype)
            for x, s in ((k, scales.k), (v, scales.v))
        )
        scales = None
    if isinstance(seqs, Paged):
        info = SeqlenInfo.of(q, k, seqs, options.order)
        k, v, seqs = unpaged(k, v, info, _band_of(options), options.order)
    return Call(q, k, v, inputs._replace(seqs=seqs, scales=scales), options)


def _band_of(options: Options) -> Band:
    offset = options.align if isinstance(options.align, int) else 0
    right = 0 if options.causal else options.right
    low = None if options.left < 0 else offset - options.left
    high = None if right < 0 else offset + right
    return Band(low, high, options.align == "bottom_right", options.sink_tokens, offset)


def _parse_slopes(slopes: object, q: Tensor, seqs: Seqs | None, order: str) -> Tensor | None:
    if isinstance(slopes, bool):
        return default_slopes(q.shape[order.index("h")], q.dtype, q.device) if slopes else None
    slopes = call_checks.per_head(
        "alibi_slopes", slopes, q, order, call_checks.batch_of(q, seqs, order)
    )
    if slopes.requires_grad and torch.is_grad_enabled():
        expected = "a detached tensor, as slopes get no gradient"
        raise invalid("alibi_slopes", "one that requires a gradient", expected)
    return slopes


def needs_gradients(call: Call) -> tuple[bool, bool]:
    """Whether a backward will follow, and whether it must give the bias's gradient."""
    if not torch.is_grad_enabled():
        return False, False
    (q, k, v), bias, sinks = call[:3], call.inputs.bias, call.inputs.sink_logits
    for_bias = bias is not None and bias.requires_grad
    for_sinks = sinks is not None and sinks.requires_grad
    if call.inputs.score_mod is not None and "learn:" in call.inputs.score_mod.text:
        return True, for_bias
    return for_bias or for_sinks or q.requires_grad or k.requires_grad or v.requires_grad, for_bias
