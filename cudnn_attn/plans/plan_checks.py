"""Checks that the arguments of `Plan.forward` and `Plan.backward` fit the plan's descriptor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import FLOATS, floats, on_device, tensor
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.resolved import Resolved
from cudnn_attn.errors import invalid
from cudnn_attn.functions.program import without_gradients
from cudnn_attn.functions.tracing import trace_score_mod
from cudnn_attn.masks import Mask, TopKMask, TreeMask
from cudnn_attn.masks.dense import as_dense, hide
from cudnn_attn.masks.forms import Form
from cudnn_attn.masks.info import key_of_mask
from cudnn_attn.plans.alibi import default_slopes
from cudnn_attn.plans.call_checks import (
    agree,
    batch_of,
    indices_of,
    mask_agrees,
    max_scores,
    per_head,
    table_agrees,
    tree_of,
)
from cudnn_attn.plans.inputs import ARGUMENTS, Inputs
from cudnn_attn.runtime.launches import assumed
from cudnn_attn.scales import check_scales
from cudnn_attn.sequences import Packed, Padded, Paged, Seqs
from cudnn_attn.sequences.seqlen_info import SeqlenInfo


def fit_plan(desc: Resolved, device: torch.device, given: Mapping[str, Any]) -> Inputs:
    """From arguments by name. Each must be there just when the plan takes it."""
    seqs, bias, rng, mask, slopes, sinks, scales, score_mod, maxima = map(given.get, ARGUMENTS)
    q, k, v = (_operand(desc, name, given[name], device) for name in "qkv")
    batch = _seqs(desc, seqs) if _wanted("seqs", seqs, desc.has_lengths, "padding") else None
    agree(q, k, v, batch, desc.order)
    if batch is not None or desc.flexible:
        _batch_fits(desc, SeqlenInfo.of(q, k, batch, desc.order))
    if _wanted("scales", scales, desc.has_scales, "an FP8 type"):
        scales = check_scales(scales, q, k, batch, desc.order)
        if scales._are_by_token and not desc.has_token_scales:
            raise invalid("scales", "one for each token", "fewer, unless it has_token_scales")
    if _wanted("rng", rng, desc.dropout_probability > 0, "dropout"):
        tensor("rng", rng, (2,), torch.int64, device)
    if _wanted("sink_logits", sinks, desc.has_sink_logits, "has_sink_logits"):
        per_head("sink_logits", sinks, q, desc.order)
    if desc.alibi_b and slopes is None:
        slopes = default_slopes(desc.h, desc.dtype, device)
    elif _wanted("alibi_slopes", slopes, desc.alibi_b > 0, "ALiBi"):
        b = batch_of(q, batch, desc.order) if desc.alibi_b > 1 else 1
        per_head("alibi_slopes", slopes, q, desc.order, b)
    if _wanted("score_mod", score_mod, bool(desc.score_mod), "a score_mod"):
        score_mod = trace_score_mod(score_mod, device)
        if without_gradients(score_mod.text) != without_gradients(desc.score_mod):
            raise invalid("score_mod", "other operations", "those of the descriptor's score_mod")
    if maxima is not None and _wanted("max_scores", maxima, desc.has_max_scores, "has_max_scores"):
        max_scores(maxima, q, desc.order)
    tree = indices = None
    if desc.top_k or isinstance(mask, TopKMask):
        indices, mask = _indices(desc, mask, q, k), None
    if desc.tree_drafts or isinstance(mask, TreeMask):
        tree, mask = _tree(desc, mask, q, batch), None
    if mask is not None and desc.has_bias and not desc.has_mask:
        if bias is not None:
            on_device("bias", floats("bias", bias), device)
            table_agrees("bias", bias.shape, q, k, batch, desc.order)
        visible, mask = as_dense(mask), None
        mask_agrees(visible, bias, q, k, batch, desc.order)
        name, bias = (
            "mask" if bias is None else "bias",
            hide(visible, bias, desc.h, desc.bias_tensor_type.dtype),
        )
        _bias_fits(desc, name, bias, q, k, batch)
    elif _wanted("bias", bias, desc.has_bias, "a bias_type"):
        _bias_fits(desc, "bias", bias, q, k, batch)
    if _wanted("mask", mask, desc.has_mask, "mask_b, or a bias_type for a dense mask"):
        if not isinstance(mask, Mask):
            raise invalid("mask", type(mask).__name__, "a Mask, since the descriptor has mask_b")
        mask = mask._form
        mask_agrees(mask, bias, q, k, batch, desc.order)
        _mask_fits(desc, mask)
    return Inputs(batch, bias, rng, mask, slopes, sinks, scales, score_mod, maxima, tree, indices)


def _tree(desc: Resolved, mask: object, q: Tensor, seqs: Seqs | None) -> Tensor:
    _wanted("mask", mask, desc.tree_drafts > 0, "tree_drafts")
    if not isinstance(mask, TreeMask):
        raise invalid("mask", type(mask).__name__, "a tree, since the descriptor has tree_drafts")
    if (tree := tree_of(mask, q, seqs, desc.order)).shape[1] != desc.tree_drafts:
        raise invalid("mask", f"{tree.shape[1]} drafts", f"the descriptor's {desc.tree_drafts}")
    return tree


def _indices(desc: Resolved, mask: object, q: Tensor, k: Tensor) -> Tensor:
    _wanted("mask", mask, desc.top_k > 0, "top_k")
    if not isinstance(mask, TopKMask):
        raise invalid("mask", type(mask).__name__, "top-k keys, since the descriptor has top_k")
    indices = indices_of(mask, q, k, desc.order)
    if indices.shape[1] != desc.top_k_h or indices.shape[-1] > desc.top_k:
        expected = f"the descriptor's top_k_h = {desc.top_k_h} heads of at most {desc.top_k} keys"
        raise invalid("indices", f"shape {tuple(indices.shape)}", expected)
    return indices


def _bias_fits(
    desc: Resolved, name: str, bias: object, q: Tensor, k: Tensor, seqs: Seqs | None
) -> None:
    shape = (desc.bias_b, desc.bias_h, desc.bias_s_q, desc.s_kv)
    bias = tensor(
        name, bias, None if desc.flexible else shape, desc.bias_tensor_type.dtype, q.device
    )
    if desc.flexible:
        table_agrees(name, bias.shape, q, k, seqs, desc.order)
        rows, keys = bias.shape[2:]
        one_row = rows == 1 < q.shape[layouts.token_axis(desc.order)] and not desc.packed
        too_large = rows > shape[2] or keys > shape[3]
        entries_fit = bias.shape[0] == shape[0] or (
            not desc.fixes_batch and bias.shape[0] < shape[0]
        )
        if not entries_fit or bias.shape[1] != shape[1] or too_large or (one_row and shape[2] > 1):
            raise invalid(
                name, tuple(bias.shape), f"shape {shape}, or one with the call's own lengths"
            )


def _mask_fits(desc: Resolved, mask: Form) -> None:
    shape = (desc.mask_b, desc.mask_h, desc.s_q, desc.s_kv)
    smaller = desc.flexible and mask.shape[2] <= shape[2] and mask.shape[3] <= shape[3]
    if mask.shape[:2] != shape[:2] or not (smaller or mask.shape == shape):
        raise invalid("mask", f"shape {mask.shape}", f"shape {shape}, as in the descriptor")
    key = assumed(key_of_mask, mask, bool(desc.mask_row_ranges or desc.mask_key_edges))
    for name, has in (("row_ranges", key.row_ranges), ("key_edges", key.key_edges)):
        most = getattr(desc, f"mask_{name}")
        if most and not 0 < has <= most:
            raise invalid("mask", has or "many", f"at most the descriptor's mask_{name} = {most}")
    # The edges of a causal mask's keys leave out its diagonal, so then the graph must have it.
    if key.causal != desc.mask_causal and (desc.mask_causal or desc.mask_key_edges):
        got = f"one that is {'' if key.causal else 'not '}causal"
        raise invalid("mask", got, f"one that agrees with mask_causal = {desc.mask_causal}")


def _operand(desc: Resolved, name: str, value: object, device: torch.device) -> Tensor:
    wide = desc.fp8 and isinstance(value, Tensor) and value.dtype in FLOATS[:3]  # to be quantised
    dtype = desc.dtype if name == "q" else desc.kv_tensor_type.dtype
    value = tensor(name, value, None, value.dtype if wide else dtype, device)  # type: ignore[attr-defined]
    shape, strides = getattr(desc, f"{name}_shape"), getattr(desc, f"{name}_strides")
    flexible = desc.flexible and (name == "q" or not desc.page_size)
    # The axes along which a tensor may be smaller than the descriptor says.
    loose = "t" + ("s" if desc.fixes_batch else "bs") * flexible
    axes = list(zip(desc.order if name == "q" else desc.key_order, shape, strict=True))
    if value.dim() != len(shape) or not all(
        got <= size if axis in loose else got == size
        for got, (axis, size) in zip(value.shape, axes, strict=True)
    ):
        sizes = ", ".join(f"{axis} {'<=' if axis in loose else '='} {size}" for axis, size in axes)
        raise invalid(name, tuple(value.shape), f"shape ({sizes}), as in the descriptor")
    if not flexible and not layouts.same_strides(value.shape, value.stride(), strides):
        expected = f"strides {strides}, as in the descriptor (layout {desc.layout})"
        raise invalid(name, value.stride(), expected)
    return value


def _wanted(name: str, value: object, needed: bool, feature: str) -> bool:
    if needed and value is None:
        raise invalid(name, None, f"a value, since the descriptor has {feature}")
    if not needed and value is not None:
        raise invalid(name, type(value).__name__, f"None, unless the descriptor has {feature}")
    return needed


def _seqs(desc: Resolved, seqs: object) -> Seqs:
    kind = Paged if desc.page_size else Packed if desc.packed else Padded
    if not isinstance(seqs, Seqs) or not isinstance(seqs, kind):
        raise invalid("seqs", type(seqs).__name__, f"a {kind.__name__}, for this descriptor")
    if isinstance(seqs, Paged):
        _wanted("seqs.cu_seqlens_q", seqs.cu_seqlens_q, desc.packed, "a packed layout")
    elif isinstance(seqs, Padded):
        _wanted("seqs.kv_batch_index", seqs.kv_batch_index, desc.b_kv > 0, "b_kv")
    return seqs


def _batch_fits(desc: Resolved, info: SeqlenInfo) -> None:
    count, spare_allowed = info.b, not (desc.fixes_batch if desc.flexible else desc.has_table)
    if desc.page_size and info.keys > desc.s_kv:
        expected = f"at most {desc.s_kv // desc.page_size} entries in a row, for s_kv = {desc.s_kv}"
        raise invalid("seqs.page_table", info.keys // desc.page_size, expected)
    if desc.packed and (count > desc.b or (count < desc.b and not spare_allowed)):
        expected = f"{'at most ' * spare_allowed}{desc.b} sequences, as in the descriptor"
        raise invalid("seqs.cu_seqlens_q", count, expected)
    for name, which, max_len, rows in (
        ("q", "q", info.max_len_q, info.rows),
        ("k", "kv", info.max_len_kv, info.keys),
    ):
        limit, capacity = getattr(desc, f"s_{which}"), getattr(desc, f"tokens_{which}")
        if max_len is not None and min(max_len, rows) > limit:
            expected = f"at most the descriptor's s_{which} = {limit}"
            raise invalid(f"seqs.max_len_{which}", max_len, expected)
        if desc.flexible and not desc.packed and count * rows > capacity:
            expected = f"at most {capacity} tokens in the batch, as in the descriptor"
            raise invalid(name, count * rows, expected)
