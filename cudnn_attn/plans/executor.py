"""`Executor`: the inside of a `Plan`. It builds passes, and binds them to arguments that fit."""

import logging
import math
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
from cudnn_attn.engines.spec import PassKind, Spec
from cudnn_attn.functions.program import learned
from cudnn_attn.masks.info import MaskInfo
from cudnn_attn.plans.inputs import Inputs
from cudnn_attn.runtime.faults import raise_earlier
from cudnn_attn.runtime.launches import on_hit, step, unrecorded
from cudnn_attn.runtime.streams import forked, stand_in
from cudnn_attn.runtime.target import Target
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

log = logging.getLogger("cudnn_attn")

_GRADIENT_OF: list[tuple[Name, Name]] = [*zip(GRADIENTS, INPUTS, strict=True), ("dbias", "bias")]


class Executor:
    """`forward` and `backward` can be recorded."""

    def __init__(
        self, descriptor: FADescriptor, device: torch.device, counts: Counter[str]
    ) -> None:
        """`counts` are those of the cache that holds it."""
        self.descriptor, self.device, self._counts = descriptor, device, counts
        self.desc = desc = resolve(descriptor)
        self.passes: dict[PassKind, Pass] = {}
        self.hits = 0  # how often its cache has found it
        self.backward_hits: Counter[PassKind] = Counter()  # how often each has been found built
        self._lock = threading.Lock()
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
        if (stream := stand_in(self.device)) is not None:
            with forked(stream):
                return self.forward(q, k, v, inputs, with_lse, out, lse)
        raise_earlier(self.device)
        desc, is_own = self.desc, out is None
        if out is None:
            out = q.new_empty((*q.shape[:-1], desc.d_v), dtype=desc.out_dtype)
        if with_lse and lse is None:
            lse = q.new_empty(layouts.lse_shape(desc.order, q.shape), dtype=torch.float32)
        args = self._args(q, k, v, out, inputs)
        args.lse, args.has_own_results = lse if with_lse else None, is_own
        if desc.has_max_scores:
            shape = layouts.lse_shape(desc.order, q.shape)
            args.max_scores = q.new_full(shape, -math.inf, dtype=torch.float32)
        self._run(PassKind(False, with_lse, same_lengths=self._has_same_lengths(args)), args)
        if inputs.max_scores is not None:
            step(Tensor.copy_, inputs.max_scores, args["max_scores"])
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
        v_in_k: bool = False,
    ) -> Args:
        """Returns the arguments that it ran on, with the gradients among them."""
        if (stream := stand_in(self.device)) is not None:
            with forked(stream):
                rest = dlse, with_dbias, buffers, with_dcaptured, v_in_k
                return self.backward(q, k, v, inputs, out, lse, dout, *rest)
        raise_earlier(self.device)
        args = self._args(q, k, v, _plain(out), inputs)
        args.lse, args.dout, args.has_own_results = _plain(lse), _plain(dout), buffers is None
        args.dlse = None if dlse is None else _plain(dlse)
        for name, of in _GRADIENT_OF[: 3 + with_dbias]:
            if buffers is None or (gradient := buffers.get(name)) is None:
                gradient = args[of].new_empty(args[of].shape, dtype=self.gradient_dtype(args[of]))
            setattr(args, name, gradient)
        if with_dcaptured and inputs.score_mod is not None:
            captured, wide = inputs.score_mod.tensors, torch.promote_types(lse.dtype, out.dtype)
            numbers = learned(self.desc.score_mod)
            args.dcaptured = {i: lse.new_zeros(captured[i].shape, dtype=wide) for i in numbers}
        same_lengths = self._has_same_lengths(args)
        kind = PassKind(True, True, with_dbias, dlse is not None, same_lengths, v_in_k=v_in_k)
        self.backward_hits[kind] += kind in self.passes
        on_hit(Executor._count_backward, self, kind)
        self._run(kind, args)
        return args

    def tangent(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        inputs: Inputs,
        given: Tensors,
        of_captured: dict[int, Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Those of the output and the LSE. `given` has those two, and the inputs' tangents."""
        if (stream := stand_in(self.device)) is not None:
            with forked(stream):
                return self.tangent(q, k, v, inputs, given, of_captured)
        raise_earlier(self.device)
        out, lse = _plain(given["out"]), _plain(given["lse"])
        args = self._args(q, k, v, out, inputs) | {
            n: x.detach().resolve_neg() for n, x in given.items()
        }
        args.out, args.lse, args.dcaptured = out, lse, of_captured
        args.dout, args.dlse = out.new_zeros(out.shape), lse.new_zeros(lse.shape)
        self._run(PassKind(False, same_lengths=self._has_same_lengths(args), tangent=True), args)
        return args.dout, args.dlse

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

    def _count_backward(self, kind: PassKind) -> None:
        self.backward_hits[kind] += 1

    def _args(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, inputs: Inputs) -> Args:
        # The memory of a negated view holds the opposite values.
        q, k, v = (layouts.aligned(x) if x.is_neg() else x for x in map(_detached, (q, k, v)))
        args = Args(q, k, v, out, rng=inputs.rng, tree=inputs.tree)
        args.scales, args.score_mod = inputs.scales, inputs.score_mod
        for name in ("bias", "alibi_slopes", "sink_logits", "indices", "q_rope"):
            if (x := getattr(inputs, name)) is not None:
                setattr(args, name, _detached(x).resolve_neg())
        if inputs.mask is not None:
            args.mask = MaskInfo.of(inputs.mask)
        if inputs.seqs is not None:
            args.seqlens = info = SeqlenInfo.of(q, k, inputs.seqs, self.desc.order)
            table = inputs.bias if inputs.mask is None else inputs.mask
            if table is not None and info.packed_q:
                args.seqlens = info.within_table(*table.shape[2:])
        return args

    def _has_same_lengths(self, args: Args) -> bool:
        """Whether each sequence has as many keys as queries."""
        info = args.seqlens
        return info is not None and self._can_be_same and info.shared and info.rows == info.keys

    def _run(self, kind: PassKind, args: Args) -> None:
        unrecorded(self.build, kind).bind(args)


def _plain(x: Tensor) -> Tensor:
    return layouts.as_plain(_detached(x))


def _detached(x: Tensor) -> Tensor:
    """One with no gradient keeps its forward-mode tangent."""
    return x.detach() if x.requires_grad else x
