"""Checks a call's tensors against one another, before anything is launched."""

from collections.abc import Iterable

import torch
from torch import Tensor

from cudnn_attn.checks.tensors import E4M3, floats, on_device, tensor
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.errors import invalid
from cudnn_attn.masks import TopKMask, TreeMask, indices, trees
from cudnn_attn.masks.forms import Form
from cudnn_attn.sequences import Paged, Seqs, columns, query_bounds
from cudnn_attn.sequences.seqlen_info import SeqlenInfo


def agree(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqs: Seqs | None,
    order: str,
    names: tuple[str, str, str] = ("q", "k", "v"),
    rope: int = 0,
    is_pool: bool = False,
) -> None:
    """Checks that q, k, v and the sequences belong together.

    `rope` is the head size of a `q_rope`. `is_pool` says that k is one, though there is no `Paged`.
    """
    device, heads, paged = q.device, layouts.head_axis(order), is_pool or isinstance(seqs, Paged)
    of_q, of_k, of_v = names
    keys_in = layouts.key_order(order, paged)
    shapes = q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    for name, x, shape, axes in zip(
        names, (q, k, v), shapes, (order, keys_in, keys_in), strict=True
    ):
        if len(shape) != len(axes):
            named = "(tokens, h, d), as it is packed" if axes == "thd" else f"({', '.join(axes)})"
            hint = " (packed tokens need seqs=Packed(...))" if len(shape) == 3 and not paged else ""
            raise invalid(name, f"shape {tuple(shape)}{hint}", f"{len(axes)} axes {named}")
        on_device(name, x, device)
        if shape[-1] == 0 or shape[heads] == 0:
            raise invalid(name, f"shape {tuple(shape)}", "at least one head, of size 1 or more")
    if k.dtype not in (q.dtype, E4M3):
        raise invalid(of_k, k.dtype, f"dtype {q.dtype}, like {of_q}, or {E4M3} for an FP8 cache")
    if v.dtype != k.dtype:
        raise invalid(of_v, v.dtype, f"dtype {k.dtype}, like {of_k}")
    if q_shape[heads] % k_shape[heads] != 0:
        expected = f"a number of heads that divides {of_q}'s {q_shape[heads]}, in {order}"
        raise invalid(of_k, f"{k_shape[heads]} heads", expected)
    if k_shape[-1] != q_shape[-1] + rope:
        expected = f"head size {q_shape[-1] + rope}, like {of_q}" + " with q_rope" * bool(rope)
        raise invalid(of_k, f"head size {k_shape[-1]}", expected)
    if v_shape[:-1] != k_shape[:-1]:
        expected = f"{of_k}'s shape {tuple(k_shape)} in all but the last axis"
        raise invalid(of_v, f"shape {tuple(v_shape)}", expected)
    given = {} if seqs is None else columns(seqs)
    for name, column in given.items():
        on_device(f"seqs.{name}", column, device)
    if paged:
        pages, size = (k_shape[keys_in.index(axis)] for axis in "bs")
        if pages == 0 or size == 0:
            expected = f"one or more pages of one or more tokens, in {keys_in}"
            raise invalid(of_k, f"{pages} pages of {size}", expected)
    if order == "thd":
        return
    b, b_kv = q_shape[order.index("b")], k_shape[order.index("b")]
    for name, column in given.items():
        if column.shape[0] != b:
            raise invalid(f"seqs.{name}", column.shape[0], f"{b} entries, like {of_q}'s batch")
    if "kv_batch_index" not in given and not paged and b != b_kv:
        raise invalid(of_k, f"a batch of {b_kv}", f"a batch of {b}, like {of_q}, in {order}")
    if "kv_batch_index" in given and b_kv == 0:
        raise invalid(of_k, "a batch of 0", "some batch entry for kv_batch_index to pick")


