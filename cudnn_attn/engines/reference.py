"""The reference engine: tiled PyTorch on any device, with memory linear in length."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.enums import BiasType
from cudnn_attn.descriptor.resolved import Resolved
from cudnn_attn.engines.base import Pass, Tensors, Variant
from cudnn_attn.sequences import WHOLE_BATCH, Paged
from cudnn_attn.sequences.spans import Extent
from cudnn_attn.sequences.unpage import unpaged

NAME = "reference"
_TILE_ROWS, _TILE_KEYS = 128, 512


def build(desc: Resolved, variant: Variant) -> Pass:
    def run(tensors: Tensors) -> None:
        with torch.autocast(tensors["q"].device.type, enabled=False):
            call = _Call(desc, tensors)
            return call.backward() if variant.backward else call.forward()

    return Pass(NAME, "tiled PyTorch", run)


class _Call:
    """One call, on `(batch, heads, tokens, d)` views. A packed batch is one long entry.

    A band comes down to a range of keys for each row, from `first` up to `past`, and to its sinks,
    from `origin` up to `past_sinks`.
    """

    def __init__(self, desc: Resolved, tensors: Tensors) -> None:
        if desc.page_size:
            q, kv, _, table = tensors["sides"]
            paged = Paged(table, kv.lens, cu_seqlens_q=q.starts, max_len_q=q.max_len)
            k, v, seqs = unpaged(tensors["k"], tensors["v"], paged, desc.order)
            tensors = tensors | {"k": k, "v": v, "sides": seqs._sides()}
        self.desc, self.tensors = desc, tensors
        self.q, self.k, self.v = self.view("q"), self.view("k"), self.view("v")
        self.dtype = torch.promote_types(self.q.dtype, torch.float32)
        self.device = device = self.q.device
        self.bias_scale = desc.attn_scale if desc.bias_type is BiasType.PRE_SCALE_BIAS else 1.0

        sides = tensors.get("sides", WHOLE_BATCH)
        index = sides.kv_batch_index
        self.kv_index = None if index is None else index.long().clamp(0, len(self.k) - 1)
        extent, packed = Extent.of(tensors["q"], tensors["k"], sides, desc.order), desc.packed
        (q, kv), rows, keys = (
            extent.spans(sides, (desc.s_q, desc.s_kv), device),
            extent.rows,
            extent.keys,
        )
        self.sequence, self.position, real = q.locate(rows, packed)
        self.real_keys = kv.locate(keys, packed)[2]

        self.band = band = Band.of(desc)
        self.diagonal = self.position + ((kv.lens - q.lens)[self.sequence] if band.floating else 0)
        self.origin = self.first = kv.starts[self.sequence]
        self.past = self.origin + kv.lens[self.sequence]
        if band.low is not None:
            self.first = self.origin + (self.diagonal + band.low).clamp(min=0)
        if band.high is not None:
            self.past = torch.minimum(self.past, self.origin + self.diagonal + band.high + 1)
        self.past_sinks = torch.minimum(self.past, self.origin + band.sinks).where(real, 0)
        self.mask = tensors.get("mask")
        if self.mask is not None and self.mask.rows is not None:  # only to skip tiles
            starts, ends = self.mask.row_hull()
            at = (
                self.sequence.clamp(max=len(starts) - 1),
                self.position.clamp(0, starts.shape[2] - 1),
            )
            self.first = torch.maximum(self.first, self.origin + starts.amin(1)[at])
            self.past = torch.minimum(self.past, self.origin + ends.amax(1)[at])
        self.real, live = real, real & (self.first < self.past)
        self.first, self.past = self.first.where(live, keys), self.past.where(live, 0)
        self.live = live | (self.origin < self.past_sinks)

    def no_keys_yet(self, q: Tensor, rows: slice) -> Tensor:
        """The LSE of these rows before any key."""
        lse = q.new_full((*q.shape[:-1], 1), -math.inf)
        if not self.desc.has_sink_logits:
            return lse
        logits: Tensor = self.tensors["sink_logits"].to(self.dtype)[:, None, None]
        return logits.where(self.real[:, None, rows, None], lse)

    def forward(self) -> None:
        out = self.view("out")
        for rows, key_tiles in self.tiles():
            q = self.row_tile(self.q, rows)
            top = self.no_keys_yet(q, rows)
            total = (top != -math.inf).to(self.dtype)
            mixed = q.new_zeros((*q.shape[:-1], self.desc.d_v))
            for keys in key_tiles:
                scores = self.scores(self.capped(q, self.key_tile(self.k, keys)), rows, keys)
                before, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
                base = top.where(top != -math.inf, 0)
                weights, decay = (scores - base).exp(), (before - base).exp()
                total = total * decay + weights.sum(-1, keepdim=True)
                values = self.key_tile(self.v, keys)
                mixed = mixed * decay + (weights * self.kept(rows, keys)) @ values
            out[:, :, rows] = (mixed / total).where(total != 0, 0)
            if "lse" in self.tensors:
                self.tensors["lse"][..., rows] = (top + total.log())[..., 0]

    def backward(self) -> None:
        desc, tensors = self.desc, self.tensors
        b, keys_in_all = len(self.q), self.k.shape[2]
        dk = self.q.new_zeros((b, desc.hg, keys_in_all, desc.d), dtype=self.dtype)
        dv = self.q.new_zeros((b, desc.hg, keys_in_all, desc.d_v), dtype=self.dtype)
        dbias = torch.zeros_like(tensors["dbias"], dtype=self.dtype) if "dbias" in tensors else None
        for rows, key_tiles in self.tiles():
            q, dout = self.row_tile(self.q, rows), self.row_tile(self.view("dout"), rows)
            lse = self.row_tile(self.statistic("lse"), rows)
            if self.dtype is torch.float64:
                lse = self.refined(lse, q, rows, key_tiles)
            pull = (dout * self.row_tile(self.view("out"), rows)).sum(-1, keepdim=True)
            if "dlse" in tensors:
                pull -= self.row_tile(self.statistic("dlse"), rows).where(lse != -math.inf, 0)
            lse = lse.where(lse != -math.inf, 0)
            dq = torch.zeros_like(q)
            for keys in key_tiles:
                k, v = self.key_tile(self.k, keys), self.key_tile(self.v, keys)
                capped, kept = self.capped(q, k), self.kept(rows, keys)
                weights = (self.scores(capped, rows, keys) - lse).exp()
                dscores = weights * ((dout @ v.mT) * kept - pull)
                if dbias is not None:
                    dbias.index_put_(self.bias_index(rows, keys), dscores, accumulate=True)
                if desc.softcap:
                    dscores = dscores * (1 - (capped / desc.softcap) ** 2)
                dq += dscores @ k
                dk[:, :, keys] += (dscores.mT @ q).unflatten(1, (desc.hg, -1)).sum(2)
                dv[:, :, keys] += ((weights * kept).mT @ dout).unflatten(1, (desc.hg, -1)).sum(2)
            self.view("dq")[:, :, rows] = dq * desc.attn_scale
        for name, gradient in (("dk", dk.mul_(desc.attn_scale)), ("dv", dv)):
            if self.kv_index is not None:
                whole = gradient.new_zeros(self.view(name).shape)
                gradient = whole.index_put_((self.kv_index,), gradient, accumulate=True)
            self.view(name).copy_(gradient)
        if dbias is not None:
            tensors["dbias"].copy_(dbias.mul_(self.bias_scale))

    def refined(self, lse: Tensor, q: Tensor, rows: slice, key_tiles: list[slice]) -> Tensor:
        """The LSE is stored in fp32. Where it is this call's own, recompute its lost digits."""
        exact = self.no_keys_yet(q, rows)
        for keys in key_tiles:
            scores = self.scores(self.capped(q, self.key_tile(self.k, keys)), rows, keys)
            exact = torch.logaddexp(exact, scores.logsumexp(-1, keepdim=True))
        return exact.where(exact.float() == lse, lse)

    def tiles(self) -> Iterator[tuple[slice, list[slice]]]:
        """Each tile of rows, with the tiles of keys that its rows can see."""
        has_sinks, keys = self.origin < self.past_sinks, self.k.shape[2]
        starts = torch.stack([self.origin.where(has_sinks, keys), self.first]).amin(1)
        ends = torch.stack([self.past_sinks.where(has_sinks, 0), self.past]).amax(1)
        # Nothing can be read back during a graph capture, so then no tile is skipped.
        if starts.is_cuda and torch.cuda.is_current_stream_capturing():
            starts, ends = (
                torch.zeros(starts.shape, device="cpu"),
                torch.full(ends.shape, keys, device="cpu"),
            )
        starts, ends = starts.cpu(), ends.cpu()
        for row in range(0, starts.shape[1], _TILE_ROWS):
            rows, tiles, done = slice(row, row + _TILE_ROWS), [], 0
            spans = zip(
                starts[:, rows].amin(1).int().tolist(), ends[:, rows].amax(1).tolist(), strict=True
            )
            for begin, end in sorted(spans):
                firsts = range(max(begin, done), end, _TILE_KEYS)
                tiles += [slice(j, min(j + _TILE_KEYS, end)) for j in firsts]
                done = max(done, end)
            yield rows, tiles

    def view(self, name: str) -> Tensor:
        return layouts.as_bhsd(self.tensors[name], self.desc.order)

    def statistic(self, name: str) -> Tensor:
        return self.tensors[name].view(*self.q.shape[:-1], 1)  # type: ignore[no-any-return]

    def row_tile(self, tensor: Tensor, rows: slice) -> Tensor:
        return tensor[:, :, rows].to(self.dtype).where(self.live[:, None, rows, None], 0)

    def key_tile(self, tensor: Tensor, keys: slice) -> Tensor:
        tile = tensor[:, :, keys] if self.kv_index is None else tensor[self.kv_index, :, keys]
        tile = tile.to(self.dtype).where(self.real_keys[:, None, keys, None], 0)
        return tile.repeat_interleave(self.desc.h // self.desc.hg, dim=1)

    def columns(self, keys: slice) -> Tensor:
        return torch.arange(keys.start, keys.stop, device=self.device)

    def capped(self, q: Tensor, k: Tensor) -> Tensor:
        scores, cap = (q @ k.mT) * self.desc.attn_scale, self.desc.softcap
        return cap * (scores / cap).tanh() if cap else scores

    def scores(self, scores: Tensor, rows: slice, keys: slice) -> Tensor:
        """The final scores of a tile, from its capped ones."""
        first, past, origin, past_sinks, diagonal = (
            x[:, None, rows, None]
            for x in (self.first, self.past, self.origin, self.past_sinks, self.diagonal)
        )
        key = self.columns(keys)
        if self.desc.has_bias:
            bias = self.tensors["bias"][self.bias_index(rows, keys)]
            scores = scores + bias.to(self.dtype) * self.bias_scale
        if self.band.origin is not None:
            slopes = self.tensors["alibi_slopes"].to(self.dtype).reshape(-1, self.desc.h)
            slopes = slopes[self.within(slopes.shape, self.coordinates(rows, keys)[:2])]
            scores = scores - slopes * (key - origin - diagonal - self.band.origin).abs()
        visible = ((first <= key) & (key < past)) | ((origin <= key) & (key < past_sinks))
        if self.mask is not None:
            shape = (self.mask.rows or self.mask.keys).shape
            sequence, head, query, key = self.coordinates(rows, keys)
            head = head // (self.desc.h // shape[1]) if shape[1] > 1 else head[:, :1]
            visible = visible & self.mask.shows(*self.within(shape, (sequence, head, query, key)))
        return scores.where(visible, -math.inf)

    def coordinates(self, rows: slice, keys: slice) -> tuple[Tensor, ...]:
        """A tile's sequence, head, query and key, the last two counted within the sequence."""
        head = torch.arange(self.desc.h, device=self.device)[None, :, None, None]
        sequence, query, origin = (
            x[:, None, rows, None] for x in (self.sequence, self.position, self.origin)
        )
        return sequence, head, query, self.columns(keys) - origin

    def bias_index(self, rows: slice, keys: slice) -> tuple[Tensor, ...]:
        return self.within(self.tensors["bias"].shape, self.coordinates(rows, keys))

    @staticmethod
    def within(shape: tuple[int, ...], indices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Clamping broadcasts the axes of size 1, and keeps hidden entries in bounds."""
        return tuple(index.clamp(0, size - 1) for index, size in zip(indices, shape, strict=True))

    def kept(self, rows: slice, keys: slice) -> Tensor | float:
        """Dropout's factors: a hash of `rng` and the coordinates, so both passes agree."""
        p = self.desc.dropout_probability
        if not p:
            return 1.0
        seed, offset = self.tensors["rng"]
        state = _mix(_mix(seed) + offset)
        for coordinate in self.coordinates(rows, keys):
            state = _mix(state + coordinate)
        return ((state & 0xFFFFFFFF) >= int(p * 2**32)).to(self.dtype) / (1 - p)


def _mix(x: Tensor) -> Tensor:
    """One step of SplitMix64, on signed integers that wrap."""
    x = x + (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 2**64 + 1)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return x
