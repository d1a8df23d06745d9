"""A mask as ranges along either axis, for the engines on cuDNN. Finding them reads the device."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.resolved import FEW_RANGES, MOST_KEY_EDGES
from cudnn_attn.masks.toggles import Toggles
from cudnn_attn.masks.transpose import transposed

UNPREPARED = "a mask that an earlier call of the same kind has prepared"
_FEW_TOGGLES = 2 * FEW_RANGES - 1


class MaskKey(NamedTuple):
    """A descriptor's mask fields. The counts are coarse, so that like masks share a plan."""

    b: int
    h: int
    row_ranges: int
    key_edges: int
    causal: bool


class Ranges:
    """A mask along each axis on which it is compact, and along at least one.

    Attention does not care about the order of its keys. Where rows see many ranges only because
    a few kinds of keys are mixed, as when some are dropped, `order` sorts the kinds apart.
    """

    rows: Toggles | None
    keys: Toggles | None

    def __init__(self, given: Toggles, stream: int) -> None:
        self.shape = given.shape
        self.device, own = given.at.device, given.narrowed()
        other = transposed(own, MOST_KEY_EDGES if own.by_row else _FEW_TOGGLES)
        self.rows, self.keys = (own, other) if own.by_row else (other, own)
        row_ranges = 0 if self.rows is None else _row_ranges(self.rows)
        key_edges = 0 if self.keys is None else self.keys.at.shape[3]
        key_edges = key_edges if key_edges <= MOST_KEY_EDGES else 0
        self.order: Tensor | None = None  # (b, s_kv)
        if self.keys and key_edges and given.shape[1] == 1 and not 0 < row_ranges <= FEW_RANGES:
            self.order = _sorted_order(self.keys.at[:, 0])
            if self.rows_in_order(self.keys.bounds(), _FEW_TOGGLES):
                row_ranges = FEW_RANGES
            else:
                self.order = None
        self.key = MaskKey(*given.shape[:2], row_ranges, key_edges, given.causal)
        self.stream = stream
        self.prepared: dict[Hashable, Any] = {}  # what an engine has made of it
        if given.at.is_cuda:  # other streams may use it next
            torch.cuda.current_stream(given.at.device).synchronize()

    def bounds_within(self, band: Band) -> Tensor:
        """Each row's ranges inside a band, as for `Toggles.of_bounds`, with the keys in `order`."""
        held = self.rows if self.order is None else self.keys
        assert held is not None
        bounds, (s_q, s_kv) = held.bounds(), held.shape[2:]
        if band.bounded and held.by_row:
            ranges = band.bounds(s_q, s_kv, bounds.device)[..., None].split(2, 1)
            return torch.cat([bounds.clamp(*each.unbind(1)) for each in ranges], -1)
        if held.by_row:
            return bounds
        low, high = (None if bound is None else -bound for bound in (band.high, band.low))
        start, end = Band(low, high).bounds(s_kv, s_q, bounds.device)[..., None].unbind(1)
        end[: band.sinks] = s_q
        rows = self.rows_in_order(bounds.clamp(start, end), s_kv)
        assert rows is not None
        return rows.bounds()

    def rows_in_order(self, key_bounds: Tensor, limit: int) -> Toggles | None:
        assert self.keys is not None and self.order is not None
        in_order = key_bounds.take_along_dim(self.order[:, None, :, None], 2)
        return transposed(Toggles.of_bounds(in_order, self.keys.size, by_row=False), limit)

    def key_edges(self, count: int) -> tuple[Tensor, ...]:
        """`count` vectors `(b, h, s_kv)`: the rows where each key is hidden and shown in turn."""
        assert self.keys is not None
        return self.keys.widened(count).at.unbind(-1)

    @property
    def narrowest(self) -> Toggles:
        return min(filter(None, (self.rows, self.keys)), key=lambda toggles: toggles.at.shape[3])


def _sorted_order(at: Tensor) -> Tensor:
    """The stable order that sorts `(b, lines, width)` toggles, so equal lines become neighbours."""
    order = at[..., -1].argsort(dim=1, stable=True)
    for column in reversed(at.unbind(-1)[:-1]):
        order = order.gather(1, column.gather(1, order).argsort(dim=1, stable=True))
    return order


def _row_ranges(rows: Toggles) -> int:
    """A bound on the ranges of keys that a row sees: 1, `FEW_RANGES` or a larger power of 2."""
    width = rows.at.shape[3]
    if width > 3:
        return max(FEW_RANGES, 1 << (width // 2).bit_length())
    # A row of two or three toggles has one range if it starts hidden, or never shows again.
    single = width == 1 or bool(((rows.at[..., 0] == 0) | (rows.at[..., 1] == rows.size)).all())
    return 1 if single else FEW_RANGES
