"""Masks from other libraries' forms: FlashMask's column intervals, and dense bool tensors."""

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.descriptor.resolved import FEW_RANGES, MOST_KEY_EDGES
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.ranges import checked_indices
from cudnn_attn.masks import forms
from cudnn_attn.masks.functions import from_blocks
from cudnn_attn.masks.mask import Mask
from cudnn_attn.masks.toggles import Toggles, concatenated, listed
from cudnn_attn.masks.transpose import transposed

_TILE = 2**24  # elements of a dense mask that are read at a time


def from_flashmask(
    startend_row_indices: Tensor, causal: bool = False, s_q: int | None = None
) -> Mask:
    """A mask from FlashMask's ranges of hidden query rows. docs/masks.md lists the four forms.

    Args:
        startend_row_indices: int32 `(b, 1|hg, s_kv, n)`, with `n` 1 or 2 when causal, else 2 or 4.
        causal: Also hides the keys right of the bottom-right diagonal.
        s_q: The number of queries; `s_kv` by default.
    """
    name, causal = "startend_row_indices", values.flag("causal", causal)
    given = tensor_checks.plain_tensor(name, startend_row_indices)
    if given.dtype not in (torch.int32, torch.int64):
        raise invalid(name, given.dtype, "torch.int32 or torch.int64")
    widths = (1, 2) if causal else (2, 4)
    if given.dim() != 4 or given.shape[3] not in widths or not given.numel():
        expected = f"shape (b, heads, s_kv, {widths[0]} or {widths[1]}), as causal is {causal}"
        raise invalid(name, f"shape {tuple(given.shape)}", expected)
    s_kv, n = given.shape[2:]
    s_q = s_kv if s_q is None else values.integer("s_q", s_q, 1)
    if not (checks := forms.may_read_back(given.device)):
        given = checked_indices(given, s_q + 1, Fault.ROW_INDICES)
    for extreme in torch.stack(given.aminmax()).tolist() if checks else ():
        if not 0 <= extreme <= s_q:
            where = (given == extreme).nonzero()[0].tolist()
            raise invalid(f"{name}{where}", extreme, f"a row from 0 to s_q = {s_q}")
    a, *rest = given.int().unbind(-1)
    if n == 4:
        (b, c, d), swap = rest, rest[1] < a
        (a, c), (b, d) = ((y.where(swap, x), x.where(swap, y)) for x, y in ((a, c), (b, d)))
        b = torch.maximum(a, b)
        c = torch.maximum(b, c)
        at = [a, b, c, torch.maximum(c, d)]
    elif causal:
        at = [a, *(torch.maximum(a, b) for b in rest)]
    else:
        at = [torch.zeros_like(a), rest[0], torch.maximum(a, rest[0])]
    toggles = Toggles(torch.stack(at, -1), s_q, by_row=False, causal=causal and s_q == s_kv)
    if causal and s_q != s_kv:
        diagonal = (toggles.lines() + s_q - s_kv).clamp(min=0)
        toggles = Toggles.of_bounds(toggles.bounds().clamp(min=diagonal), s_q, by_row=False)
    return Mask(toggles)


def from_dense(visible: Tensor) -> Mask:
    """Finds the ranges in a bool `(s_q, s_kv)` or `(b, h, s_q, s_kv)`, True where visible."""
    if tensor_checks.plain_tensor("visible", visible).dtype is not torch.bool:
        raise invalid("visible", visible.dtype, "dtype torch.bool")
    if visible.dim() not in (2, 4) or not visible.numel():
        expected = "shape (s_q, s_kv) or (b, h, s_q, s_kv), with no size of 0"
        raise invalid("visible", f"shape {tuple(visible.shape)}", expected)
    visible = visible if visible.dim() == 4 else visible[None, None]
    for axis in (0, 1):
        if visible.stride(axis) == 0:
            visible = visible.narrow(axis, 0, 1)
    if not forms.may_read_back(visible.device):
        return from_blocks(visible, 1)
    size = visible.shape[3]
    keys = torch.arange(size, dtype=torch.int32, device=visible.device)
    tiles = visible.split(max(_TILE * visible.shape[2] // visible.numel(), 1), 2)
    rows = concatenated([Toggles(listed(keys, tile, size), size, True) for tile in tiles], 2)
    causal = rows._replace(at=rows.at.where(rows.at <= rows.lines(), size), causal=True)
    starts, ends = rows.bounds().unflatten(-1, (-1, 2)).unbind(-1)
    if ((ends <= rows.lines() + 1) | (starts == ends)).all():
        rows = causal.narrowed()
    many = rows.at.shape[3] >= 2 * FEW_RANGES
    return Mask((many and transposed(rows, MOST_KEY_EDGES)) or rows)
