"""Between padded batches, `(b, max_len, ...)`, and packed tokens, `(tokens, ...)`."""

from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.errors import invalid
from cudnn_attn.kernels import padding as kernels
from cudnn_attn.runtime import settings
from cudnn_attn.runtime.torch_private import is_transformed
from cudnn_attn.sequences import lengths
from cudnn_attn.sequences.lengths import INT32_MAX, Lengths

__all__ = ["offsets", "rebuild", "remove"]


def offsets(lens: Lengths, max_len: int, *, total: int | None = None) -> tuple[Tensor, Tensor]:
    """Where the tokens of a right-padded batch are: `(padding_offset, cu_seqlens)`, both int32.

    Packed token `t` is row `t + padding_offset[t]` of the padded batch, counted across sequences.

    Args:
        lens: Each sequence's length.
        max_len: The padded length.
        total: How many packed tokens there are. When it is given, `lens` is not read back from a
            GPU. Tokens beyond the sum of the lengths belong to no sequence.
    """
    max_len = values.size("max_len", max_len)
    total = None if total is None else values.size("total", total)
    column = lengths.as_column("lens", lens, None)
    if column.shape[0] * max_len > INT32_MAX:
        raise invalid("max_len", max_len, f"at most {INT32_MAX} rows in the whole batch")
    if total is None or settings.reads_back(lens):
        needed = sum(lengths.on_host("lens", lens, max_len))
        total = needed if total is None else total
        if total < needed:
            raise invalid("total", total, f"at least the sum of lens, {needed}")
    return _offsets(column, max_len, total)  # type: ignore[no-any-return]


def remove(padded: Tensor, padding_offset: Tensor) -> Tensor:
    """The real tokens of `(b, max_len, ...)`, as `(tokens, ...)`. Differentiable, in any dtype."""
    _check("padded", padded, "(b, max_len, ...)", 2, padding_offset)
    if is_transformed():
        rows = padded.flatten(0, 1)
        rows = torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))])
        return rows[_rows_of(padding_offset, len(rows) - 1)]
    return _remove(padded.flatten(0, 1), padding_offset)  # type: ignore[no-any-return]


def rebuild(packed: Tensor, padding_offset: Tensor, batch: int, max_len: int) -> Tensor:
    """The inverse of `remove`: `(batch, max_len, ...)`, with zeros in the padding."""
    _check("packed", packed, "(tokens, ...)", 1, padding_offset)
    batch, max_len = values.size("batch", batch), values.size("max_len", max_len)
    if packed.shape[0] != padding_offset.shape[0]:
        expected = f"{padding_offset.shape[0]} tokens, like padding_offset"
        raise invalid("packed", f"shape {tuple(packed.shape)}", expected)
    if is_transformed():
        rows = packed.new_zeros((batch * max_len + 1, *packed.shape[1:]))
        rows = rows.index_put((_rows_of(padding_offset, batch * max_len),), packed)[:-1]
    else:
        rows = _rebuild(packed, padding_offset, batch * max_len)
    return rows.view(batch, max_len, *packed.shape[1:])


def _rows_of(padding_offset: Tensor, rows: int) -> Tensor:
    """Each token's padded row, or `rows` if it has none. Transforms can see through indexing."""
    row = torch.arange(len(padding_offset), device=padding_offset.device) + padding_offset
    return row.where((row >= 0) & (row < rows), rows)


def _check(name: str, tokens: Tensor, axes: str, least: int, padding_offset: Tensor) -> None:
    if tensor_checks.plain_tensor(name, tokens).dim() < least:
        raise invalid(name, f"shape {tuple(tokens.shape)}", f"the axes {axes}")
    tensor_checks.column("padding_offset", padding_offset)
    tensor_checks.on_device("padding_offset", padding_offset, tokens.device)


@torch.library.custom_op("cudnn_attn::padding_offsets", mutates_args=())
def _offsets(lens: Tensor, max_len: int, total: int) -> tuple[Tensor, Tensor]:
    sums = kernels.running_sums(lens, max_len, 1, total, Fault.LENS, Fault.TOTAL)
    return kernels.padding_offsets(sums, max_len, total), sums


@torch.library.custom_op("cudnn_attn::remove_padding", mutates_args=())
def _remove(rows: Tensor, padding_offset: Tensor) -> Tensor:
    return kernels.gather_rows(rows, padding_offset)


@torch.library.custom_op("cudnn_attn::rebuild_padding", mutates_args=())
def _rebuild(tokens: Tensor, padding_offset: Tensor, rows: int) -> Tensor:
    return kernels.gather_rows(tokens, kernels.invert_offsets(padding_offset, rows))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rows = inputs[0].shape[0]


_offsets.register_fake(
    lambda lens, max_len, total: tuple(
        lens.new_empty(size, dtype=torch.int32) for size in (total, lens.shape[0] + 1)
    )
)
_remove.register_fake(lambda rows, offset: rows.new_empty((offset.shape[0], *rows.shape[1:])))
_rebuild.register_fake(lambda tokens, offset, rows: tokens.new_empty((rows, *tokens.shape[1:])))
_remove.register_autograd(
    lambda ctx, grad: (_rebuild(grad, *ctx.saved_tensors, ctx.rows), None), setup_context=_save
)
_rebuild.register_autograd(
    lambda ctx, grad: (_remove(grad, *ctx.saved_tensors), None, None), setup_context=_save
)
