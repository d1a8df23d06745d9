"""The cudnn_intervals engine: the frontend's `cudnn.flex_attention`, for masks that are no band.

It takes each row's ranges of keys, and skips every tile that they miss. Its kernels are compiled
once for each head geometry, and serve any lengths and any mask. That module is experimental, so
no other file knows of it.
"""

import functools
import importlib
import importlib.util
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..band import Band
from ..descriptor import FEW_RANGES, Resolved
from ..errors import UnsupportedError
from ..graph.site import Site
from ..graph.spec import KEY_SIDE, Spec
from ..kernels.padding import gather_rows
from ..lengths import refuse_capture
from ..masks.structure import UNPREPARED, Structure, keep_for_replays
from ..values import round_up
from .base import Pass, Runner, Tensors, Variant
from .quirks import SCALE_SIGN, SINK_LOGITS
from .remedies.heads import is_too_large
from .remedies.operands import pad_heads

NAME = "cudnn_intervals"
_MODULE = "cudnn.flex_attention"
_GPUS = (90, 100, 103)
_LONG = 1024  # fewer queries than this with sink tokens alone are not worth the long compile
_SAMPLE = 256  # the length of the problem that gets the kernels compiled

_lock = threading.RLock()  # the compiler is not safe across threads
_compiled: set[Hashable] = set()


def is_candidate(desc: Resolved) -> bool:
    return desc.has_mask or bool(Band.of(desc).sinks)


def build(desc: Resolved, variant: Variant, site: Site, *, dry: bool) -> Pass:
    spec = Spec.of(desc, **variant._asdict())
    if reason := _refusal(desc, spec, site):
        raise UnsupportedError({NAME: reason})
    applied, kernels = [], []

    def lower(spec: Spec) -> Runner:
        for quirk in (SINK_LOGITS, SCALE_SIGN):
            if quirk.holds(spec, site):
                applied.append(str(quirk))
                return quirk.remedy(spec, lower)
        if (sizes := _head_sizes(spec)) != (spec.d, spec.d_v):
            applied.append("it takes only some head sizes: they are padded with zeros")
            return pad_heads(spec, lower, *sizes)
        kernels.append(_Kernel(spec, desc.is_training, spec.h if desc.mask_h > 1 else 1))
        return kernels[0]

    run = lower(spec)
    shared = not dry and kernels[0].set_up(torch.device(f"cuda:{site.index}"), desc.has_mask)
    name = f"flex_attention_{variant.direction}_sm{site.sm}"
    return Pass(NAME, name, run, _workspace_bytes(kernels[0].spec), shared, tuple(applied))


def _refusal(desc: Resolved, spec: Spec, site: Site) -> str | None:
    lacks = {
        "lengths that only the GPU knows": desc.has_lengths,
        "softcap": desc.softcap,
        "ALiBi": desc.alibi_b,
        "bias": desc.has_bias,
        "dropout": desc.dropout_probability,
        str(desc.fwd_tensor_type): desc.dtype not in (torch.bfloat16, torch.float16),
        "head size over 256": max(desc.d, desc.d_v) > 256,
        "tensor of 2**31 elements": is_too_large(spec.but(flexible=False)),
        "empty batch": not (desc.b and desc.s_q and desc.s_kv),
    }
    if any(lacks.values()):
        return "takes no " + " and no ".join(name for name, present in lacks.items() if present)
    if site.sm not in _GPUS:
        return f"has no kernel for sm_{site.sm}"
    many = desc.mask_row_ranges > FEW_RANGES and desc.mask_key_edges
    if desc.has_mask and (many or not desc.mask_row_ranges):
        return f"a row may see more than {FEW_RANGES} ranges of keys"
    if not desc.has_mask:
        if desc.flexible or desc.s_q < _LONG:
            return f"sink tokens alone are worth its set-up only at a fixed {_LONG} queries or more"
        if site.index is not None and torch.cuda.is_current_stream_capturing():
            return "cannot be set up during a CUDA graph capture"
    if not all(map(importlib.util.find_spec, (_MODULE, "cutlass", "tvm_ffi"))):
        return f"{_MODULE}, or a package that it needs, is not installed"
    return None


def _head_sizes(spec: Spec) -> tuple[int, int]:
    d, d_v = round_up(spec.d, 8), round_up(spec.d_v, 8)
    if max(d, d_v) <= 128:
        return d, d_v
    return (192, 128) if d <= 192 and d_v <= 128 else (256, 256)


def _workspace_bytes(spec: Spec) -> int:
    """A backward's fp32 accumulators, but for their padding to whole tiles."""
    keys = spec.s_kv * spec.hg * (spec.d + spec.d_v) * (spec.h > spec.hg)
    return 4 * spec.b * (spec.s_q * spec.h * (spec.d + 2) + keys) * spec.backward


class _Prepared(NamedTuple):
    plan: Any
    there: Any = None  # the offsets that put keys in the mask's order, if it has one
    back: Any = None


def _reorder(keys: Tensor, offsets: Tensor) -> Tensor:
    return gather_rows(keys.flatten(0, 1), offsets).view(keys.shape)


