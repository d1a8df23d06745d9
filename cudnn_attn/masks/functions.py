"""Masks that are stored by tiles: from a function, from blocks, and neighbourhoods."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.values import Device
from cudnn_attn.errors import invalid
from cudnn_attn.functions.program import Pending, Traced, reaching
from cudnn_attn.functions.tracing import trace_mask_mod, with_trace
from cudnn_attn.kernels.mask_tiles import TILE, tiles_of
from cudnn_attn.masks import arguments, forms
from cudnn_attn.masks.builders import positions
from cudnn_attn.masks.mask import Mask
from cudnn_attn.masks.tiled import Tiled


def from_function(
    mask_mod: Callable[..., Any],
    b: int | None,
    h: int | None,
    s_q: int,
    s_kv: int,
    *,
    device: Device = None,
) -> Mask:
    """A mask from FlexAttention's `mask_mod(b, h, q_idx, kv_idx)`, which is True where visible.

    The function and the tensors that it captures are read now, and not again. docs/functions.md
    lists what it may use.

    Args:
        b: The batch size, or None for a mask that all entries share.
        h: The number of query heads or key heads, or None likewise.
        device: That of the captured tensors by default, and else PyTorch's default device.
    """
    planes = (1 if n is None else values.integer(name, n, 1) for name, n in (("b", b), ("h", h)))
    shape = (*planes, arguments.length("s_q", s_q), arguments.length("s_kv", s_kv))
    given = None if device is None else arguments.device(device)

    def made(traced: Traced | Pending) -> Mask:
        return evaluated(traced, shape, given or traced.device or arguments.device(None))

    return with_trace(made, mask_mod, "mask_mod", given)


def from_blocks(
    visible: Tensor, block: int | Sequence[int], *, s_q: int | None = None, s_kv: int | None = None
) -> Mask:
    """A mask of whole blocks. Sizes that are multiples of 64 are the fastest.

    Args:
        visible: bool `(b, h, row blocks, key blocks)`, True where a block's scores are visible.
        block: The tokens in a block, or `(queries, keys)`.
        s_q: The number of queries, if the last block is not full.
        s_kv: The same for keys.
    """
    if tensor_checks.plain_tensor("visible", visible).dtype is not torch.bool:
        raise invalid("visible", visible.dtype, "dtype torch.bool")
    if visible.dim() != 4 or not visible.numel():
        expected = "shape (b, h, row blocks, key blocks), with no size of 0"
        raise invalid("visible", f"shape {tuple(visible.shape)}", expected)
    sizes, lengths = arguments.per_axis("block", block, 2), []
    for name, given, size, count in zip(
        ("s_q", "s_kv"), (s_q, s_kv), sizes, visible.shape[2:], strict=True
    ):
        lengths.append(arguments.length(name, size * count if given is None else given))
        if not size * (count - 1) < lengths[-1] <= size * count:
            raise invalid(
                name, given, f"a length that ends in the last of {count} blocks of {size}"
            )
    shape, device = (*visible.shape[:2], *lengths), visible.device
    if sizes[0] % TILE or sizes[1] % TILE:
        rows, keys = (positions(n, device) // size for n, size in zip(lengths, sizes, strict=True))
        return evaluated(Traced(_OF_BLOCKS.text, (), (rows, keys, visible)), shape, device)
    return Mask(Tiled.of_whole_tiles(by_tile(visible, sizes, lengths), *lengths))


def of_scores(visible: Tensor, queries: Tensor | None) -> Tiled:
    """A transient mask from a bool one. Only so many `queries` of each batch entry matter."""
    shape, known = visible.shape, None
    if queries is not None and shape[0] > 1:
        tops = torch.arange(0, shape[2], TILE, device=visible.device)
        is_read = tops[:, None] < queries[:, None, None, None]
        known = (is_read.view(torch.int8) * 2).expand(tiles_of(shape))
    traced = Traced(reaching(_OF_SCORES.text, [visible]), (), (visible,))
    found = forms.of_function(traced, shape, visible.device, known, may_wait=False)
    return Tiled(found.index, found.patterns, found.rows, found.keys, True)


def by_tile(blocks: Tensor, sizes: Sequence[int], lengths: Sequence[int]) -> Tensor:
    """From an entry for each block, of these multiples of a tile, to one for each tile."""
    down, over = (
        positions(-(-n // TILE), blocks.device) // (size // TILE)
        for n, size in zip(lengths, sizes, strict=True)
    )
    return blocks.index_select(2, down).index_select(3, over)


def neighborhood(
    shape: int | Sequence[int], kernel_size: int | Sequence[int], *, device: Device = None
) -> Mask:
    """NATTEN's: each token of a grid sees the box around it, which shifts inward at the borders.

    Args:
        shape: The grid's 1 to 3 sizes. Tokens are in row-major order.
        kernel_size: The box's size along each axis, or one for all. An even one reaches one token
            further back than forward.
    """
    axes = len(shape) if isinstance(shape, Sequence) else 1
    if not 1 <= axes <= 3:
        raise invalid("shape", repr(shape), "1 to 3 sizes")
    sizes, boxes = (
        arguments.per_axis("shape", shape, axes),
        arguments.per_axis("kernel_size", kernel_size, axes),
    )
    if any(box > size for box, size in zip(boxes, sizes, strict=True)):
        raise invalid("kernel_size", repr(kernel_size), f"no more than the shape, {tuple(sizes)}")
    length, where = arguments.length("shape", math.prod(sizes)), arguments.device(device)
    sizes, boxes, table = [1] * (3 - axes) + sizes, [1] * (3 - axes) + boxes, []
    for axis, (size, box) in enumerate(zip(sizes, boxes, strict=True)):
        place = positions(length, where) // math.prod(sizes[axis + 1 :]) % size
        first = (place - box // 2).clamp(0, size - box)
        table += [first, place, first + box]
    traced = Traced(_OF_NEIGHBOURS.text, _OF_NEIGHBOURS.numbers, (torch.stack(table),))
    return evaluated(traced, (1, 1, length, length), where)


def evaluated(
    traced: Traced | Pending,
    shape: Sequence[int],
    device: torch.device,
    known: Tensor | None = None,
) -> Mask:
    if math.prod(tiles_of(shape)) >= 2**31 - 2:
        raise invalid("s_q", f"a mask of shape {tuple(shape)}", "fewer than 2**31 tiles in all")
    return Mask(forms.of_function(traced, shape, device, known))


def _fixed_programs() -> tuple[Traced, ...]:
    """Tables hold all the sizes, so no new size compiles anything."""
    table, rows, keys = (torch.zeros([1] * n, dtype=torch.int32, device="cpu") for n in (2, 1, 1))
    visible = torch.zeros((1, 1, 1, 1), dtype=torch.bool, device="cpu")

    def near(b: Any, h: Any, q: Any, k: Any) -> Any:
        x, y, z = (
            (table[i, q] <= table[i + 1, k]) & (table[i + 1, k] < table[i + 2, q])
            for i in (0, 3, 6)
        )
        return x & y & z

    in_blocks = trace_mask_mod(lambda b, h, q, k: visible[b, h, rows[q], keys[k]], None)
    in_scores = trace_mask_mod(lambda b, h, q, k: visible[b, h, q, k], None)
    return in_blocks, in_scores, trace_mask_mod(near, None)


_OF_BLOCKS, _OF_SCORES, _OF_NEIGHBOURS = _fixed_programs()
