"""`Plan`: a descriptor on a device, with the passes that have been built for it."""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.descriptor import FADescriptor, layouts, resolve
from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.descriptor.summary import summary
from cudnn_attn.engines import dispatch as selection
from cudnn_attn.engines.base import Pass, Tensors, Variant, write_empty
from cudnn_attn.engines.rewrites.sinks import hide_padding
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.merge import sink_gradient
from cudnn_attn.masks.structure import keep_for_replays, structure_of
from cudnn_attn.masks.toggles import Toggles
from cudnn_attn.plans import call_checks
from cudnn_attn.plans.buffers import Buffers, Wanted
from cudnn_attn.plans.inputs import NO_INPUTS, AnyMask, Inputs
from cudnn_attn.plans.plan_checks import fit_plan
from cudnn_attn.runtime import settings
from cudnn_attn.scales import Scales
from cudnn_attn.sequences import Seqs
from cudnn_attn.sequences.spans import Extent, check_values, longest, refuse_checks_in_capture

log = logging.getLogger("cudnn_attn")


@dataclass
class BuiltPass:
    ready: Pass
    build_seconds: float
    reuses: int = 0


class Plan:
    """Runs one descriptor on one device. Get it from `plan_manager().get`.

    A plan runs on the caller's current stream, from any thread, and records no autograd. Its
    backward is built when first used. A packed plan also takes fewer tokens than its descriptor
    names and, unless it has a bias or a mask, fewer sequences.
    """

    def __init__(
        self, descriptor: FADescriptor, device: torch.device, counts: Counter[str]
    ) -> None:
        self._descriptor, self._device, self._counts = descriptor, device, counts
        self._desc = desc = resolve(descriptor)
        self._passes: dict[tuple[bool, ...], BuiltPass] = {}  # by Variant, or its plain tuple
        self._hits = 0  # how often its manager found it in the cache
        self._lock = threading.Lock()
        self._can_be_same = desc.s_q == desc.s_kv and Band.of(desc).floating
        self._accepted: object = ()  # the fingerprint of the last q, k and v that came alone

    @property
    def descriptor(self) -> FADescriptor:
        return self._descriptor

    @property
    def device(self) -> torch.device:
        return self._device

    def __repr__(self) -> str:
        return f"Plan({self._descriptor!r}, device='{self._device}')"

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        seqs: Seqs | None = None,
        mask: AnyMask | None = None,
        bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        sink_logits: Tensor | None = None,
        scales: Scales | None = None,
        rng: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns `(out, lse)`; `lse` is None unless the plan is for training or it was passed.

        `out` and `lse` are optional buffers to write into. The other inputs are required just when
        the descriptor has their feature. `alibi_slopes` has a default, and a dense `mask` can stand
        in for a bias or join it.
        """
        alone = seqs is mask is bias is alibi_slopes is sink_logits is scales is rng is None  # type: ignore[comparison-overlap]
        fingerprint = call_checks.fingerprint(q, k, v) if alone else None
        inputs = NO_INPUTS
        if fingerprint != self._accepted:
            given = (seqs, bias, rng, mask, alibi_slopes, sink_logits, scales)
            inputs = fit_plan(self._desc, self._device, (q, k, v), given)
            if fingerprint and not self._desc.alibi_b:
                self._accepted = fingerprint
        with_lse = lse is not None or self._desc.is_training
        if out is None and lse is None:
            return self._forward(q, k, v, inputs, with_lse)
        out_shape, lse_shape = self._result_shapes(q)
        wanted = {
            "out": (out, out_shape, self._desc.out_dtype),
            "lse": (lse, lse_shape, torch.float32),
        }
        buffers = Buffers(wanted, self._device, (q, k, v, bias, rng, alibi_slopes, sink_logits))
        results = self._forward(q, k, v, inputs, with_lse, **buffers.direct)
        return buffers.deliver("out", results[0]), buffers.deliver("lse", results[1])

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *,
        dlse: Tensor | None = None,
        dq: Tensor | None = None,
        dk: Tensor | None = None,
        dv: Tensor | None = None,
        dbias: Tensor | None = None,
        dsink: Tensor | None = None,
        seqs: Seqs | None = None,
        mask: AnyMask | None = None,
        bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        sink_logits: Tensor | None = None,
        scales: Scales | None = None,
        rng: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `(dq, dk, dv)`. `out` and `lse` come from the forward, or from a merge.

        `dq`, `dk` and `dv` are optional buffers. The gradients of the bias and the sink logits are
        computed only into a given `dbias` and `dsink`. The other inputs must be the forward's.
        """
        if not self._desc.is_training:
            raise invalid("is_training", False, "True in the descriptor of a backward")
        given = (seqs, bias, rng, mask, alibi_slopes, sink_logits, scales)
        inputs = fit_plan(self._desc, self._device, (q, k, v), given)
        out_shape, lse_shape = self._result_shapes(q)
        desc, gradient = self._desc, self._gradient_dtype(q)
        wide = desc.fp8 and getattr(dout, "dtype", None) in tensor_checks.FLOATS[:3]
        dout_dtype = dout.dtype if wide else desc.bwd_tensor_type.dtype
        tensor_checks.tensor("dout", dout, out_shape, dout_dtype, self._device)
        tensor_checks.tensor("out", out, out_shape, desc.out_dtype, self._device)
        if dsink is not None and (dout_dtype.itemsize == 1 or dout_dtype != desc.out_dtype):
            raise invalid(
                "dsink", "a tensor", "None, unless out and dout share a type wider than FP8"
            )
        tensor_checks.tensor("lse", lse, lse_shape, torch.float32, self._device)
        if dlse is not None:
            tensor_checks.tensor("dlse", dlse, lse_shape, torch.float32, self._device)
        wanted: dict[str, Wanted] = {
            "dq": (dq, q.shape, gradient),
            "dk": (dk, k.shape, gradient),
            "dv": (dv, v.shape, gradient),
        }
        for name, buffer, of, x in (
            ("dbias", dbias, "bias", bias),
            ("dsink", dsink, "sink_logits", sink_logits),
        ):
            if buffer is not None:
                if x is None:
                    raise invalid(name, "a tensor", f"None, unless {of} is given")
                wanted[name] = (buffer, x.shape, x.dtype)
        read = (dout, q, k, v, out, lse, dlse, bias, rng, alibi_slopes, sink_logits)
        buffers = Buffers(wanted, self._device, read)
        buffers.direct.pop("dsink", None)
        if inputs.bias is not bias:  # a mask has joined it, and may have broadcast it
            buffers.direct.pop("dbias", None)
        tensors = self._tensors(q, k, v, inputs) | buffers.direct
        self._backward(tensors, dout, out, lse, dlse, dbias is not None)
        if dbias is not None:
            tensors["dbias"] = tensors["dbias"].sum_to_size(dbias.shape)
        if dsink is not None:
            tensors["dsink"] = sink_gradient(
                dout, dlse, out, lse, tensors["sink_logits"], self._desc.order
            )
        dq, dk, dv, *_ = (buffers.deliver(name, tensors[name]) for name in wanted)
        return dq, dk, dv

    # The methods below take arguments that are known to fit.

    def _forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        inputs: Inputs,
        with_lse: bool,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        desc, tensors = self._desc, self._tensors(q, k, v, inputs)
        if out is None:
            if desc.d == desc.d_v and not desc.fp8:  # the quickest way to allocate
                out = torch.empty_like(q, memory_format=torch.contiguous_format)
            else:
                out = q.new_empty(self._result_shapes(q)[0], dtype=desc.out_dtype)
        tensors["out"] = out
        if with_lse:
            if lse is None:
                lse = q.new_empty(layouts.lse_shape(desc.order, q.shape), dtype=torch.float32)
            tensors["lse"] = lse
        self._run((False, with_lse, False, False, "same" in tensors), tensors)
        return out, lse

    def _backward(
        self,
        tensors: Tensors,
        dout: Tensor,
        out: Tensor,
        lse: Tensor,
        dlse: Tensor | None,
        with_dbias: bool,
    ) -> None:
        """Adds the gradients to `tensors`, which came from `_tensors` and may hold buffers."""
        for name, x in (("dout", dout), ("out", out), ("lse", lse), ("dlse", dlse)):
            if x is not None:
                tensors[name] = layouts.as_plain(x.detach())
        for name in ("q", "k", "v", "bias") if with_dbias else ("q", "k", "v"):
            if f"d{name}" not in tensors:
                x = tensors[name]
                tensors[f"d{name}"] = x.new_empty(x.shape, dtype=self._gradient_dtype(x))
        self._run((True, True, with_dbias, dlse is not None, "same" in tensors), tensors)

    def _tensors(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        inputs: Inputs,
    ) -> Tensors:
        if q.requires_grad or k.requires_grad or v.requires_grad:
            q, k, v = q.detach(), k.detach(), v.detach()
        tensors: Tensors = {"q": q, "k": k, "v": v}
        if inputs is NO_INPUTS:
            return tensors
        for name in ("bias", "rng", "alibi_slopes", "sink_logits"):
            if (x := getattr(inputs, name)) is not None:
                tensors[name] = x.detach() if x.requires_grad else x
        if inputs.scales is not None:
            tensors["scales"] = inputs.scales
        if inputs.mask is not None:
            tensors["mask"] = structure_of(inputs.mask)
            if q.is_cuda:
                keep_for_replays(tensors["mask"])
        if inputs.seqs is not None:
            self._add_sides(tensors, inputs.seqs, inputs.mask)
        return tensors

    def _add_sides(self, tensors: Tensors, seqs: Seqs, mask: Toggles | None) -> None:
        desc, sides = self._desc, seqs._sides()
        limits = desc.s_q, desc.s_kv
        if desc.packed and desc.has_table:  # on a flexible plan, its shape may be the tighter bound
            table_rows, table_keys = (mask or tensors["bias"]).shape[2:]
            limits = (table_rows if mask or desc.bias_s_q > 1 else desc.s_q, table_keys)
            q, kv = (
                s._replace(max_len=longest(s, n)) for s, n in zip(sides[:2], limits, strict=True)
            )
            sides = sides._replace(q=q, kv=kv)
        if settings.checking():
            refuse_checks_in_capture(self._device)
            check_values(sides, Extent.of(tensors["q"], tensors["k"], sides, desc.order), limits)
        tensors["sides"] = sides
        if self._can_be_same and sides.shared:
            axis = layouts.token_axis(desc.order)
            if tensors["q"].shape[axis] == tensors["k"].shape[axis]:
                tensors["same"] = True

    def _gradient_dtype(self, x: Tensor) -> torch.dtype:
        return self._desc.bwd_tensor_type.dtype if x.dtype is tensor_checks.E4M3 else x.dtype

    def _result_shapes(self, q: Tensor) -> tuple[Shape, Shape]:
        shape = q.shape
        return (*shape[:-1], self._desc.d_v), layouts.lse_shape(self._desc.order, shape)

    def _run(self, variant: tuple[bool, ...], tensors: Tensors) -> None:
        built = self._passes.get(variant)
        if built is None:
            built = self._build(Variant(*variant))
        else:
            built.reuses += 1
        no_sequence = self._desc.packed and len(tensors["sides"].q.starts) == 1
        if no_sequence or not tensors["q"].numel() or not tensors["k"].numel():
            write_empty(tensors, variant[0])
            if "sink_logits" in tensors and "lse" in tensors and not (variant[0] or no_sequence):
                tensors["lse"].copy_(tensors["sink_logits"][:, None])
                hide_padding(tensors, self._desc.order, self._desc.s_q)
        elif torch._C._autograd._profiler_enabled():
            name = f"cudnn_attn.{Variant(*variant).direction}[{built.ready.engine}]"
            with torch.profiler.record_function(name):
                built.ready.run(tensors)
        else:
            built.ready.run(tensors)

    def _build(self, variant: Variant) -> BuiltPass:
        if variant in self._passes:
            return self._passes[variant]
        began = time.perf_counter()
        ready = selection.build(self._descriptor, variant, self._device)
        built = BuiltPass(ready, time.perf_counter() - began)
        with self._lock:  # another thread may have built it meanwhile
            if self._passes.setdefault(variant, built) is built and not ready.shared:
                self._counts["builds"] += 1
        if not ready.shared:
            problem, took = summary(self._desc), 1000 * built.build_seconds
            message = "built the %s of [%s] in %.0f ms: %s, %s"
            log.info(message, variant.direction, problem, took, ready.engine, ready.kernel)
        return self._passes[variant]
