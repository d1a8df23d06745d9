"""`CallKey`: the facts of a call, which are quick to gather and to compare, unlike a descriptor."""

import functools
from typing import Any, NamedTuple

import torch

from cudnn_attn.descriptor import FADescriptor, buckets, layouts
from cudnn_attn.descriptor.buckets import Sizes
from cudnn_attn.descriptor.enums import BiasType, MaskType, TensorType, with_padding
from cudnn_attn.descriptor.layouts import Layout, Shape
from cudnn_attn.descriptor.resolved import Table
from cudnn_attn.engines.dispatch import ignores_declared_sizes
from cudnn_attn.masks.ranges import MaskKey
from cudnn_attn.runtime.memo import Memo
from cudnn_attn.runtime.target import Target


class Options(NamedTuple):
    """The arguments that are plain values, checked and normalised."""

    causal: bool
    left: int  # -1 is unbounded, as in a descriptor
    right: int
    align: str | int
    scale: float | None
    dropout_p: float
    deterministic: bool
    order: str
    sink_tokens: int
    softcap: float | None
    sm_margin: int
    out_dtype: torch.dtype | None
    engine: str | None
    batch_invariant: bool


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
    tree_drafts: int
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
        """Dropout masks and exact bits follow the plan, so earlier calls must not affect it."""
        options = self.layer.options
        if options.dropout_p > 0 or not all(self.sizes[:3]):
            return True
        if not options.deterministic:
            return False
        target = Target.of(self.layer.device)
        return not (target.sm and self.training and ignores_declared_sizes(self.flexible(), target))

    def exact(self) -> FADescriptor:
        return _exact(self)

    def flexible(self) -> FADescriptor:
        """The flexible descriptor of its bucket, found without making the exact one."""
        layer, order = self.layer, self.layer.options.order
        sm = Target.of(layer.device).sm
        table = Table.of(
            bias=layer.bias is not None,
            by_row=bool(layer.bias and layer.bias.per_row),
            trained=self.bias_grad,
            mask_or_tree=bool(layer.mask or layer.tree_drafts),
        )
        bucket = buckets.bucket(
            self.sizes,
            sm=sm,
            d=max(layer.d, layer.d_v),
            table=table,
            decodes=not self.training,
            page=layer.page_size,
            fp8_cache=layer.fp8_cache,
        )
        steps = [
            strides
            if layer.page_size and name != "q"
            else buckets.token_major_strides_in(order, shape, strides)
            for name, shape, strides in zip("qkv", self.shapes, self.strides, strict=True)
        ]
        key = (layer, self.training, self.bias_grad, bucket, *steps)
        return _flexible.get(key) or _flexible.keep(key, buckets.to_flexible(self.exact(), sm=sm))


_REMEMBERED = 1024
_flexible = Memo[tuple[Any, ...], FADescriptor](_REMEMBERED)


@functools.lru_cache(maxsize=_REMEMBERED)
def _exact(call: CallKey) -> FADescriptor:
    """Leaves at its default every field that it can, so that the result reads well."""
    layer, sizes, options = call.layer, call.sizes, call.layer.options
    fields = _band_fields(layer)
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
        attn_scale=options.scale,
        is_training=call.training,
        dropout_probability=options.dropout_p,
        deterministic=options.deterministic,
        fwd_tensor_type=layer.dtype,
        sink_tokens=options.sink_tokens,
        softcap=options.softcap,
        has_sink_logits=layer.sink_logits,
        sm_margin=options.sm_margin,
        page_size=layer.page_size or None,
        kv_tensor_type=TensorType.E4M3 if layer.fp8_cache else None,
        out_tensor_type=options.out_dtype,
        engine=options.engine,
        batch_invariant=options.batch_invariant,
        tree_drafts=layer.tree_drafts,
        score_mod=layer.score_mod,
        **fields,
    )


def _band_fields(layer: LayerKey) -> dict[str, Any]:
    options, padded = layer.options, layer.has_lengths
    align = "top_left" if options.align == 0 else options.align
    # With equal lengths the two corners agree, and only the top-left one is fast.
    if layer.same_lengths and align == "bottom_right" and (options.causal or padded):
        align = "top_left"
    fields: dict[str, Any] = {"window_size_left": options.left}
    if options.causal:
        mask_type = MaskType.CAUSAL_BOTTOM_RIGHT if align == "bottom_right" else MaskType.CAUSAL
        fields["align"] = align if isinstance(align, int) else None
    else:
        mask_type = MaskType.NO_MASK
        fields["window_size_right"] = options.right
        if (layer.slope_axes or max(options.left, options.right) >= 0) and align != "bottom_right":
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
