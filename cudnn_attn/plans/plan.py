"""`Plan`: a descriptor on a device, which users run on their own tensors."""

from collections import Counter

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.descriptor import FADescriptor, layouts
from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.engines.args import GRADIENTS, Tensors
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.merge import sink_gradient
from cudnn_attn.plans.buffers import Buffers, Wanted
from cudnn_attn.plans.executor import Executor
from cudnn_attn.plans.inputs import AnyMask, ScoreMod
from cudnn_attn.plans.plan_checks import fit_plan
from cudnn_attn.runtime.launches import entry_point, fixed, step
from cudnn_attn.scales import Scales
from cudnn_attn.sequences import Seqs


class Plan:
    """Runs one descriptor on one device. Get it from `plan_manager().get`.

    A plan runs on the caller's current stream, from any thread, and records no autograd. Its
    backward is built when first used. A packed plan also takes fewer tokens than its descriptor
    names and, unless it has a bias or a mask, fewer sequences.
    """

    def __init__(
        self, descriptor: FADescriptor, device: torch.device, counts: Counter[str]
    ) -> None:
        self._executor = Executor(descriptor, device, counts)
        self._descriptor, self._device, self._desc = descriptor, device, self._executor.desc

    @property
    def descriptor(self) -> FADescriptor:
        """What it was built for."""
        return self._descriptor

    @property
    def device(self) -> torch.device:
        """Where it runs."""
        return self._device

    def __repr__(self) -> str:
        return f"Plan({self._descriptor!r}, device='{self._device}')"

    @entry_point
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
        score_mod: ScoreMod | None = None,
        max_scores: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns `(out, lse)`; `lse` is None unless the plan is for training or it was passed.

        `out`, `lse` and, with `has_max_scores`, `max_scores` are optional buffers to write into.
        The other inputs are required just when the descriptor has their feature. `alibi_slopes` has
        a default, and a dense `mask` can stand in for a bias or join it.
        """
        self = fixed(self)
        inputs = fit_plan(self._desc, self._device, locals())
        with_lse = lse is not None or self._desc.is_training
        out_shape, lse_shape = self._result_shapes(q)
        wanted = {
            "out": (out, out_shape, self._desc.out_dtype),
            "lse": (lse, lse_shape, torch.float32),
        }
        buffers = Buffers(wanted, self._device, (q, k, v, bias, rng, alibi_slopes, sink_logits))
        results = self._executor.forward(q, k, v, inputs, with_lse, **buffers.direct)
        return buffers.deliver("out", results[0]), buffers.deliver("lse", results[1])

    @entry_point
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
        score_mod: ScoreMod | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `(dq, dk, dv)`. `out` and `lse` come from the forward, or from a merge.

        `dq`, `dk` and `dv` are optional buffers. The gradients of the bias and the sink logits are
        computed only into a given `dbias` and `dsink`. The other inputs must be the forward's.
        Only `attention` gives the tensors that a `score_mod` captures their gradients.
        """
        self = fixed(self)
        if not self._desc.is_training:
            raise invalid("is_training", False, "True in the descriptor of a backward")
        inputs = fit_plan(self._desc, self._device, locals())
        out_shape, lse_shape = self._result_shapes(q)
        desc, gradient = self._desc, self._executor.gradient_dtype(q)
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
        direct: Tensors = {
            name: buffers.direct[name] for name in GRADIENTS if name in buffers.direct
        }
        if "dbias" in buffers.direct and inputs.bias is bias:  # a mask may have broadcast it
            direct["dbias"] = buffers.direct["dbias"]
        found = self._executor.backward(
            q, k, v, inputs, out, lse, dout, dlse, dbias is not None, direct
        )
        if dbias is not None:
            whole = found["dbias"]
            is_direct = "dbias" in direct
            buffers.deliver(
                "dbias", whole if is_direct else step(Tensor.sum_to_size, whole, dbias.shape)
            )
        if dsink is not None:
            sinks = found["sink_logits"]
            buffers.deliver("dsink", sink_gradient(dout, dlse, out, lse, sinks, desc.order))
        dq, dk, dv = (buffers.deliver(name, found[name]) for name in GRADIENTS)
        return dq, dk, dv

    def _result_shapes(self, q: Tensor) -> tuple[Shape, Shape]:
        shape = q.shape
        return (*shape[:-1], self._desc.d_v), layouts.lse_shape(self._desc.order, shape)


def executor_of(plan: Plan) -> Executor:
    return plan._executor
