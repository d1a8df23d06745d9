"""Checks a call's tensors against one another and against a plan, before anything is launched."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import layouts
from ..descriptor import Resolved
from ..errors import invalid
from ..layouts import Shape
from ..sequences import Packed, Padded, Seqs, columns, sequence_count


def plain_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise invalid(name, type(value).__name__, "a tensor")
    if value.layout is not torch.strided or value.is_nested:
        raise invalid(name, "a sparse or nested tensor", "an ordinary strided tensor")
    return value


def tensor(
    name: str, value: object, shape: Shape | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    value = plain_tensor(name, value)
    if value.dtype != dtype:
        raise invalid(name, value.dtype, f"dtype {dtype}")
    _on(name, value, device)
    if shape is not None and value.shape != shape:
        raise invalid(name, tuple(value.shape), f"shape {tuple(shape)}")
    return value


def _on(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise invalid(name, f"one on {value.device}", f"a tensor on {device}")


def agree(q: Tensor, k: Tensor, v: Tensor, seqs: Seqs | None, order: str) -> None:
    """Checks that q, k, v and the sequences belong together."""
    device, heads = q.device, order.index("h")
    shapes = q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    for name, x, shape in zip("qkv", (q, k, v), shapes, strict=True):
        if len(shape) != len(order):
            axes = "(tokens, h, d), as it is packed" if order == "thd" else f"({', '.join(order)})"
            hint = " (packed tokens need seqs=Packed(...))" if len(shape) == 3 else ""
            raise invalid(name, f"shape {tuple(shape)}{hint}", f"{len(order)} axes {axes}")
        if x.dtype != q.dtype:
            raise invalid(name, x.dtype, f"dtype {q.dtype}, like q")
        _on(name, x, device)
        if shape[-1] == 0 or shape[heads] == 0:
            raise invalid(name, f"shape {tuple(shape)}", "at least one head, of size 1 or more")
    if q_shape[heads] % k_shape[heads] != 0:
        expected = f"a number of heads that divides q's {q_shape[heads]}, in {order}"
        raise invalid("k", f"{k_shape[heads]} heads", expected)
    if k_shape[-1] != q_shape[-1]:
        raise invalid("k", f"head size {k_shape[-1]}", f"head size {q_shape[-1]}, like q")
    if v_shape[:-1] != k_shape[:-1]:
        expected = f"k's shape {tuple(k_shape)} in all but the last axis"
        raise invalid("v", f"shape {tuple(v_shape)}", expected)
    given = {} if seqs is None else columns(seqs)
    for name, column in given.items():
        _on(f"seqs.{name}", column, device)
    if order == "thd":
        return
    b, b_kv = q_shape[order.index("b")], k_shape[order.index("b")]
    for name, column in given.items():
        if column.shape[0] != b:
            raise invalid(f"seqs.{name}", column.shape[0], f"{b} entries, like q's batch")
    if "kv_batch_index" not in given and b != b_kv:
        raise invalid("k", f"a batch of {b_kv}", f"a batch of {b}, like q, in {order}")
    if "kv_batch_index" in given and b_kv == 0:
        raise invalid("k", "a batch of 0", "some batch entry for kv_batch_index to pick")


def bias_agrees(bias: Tensor, q: Tensor, k: Tensor, seqs: Seqs | None, order: str) -> None:
    _on("bias", bias, q.device)
    axis, h = layouts.token_axis(order), q.shape[order.index("h")]
    s_q, s_kv = q.shape[axis], k.shape[axis]
    if isinstance(seqs, Packed):  # the bias sets the longest lengths, and may exceed the maxima
        b, sides = seqs.cu_seqlens_q.shape[0] - 1, seqs._sides()
        s_q = 0 if sides.q.max_len is None else min(s_q, sides.q.max_len)
        s_kv = 0 if sides.kv.max_len is None else min(s_kv, sides.kv.max_len)
        if bias.dim() == 4:
            s_q, s_kv = max(s_q, bias.shape[2]), max(s_kv, bias.shape[3])
    else:
        b = q.shape[order.index("b")]
    fits = bias.dim() == 4 and bias.shape[3] == s_kv
    for size, whole in zip(bias.shape, (b, h, s_q), strict=False):
        fits = fits and (size == whole or size == 1)
    if not fits:
        expected = f"shape (1 or b = {b}, 1 or h = {h}, 1 or s_q = {s_q}, s_kv = {s_kv})"
        raise invalid("bias", f"shape {tuple(bias.shape)}", expected)


def fit_plan(
    desc: Resolved,
    device: torch.device,
    operands: tuple[object, object, object],
    seqs: object,
    bias: object,
    rng: object,
) -> None:
    """Checks a plan's inputs. The optional ones must be there just when it takes them."""
    shapes = desc.q_shape, desc.k_shape, desc.v_shape
    strides = desc.q_strides, desc.k_strides, desc.v_strides
    q, k, v = (
        _operand(desc, name, tensor(name, value, None, desc.dtype, device), shape, stride)
        for name, value, shape, stride in zip("qkv", operands, shapes, strides, strict=True)
    )
    batch = _seqs(desc, seqs) if _wanted("seqs", seqs, desc.has_lengths, "padding") else None
    agree(q, k, v, batch, desc.order)
    if isinstance(batch, Packed):
        _packing_fits(desc, batch, q, k)
    elif desc.flexible:
        b, axis = q.shape[desc.order.index("b")], layouts.token_axis(desc.order)
        for name, x, room in (("q", q, desc.tokens_q), ("k", k, desc.tokens_kv)):
            if b * x.shape[axis] > room:
                expected = f"at most {room} tokens in the batch, as in the descriptor"
                raise invalid(name, b * x.shape[axis], expected)
    if _wanted("bias", bias, desc.has_bias, "a bias_type"):
        shape = (desc.bias_b, desc.bias_h, desc.bias_s_q, desc.s_kv)
        exact = None if desc.flexible else shape
        bias = tensor("bias", bias, exact, desc.bias_tensor_type.dtype, device)
        if desc.flexible:
            bias_agrees(bias, q, k, batch, desc.order)
            rows, keys = bias.shape[2:]
            one_row = rows == 1 < q.shape[layouts.token_axis(desc.order)] and not desc.packed
            too_large = rows > shape[2] or keys > shape[3]
            if bias.shape[:2] != shape[:2] or too_large or (one_row and shape[2] > 1):
                expected = f"shape {shape}, or one with the call's own lengths"
                raise invalid("bias", tuple(bias.shape), expected)
    if _wanted("rng", rng, desc.dropout_probability > 0, "dropout"):
        tensor("rng", rng, (2,), torch.int64, device)


