"""One pass on the interval kernels: its compile, its plan of tiles and its launch."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.args import KEY_SIDE, Args, Tensors
from cudnn_attn.engines.flex import frontend
from cudnn_attn.engines.spec import Spec
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.padding import gather_rows
from cudnn_attn.masks.info import keep_while_read, stream_of
from cudnn_attn.masks.ranges import UNPREPARED, Ranges
from cudnn_attn.runtime.driver import DEFAULT_STREAM, apart
from cudnn_attn.sequences.lengths import refuse_capture

NAME = "cudnn_intervals"
_SAMPLE = 256  # the length of the problem that gets the kernels compiled
_lock = threading.RLock()  # the compiler is not safe across threads
_compiled: set[Hashable] = set()


class BlockMaskPlan(NamedTuple):
    """The frontend's list of the tiles that a mask leaves."""

    plan: Any
    stream: int  # that allocated it
    to_mask_order: Any = None  # the offsets that sort the keys as the mask has, if it has
    to_call_order: Any = None


def _reorder(keys: Tensor, offsets: Tensor) -> Tensor:
    return gather_rows(keys.flatten(0, 1), offsets).view(keys.shape)


class FlexKernel:
    """One pass. It reads the sizes from each call's tensors."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.spec, self.device, self.training = spec, device, spec.descriptor.is_training
        self.mask_heads = spec.h if spec.mask and spec.mask.h > 1 else 1
        heads = spec.h, spec.hg, spec.d, spec.d_v, self.mask_heads
        self.geometry = (*heads, spec.dtype, self.training)
        self.key = device, self.geometry, spec.backward, spec.deterministic, spec.dlse
        self.axes = None if spec.packed else [spec.order.index(axis) for axis in "bshd"]
        self.alignment = 128 if spec.d == 256 else 16
        self.band_plan: BlockMaskPlan | None = None  # with no mask and no lengths
        self.last: tuple[object, Any] = (None, None)  # a call's layout, and its launcher

    @property
    def is_compiled(self) -> bool:
        return self.key in _compiled

    def set_up(self) -> None:
        """Compiles, unless that has been done, and plans the tiles of a plain band."""
        spec = self.spec
        with _lock:
            if not self.is_compiled:
                refuse_capture("mask", self.device, UNPREPARED)
                self.run_sample()
                _compiled.add(self.key)
                frontend.keep_kernels()
        if not (spec.mask or spec.ragged):
            bounds = functools.partial(spec.band.bounds, spec.s_q, spec.s_kv, self.device)
            self.band_plan = self.lasting_plan(lambda: bounds()[None, None], spec.b, spec.s_kv)

    def lasting_plan(self, bounds: Callable[[], Tensor], b: int, s_kv: int) -> BlockMaskPlan:
        """Made on another thread, as this one may be allocating from a CUDA graph's pool."""
        plan = apart(self.device.index, lambda: self.make_plan(bounds(), b, s_kv))
        return BlockMaskPlan(plan, DEFAULT_STREAM)

    def run_sample(self) -> None:
        spec, device, views = self.spec, self.device, Tensors()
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
            reason = f"{frontend.NAME} failed: {type(error).__name__}: {str(error)[:200]}"
            raise UnsupportedError({NAME: reason}) from error

    def __call__(self, args: Args) -> None:
        if args.mask is not None:
            (b, s_q, _, _), s_kv = self.as_bshd(args.q).shape, self.as_bshd(args.k).shape[1]
            return self.run(args, self.prepare(args.mask.ranges, b, s_q, s_kv))
        if self.band_plan is None:  # it was built during a capture
            self.set_up()
        assert self.band_plan is not None
        self.run(args, self.band_plan)

    def run(self, args: Args, prepared: BlockMaskPlan) -> None:
        spec = self.spec
        given = {name: self.as_bshd(args[name]) for name in spec.operands}
        b, s_q, h, _ = given["q"].shape
        views, reordered = dict(given), KEY_SIDE if prepared.to_mask_order is not None else ()
        for name, view in given.items():
            if name in spec.results and (name in reordered or not self.can_address(view)):
                views[name] = view.new_empty(view.shape)
            elif name in reordered:
                views[name] = _reorder(view, prepared.to_mask_order)
            elif not self.can_address(view):
                views[name] = view.new_empty(view.shape).copy_(view)
        lse = args.lse
        if lse is None:  # a kernel without one would be another compile
            lse = given["q"].new_empty((b, h, s_q), dtype=torch.float32)
        dlse = args.dlse
        if spec.packed:
            lse, dlse = lse.view(b, h, s_q), dlse if dlse is None else dlse[None]
        self.launch(views, prepared.plan, lse, dlse)
        for name in spec.results:
            result = (
                _reorder(views[name], prepared.to_call_order) if name in reordered else views[name]
            )
            if result is not given[name]:
                given[name].copy_(result)
        keep_while_read(prepared, self.device, prepared.stream)

    def as_bshd(self, x: Tensor) -> Tensor:
        if self.axes is None:
            return x[None]
        return x if self.spec.order == "bshd" else x.permute(self.axes)

    def can_address(self, view: Tensor) -> bool:
        *outer, element = view.stride()
        steps = [view.data_ptr(), *(2 * stride for stride in outer)]
        return element == 1 and all(step and step % self.alignment == 0 for step in steps)

    def prepare(self, mask: Ranges, b: int, s_q: int, s_kv: int) -> BlockMaskPlan:
        band = self.spec.band.fixed(s_q, s_kv)
        key = (NAME, self.geometry, band, b)
        if key not in mask.prepared:
            refuse_capture("mask", mask.device, UNPREPARED)
            moves = []
            if mask.order is not None:
                position = torch.arange(s_kv, device=mask.device).expand(b, -1)
                moves = [(x - position).flatten() for x in (mask.order, mask.order.argsort())]
            mask.prepared[key] = BlockMaskPlan(
                self.make_plan(mask.bounds_within(band), b, s_kv), stream_of(self.device), *moves
            )
        prepared: BlockMaskPlan = mask.prepared[key]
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
            create = frontend.module().create_mask_plan
            plan = create(ends.flatten(2).contiguous(), *like, build_backward=self.training)
            torch.cuda.current_stream().synchronize()
        return plan

    def launch(self, views: Tensors, plan: Any, lse: Tensor, dlse: Tensor | None) -> None:
        spec, library = self.spec, frontend.module()
        operands: list[Any] = [views["q"], views["k"], views["v"], views["out"]]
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
