"""From the arguments of `attention` to a descriptor, with every argument checked on the way."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import layouts, values
from .descriptor import BiasType, FADescriptor, MaskType, TensorType, with_padding
from .engines.cudnn import sizes_by_declared_lengths
from .errors import invalid
from .layouts import Layout, Shape
from .plans.checks import plain_tensor, tensor
from .sequences import Packed, Padded, Seqs, Side, columns, sequence_count
from .spans import Spans

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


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
    q, k, v = plain_tensor("q", q), plain_tensor("k", k), plain_tensor("v", v)
    device = q.device
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        q, k, v = (x.to(dtype) if x.dtype in _DTYPES[:3] else x for x in (q, k, v))
    _check_operands(q, k, v, seqs, options.order)
    if seqs is not None:
        for name, column in columns(seqs).items():
            if column.device != device:
                raise invalid(f"seqs.{name}", f"one on {column.device}", f"a tensor on {device}")
            count = sequence_count(name, column)
            if options.order != "thd" and count != q.shape[options.order.index("b")]:
                expected = f"entries for q's batch of {q.shape[options.order.index('b')]}"
                raise invalid(f"seqs.{name}", f"entries for {count}", expected)
    if bias is not None:
        bias = _parse_bias(bias, q, k, seqs, options.order)
    if rng is not None:
        tensor("rng", rng, (2,), torch.int64, device)
    return Call(q, k, v, bias, rng if options.dropout_p else None, seqs, options)


def _check_operands(q: Tensor, k: Tensor, v: Tensor, seqs: Seqs | None, order: str) -> None:
    if q.dtype not in _DTYPES:
        raise invalid("q", q.dtype, "dtype bfloat16, float16, float32 or float64")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != len(order):
            axes = (
                "(tokens, h, d), since seqs is Packed"
                if order == "thd"
                else f"({', '.join(order)})"
            )
            hint = " (packed tokens need seqs=Packed(...))" if x.dim() == 3 else ""
            raise invalid(name, f"shape {tuple(x.shape)}{hint}", f"{len(order)} axes {axes}")
        if x.dtype != q.dtype:
            raise invalid(name, x.dtype, f"dtype {q.dtype}, like q")
        if x.device != q.device:
            raise invalid(name, f"one on {x.device}", f"a tensor on {q.device}, like q")
        if not x.shape[-1] or not x.shape[order.index("h")]:
            raise invalid(name, f"shape {tuple(x.shape)}", "at least one head, of size 1 or more")
    h, hg = q.shape[order.index("h")], k.shape[order.index("h")]
    if h % hg:
        raise invalid("k", f"{hg} heads", f"a number of heads that divides q's {h}, in {order}")
    if k.shape[-1] != q.shape[-1]:
        raise invalid("k", f"head size {k.shape[-1]}", f"head size {q.shape[-1]}, like q")
    if v.shape[:-1] != k.shape[:-1]:
        expected = f"k's shape {tuple(k.shape)} in all but the last axis"
        raise invalid("v", f"shape {tuple(v.shape)}", expected)
    if order != "thd":
        b, b_kv = q.shape[order.index("b")], k.shape[order.index("b")]
        if isinstance(seqs, Padded) and seqs.kv_batch_index is not None:
            if not b_kv:
                raise invalid("k", "a batch of 0", "some batch entry for kv_batch_index to pick")
        elif b != b_kv:
            raise invalid("k", f"a batch of {b_kv}", f"a batch of {b}, like q, in {order}")


def _parse_bias(bias: object, q: Tensor, k: Tensor, seqs: Seqs | None, order: str) -> Tensor:
    bias = plain_tensor("bias", bias)
    if bias.dtype not in _DTYPES:
        raise invalid("bias", bias.dtype, "dtype bfloat16, float16, float32 or float64")
    if bias.device != q.device:
        raise invalid("bias", f"one on {bias.device}", f"a tensor on {q.device}, like q")
    axis, h = layouts.token_axis(order), q.shape[order.index("h")]
    s_q, s_kv = q.shape[axis], k.shape[axis]
    if isinstance(seqs, Packed):  # the bias sets the longest lengths, and may exceed the maxima
        b, sides = len(seqs.cu_seqlens_q) - 1, seqs._sides()
        s_q, s_kv = min(s_q, sides.q.max_len or 0), min(s_kv, sides.kv.max_len or 0)
        if bias.dim() == 4:
            s_q, s_kv = max(s_q, bias.shape[2]), max(s_kv, bias.shape[3])
    else:
        b = q.shape[order.index("b")]
    if (
        bias.dim() != 4
        or bias.shape[3] != s_kv
        or any(size not in (1, whole) for size, whole in zip(bias.shape, (b, h, s_q), strict=False))
    ):
        expected = f"shape (1 or b = {b}, 1 or h = {h}, 1 or s_q = {s_q}, s_kv = {s_kv})"
        raise invalid("bias", f"shape {tuple(bias.shape)}", expected)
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


def descriptor_of(call: Call, training: bool, bias_grad: bool) -> FADescriptor:
    q, k, v, bias, _, seqs, options = call
    packing, lengths = None, None
    if seqs is not None:
        sides, axis = seqs._sides(), layouts.token_axis(options.order)
        same = sides.shared and q.shape[axis] == k.shape[axis]
        lengths = same, sides.kv_batch_index is not None
        if isinstance(seqs, Packed):
            packing = _packing(call, seqs, training, bias_grad)
    return _descriptor(
        (q.shape, k.shape, v.shape),
        (q.stride(), k.stride(), v.stride()),
        q.dtype,
        options,
        training,
        None if bias is None else (bias.shape, bias.dtype, bias_grad),
        lengths,
        packing,
    )


def _packing(call: Call, seqs: Packed, training: bool, bias_grad: bool) -> tuple[int, int, int]:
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
        s_q = bias.shape[2] if bias.shape[2] != 1 else declared("max_len_q", sides.q, len(q))
        return b, s_q, bias.shape[3]
    s_q = declared("max_len_q", sides.q, len(q))
    same = sides.shared and len(q) == len(k)
    return b, s_q, s_q if same else declared("max_len_kv", sides.kv, len(k))


@functools.lru_cache(maxsize=1024)
def _descriptor(
    shapes: tuple[Shape, Shape, Shape],
    strides: tuple[Shape, Shape, Shape],
    dtype: torch.dtype,
    options: Options,
    training: bool,
    bias: tuple[Shape, torch.dtype, bool] | None,
    lengths: tuple[bool, bool] | None,
    packing: tuple[int, int, int] | None,
) -> FADescriptor:
    """Leaves at its default every field that it can, so that the result reads well."""
    q, k, v = (dict(zip(options.order, shape, strict=True)) for shape in shapes)
    b, s_q, s_kv = packing or (q["b"], q["s"], k["s"])
    same, indexed = lengths or (True, False)
    fields = _mask_fields(options, lengths is not None, same and s_q == s_kv)
    fields |= _layout_fields(options.order, shapes, strides)
    if packing:
        fields |= {"tokens_q": q["t"], "tokens_kv": k["t"]}
    if bias:
        shape, bias_dtype, bias_grad = bias
        fields |= {
            "bias_type": BiasType.POST_SCALE_BIAS,
            "bias_b": shape[0],
            "bias_h": shape[1],
            "bias_s_q": None if shape[2] == s_q else 1,
            "bias_tensor_type": None if bias_dtype == dtype else bias_dtype,
            "bias_requires_grad": None if bias_grad == training else False,
        }
    return FADescriptor(
        b=b,
        h=q["h"],
        hg=None if k["h"] == q["h"] else k["h"],
        s_q=s_q,
        s_kv=s_kv,
        d=q["d"],
        d_v=None if v["d"] == q["d"] else v["d"],
        b_kv=k["b"] if indexed else None,
        attn_scale=options.scale,
        is_training=training,
        dropout_probability=options.dropout_p,
        deterministic=options.deterministic,
        fwd_tensor_type=TensorType._parse("q", dtype),
        **fields,
    )


def _mask_fields(options: Options, padded: bool, same_lengths: bool) -> dict[str, Any]:
    align = "top_left" if options.align == 0 else options.align
    # With equal lengths the two corners agree, and only the top-left one is fast.
    if same_lengths and align == "bottom_right" and (options.causal or padded):
        align = "top_left"
    fields: dict[str, Any] = {"window_size_left": options.left}
    if options.causal:
        mask_type = MaskType.CAUSAL_BOTTOM_RIGHT if align == "bottom_right" else MaskType.CAUSAL
        fields["align"] = align if isinstance(align, int) else None
    else:
        mask_type = MaskType.NO_MASK
        fields["window_size_right"] = options.right
        if max(options.left, options.right) >= 0 and align != "bottom_right":
            fields["align"] = align
    return fields | {"mask_type": with_padding(mask_type) if padded else mask_type}


def _layout_fields(
    order: str, shapes: tuple[Shape, Shape, Shape], strides: tuple[Shape, Shape, Shape]
) -> dict[str, Any]:
    """The named layout that has these strides, or the plain one with the strides that differ."""

    def differing(layout: Layout) -> dict[str, Shape]:
        q_axes, kv_axes = layouts.storage_axes(layout)
        each = zip("qkv", (q_axes, kv_axes, kv_axes), shapes, strides, strict=True)
        return {
            f"{name}_strides": given
            for name, axes, shape, given in each
            if not layouts.same_strides(shape, given, layouts.view_strides(axes, shape))
        }

    plain, *interleaved = layouts.layouts_in(order)
    for layout in interleaved if differing(plain) else ():
        fits = shapes[1] == shapes[2] and ("3" not in layout or shapes[0] == shapes[1])
        if fits and not differing(layout):
            return {"layout": layout}
    return {"layout": plain, **differing(plain)}
