"""`Plan`: a descriptor on a device, with the passes that have been built for it."""

import threading
import time
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import layouts
from ..band import Band
from ..descriptor import FADescriptor, resolve
from ..engines import selection
from ..engines.base import Pass, Tensors, Variant, write_empty
from ..errors import invalid
from ..layouts import Shape
from ..sequences import Seqs
from . import checks


@dataclass
class BuiltPass:
    ready: Pass
    build_seconds: float
    reuses: int = 0


class Plan:
    """Runs one descriptor on one device. Get it from `plan_manager().get`.

    A plan runs on the caller's current stream, from any thread, and records no autograd. Its
    backward is built when first used. A packed plan also takes fewer tokens than its descriptor
    names and, unless it has a bias, fewer sequences.
    """

    def __init__(
        self, descriptor: FADescriptor, device: torch.device, counts: Counter[str]
    ) -> None:
        self._descriptor, self._device, self._counts = descriptor, device, counts
        self._desc = desc = resolve(descriptor)
        self._passes: dict[Variant, BuiltPass] = {}
        self._hits = 0  # how often its manager found it in the cache
        self._lock = threading.Lock()
        self._can_be_same = desc.s_q == desc.s_kv and Band.of(desc).floating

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
        bias: Tensor | None = None,
        rng: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns `(out, lse)`; `lse` is None unless the plan is for training or it was passed.

        `out` and `lse` are optional buffers to write into. `seqs`, `bias` and `rng` are required
        just when the descriptor has padding, a bias and dropout.
        """
        tensors = self._inputs(q, k, v, seqs, bias, rng)
        out_shape, lse_shape = self._result_shapes(q)
        results = [("out", out, out_shape, q.dtype)]
        if lse is not None or self._desc.is_training:
            results.append(("lse", lse, lse_shape, torch.float32))
        self._run(False, tensors, results)
        return tensors["out"], tensors.get("lse")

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
        seqs: Seqs | None = None,
        bias: Tensor | None = None,
        rng: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `(dq, dk, dv)`. `out` and `lse` come from the forward, or from a merge.

        `dq`, `dk` and `dv` are optional buffers. The bias's gradient is computed only into a
        given `dbias`. `seqs`, `bias` and `rng` must be the forward's.
        """
        if not self._desc.is_training:
            raise invalid("is_training", False, "True in the descriptor of a backward")
        tensors = self._inputs(q, k, v, seqs, bias, rng)
        out_shape, lse_shape = self._result_shapes(q)
        given = [("dout", dout, out_shape, q.dtype), ("out", out, out_shape, q.dtype)]
        given.append(("lse", lse, lse_shape, torch.float32))
        if dlse is not None:
            given.append(("dlse", dlse, lse_shape, torch.float32))
        checked = {
            n: checks.tensor(n, x, shape, dtype, self._device) for n, x, shape, dtype in given
        }
        results: list[_Result] = [
            ("dq", dq, q.shape, q.dtype),
            ("dk", dk, k.shape, k.dtype),
            ("dv", dv, v.shape, v.dtype),
        ]
        if dbias is not None:
            if bias is None:
                raise invalid("dbias", "a tensor", "None, unless the descriptor has a bias_type")
            results.append(("dbias", dbias, bias.shape, bias.dtype))
        tensors |= checked
        self._run(True, tensors, results)
        return tensors["dq"], tensors["dk"], tensors["dv"]

    def _inputs(
        self, q: object, k: object, v: object, seqs: object, bias: object, rng: object
    ) -> Tensors:
        tensors = checks.operands(self._desc, self._device, q, k, v)
        checks.inputs(self._desc, self._device, tensors, seqs, bias, rng)
        return tensors

    def _result_shapes(self, q: Tensor) -> tuple[Shape, Shape]:
        shape = q.shape
        return (*shape[:-1], self._desc.d_v), layouts.lse_shape(self._desc.order, shape)

    def _run(self, backward: bool, tensors: Tensors, results: "list[_Result]") -> None:
        """Runs a pass, and leaves its results in `tensors`."""
        buffers: dict[str, Tensor] = {}
        for name, buffer, shape, dtype in results:
            if buffer is not None:
                checks.tensor(name, buffer, shape, dtype, self._device)
                checks.writable(name, buffer, buffers.items())
                buffers[name] = buffer
        if backward:
            for name in tensors.keys() & ("dout", "out", "lse", "dlse"):
                if not _is_plain(tensors[name]):
                    tensors[name] = tensors[name].clone(memory_format=torch.contiguous_format)
        # An engine writes only to plain memory that none of its inputs shares.
        read = [x for x in tensors.values() if isinstance(x, Tensor)] if buffers else ()
        for name, buffer, shape, dtype in results:
            if buffer is not None and _is_plain(buffer) and not any(_meet(buffer, x) for x in read):
                tensors[name] = buffer.detach()
            else:
                tensors[name] = torch.empty(shape, dtype=dtype, device=self._device)

        q, k, sides = tensors["q"], tensors["k"], tensors.get("sides")
        same = self._can_be_same and sides is not None and sides.shared
        same = same and (not self._desc.packed or len(q) == len(k))
        variant = Variant(backward, "lse" in tensors, "dbias" in tensors, "dlse" in tensors, same)
        ready = self._pass(variant)
        no_sequence = self._desc.packed and len(tensors["sides"].q.starts) == 1
        if no_sequence or not q.numel() or not k.numel():
            write_empty(tensors, backward)
        else:
            ready.run(tensors)

        for name, buffer in buffers.items():
            if tensors[name].data_ptr() != buffer.data_ptr():
                buffer.detach().copy_(tensors[name])
            torch.autograd.graph.increment_version(buffer)
            tensors[name] = buffer

    def _pass(self, variant: Variant) -> Pass:
        built = self._passes.get(variant)
        if built is not None:
            built.reuses += 1
            return built.ready
        began = time.perf_counter()
        ready = selection.build(self._desc, variant, self._device)
        built = BuiltPass(ready, time.perf_counter() - began)
        with self._lock:  # another thread may have built it meanwhile
            if self._passes.setdefault(variant, built) is built:
                self._counts["builds"] += 1
        return ready


_Result = tuple[str, Tensor | None, Shape, torch.dtype]


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def _meet(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
