"""`Executor`: the inside of a `Plan`. It builds passes, and runs them on arguments that fit."""

import logging
import threading
from collections import Counter

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import E4M3
from cudnn_attn.descriptor import FADescriptor, layouts, resolve
from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.summary import summary
from cudnn_attn.engines import dispatch
from cudnn_attn.engines.args import GRADIENTS, INPUTS, Args, Name, Tensors
from cudnn_attn.engines.base import Pass
from cudnn_attn.engines.rewrites.sinks import hide_padding
from cudnn_attn.engines.spec import PassKind, Spec
from cudnn_attn.functions.program import learned
from cudnn_attn.kernels.ranges import check_lengths
from cudnn_attn.masks.info import keep_while_read, mask_info
from cudnn_attn.plans.inputs import NO_INPUTS, Inputs
from cudnn_attn.plans.repeats import Repeat, layout_of
from cudnn_attn.runtime import settings
from cudnn_attn.runtime.faults import checking_now, raise_reported
from cudnn_attn.runtime.streams import forked, stand_in
from cudnn_attn.runtime.target import Target
from cudnn_attn.runtime.torch_private import is_profiling
from cudnn_attn.sequences import Seqs
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

log = logging.getLogger("cudnn_attn")

_Way = tuple[bool, bool]  # of a `PassKind`: whether it is a backward, and has the LSE
_GRADIENT_OF: list[tuple[Name, Name]] = [*zip(GRADIENTS, INPUTS, strict=True), ("dbias", "bias")]
_FORWARDS = [
    [PassKind(False, lse, same_lengths=same) for same in (False, True)] for lse in (False, True)
]


