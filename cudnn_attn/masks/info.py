"""A mask as the engines get it, with what has been prepared of it, which lives as long."""

import functools
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cudnn_attn.kernels.mask_tiles import MaskSource, TileMap, map_mask
from cudnn_attn.masks.forms import Form, is_transient, source_of
from cudnn_attn.masks.ranges import UNPREPARED, MaskKey, Ranges
from cudnn_attn.masks.tiled import Tiled
from cudnn_attn.runtime.driver import DEFAULT_STREAM, capture_number
from cudnn_attn.runtime.launches import step
from cudnn_attn.runtime.params import packed
from cudnn_attn.runtime.torch_private import current_stream, version_of
from cudnn_attn.sequences.lengths import refuse_capture

_MOST_TOGGLES = 1024  # in a row of a tiled mask, for it to be turned into ranges


class _OnGpu(NamedTuple):
    source: MaskSource
    tensors: list[Tensor]  # the copies that `source` points to, and last the map of the tiles
    ready: torch.cuda.Event | None
    streams: set[int]  # that have waited for it


@dataclass
class _Prepared:
    """It must not refer to the mask's own tensors, which would then never be freed."""

    identity: object
    ranges: Ranges | None = None
    lacks_ranges: bool = False
    on_gpu: dict[object, _OnGpu] = field(default_factory=dict)  # by capture, or None for all
    structs: dict[object, tuple[MaskSource, TileMap]] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class MaskInfo:
    form: Form

    @staticmethod
    def of(form: Form) -> "MaskInfo":
        """It can be recorded. Only a transient one then has its form at hand."""
        return MaskInfo(form) if is_transient(form) else step(MaskInfo, form)

    @functools.cached_property
    def _prepared(self) -> _Prepared:
        return _Prepared(None) if is_transient(self.form) else _prepared_of(self.form)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.form.shape

    @property
    def device(self) -> torch.device:
        return self.form.device

    @property
    def plain_key(self) -> MaskKey:
        """With no bound on its ranges, which takes nothing to find out."""
        return MaskKey(*self.shape[:2], 0, 0, self.form.causal)

    @property
    def key(self) -> MaskKey:
        """The first use reads the device."""
        held, form = self._prepared, self.form
        if held.ranges is None and not held.lacks_ranges:
            refuse_capture("mask", self.device, UNPREPARED)
            toggles = form.toggles(_MOST_TOGGLES) if isinstance(form, Tiled) else form
            held.lacks_ranges = toggles is None
            held.ranges = toggles and Ranges(toggles, stream_of(self.device))
        return held.ranges.key if held.ranges else self.plain_key

    @property
    def ranges(self) -> Ranges:
        """For an engine that has taken a descriptor with a bound on them."""
        assert self.key and self._prepared.ranges
        return self._prepared.ranges

    def keep_while_read(self) -> None:
        """For the launches so far."""
        ranges = self._prepared.ranges
        keep_while_read(self, self.device, ranges.stream if ranges else stream_of(self.device))

    def row_hull(self) -> tuple[Tensor, Tensor] | None:
        """Bounds on each row's visible keys, `(b, h, s_q)`, if they are at hand."""
        if isinstance(self.form, Tiled):
            return self.form.row_hull()
        toggles = self._prepared.ranges.rows if self._prepared.ranges else self.form
        return toggles.hull() if toggles and toggles.by_row else None

    def shows(self, entry: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Whether each key is visible, by indices that are in bounds and broadcast together."""
        ranges = self._prepared.ranges
        return (ranges.narrowest if ranges else self.form).shows(entry, head, query, key)

    def _on_gpu(self, query_heads: int) -> tuple[MaskSource, TileMap]:
        """Nothing is read back.

        What a capture prepares has no values until it is replayed, so it serves only that capture.
        """
        held, stream = self._prepared, stream_of(self.device)
        capture = capture_number(stream)
        scope = None if capture is None or None in held.on_gpu else (capture, stream)
        if (found := held.on_gpu.get(scope)) is None:
            found = held.on_gpu.setdefault(scope, self._mapped(capture is None))
        if found.ready is not None and capture is None and stream not in found.streams:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(found.ready)
            for x in (*found.tensors, *self.form[:2]):
                if isinstance(x, Tensor):
                    x.record_stream(current)
            found.streams.add(stream)
        if (scope, query_heads) not in held.structs:
            planes = found.source.planes._replace(group=max(query_heads // self.shape[1], 1))
            tiles = TileMap.at(found.tensors[-1].data_ptr(), planes)
            held.structs[scope, query_heads] = (
                packed(found.source._replace(planes=planes)),
                packed(tiles),
            )
        return held.structs[scope, query_heads]

    def _mapped(self, is_eager: bool) -> _OnGpu:
        tensors: list[Tensor] = []
        source = source_of(self.form, 0, tensors)
        tensors.append(map_mask(source, self.shape, self.device))
        waits = is_eager and self.device.type == "cuda"
        ready = torch.cuda.current_stream(self.device).record_event() if waits else None
        return _OnGpu(source, tensors, ready, set())


# By storage, because a compiled graph hands on a mask's memory but not its tensor object.
_known = WeakIdKeyDictionary()
_lock = threading.Lock()
_captured: dict[int, object] = {}
_in_flight: deque[tuple[torch.cuda.Event, object]] = deque()


def outlives_its_call(mask: MaskInfo) -> bool:
    """Of what `MaskInfo.of` has given. A transient mask lives and dies on its one call's stream."""
    return type(mask) is not MaskInfo or not is_transient(mask.form)


def source_on_gpu(mask: MaskInfo, query_heads: int, held: list[Tensor]) -> MaskSource:
    """As `on_gpu`, for a kernel that needs no map of the tiles."""
    if outlives_its_call(mask):
        return on_gpu(mask, query_heads, held)[0]
    return source_of(mask.form, query_heads, held)


def on_gpu(mask: MaskInfo, query_heads: int, held: list[Tensor]) -> tuple[MaskSource, TileMap]:
    """For a kernel on the current stream. It can be recorded. `held` gets any temporaries."""
    if outlives_its_call(mask):
        both = step(MaskInfo._on_gpu, mask, query_heads)
        return both[0], both[1]
    source = source_of(mask.form, query_heads, held)
    held.append(words := map_mask(source, mask.shape, mask.device))
    return source, TileMap.at(words.data_ptr(), source.planes)


def _prepared_of(form: Form) -> _Prepared:
    data = form[0]
    rest = (form.patterns.data_ptr(), *form[2:]) if isinstance(form, Tiled) else form[1:]
    identity = version_of(data), data.data_ptr(), data.shape, rest
    with _lock:
        held = _known.get(data.untyped_storage())
        if held is None or held.identity != identity:
            held = _known[data.untyped_storage()] = _Prepared(identity)
    return cast(_Prepared, held)


def key_of_mask(form: Form, with_ranges: bool = True) -> MaskKey:
    info = MaskInfo(form)
    return info.key if with_ranges else info.plain_key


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
