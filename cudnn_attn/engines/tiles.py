"""One call as tiles of rows and keys, for the engines that are written in PyTorch."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import GRADIENTS, Args, Name
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.rewrites.unseen import isolated, may_hide_keys
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.dropout import kept_weights
from cudnn_attn.kernels.unpage import unpaged
from cudnn_attn.masks.indices import named_keys, shown_among
from cudnn_attn.sequences.lengths import is_capturing
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import KeyRanges, Spans, seen_keys

Range = tuple[int, int]


class Tiles:
    """On `(batch, heads, tokens, d)` views. A packed batch is one long entry.

    Each row has the ranges of keys that `KeyRanges` describes, narrowed to the hull of its mask.
    """

    def __init__(self, spec: Spec, args: Args) -> None:
        self.spec, self.args, self.mask = spec, args, args.mask
        self.info = info = args.batch(spec.order)
        self.q, self.k, self.v = self.view("q"), self.view("k"), self.view("v")
        self.dtype = torch.promote_types(self.q.dtype, torch.float32)  # of sums and scores
        self.bias_scale = spec.scale if spec.bias and spec.bias.pre_scale else 1.0
        self.kv_index = None if info.kv_batch_index is None else info.kv_entries()
        self.named = named_keys(args["indices"], info) if spec.top_k else None
        # Whether all entries see the same keys.
        self.uniform = args.seqlens is None and self.mask is None and self.named is None
        self.seen = seen_keys(info, spec.band) if spec.ragged or may_hide_keys(spec) else None

        ranges = KeyRanges.of(Spans.of_queries(info), Spans.of_keys(info), spec.band)
        self.sequence, self.position, self.real, self.diagonal, self.origin = ranges[:5]
        first, past, self.past_sinks = ranges.first, ranges.past, ranges.past_sinks
        if self.mask is not None and (hull := self.mask.row_hull()):  # only to skip tiles
            starts, ends = hull
            at = (
                self.sequence.clamp(max=len(starts) - 1),
                self.position.clamp(0, starts.shape[2] - 1),
            )
            first = torch.maximum(first, self.origin + starts.amin(1)[at])
            past = torch.minimum(past, self.origin + ends.amax(1)[at])
        self.first, self.past = first.where(first < past, info.keys), past.where(first < past, 0)
        self.live = (first < past) | (self.origin < self.past_sinks)

    def rows_with_keys(self, size: int) -> Iterator[tuple[slice, list[Range]]]:
        """Each tile of `size` rows, with the ranges of keys that it sees, in order and disjoint."""
        rows, keys = self.info.rows, self.info.keys
        tiles = [slice(row, min(row + size, rows)) for row in range(0, rows, size)]
        ranges_in: Callable[[slice], list[Range]]
        if self.uniform:
            ranges_in = self._ranges_by_band
        elif is_capturing(self.info.device):  # nothing can be read back, so no tile is skipped
            yield from ((tile, [(0, keys)]) for tile in tiles)
            return
        else:
            ranges_in = self._ranges_read_back()
        for tile in tiles:
            ranges, done = [], 0
            for begin, end in sorted(ranges_in(tile)):
                if max(begin, done) < end:
                    ranges.append((max(begin, done), end))
                    done = end
            yield tile, ranges

    def _ranges_by_band(self, rows: slice) -> list[Range]:
        keys = self.info.keys
        band = self.spec.band.fixed(self.info.rows, keys)
        end = keys if band.high is None else min(rows.stop + band.high, keys)
        begin = 0 if band.low is None else max(rows.start + band.low, 0)
        return [(0, min(band.sinks, end)), (begin, end)]

    def _ranges_read_back(self) -> Callable[[slice], list[Range]]:
        has_sinks = self.origin < self.past_sinks
        starts = torch.stack([self.origin.where(has_sinks, self.info.keys), self.first]).amin(1)
        ends = torch.stack([self.past_sinks.where(has_sinks, 0), self.past]).amax(1)
        starts, ends = torch.stack([starts, ends]).cpu()
        return lambda rows: list(
            zip(starts[:, rows].amin(1).tolist(), ends[:, rows].amax(1).tolist(), strict=True)
        )

    def view(self, name: Name) -> Tensor:
        return layouts.as_bhsd(self.args[name], self.spec.order)

    def statistic(self, name: Name) -> Tensor:
        return self.args[name].view(*self.q.shape[:-1], 1)

    def row_tile(self, tensor: Tensor, rows: slice) -> Tensor:
        """With zeros in the rows that see no key."""
        return tensor[:, :, rows].where(self.live[:, None, rows, None], 0)

    def key_tile(self, tensor: Tensor, keys: slice) -> Tensor:
        """With zeros for the keys that no row sees."""
        tile = tensor[:, :, keys] if self.kv_index is None else tensor[self.kv_index, :, keys]
        return tile if self.seen is None else tile.where(self.seen[:, None, keys, None], 0)

    def lse_before_keys(self, rows: slice) -> Tensor:
        """`(batch, heads, rows, 1)`: the sink logit, or -inf."""
        real = self.real[:, None, rows, None].expand(-1, self.spec.h, -1, -1)
        lse = torch.full_like(real, -math.inf, dtype=self.dtype)
        if not self.spec.sink_logits:
            return lse
        return self.args["sink_logits"].to(self.dtype)[:, None, None].where(real, lse)

    def visible(self, rows: slice, keys: slice) -> Tensor:
        entries = slice(1) if self.uniform else slice(None)
        first, past, origin, past_sinks = (
            x[entries, None, rows, None]
            for x in (self.first, self.past, self.origin, self.past_sinks)
        )
        key = self._columns(keys)
        visible = (first <= key) & (key < past)
        if self.spec.band.sinks:
            visible = visible | ((origin <= key) & (key < past_sinks))
        if self.named is not None:
            shown, heads = shown_among(self.named[:, :, rows], keys), self.spec.top_k_h
            return visible & (
                shown.repeat_interleave(self.spec.h // heads, 1) if heads > 1 else shown
            )
        if self.mask is None:
            return visible
        shape = self.mask.shape
        sequence, head, query, key = self.coordinates(rows, keys)
        head = head // (self.spec.h // shape[1]) if shape[1] > 1 else head[:, :1]
        return visible & self.mask.shows(*_within(shape, (sequence, head, query, key)))

    def added(self, rows: slice, keys: slice) -> Tensor | None:
        """The bias with ALiBi's term. Where a key is not visible it may be anything."""
        added, band = None, self.spec.band
        if self.spec.bias:
            added = self.args["bias"][self.bias_index(rows, keys)].to(self.dtype) * self.bias_scale
        if band.origin is not None:
            slopes = self.args["alibi_slopes"].to(self.dtype).reshape(-1, self.spec.h)
            sequence, head, _, key = self.coordinates(rows, keys)
            distance = (key - self.diagonal[:, None, rows, None] - band.origin).abs()
            alibi = -slopes[_within(slopes.shape, (sequence, head))] * distance
            added = alibi if added is None else added + alibi
        return added

    def kept(self, rows: slice, keys: slice) -> Tensor:
        """Which weights dropout keeps."""
        places = torch.stack([x[:, rows] for x in (self.sequence, self.position, self.origin)])
        places[2] = keys.start - places[2]
        count = keys.stop - keys.start
        return kept_weights(self.spec.dropout, self.args["rng"], places, self.spec.h, count)

    def _columns(self, keys: slice) -> Tensor:
        return torch.arange(keys.start, keys.stop, device=self.info.device)

    def coordinates(self, rows: slice, keys: slice) -> tuple[Tensor, ...]:
        """A tile's sequence, head, query and key, the last two counted within the sequence."""
        head = torch.arange(self.spec.h, device=self.info.device)[None, :, None, None]
        sequence, query, origin = (
            x[:, None, rows, None] for x in (self.sequence, self.position, self.origin)
        )
        return sequence, head, query, self._columns(keys) - origin

    def bias_index(self, rows: slice, keys: slice) -> tuple[Tensor | slice, ...]:
        """Slices where every sequence starts at its entry's first row, as they cost far less."""
        shape, info = self.args["bias"].shape, self.info
        if info.starts_q is None and info.starts_kv is None and shape[3] == info.keys:
            return slice(None), slice(None), rows if shape[2] > 1 else slice(None), keys
        return _within(shape, self.coordinates(rows, keys))