def _operand(desc: Resolved, name: str, value: Tensor, shape: Shape, strides: Shape) -> Tensor:
    # The axes along which a tensor may be smaller than the descriptor says.
    loose = "t" + ("s" if desc.has_bias else "bs") * desc.flexible
    axes = list(zip(desc.order, shape, strict=True))
    if value.dim() != len(shape) or not all(
        got <= size if axis in loose else got == size
        for got, (axis, size) in zip(value.shape, axes, strict=True)
    ):
        sizes = ", ".join(f"{axis} {'<=' if axis in loose else '='} {size}" for axis, size in axes)
        raise invalid(name, tuple(value.shape), f"shape ({sizes}), as in the descriptor")
    if not desc.flexible and not layouts.same_strides(value.shape, value.stride(), strides):
        expected = f"strides {strides}, as in the descriptor (layout {desc.layout})"
        raise invalid(name, value.stride(), expected)
    return value


def _wanted(name: str, value: object, needed: bool, feature: str) -> bool:
    if needed and value is None:
        raise invalid(name, None, f"a value, since the descriptor has {feature}")
    if not needed and value is not None:
        raise invalid(name, type(value).__name__, f"None, unless the descriptor has {feature}")
    return needed


def _seqs(desc: Resolved, seqs: object) -> Seqs:
    kind = Packed if desc.packed else Padded
    if not isinstance(seqs, Seqs) or not isinstance(seqs, kind):
        raise invalid("seqs", type(seqs).__name__, f"a {kind.__name__} for layout {desc.layout}")
    _wanted("seqs.kv_batch_index", seqs._sides().kv_batch_index, desc.b_kv > 0, "b_kv")
    return seqs


def _packing_fits(desc: Resolved, seqs: Packed, q: Tensor, k: Tensor) -> None:
    count, spare_allowed = sequence_count("cu_seqlens_q", seqs.cu_seqlens_q), not desc.has_bias
    if count > desc.b or (count < desc.b and not spare_allowed):
        expected = f"{'at most ' * spare_allowed}{desc.b} sequences, as in the descriptor"
        raise invalid("seqs.cu_seqlens_q", count, expected)
    sides = seqs._sides()
    for which, side, x, limit in (("q", sides.q, q, desc.s_q), ("kv", sides.kv, k, desc.s_kv)):
        if side.max_len is not None and min(side.max_len, len(x)) > limit:
            expected = f"at most the descriptor's s_{which} = {limit}"
            raise invalid(f"seqs.max_len_{which}", side.max_len, expected)


def writable(name: str, buffer: Tensor, others: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses a result buffer that cannot hold its result."""
    if not buffer.numel():
        return
    if any(n > 1 and step == 0 for n, step in zip(buffer.shape, buffer.stride(), strict=True)):
        raise invalid(name, f"strides {buffer.stride()}", "a buffer whose elements do not overlap")
    for other, held in others:
        if held.data_ptr() == buffer.data_ptr():
            raise invalid(name, f"the memory of {other}", "a buffer of its own")


def fingerprint(q: Tensor, k: Tensor, v: Tensor) -> tuple[object, ...] | None:
    """All that the checks of q, k and v look at, so that an equal call can skip them."""
    try:
        return (
            (q.shape, q.stride(), q.dtype, q.device),
            (k.shape, k.stride(), k.dtype, k.device),
            (v.shape, v.stride(), v.dtype, v.device),
        )
    except (AttributeError, RuntimeError):
        return None
