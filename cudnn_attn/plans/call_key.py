"""`CallKey`: the facts of a call, which are quick to gather and to compare, unlike a descriptor."""

import functools
from typing import Any, NamedTuple

import torch

from cudnn_attn.descriptor import FADescriptor, buckets, layouts
from cudnn_attn.descriptor.buckets import Sizes
from cudnn_attn.descriptor.enums import BiasType, MaskType, TensorType, with_padding
from cudnn_attn.descriptor.layouts import Layout, Shape
from cudnn_attn.descriptor.resolved import Table
from cudnn_attn.engines.dispatch import draws_on_any_plan, ignores_declared_sizes
from cudnn_attn.masks.ranges import MaskKey
from cudnn_attn.plans.options import Options
from cudnn_attn.runtime.launches import actual, derived, fixed
from cudnn_attn.runtime.target import Target


class BiasKey(NamedTuple):
    per_sequence: bool
    heads: int
    per_row: bool
    dtype: torch.dtype


class LayerKey(NamedTuple):
    """What stays the same for one layer of a model, whatever the batch."""

    device: torch.device
    dtype: torch.dtype  # of the arithmetic, and so FP8 for tensors that are quantised first
    h: int
    hg: int
    d: int
    d_v: int
    options: Options
    has_lengths: bool
    same_lengths: bool
    bias: BiasKey | None
    mask: MaskKey | None
    slope_axes: int  # of ALiBi's slopes: 2 when each sequence has its own, and 0 with none
    sink_logits: bool
    page_size: int
    fp8_cache: bool
    token_scales: bool
    tree_drafts: int
    top_k: int
    top_k_h: int
    score_mod: str | None


class CallKey(NamedTuple):
    layer: LayerKey
    training: bool
    bias_grad: bool
    sizes: Sizes
    shapes: tuple[Shape, Shape, Shape]
    strides: tuple[Shape, Shape, Shape]

    @property
    def must_be_exact(self) -> bool:
        """Exact bits and cuDNN's dropout follow the plan, so earlier calls must not affect it."""
        options = self.layer.options
        if not all(self.sizes[:3]):
            return True
        target = Target.of(self.layer.device)
        if options.dropout_p and not (target.sm and draws_on_any_plan(self.flexible(), target)):
            return True
        if not options.deterministic:
            return False
        return not (target.sm and self.training and ignores_declared_sizes(self.flexible(), target))

    def exact(self) -> FADescriptor:
        return _exact(fixed(self))

    def flexible(self) -> FADescriptor:
        """That of its bucket. A launch is held to what that depends on, and to no exact size."""
        layer = fixed(self.layer)
        sm, table = Target.of(layer.device).sm, self._table
        facts = sm, max(layer.d, layer.d_v), table, not self.training, layer.page_size
        fixed(derived(buckets.bucket, self.sizes, *facts, layer.fp8_cache))
        for name, shape, strides in zip("qkv", self.shapes, self.strides, strict=True):
            is_pool = layer.page_size and name != "q"
            order = layer.options.order
            fixed(strides if is_pool else buckets.token_major_strides_in(order, shape, strides))
        return _flexible(actual(self), sm)

    @property
    def _table(self) -> Table:
        bias, has_mask = self.layer.bias, bool(self.layer.mask or self.layer.tree_drafts)
        by_row = bool(bias and bias.per_row)
        return Table.of(
            bias=bool(bias), by_row=by_row, trained=self.bias_grad, mask_or_tree=has_mask
        )


@functools.lru_cache(maxsize=1024)
def _flexible(call: CallKey, sm: int) -> FADescriptor:
    return buckets.to_flexible(_exact(call), sm=sm)


