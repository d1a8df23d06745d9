"""Checks a call's tensors against the descriptor of its plan, before anything is launched."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import layouts, settings
from ..descriptor import Resolved
from ..engines.base import Tensors
from ..errors import invalid
from ..layouts import Shape
from ..sequences import Packed, Padded, Seqs, Sides, columns, sequence_count
from ..spans import check_values


def tensor(
    name: str, value: object, shape: Shape | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The value, detached, once it is known to be such a tensor."""
    value = plain_tensor(name, value)
    if value.dtype is not dtype:
        raise invalid(name, value.dtype, f"dtype {dtype}")
    if value.device != device:
        raise invalid(name, f"one on {value.device}", f"a tensor on {device}")
    if shape is not None and value.shape != shape:
        raise invalid(name, tuple(value.shape), f"shape {tuple(shape)}")
    return value.detach() if value.requires_grad else value


def plain_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise invalid(name, type(value).__name__, "a tensor")
    if value.layout is not torch.strided or value.is_nested:
        raise invalid(name, "a sparse or nested tensor", "an ordinary strided tensor")
    return value


def operands(desc: Resolved, device: torch.device, q: object, k: object, v: object) -> Tensors:
    tensors: Tensors = {}
    for name, value, shape, strides in (
        ("q", q, desc.q_shape, desc.q_strides),
        ("k", k, desc.k_shape, desc.k_strides),
        ("v", v, desc.v_shape, desc.v_strides),
    ):
        tensors[name] = checked = tensor(name, value, None, desc.dtype, device)
        if checked.shape != shape:
            _check_fewer_tokens(desc, name, tuple(checked.shape), shape)
        if not layouts.same_strides(checked.shape, checked.stride(), strides):
            expected = f"strides {strides}, as in the descriptor (layout {desc.layout})"
            raise invalid(name, checked.stride(), expected)
    if desc.packed and len(tensors["v"]) != len(tensors["k"]):
        raise invalid("v", f"{len(tensors['v'])} tokens", f"{len(tensors['k'])} tokens, like k")
    return tensors


def _check_fewer_tokens(desc: Resolved, name: str, got: Shape, shape: Shape) -> None:
    if not desc.packed:
        raise invalid(name, got, f"shape {shape}, as in the descriptor ({desc.order})")
    if got[1:] != shape[1:] or got[0] > shape[0]:
        expected = f"shape (at most {shape[0]}, {shape[1]}, {shape[2]}), as in the descriptor"
        raise invalid(name, got, expected)


def inputs(
    desc: Resolved, device: torch.device, tensors: Tensors, seqs: object, bias: object, rng: object
) -> None:
    """Adds the optional inputs to `tensors`. Each must be there just when the plan takes it."""
    if _wanted("seqs", seqs, desc.has_lengths, "a padding mask type"):
        tensors["sides"] = _sides(desc, device, tensors, seqs)
    if _wanted("bias", bias, desc.has_bias, "a bias_type"):
        shape = (desc.bias_b, desc.bias_h, desc.bias_s_q, desc.s_kv)
        tensors["bias"] = tensor("bias", bias, shape, desc.bias_tensor_type.dtype, device)
    if _wanted("rng", rng, desc.dropout_probability > 0, "dropout"):
        tensors["rng"] = tensor("rng", rng, (2,), torch.int64, device)


def _wanted(name: str, value: object, needed: bool, feature: str) -> bool:
    if needed and value is None:
        raise invalid(name, None, f"a value, since the descriptor has {feature}")
    if not needed and value is not None:
        raise invalid(name, type(value).__name__, f"None, unless the descriptor has {feature}")
    return needed


def _sides(desc: Resolved, device: torch.device, tensors: Tensors, seqs: object) -> Sides:
    kind = Packed if desc.packed else Padded
    if not isinstance(seqs, kind):
        raise invalid("seqs", type(seqs).__name__, f"a {kind.__name__} for layout {desc.layout}")
    assert isinstance(seqs, Seqs)
    spare_allowed = desc.packed and not desc.has_bias
    for name, column in columns(seqs).items():
        if column.device != device:
            raise invalid(f"seqs.{name}", f"one on {column.device}", f"a tensor on {device}")
        count = sequence_count(name, column)
        if count > desc.b or (count < desc.b and not spare_allowed):
            expected = f"entries for {'at most ' * spare_allowed}{desc.b} sequences"
            raise invalid(f"seqs.{name}", f"entries for {count}", expected)
    sides = seqs._sides()
    _wanted("seqs.kv_batch_index", sides.kv_batch_index, desc.b_kv > 0, "b_kv")
    axis = layouts.token_axis(desc.order)
    rows, limits = (tensors["q"].shape[axis], tensors["k"].shape[axis]), (desc.s_q, desc.s_kv)
    for which, side, size, limit in zip(("q", "kv"), sides[:2], rows, limits, strict=True):
        if side.max_len is not None and min(side.max_len, size) > limit:
            expected = f"at most the descriptor's s_{which} = {limit}"
            raise invalid(f"seqs.max_len_{which}", side.max_len, expected)
    if settings.checking():
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise invalid("CUDNN_ATTN_CHECK", 1, "0 while a CUDA graph is captured")
        check_values(seqs, rows=rows, limits=limits, batch_kv=desc.b_kv)
    return sides


def writable(name: str, buffer: Tensor, others: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses a result buffer that cannot hold its result."""
    if not buffer.numel():
        return
    if any(n > 1 and step == 0 for n, step in zip(buffer.shape, buffer.stride(), strict=True)):
        raise invalid(name, f"strides {buffer.stride()}", "a buffer whose elements do not overlap")
    for other, held in others:
        if held.data_ptr() == buffer.data_ptr():
            raise invalid(name, f"the memory of {other}", "a buffer of its own")
