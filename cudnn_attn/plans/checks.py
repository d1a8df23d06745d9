"""Checks a call's tensors against one another, before anything is launched."""

from collections.abc import Iterable

from torch import Tensor

from .. import layouts
from ..errors import invalid
from ..layouts import Shape
from ..masks.toggles import Toggles
from ..sequences import Packed, Seqs, columns
from ..tensor_checks import floats, on_device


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
        on_device(name, x, device)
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
        on_device(f"seqs.{name}", column, device)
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


def table_agrees(
    name: str,
    shape: Shape,
    q: Tensor,
    k: Tensor,
    seqs: Seqs | None,
    order: str,
    *,
    one_row: bool = True,
) -> None:
    """Checks the shape of a bias or a mask. Only a mask may have a head for each key head."""
    axis, heads = layouts.token_axis(order), order.index("h")
    b, h, s_q, s_kv = batch_of(q, seqs, order), q.shape[heads], q.shape[axis], k.shape[axis]
    if isinstance(seqs, Packed):  # it sets the longest lengths, and may exceed the maxima
        sides = seqs._sides()
        s_q = 0 if sides.q.max_len is None else min(s_q, sides.q.max_len)
        s_kv = 0 if sides.kv.max_len is None else min(s_kv, sides.kv.max_len)
        if len(shape) == 4:
            s_q, s_kv = max(s_q, shape[2]), max(s_kv, shape[3])
    hg = k.shape[heads] if name == "mask" else h
    allowed = ((b, 1), (h, 1, hg), (s_q, 1 if one_row else s_q), (s_kv,))
    fits = len(shape) == 4
    for size, sizes in zip(shape, allowed, strict=False):
        fits = fits and any(size == each for each in sizes)
    if not fits:
        per_head = f"1, hg = {hg} or h = {h}" if name == "mask" else f"1 or h = {h}"
        expected = (
            f"shape (1 or b = {b}, {per_head}, {'1 or ' * one_row}s_q = {s_q}, s_kv = {s_kv})"
        )
        raise invalid(name, f"shape {tuple(shape)}", expected)


def mask_agrees(
    mask: Tensor | Toggles, bias: Tensor | None, q: Tensor, k: Tensor, seqs: Seqs | None, order: str
) -> None:
    shape, dense = mask.shape, isinstance(mask, Tensor)
    device = mask.device if isinstance(mask, Tensor) else mask.at.device
    if device != q.device:
        raise invalid("mask", f"one on {device}", f"a mask on {q.device}")
    table_agrees("mask", shape, q, k, seqs, order, one_row=dense)
    if bias is not None:
        rows_agree = bias.shape[2] == shape[2] or bias.shape[2] == 1 or shape[2] == 1
        if bias.shape[3] != shape[3] or not rows_agree:
            raise invalid(
                "mask", f"shape {tuple(shape)}", f"the lengths of the bias, {tuple(bias.shape[2:])}"
            )


def per_head(name: str, value: object, q: Tensor, order: str, b: int | None = None) -> Tensor:
    """Checks a tensor with a number for each head, and with `b` also one for each sequence."""
    value, h = floats(name, value), q.shape[order.index("h")]
    on_device(name, value, q.device)
    batched = b is not None and value.dim() == 2 and (value.shape[0] == b or value.shape[0] == 1)
    if not (value.dim() == 1 or batched) or value.shape[-1] != h:
        expected = f"shape (h = {h},)" + ("" if b is None else f" or (b = {b}, h = {h})")
        raise invalid(name, f"shape {tuple(value.shape)}", expected)
    return value


def batch_of(q: Tensor, seqs: Seqs | None, order: str) -> int:
    return seqs.cu_seqlens_q.shape[0] - 1 if isinstance(seqs, Packed) else q.shape[order.index("b")]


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