def _within(shape: tuple[int, ...], indices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Clamping broadcasts the axes of size 1, and keeps hidden entries in bounds."""
    return tuple(index.clamp(0, size - 1) for index, size in zip(indices, shape, strict=True))


class Sums:
    """The gradients that several tiles of rows add to."""

    def __init__(self, tiles: Tiles) -> None:
        self.tiles, spec = tiles, tiles.spec
        shape = len(tiles.q), spec.hg, tiles.info.keys
        self.dk, self.dv = (
            tiles.q.new_zeros((*shape, d), dtype=tiles.dtype) for d in (spec.d, spec.d_v)
        )
        if spec.dbias:
            self.dbias = torch.zeros_like(tiles.args["dbias"], dtype=tiles.dtype)

    def add_to_bias(self, rows: slice, keys: slice, dscores: Tensor) -> None:
        index: Any = self.tiles.bias_index(rows, keys)
        if isinstance(index[0], slice):
            self.dbias[index] += dscores.to(self.dbias.dtype).sum_to_size(self.dbias[index].shape)
        else:
            self.dbias.index_put_(index, dscores.to(self.dbias.dtype), accumulate=True)

    def write(self) -> None:
        tiles = self.tiles
        for name, gradient in zip(GRADIENTS[1:], (self.dk, self.dv), strict=True):
            if tiles.seen is not None:
                gradient = gradient.where(tiles.seen[:, None, :, None], 0)
            if tiles.kv_index is not None:
                whole = gradient.new_zeros(tiles.view(name).shape)
                gradient = whole.index_put_((tiles.kv_index,), gradient, accumulate=True)
            tiles.view(name).copy_(gradient)
        if tiles.spec.dbias:
            tiles.args["dbias"].copy_(self.dbias.mul_(tiles.bias_scale))


def tiled(spec: Spec, compute: Callable[[Tiles], None]) -> Runner[Args]:
    """Runs `compute` on any batch. A paged cache is copied out first."""

    def on_tiles(args: Args) -> None:
        compute(Tiles(spec, args))

    inner = isolated(spec, on_tiles) if spec.packed else on_tiles

    def run(args: Args) -> None:
        info = args.seqlens
        if info is not None and info.page_table is not None:
            k, v, seqs = unpaged(args.k, args.v, info, spec.band, spec.order)
            plain = SeqlenInfo.of(args.q, k, seqs, spec.order)._replace(limit_q=info.limit_q)
            args = (args | {"k": k, "v": v}).with_seqlens(plain)
        with torch.autocast(args.q.device.type, enabled=False):
            inner(args)

    return run