def rope_of(q_rope: object, q: Tensor) -> Tensor:
    checked = tensor("q_rope", q_rope, None, q.dtype, q.device)
    if not checked.dim() or checked.shape[:-1] != q.shape[:-1] or not checked.shape[-1]:
        expected = f"q's shape {tuple(q.shape)}, but for a head size of 1 or more"
        raise invalid("q_rope", f"shape {tuple(checked.shape)}", expected)
    return checked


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
    info, heads = SeqlenInfo.of(q, k, seqs, order), layouts.head_axis(order)
    b, h, s_q, s_kv = info.b, q.shape[heads], info.rows, info.keys
    # On a packed side it sets the longest length, and may exceed the maximum.
    if info.packed_q:
        s_q = 0 if info.max_len_q is None else info.longest_q
        s_q = max(s_q, shape[2]) if len(shape) == 4 else s_q
    if info.packed_kv:
        s_kv = 0 if info.max_len_kv is None else info.longest_kv
        s_kv = max(s_kv, shape[3]) if len(shape) == 4 else s_kv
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
    mask: Tensor | Form, bias: Tensor | None, q: Tensor, k: Tensor, seqs: Seqs | None, order: str
) -> None:
    shape, dense = mask.shape, isinstance(mask, Tensor)
    if mask.device != q.device:
        raise invalid("mask", f"one on {mask.device}", f"a mask on {q.device}")
    table_agrees("mask", shape, q, k, seqs, order, one_row=dense)
    if bias is not None:
        rows_agree = bias.shape[2] == shape[2] or bias.shape[2] == 1 or shape[2] == 1
        if bias.shape[3] != shape[3] or not rows_agree:
            raise invalid(
                "mask", f"shape {tuple(shape)}", f"the lengths of the bias, {tuple(bias.shape[2:])}"
            )


def tree_of(mask: TreeMask, q: Tensor, seqs: Seqs | None, order: str) -> Tensor:
    visible, b = trees.checked(mask.visible), batch_of(q, seqs, order)
    on_device("mask", visible, q.device)
    if visible.shape[0] != b and visible.shape[0] != 1:
        raise invalid("mask", f"trees for {visible.shape[0]} sequences", f"1, or b = {b}")
    return visible


def indices_of(mask: TopKMask, q: Tensor, k: Tensor, order: str) -> Tensor:
    given, hg = indices.checked(mask.indices), k.shape[layouts.head_axis(order)]
    on_device("indices", given, q.device)
    axes = "t" if order == "thd" else "bs"
    sizes = [q.shape[order.index(axis)] for axis in axes]
    fits = given.dim() == q.dim() and (given.shape[1] == 1 or given.shape[1] == hg)
    for axis, size in zip((0, 2), sizes, strict=False):
        fits = fits and given.shape[axis] == size
    if not fits:
        heads = f"1 or hg = {hg}"
        shape = (
            f"tokens = {sizes[0]}, {heads}"
            if order == "thd"
            else f"b = {sizes[0]}, {heads}, s_q = {sizes[1]}"
        )
        raise invalid("indices", f"shape {tuple(given.shape)}", f"shape ({shape}, k)")
    return given


def per_head(name: str, value: object, q: Tensor, order: str, b: int | None = None) -> Tensor:
    """Checks a tensor with a number for each head, and with `b` also one for each sequence."""
    value, h = floats(name, value), q.shape[order.index("h")]
    on_device(name, value, q.device)
    batched = b is not None and value.dim() == 2 and (value.shape[0] == b or value.shape[0] == 1)
    if not (value.dim() == 1 or batched) or value.shape[-1] != h:
        expected = f"shape (h = {h},)" + ("" if b is None else f" or (b = {b}, h = {h})")
        raise invalid(name, f"shape {tuple(value.shape)}", expected)
    return value


def max_scores(buffer: object, q: Tensor, order: str) -> None:
    buffer = tensor(
        "max_scores", buffer, layouts.lse_shape(order, q.shape), torch.float32, q.device
    )
    if buffer.requires_grad:
        raise invalid("max_scores", "one that requires a gradient", "a buffer that does not")
    writable("max_scores", buffer, ())


def batch_of(q: Tensor, seqs: Seqs | None, order: str) -> int:
    bounds = query_bounds(seqs)
    return q.shape[order.index("b")] if bounds is None else bounds.shape[0] - 1


def writable(name: str, buffer: Tensor, others: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses a result buffer that cannot hold its result."""
    if not buffer.numel():
        return
    if any(n > 1 and step == 0 for n, step in zip(buffer.shape, buffer.stride(), strict=True)):
        raise invalid(name, f"strides {buffer.stride()}", "a buffer whose elements do not overlap")
    for other, held in others:
        if held.data_ptr() == buffer.data_ptr():
            raise invalid(name, f"the memory of {other}", "a buffer of its own")