class _Kernel:
    """One pass. It reads the sizes from each call's tensors."""

    def __init__(self, spec: Spec, training: bool, mask_heads: int) -> None:
        self.spec, self.training, self.mask_heads = spec, training, mask_heads
        self.geometry = (spec.h, spec.hg, spec.d, spec.d_v, spec.dtype, training, mask_heads)
        self.axes = [spec.order.index(axis) for axis in "bshd"]
        self.alignment = 128 if spec.d == 256 else 16
        self.own: _Prepared | None = None  # when there is only the band
        self.last: tuple[object, Any] = (None, None)  # a call's layout, and its launcher

    def set_up(self, device: torch.device, has_mask: bool) -> bool:
        """Compiles, unless that has been done. Returns whether it had."""
        spec = self.spec
        key = (device, self.geometry, spec.backward, spec.deterministic, spec.dlse)
        with _lock:
            done = key in _compiled
            if not done:
                refuse_capture("mask", device, UNPREPARED)
                self.run_sample(device)
                _compiled.add(key)
        if not has_mask:
            bounds = spec.band.bounds(spec.s_q, spec.s_kv, device)[None, None]
            self.own = _Prepared(self.make_plan(bounds, spec.b, spec.s_kv))
        return done

    def run_sample(self, device: torch.device) -> None:
        spec, views = self.spec, {}
        for name in spec.operands:
            _, heads, _, d = spec.dims(name)
            views[name] = torch.zeros((1, _SAMPLE, heads, d), dtype=spec.dtype, device=device)
        lse = torch.zeros((1, spec.h, _SAMPLE), dtype=torch.float32, device=device)
        bounds = Band(high=0).bounds(_SAMPLE, _SAMPLE, device)[None, None]
        try:
            self.launch(views, self.make_plan(bounds, 1, _SAMPLE), lse, lse if spec.dlse else None)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # it is experimental, and its compiler has errors of its own
            reason = f"{_MODULE} failed: {type(error).__name__}: {str(error)[:200]}"
            raise UnsupportedError({NAME: reason}) from error

    def __call__(self, tensors: Tensors) -> None:
        spec = self.spec
        given = {name: tensors[name].permute(self.axes) for name in spec.operands}
        (b, s_q, h, _), s_kv = given["q"].shape, given["k"].shape[1]
        prepared = self.own or self.prepare(tensors["mask"], b, s_q, s_kv)
        keep_for_replays(prepared)
        views, reordered = dict(given), KEY_SIDE if prepared.there is not None else ()
        for name, view in given.items():
            if name in spec.results and (name in reordered or not self.can_address(view)):
                views[name] = view.new_empty(view.shape)
            elif name in reordered:
                views[name] = _reorder(view, prepared.there)
            elif not self.can_address(view):
                views[name] = view.new_empty(view.shape).copy_(view)
        lse = tensors.get("lse")
        if lse is None:  # a kernel without one would be another compile
            lse = given["q"].new_empty((b, h, s_q), dtype=torch.float32)
        self.launch(views, prepared.plan, lse, tensors.get("dlse"))
        for name in spec.results:
            result = _reorder(views[name], prepared.back) if name in reordered else views[name]
            if result is not given[name]:
                given[name].copy_(result)

    def can_address(self, view: Tensor) -> bool:
        *outer, element = view.stride()
        steps = [view.data_ptr(), *(2 * stride for stride in outer)]
        return element == 1 and all(step and step % self.alignment == 0 for step in steps)

    def prepare(self, mask: Structure, b: int, s_q: int, s_kv: int) -> _Prepared:
        band = self.spec.band.fixed(s_q, s_kv)
        key = (NAME, self.geometry, band, b)
        if key not in mask.prepared:
            refuse_capture("mask", mask.device, UNPREPARED)
            moves = []
            if mask.order is not None:
                position = torch.arange(s_kv, device=mask.device).expand(b, -1)
                moves = [(x - position).flatten() for x in (mask.order, mask.order.argsort())]
            mask.prepared[key] = _Prepared(
                self.make_plan(mask.bounds_within(band), b, s_kv), *moves
            )
        prepared: _Prepared = mask.prepared[key]
        return prepared

    def make_plan(self, bounds: Tensor, b: int, s_kv: int) -> Any:
        """From `(1|b, heads, s_q, 2 * ranges)`. It waits for the GPU, so any stream may use it."""
        spec, s_q = self.spec, bounds.shape[2]
        if bounds.shape[1] != self.mask_heads:
            bounds = bounds.repeat_interleave(self.mask_heads // bounds.shape[1], 1)
        # Its first range starts at 0, so that one is left empty.
        ends = pad(bounds.expand(b, -1, -1, -1).permute(1, 3, 0, 2), (0, 0, 0, 0, 1, 0))
        row = bounds.new_empty(max(spec.d, spec.d_v), dtype=spec.dtype)  # only shapes are read
        shapes = (s_q, spec.h, spec.d), (s_kv, spec.hg, spec.d), (s_kv, spec.hg, spec.d_v)
        like = [row.as_strided((b, *shape), (0, 0, 0, 1)) for shape in shapes]
        with _lock, torch.cuda.device(row.device):
            create = _library().create_mask_plan
            plan = create(ends.flatten(2).contiguous(), *like, build_backward=self.training)
            torch.cuda.current_stream().synchronize()
        return plan

    def launch(self, views: Tensors, plan: Any, lse: Tensor, dlse: Tensor | None) -> None:
        spec, library = self.spec, _library()
        operands = [views[name] for name in ("q", "k", "v", "out")]
        if spec.backward:
            operands += [views["dout"], lse, views["dq"], views["dk"], views["dv"], plan, dlse]
            make = functools.partial(library.FlexAttentionBwd, deterministic=spec.deterministic)
        else:
            operands, make = [*operands, plan, lse], library.FlexAttentionFwd
        layout = [(view.shape, view.stride()) for view in views.values()]
        known, launcher = self.last
        if known != layout:
            with _lock, torch.cuda.device(lse.device):
                launcher = make(*operands)
                launcher.check_support()
                launcher.compile()
            self.last = layout, launcher
        workspace = lse.new_empty(launcher.workspace_size, dtype=torch.uint8)
        launcher.execute(*operands, workspace=workspace, softmax_scale=spec.scale)


@functools.cache
def _library() -> Any:
    return importlib.import_module(_MODULE)
