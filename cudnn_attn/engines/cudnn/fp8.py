"""A pass in FP8: on cuDNN's FP8 kernels where they serve, and else on widened copies.

Either way the inputs are quantised first, so both passes see the same values.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import E4M3, E5M2
from cudnn_attn.descriptor import FADescriptor, layouts, resolve
from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.enums import TensorType
from cudnn_attn.descriptor.resolved import Resolved
from cudnn_attn.engines.base import Pass, Runner, Tensors, Variant
from cudnn_attn.engines.cudnn import engine as cudnn
from cudnn_attn.engines.cudnn.graph.fp8 import BACKWARD_AMAX
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.casts import fitting_scale, largest, recast
from cudnn_attn.runtime.target import Site
from cudnn_attn.scales import AMAX
from cudnn_attn.sequences.spans import Extent

_WEIGHT_SCALE = 256.0  # attention weights are at most 1
_MOST_ADDED = 4096  # a key's gradient is taken to be at most this many of its largest term


def build(
    descriptor: FADescriptor,
    variant: Variant,
    site: Site | None,
    choose: Callable[[FADescriptor], Pass],
    dry: bool,
) -> Pass:
    """`choose` gives the pass of a descriptor with no FP8."""
    desc = resolve(descriptor)
    # Every copy is contiguous, and only a pool is read in place.
    plain = dataclasses.replace(
        descriptor, layout=layouts.layouts_in(desc.order)[0], q_strides=None
    )
    copied = dataclasses.replace(plain, k_strides=None, v_strides=None)
    notes: tuple[str, ...] = ()
    if site is not None:
        try:
            _refuse_faults(desc, variant, site)
            native = cudnn.build(resolve(copied if desc.fp8 else plain), variant, site, dry=dry)
            adapt = _over_cache if not desc.fp8 else _backward if variant.backward else _forward
            return dataclasses.replace(native, run=functools.partial(adapt, desc, native.run))
        except UnsupportedError as error:
            notes = (f"{error.reasons[cudnn.NAME]}: it runs on widened copies",)
    wide = TensorType.BF16 if desc.fp8 else desc.fwd_tensor_type
    types: Tensors = dict.fromkeys(("bwd_tensor_type", "kv_tensor_type", "out_tensor_type"))
    inner = choose(dataclasses.replace(copied, fwd_tensor_type=wide, **types))
    run = functools.partial(_widened, desc, wide.dtype, variant.backward, inner.run)
    return dataclasses.replace(inner, run=run, workarounds=notes + inner.workarounds)


def _refuse_faults(desc: Resolved, variant: Variant, site: Site) -> None:
    """Where cuDNN would take an FP8 graph, but should not be given it."""
    if (
        desc.fp8
        and site.version < 92400
        and (variant.backward or desc.has_lengths or desc.flexible)
    ):
        reason = "below 9.24, FP8 crashes on an empty sequence, and gives an inexact dq"
    elif variant.backward and Band.of(desc, variant.same_lengths).bounded:
        reason = "an FP8 backward skips no tiles, which makes it slower than bf16"
    else:
        return
    raise UnsupportedError({cudnn.NAME: reason})


def _over_cache(desc: Resolved, inner: Runner, tensors: Tensors) -> None:
    """That kernel takes its scales only from the host, so they go into q and the output."""
    q, scales = tensors["q"], tensors["scales"]
    inner(
        tensors
        | {"q": q.contiguous() if scales.k is None else recast(q, q.dtype, from_scale=scales.k)}
    )
    if scales.v is not None:
        recast(tensors["out"], q.dtype, from_scale=scales.v, out=tensors["out"])


def _forward(desc: Resolved, inner: Runner, tensors: Tensors) -> None:
    (stored, scale), out = _quantised(desc, tensors, backward=False), tensors["out"]
    amax = _fresh_amax(out, ("amax_s", "amax_out"))
    stored["out"] = out if out.dtype is E4M3 else out.new_empty(out.shape, dtype=E4M3)
    inner(tensors | stored | amax | _scalars(scale) | {"scale_o": scale["out"].reciprocal()})
    if stored["out"] is not out:
        recast(stored["out"], out.dtype, from_scale=scale["out"], out=out)
    _report(tensors, amax)


def _backward(desc: Resolved, inner: Runner, tensors: Tensors) -> None:
    (stored, scale), given = _quantised(desc, tensors, backward=True), tensors["scales"]
    amax, out = _fresh_amax(tensors["q"], BACKWARD_AMAX), tensors["out"]
    stored["out"] = out if out.dtype is E4M3 else recast(out, E4M3, to_scale=scale["out"])
    # Bounds on each gradient, in units of its scale. e5m2's range is wide enough for loose ones.
    most, added = torch.finfo(E4M3).max, min(desc.s_q * desc.h // desc.hg, _MOST_ADDED)
    dp = scale["dout"] * scale["v"] * (most * desc.d_v * desc.attn_scale)
    bounds = {"dp": dp, "dq": dp * scale["k"] * most, "dk": dp * scale["q"] * (most * added**0.5)}
    for name, bound in (bounds | {"dv": scale["dout"] * added}).items():
        chosen = getattr(given, name)
        leaves_in_fp8 = name != "dp" and tensors[name].dtype is E5M2
        if chosen is None:
            chosen = torch.ones_like(bound) if leaves_in_fp8 else bound.clamp(min=2.0**-120)
        scale[name] = chosen
        if name != "dp":
            stored[name] = (
                tensors[name]
                if leaves_in_fp8
                else tensors[name].new_empty(tensors[name].shape, dtype=E5M2)
            )
    scalars = _scalars(scale) | {f"scale_{name}": scale[name].reciprocal() for name in AMAX[1:]}
    for name, key in (("out", "descale_o"), ("dout", "descale_do"), ("dp", "descale_dp")):
        scalars[key] = layouts.as_plain(scale[name])
    inner(tensors | stored | amax | scalars)
    for name in ("dq", "dk", "dv"):
        if stored[name] is not tensors[name]:
            recast(stored[name], tensors[name].dtype, from_scale=scale[name], out=tensors[name])
    _report(tensors, amax)


def _widened(
    desc: Resolved, dtype: torch.dtype, backward: bool, inner: Runner, tensors: Tensors
) -> None:
    stored, scale = _quantised(desc, tensors, backward)
    if backward:
        stored["out"] = tensors["out"]
    wide = {
        name: x
        if x.dtype == dtype
        else recast(x, dtype, from_scale=scale[name] if x.element_size() == 1 else None)
        for name, x in stored.items()
    }
    results = ("dq", "dk", "dv") if backward else ("out",)
    for name in results:
        x = tensors[name]
        wide[name] = x if x.dtype == dtype else x.new_empty(x.shape, dtype=dtype)
    inner(tensors | wide)
    for name in results:
        if wide[name] is not tensors[name]:
            to_scale = scale.get(name, getattr(tensors["scales"], name))
            recast(wide[name], tensors[name].dtype, to_scale=to_scale, out=tensors[name])
    if tensors["scales"].amax is not None:
        _report(tensors, {f"amax_{name}": largest(wide[name]) for name in results})


def _quantised(desc: Resolved, tensors: Tensors, backward: bool) -> tuple[Tensors, Tensors]:
    """The inputs, contiguous and in FP8 but for the q over a cache, and their scales and out's."""
    stored, scale, scales = {}, {}, tensors["scales"]
    for name in ("q", "k", "v", "dout")[: 3 + backward]:
        x, given, dtype = tensors[name], getattr(scales, name), E5M2 if name == "dout" else E4M3
        if x.dtype is dtype or not desc.fp8:
            stored[name] = x.contiguous()
            scale[name] = x.new_ones((), dtype=torch.float32) if given is None else given
        else:
            scale[name] = (
                fitting_scale(_real_rows(desc, tensors, name), dtype) if given is None else given
            )
            stored[name] = recast(x, dtype, to_scale=scale[name])
    # An output is a mean of values, so their scale holds it.
    return stored, scale | {"out": scale["v"] if scales.out is None else scales.out}