@functools.lru_cache(maxsize=1024)
def _exact(call: CallKey) -> FADescriptor:
    """Leaves at its default every field that it can, so that the result reads well."""
    layer, sizes, options = call.layer, call.sizes, call.layer.options
    fields = options.descriptor_fields() | _band_fields(layer)
    fields |= _layout_fields(options.order, call.shapes, call.strides, layer.page_size > 0)
    if options.order == "thd":
        fields |= {
            "tokens_q": sizes.tokens_q,
            "tokens_kv": None if layer.page_size else sizes.tokens_kv,
        }
    if layer.bias:
        fields |= {
            "bias_type": BiasType.POST_SCALE_BIAS,
            "bias_b": sizes.b if layer.bias.per_sequence else 1,
            "bias_h": layer.bias.heads,
            "bias_s_q": None if layer.bias.per_row or sizes.s_q == 1 else 1,
            "bias_tensor_type": None if layer.bias.dtype == layer.dtype else layer.bias.dtype,
            "bias_requires_grad": None if call.bias_grad == call.training else False,
        }
    if layer.mask:
        fields |= {f"mask_{name}": value for name, value in layer.mask._asdict().items()}
    if layer.slope_axes:
        fields.setdefault("bias_type", BiasType.ALIBI)
        fields["alibi_b"] = sizes.b if layer.slope_axes == 2 else 1 if layer.bias else None
    return FADescriptor(
        b=sizes.b,
        h=layer.h,
        hg=None if layer.hg == layer.h else layer.hg,
        s_q=sizes.s_q,
        s_kv=sizes.s_kv,
        d=layer.d,
        d_v=None if layer.d_v == layer.d else layer.d_v,
        b_kv=sizes.b_kv or None,
        is_training=call.training,
        fwd_tensor_type=layer.dtype,
        has_sink_logits=layer.sink_logits,
        page_size=layer.page_size or None,
        kv_tensor_type=TensorType.E4M3 if layer.fp8_cache else None,
        has_token_scales=layer.token_scales,
        tree_drafts=layer.tree_drafts,
        top_k=layer.top_k,
        top_k_h=layer.top_k_h if layer.top_k_h > 1 else None,
        score_mod=layer.score_mod,
        **fields,
    )


def _band_fields(layer: LayerKey) -> dict[str, Any]:
    options, padded = layer.options, layer.has_lengths
    align = "top_left" if options.align == 0 else options.align
    # With equal lengths the two corners agree, and only the top-left one is fast.
    if layer.same_lengths and align == "bottom_right" and (options.causal or padded):
        align = "top_left"
    left, right = (-1 if side is None else side for side in options.window)
    fields: dict[str, Any] = {"window_size_left": left}
    if options.causal:
        mask_type = MaskType.CAUSAL_BOTTOM_RIGHT if align == "bottom_right" else MaskType.CAUSAL
        fields["align"] = align if isinstance(align, int) else None
    else:
        mask_type = MaskType.NO_MASK
        fields["window_size_right"] = right
        if (layer.slope_axes or max(left, right) >= 0) and align != "bottom_right":
            fields["align"] = align
    return fields | {"mask_type": with_padding(mask_type) if padded else mask_type}


def _layout_fields(
    order: str, shapes: tuple[Shape, Shape, Shape], strides: tuple[Shape, Shape, Shape], paged: bool
) -> dict[str, Any]:
    """The named layout that has these strides, or the plain one with the strides that differ."""

    def differing(layout: Layout) -> dict[str, Shape]:
        q_axes, kv_axes = layouts.storage_axes(layout)
        kv_axes = layouts.key_order(kv_axes, paged)
        each = zip("qkv", (q_axes, kv_axes, kv_axes), shapes, strides, strict=True)
        return {
            f"{name}_strides": given
            for name, axes, shape, given in each
            if not layouts.same_strides(shape, given, layouts.view_strides(axes, shape))
        }

    plain, *interleaved = layouts.layouts_in(order)
    for layout in interleaved if differing(plain) and not paged else ():
        fits = shapes[1] == shapes[2] and ("3" not in layout or shapes[0] == shapes[1])
        if fits and not differing(layout):
            return {"layout": layout}
    return {"layout": plain, **differing(plain)}
