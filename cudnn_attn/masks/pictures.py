"""Small pictures of a mask."""

import struct
import zlib

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, pad

from cudnn_attn.masks.forms import Form
from cudnn_attn.masks.tiled import Tiled

PIXELS = 256
_SHADES = "·░▒▓█"
_LINES_PER_CELL = 8  # more are sampled


def coverage(form: Form, batch: int, head: int, cells: int) -> Tensor:
    """The visible share of each cell of a grid, which is at most `cells` on its longer side."""
    by_row = isinstance(form, Tiled) or form.by_row
    lines, size = form.shape[2:] if by_row else form.shape[:1:-1]
    zoom = min(cells / max(lines, size), 1)
    down, across = (max(round(n * zoom), 1) for n in (lines, size))
    step = max(lines // (down * _LINES_PER_CELL), 1)
    picked = torch.arange(step // 2, lines, step, device=form.device)
    cuts = torch.arange(across + 1) * size // across
    before = torch.zeros(len(picked), across + 1, dtype=torch.int64)  # visible, up to each cut
    if isinstance(form, Tiled):
        rows = form._replace(index=form.index[batch, head][None, None]).dense_rows(picked)
        before = torch.cat([pad(seen[0, 0].cumsum(1), (1, 0))[:, cuts] for seen in rows]).cpu()
    else:
        bounds = form.bounds()[batch, head, picked].cpu()
        for start, end in zip(bounds.T[::2], bounds.T[1::2], strict=True):
            before += cuts.clamp(start[:, None], end[:, None]) - start[:, None]
    grid = adaptive_avg_pool1d((before.diff() / cuts.diff()).T, down)
    return grid.T if by_row else grid


def as_text(grid: Tensor) -> str:
    """Only a cell that is wholly hidden or wholly visible gets the first or the last shade."""
    shades = (grid * 3).ceil().long().where(grid < 1, 4)
    return "\n".join("".join(_SHADES[shade] * 2 for shade in row) for row in shades.tolist())


def as_png(grid: Tensor) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    zoom = PIXELS // max(grid.shape)
    grey = (235 - 200 * grid).byte().repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)
    header = struct.pack(">IIBBBBB", grey.shape[1], grey.shape[0], 8, 0, 0, 0, 0)
    pixels = zlib.compress(b"".join(bytes([0, *row]) for row in grey.tolist()))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, (b"IHDR" + header, b"IDAT" + pixels, b"IEND"))
    )
