"""Sequences that start inside a page, as a table over smaller pages."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def from_key(
    k: Tensor, v: Tensor, table: Tensor, sequence: Tensor, first: Tensor, multiple: int, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The pools, and a table whose row `i` has `count` keys of `sequence[i]` from `first[i]` on.

    Each `first` of a row that is used must be a multiple of `multiple`.
    """
    blocks, size = k.shape[:2]
    page = min(size & -size, multiple & -multiple)
    k, v, pitch = _in_pages(k, v, page)
    parts = torch.arange(size // page, dtype=torch.int32, device=k.device)
    # An entry outside the pool stays outside it.
    pages = (table.clamp(-1, blocks).int()[..., None] * pitch + parts).flatten(1)
    width, entries = -(-count // page), pages.shape[1]
    rows = pad(pages, (0, width), value=-1).unfold(1, width, 1)
    return k, v, rows[sequence, (first // page).clamp(0, entries)]


def _in_pages(k: Tensor, v: Tensor, page: int) -> tuple[Tensor, Tensor, int]:
    """Views if they can be, with the number of pages from one block's start to the next one's."""
    blocks, size = k.shape[:2]
    if page == size:
        return k, v, 1
    pitch = k.stride(0) // max(page * k.stride(1), 1)
    is_regular = all(x.stride(0) == pitch * page * x.stride(1) for x in (k, v))
    if is_regular and pitch > size // page and not torch.compiler.is_compiling():
        count = (blocks - 1) * pitch + size // page
        k, v = (
            x.as_strided((count, page, *x.shape[2:]), (page * x.stride(1), *x.stride()[1:]))
            for x in (k, v)
        )
        return k, v, pitch
    k, v = (x.unflatten(1, (-1, page)).flatten(0, 1) for x in (k, v))
    return k, v, size // page