class Executor:
    def __init__(
        self, descriptor: FADescriptor, device: torch.device, counts: Counter[str]
    ) -> None:
        """`counts` are those of the cache that holds it."""
        self.descriptor, self.device, self._counts = descriptor, device, counts
        self.desc = desc = resolve(descriptor)
        self.passes: dict[PassKind, Pass] = {}
        self.hits = 0  # how often its cache has found it
        self.backward_hits: Counter[PassKind] = Counter()  # how often each has been found built
        self._repeats: dict[_Way, Repeat] = {}  # the last of each
        self._lock, self._index = threading.Lock(), device.index if device.type == "cuda" else -1
        self._band_needs_bounds = Band.needs_bounds(desc)
        self._out_is_like_q = desc.d == desc.d_v and not desc.fp8
        self._can_be_same = desc.s_q == desc.s_kv and Band.of(desc).per_sequence_offset

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        inputs: Inputs,
        with_lse: bool,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if self._index >= 0 and (stream := stand_in(self._index)) is not None:
            with forked(stream):
                return self.forward(q, k, v, inputs, with_lse, out, lse)
        raise_reported(self._index)
        if is_own := out is None:
            if self._out_is_like_q:  # PyTorch parses a size fastest when it is given by name
                out = q.new_empty(size=q.shape)
            else:
                out = q.new_empty(size=(*q.shape[:-1], self.desc.d_v), dtype=self.desc.out_dtype)
        if with_lse and lse is None:
            lse = q.new_empty(size=layouts.lse_shape(self.desc.order, q.shape), dtype=torch.float32)
        last = self._last((False, with_lse), q, k, v, inputs.seqs)
        if last is None or not last.again(q, k, v, out, *[lse] * with_lse):
            args = Args(q, k, v, out)
            args.has_own_results = is_own
            args.lse, same = lse if with_lse else None, self._fill_in(args, inputs)
            self._run(_FORWARDS[with_lse][same], args, inputs.seqs)
        return out, lse

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        inputs: Inputs,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: Tensor | None,
        with_dbias: bool,
        buffers: Tensors | None = None,
        with_dcaptured: bool = False,
    ) -> Args:
        """Returns the arguments that it ran on, with the gradients among them."""
        if self._index >= 0 and (stream := stand_in(self._index)) is not None:
            with forked(stream):
                rest = dlse, with_dbias, buffers, with_dcaptured
                return self.backward(q, k, v, inputs, out, lse, dout, *rest)
        raise_reported(self._index)
        args = Args(q, k, v, _plain(out))
        args.lse, args.dout = _plain(lse), _plain(dout)
        if buffers is None and not self.desc.fp8:  # the usual case, written out for speed
            args.dq, args.dk = q.new_empty(size=q.shape), k.new_empty(size=k.shape)
            args.dv = v.new_empty(size=v.shape)
        is_usual = dlse is None and args.dq is not None
        last = self._last((True, True), q, k, v, inputs.seqs) if is_usual else None
        if last and last.again(q, k, v, args.dout, args.out, args.lse, args.dq, args.dk, args.dv):
            self.backward_hits[last.kind] += 1
            return args
        same, args.has_own_results = self._fill_in(args, inputs), buffers is None
        args.dlse = None if dlse is None else _plain(dlse)
        for name, of in _GRADIENT_OF[3 * (args.dq is not None) : 3 + with_dbias]:
            if buffers is None or (gradient := buffers.get(name)) is None:
                x = args[of]
                gradient = x.new_empty(size=x.shape, dtype=self.gradient_dtype(x))
            setattr(args, name, gradient)
        if with_dcaptured and inputs.score_mod is not None:
            captured, wide = inputs.score_mod.tensors, torch.promote_types(lse.dtype, out.dtype)
            numbers = learned(self.desc.score_mod)
            args.dcaptured = {i: lse.new_zeros(captured[i].shape, dtype=wide) for i in numbers}
        kind = PassKind(True, True, with_dbias, dlse is not None, same)
        self.backward_hits[kind] += kind in self.passes
        self._run(kind, args, inputs.seqs)
        return args

    def gradient_dtype(self, x: Tensor) -> torch.dtype:
        return self.desc.bwd_tensor_type.dtype if x.dtype is E4M3 else x.dtype

    def build(self, kind: PassKind) -> Pass:
        if kind in self.passes:
            return self.passes[kind]
        built = dispatch.build(Spec.of(self.descriptor, kind), Target.of(self.device))
        with self._lock:  # another thread may have built it meanwhile
            kept = self.passes.setdefault(kind, built)
            self._counts["builds"] += kept is built and not built.shared
        if not built.shared:
            problem, took = summary(self.desc), 1000 * built.build_seconds
            message = "built the %s of [%s] in %.0f ms: %s, %s"
            log.info(message, kind.direction, problem, took, built.engine, built.kernel)
        return kept

    def _last(self, way: _Way, q: Tensor, k: Tensor, v: Tensor, seqs: Seqs | None) -> Repeat | None:
        """The last such call, if this one may repeat its launches. `tune` may replace a pass."""
        last = self._repeats.get(way)
        if last is None or self.passes.get(last.kind) is not last.built:
            return None
        return last if last.fits(q, k, v, seqs) else None

    def _fill_in(self, args: Args, inputs: Inputs) -> bool:
        """Returns whether each sequence has as many keys as queries."""
        q, k, v = args.q, args.k, args.v
        if q.requires_grad or k.requires_grad or v.requires_grad:
            q, k, v = q.detach(), k.detach(), v.detach()
        if q.is_neg() or k.is_neg() or v.is_neg():  # their memory holds the opposite values
            q, k, v = map(layouts.aligned, (q, k, v))
        args.q, args.k, args.v = q, k, v
        if inputs is NO_INPUTS:
            return False
        seqs, bias, args.rng, mask, slopes, sinks, args.scales, args.score_mod, args.tree = inputs
        if bias is not None or slopes is not None or sinks is not None:
            args.bias, args.alibi_slopes, args.sink_logits = map(_detached, (bias, slopes, sinks))
        if mask is not None:
            args.mask = mask_info(mask)
        if seqs is None:
            return False
        info, table = SeqlenInfo.of(q, k, seqs, self.desc.order), bias if mask is None else mask
        if table is not None and info.packed_q:
            info = info.within_table(*table.shape[2:])
        args.seqlens = info
        return self._can_be_same and info.shared and info.rows == info.keys

    def _run(self, kind: PassKind, args: Args, seqs: Seqs | None) -> None:
        built = self.passes.get(kind) or self.build(kind)
        if (seqs is not None or args.score_mod is not None) and settings.checking():
            with checking_now(self.device):
                self._launch(built, kind, args)
        else:
            self._launch(built, kind, args)
        if args.again is not None and not built.workarounds:
            layout = layout_of(args.q, args.k, args.v, seqs, args.may_grow)
            repeat = Repeat(layout, kind, built, args.again, args.may_grow)
            self._repeats[kind.backward, kind.lse] = repeat

    def _launch(self, built: Pass, kind: PassKind, args: Args) -> None:
        info = args.seqlens
        no_sequence = info is not None and not info.b
        is_empty = no_sequence or not args.q.numel() or not args.k.numel()
        if info is not None and not no_sequence:
            if info.packed_q and (built.needs_bounds or self._band_needs_bounds):
                args.seqlens = info = info.bounded(self.desc.s_q, self.desc.s_kv)
            if not (info.shared if is_empty else built.checks_lengths):
                check_lengths(info)
        if is_empty:
            args.write_empty(kind.backward)
            if args.sink_logits is not None and kind.lse and not (kind.backward or no_sequence):
                args["lse"].copy_(args.sink_logits[:, None])
                hide_padding(args, self.desc.order)
        elif is_profiling():
            with torch.profiler.record_function(f"cudnn_attn.{kind.direction}[{built.engine}]"):
                built.run(args)
        else:
            built.run(args)
        if args.mask is not None and args.q.is_cuda:
            keep_while_read(args.mask, self.device, args.mask.stream)


def _plain(x: Tensor) -> Tensor:
    return layouts.as_plain(x.detach() if x.requires_grad else x)


def _detached(x: Tensor | None) -> Tensor | None:
    return x if x is None else (x.detach() if x.requires_grad else x).resolve_neg()
