"""`Request`: the facts of a call, which are quick to gather and to compare, unlike a descriptor."""

import functools
from typing import Any, NamedTuple

import torch

from cudnn_attn.descriptor import FADescriptor, buckets, layouts
from cudnn_attn.descriptor.buckets import Sizes
from cudnn_attn.descriptor.enums import BiasType, MaskType, TensorType, with_padding
from cudnn_attn.descriptor.layouts import Layout, Shape
from cudnn_attn.masks.structure import MaskForm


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


class BiasForm(NamedTuple):
    per_sequence: bool
    heads: int
    per_row: bool
    dtype: torch.dtype


class Form(NamedTuple):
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
    bias: BiasForm | None
    mask: MaskForm | None
    slope_axes: int  # of ALiBi's slopes: 2 when each sequence has its own, and 0 with none
    sink_logits: bool
    page_size: int
    fp8_cache: bool


class Request(NamedTuple):
    form: Form
    training: bool
    bias_grad: bool
    sizes: Sizes
    shapes: tuple[Shape, Shape, Shape]
    strides: tuple[Shape, Shape, Shape]

    @property
    def must_be_exact(self) -> bool:
        """Dropout masks and bitwise results follow the plan, so no history may pick theirs."""
        options = self.form.options
        return options.dropout_p > 0 or options.deterministic or not all(self.sizes[:3])

    def exact(self) -> FADescriptor:
        return _exact(self)

    def general(self) -> FADescriptor:
        """The flexible descriptor of its bucket, found without making the exact one."""
        form, order = self.form, self.form.options.order
        free = buckets.spare_room_is_free_on(form.device)
        traits = buckets.Traits(
            free,
            max(form.d, form.d_v),
            bool(form.bias or form.mask),
            not self.training,
            form.page_size,
            form.fp8_cache,
        )
        bucket = buckets.bucket(self.sizes, traits)
        steady = [
            strides
            if form.page_size and name != "q"
            else buckets.steady_strides_in(order, shape, strides)
            for name, shape, strides in zip("qkv", self.shapes, self.strides, strict=True)
        ]
        key = (form, self.training, self.bias_grad, bucket, *steady)
        general = _generals.get(key)
        if general is None:
            if len(_generals) >= _REMEMBERED:
                _generals.clear()
            general = _generals[key] = buckets.generalise(self.exact(), free=free)
        return general


_REMEMBERED = 1024
_generals: dict[tuple[Any, ...], FADescriptor] = {}


@functools.lru_cache(maxsize=_REMEMBERED)
def _exact(request: Request) -> FADescriptor:
    """Leaves at its default every field that it can, so that the result reads well."""
    form, sizes, options = request.form, request.sizes, request.form.options
    fields = _band_fields(form)
    fields |= _layout_fields(options.order, request.shapes, request.strides, form.page_size > 0)
    if options.order == "thd":
        fields |= {
            "tokens_q": sizes.tokens_q,
            "tokens_kv": None if form.page_size else sizes.tokens_kv,
        }
    if form.bias:
        fields |= {
            "bias_type": BiasType.POST_SCALE_BIAS,
            "bias_b": sizes.b if form.bias.per_sequence else 1,
            "bias_h": form.bias.heads,
            "bias_s_q": None if form.bias.per_row or sizes.s_q == 1 else 1,
            "bias_tensor_type": None if form.bias.dtype == form.dtype else form.bias.dtype,
            "bias_requires_grad": None if request.bias_grad == request.training else False,
        }
    if form.mask:
        fields |= {f"mask_{name}": value for name, value in form.mask._asdict().items()}
    if form.slope_axes:
        fields.setdefault("bias_type", BiasType.ALIBI)
        fields["alibi_b"] = sizes.b if form.slope_axes == 2 else 1 if form.bias else None
    return FADescriptor(
        b=sizes.b,
        h=form.h,
        hg=None if form.hg == form.h else form.hg,
        s_q=sizes.s_q,
        s_kv=sizes.s_kv,
        d=form.d,
        d_v=None if form.d_v == form.d else form.d_v,
        b_kv=sizes.b_kv or None,
        attn_scale=options.scale,
        is_training=request.training,
        dropout_probability=options.dropout_p,
        deterministic=options.deterministic,
        fwd_tensor_type=form.dtype,
        sink_tokens=options.sink_tokens,
        softcap=options.softcap,
        has_sink_logits=form.sink_logits,
        sm_margin=options.sm_margin,
        page_size=form.page_size or None,
        kv_tensor_type=TensorType.E4M3 if form.fp8_cache else None,
        out_tensor_type=options.out_dtype,
        **fields,
    )


def _band_fields(form: Form) -> dict[str, Any]:
    options, padded = form.options, form.has_lengths
    align = "top_left" if options.align == 0 else options.align
    # With equal lengths the two corners agree, and only the top-left one is fast.
    if form.same_lengths and align == "bottom_right" and (options.causal or padded):
        align = "top_left"
    fields: dict[str, Any] = {"window_size_left": options.left}
    if options.causal:
        mask_type = MaskType.CAUSAL_BOTTOM_RIGHT if align == "bottom_right" else MaskType.CAUSAL
        fields["align"] = align if isinstance(align, int) else None
    else:
        mask_type = MaskType.NO_MASK
        fields["window_size_right"] = options.right
        if (form.slope_axes or max(options.left, options.right) >= 0) and align != "bottom_right":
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