def _real_rows(desc: Resolved, tensors: Tensors, name: str) -> Tensor:
    """With zeros for padding, whose values must not set a scale."""
    x: Tensor = tensors[name]
    if "sides" not in tensors:
        return x
    extent, keys = Extent.of(tensors["q"], tensors["k"], tensors["sides"], desc.order), name in "kv"
    spans = extent.spans(tensors["sides"], (desc.s_q, desc.s_kv), x.device)[keys]
    real = spans.locate(extent.keys if keys else extent.rows, desc.packed)[2]
    return layouts.as_bhsd(x, desc.order).where(real[:, None, :, None], 0)


def _scalars(scale: Tensors) -> Tensors:
    scalars = {f"descale_{name}": layouts.as_plain(scale[name]) for name in "qkv"}
    weights = torch.full_like(scale["q"], _WEIGHT_SCALE)
    return scalars | {"scale_s": weights, "descale_s": weights.reciprocal()}


def _fresh_amax(like: Tensor, names: tuple[str, ...]) -> Tensors:
    return dict(zip(names, like.new_zeros((len(names), 4), dtype=torch.float32)[:, 0], strict=True))


def _report(tensors: Tensors, found: Tensors) -> None:
    amax = tensors["scales"].amax
    for i, name in enumerate(AMAX if amax is not None else ()):
        if f"amax_{name}" in found:
            amax[i].copy_(found[f"amax_{name}"])
