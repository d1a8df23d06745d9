"""What the engines need to know of a mask. It is found once, and lives as long as the mask."""

import threading
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.resolved import FEW_RANGES, MOST_KEY_EDGES
from cudnn_attn.masks.toggles import Toggles
from cudnn_attn.masks.transpose import transposed
from cudnn_attn.runtime.driver import DEFAULT_STREAM
from cudnn_attn.runtime.torch_private import current_stream, version_of
from cudnn_attn.sequences.lengths import refuse_capture

UNPREPARED = "a mask that an earlier call of the same kind has prepared"
_FEW_TOGGLES = 2 * FEW_RANGES - 1


class MaskKey(NamedTuple):
    """A descriptor's mask fields. The counts are coarse, so that like masks share a plan."""

    b: int
    h: int
    row_ranges: int
    key_edges: int
    causal: bool


class MaskInfo:
    """A mask along each axis on which it is compact, and along at least one.

    Attention does not care about the order of its keys. Where rows see many ranges only because
    a few kinds of keys are mixed, as when some are dropped, `order` sorts the kinds apart.
    """

    rows: Toggles | None
    keys: Toggles | None

    def __init__(self, given: Toggles) -> None:
        refuse_capture("mask", given.at.device, UNPREPARED)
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
        self.stream = stream_of(self.device)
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

    def row_hull(self) -> tuple[Tensor, Tensor]:
        """Each row's first visible key and the one past its last, `(b, h, s_q)`."""
        assert self.rows is not None
        starts, ends = self.rows.bounds().unflatten(-1, (-1, 2)).unbind(-1)
        filled = starts < ends
        return starts.where(filled, self.rows.size).amin(-1), ends.where(filled, 0).amax(-1)

    def key_edges(self, count: int) -> tuple[Tensor, ...]:
        """`count` vectors `(b, h, s_kv)`: the rows where each key is hidden and shown in turn."""
        assert self.keys is not None
        return self.keys.widened(count).at.unbind(-1)

    def shows(self, sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Whether each key is visible, by indices that are in bounds and broadcast together."""
        held = min(filter(None, (self.rows, self.keys)), key=lambda toggles: toggles.at.shape[3])
        line, position = (query, key) if held.by_row else (key, query)
        seen = (key <= query) | (not held.causal)
        if held.by_row:
            at = held.at[sequence[..., 0], head[..., 0], line[..., 0]]
            return seen & held._replace(at=at).parity(position.int())
        flips = sum(at[sequence, head, line] <= position for at in held.at.unbind(-1))
        return seen & (flips % 2 == 0)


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


# By storage, because a compiled graph hands on a mask's memory but not its tensor object.
_known = WeakIdKeyDictionary()
_lock = threading.Lock()
_captured: dict[int, object] = {}
_in_flight: deque[tuple[torch.cuda.Event, object]] = deque()


def mask_info(toggles: Toggles) -> MaskInfo:
    at = toggles.at
    identity = (version_of(at), at.storage_offset(), at.shape, toggles[1:])
    with _lock:
        held = _known.get(at.untyped_storage())
    if held is None or held[0] != identity:
        held = identity, MaskInfo(toggles)
        with _lock:
            _known[at.untyped_storage()] = held
    info: MaskInfo = held[1]
    return info


def stream_of(device: torch.device) -> int:
    return current_stream(device.index) if device.type == "cuda" else DEFAULT_STREAM


def keep_while_read(held: object, device: torch.device, allocated_on: int) -> None:
    """Keeps GPU memory for the launches so far, which may run after its owner has gone.

    PyTorch sees to that only on the stream that allocated it, and not for a CUDA graph's replays.
    """
    if torch.cuda.is_current_stream_capturing():
        _captured[id(held)] = held
    elif stream_of(device) != allocated_on:
        done = torch.cuda.current_stream(device).record_event()
        with _lock:
            while _in_flight and _in_flight[0][0].query():
                _in_flight.popleft()
            _in_flight.append((done, held))
