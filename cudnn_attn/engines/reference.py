"""The `reference` engine: tiled PyTorch on any device, with memory linear in length."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import GRADIENTS, Args, Name
from cudnn_attn.engines.base import DEFAULT, Config, Pass
from cudnn_attn.engines.rewrites.base import Launch, Lowering, Quirk
from cudnn_attn.engines.rewrites.fp8 import WIDEN_FP8
from cudnn_attn.engines.spec import Feature, Spec
from cudnn_attn.runtime.target import Target
from cudnn_attn.sequences import Paged
from cudnn_attn.sequences.lengths import is_capturing
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import KeyRanges, Spans
from cudnn_attn.sequences.unpage import unpaged

_TILE_ROWS, _TILE_KEYS = 128, 512


class ReferenceEngine:
    name = "reference"
    version = 1
    features = frozenset(Feature)
    rewrites: Sequence[Quirk[Any, Any]] = (WIDEN_FP8,)

    def refusals(self, spec: Spec, target: Target) -> list[str]:
        return []

    def configs(self, spec: Spec, target: Target) -> Sequence[Config]:
        return [DEFAULT]

    def build(self, spec: Spec, target: Target, config: Config, *, dry: bool) -> Pass:
        lowering = Lowering(target, _launch, dry=dry)
        return lowering.finish(self.name, lowering.lower(spec, self.rewrites))


def _launch(spec: Spec, number: int) -> Launch[Args]:
    def run(args: Args) -> None:
        with torch.autocast(args.q.device.type, enabled=False):
            call = _Call(spec, args)
            return call.backward() if spec.backward else call.forward()

    return Launch(spec, "tiled PyTorch", run)


class _Call:
    """One call, on `(batch, heads, tokens, d)` views. A packed batch is one long entry.

    Each row has the ranges of keys that `KeyRanges` describes, narrowed to the hull of its mask.
    """

    def __init__(self, spec: Spec, args: Args) -> None:
        info = args.batch(spec.order)
        if info.page_table is not None and info.lens_kv is not None:
            bounds, longest = info.starts_q, info.max_len_q if info.packed_q else None
            paged = Paged(info.page_table, info.lens_kv, cu_seqlens_q=bounds, max_len_q=longest)
            k, v, seqs = unpaged(args.k, args.v, paged, spec.order)
            args, info = args | {"k": k, "v": v}, SeqlenInfo.of(args.q, k, seqs, spec.order)
        self.spec, self.args, self.mask, self.device = spec, args, args.mask, info.device
        self.q, self.k, self.v = self.view("q"), self.view("k"), self.view("v")
        self.dtype = torch.promote_types(self.q.dtype, torch.float32)
        self.bias_scale = spec.scale if spec.bias and spec.bias.pre_scale else 1.0
        self.kv_index = None if info.kv_batch_index is None else info.kv_entries()

        kv = Spans.of_keys(info)
        self.real_keys, ranges = kv.real(), KeyRanges.of(Spans.of_queries(info), kv, spec.band)
        self.sequence, self.position, self.real, self.diagonal, self.origin = ranges[:5]
        first, past, self.past_sinks = ranges.first, ranges.past, ranges.past_sinks
        if self.mask is not None and self.mask.rows is not None:  # only to skip tiles
            starts, ends = self.mask.row_hull()
            at = (
                self.sequence.clamp(max=len(starts) - 1),
                self.position.clamp(0, starts.shape[2] - 1),
            )
            first = torch.maximum(first, self.origin + starts.amin(1)[at])
            past = torch.minimum(past, self.origin + ends.amax(1)[at])
        self.first, self.past = first.where(first < past, info.keys), past.where(first < past, 0)
        self.live = (first < past) | (self.origin < self.past_sinks)

    def no_keys_yet(self, q: Tensor, rows: slice) -> Tensor:
        """The LSE of these rows before any key."""
        lse = q.new_full((*q.shape[:-1], 1), -math.inf)
        if not self.spec.sink_logits:
            return lse
        logits: Tensor = self.args["sink_logits"].to(self.dtype)[:, None, None]
        return logits.where(self.real[:, None, rows, None], lse)

    def forward(self) -> None:
        out = self.view("out")
        for rows, key_tiles in self.tiles():
            q = self.row_tile(self.q, rows)
            top = self.no_keys_yet(q, rows)
            total = (top != -math.inf).to(self.dtype)
            mixed = q.new_zeros((*q.shape[:-1], self.spec.d_v))
            for keys in key_tiles:
                scores = self.scores(self.capped(q, self.key_tile(self.k, keys)), rows, keys)
                before, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
                base = top.where(top != -math.inf, 0)
                weights, decay = (scores - base).exp(), (before - base).exp()
                total = total * decay + weights.sum(-1, keepdim=True)
                values = self.key_tile(self.v, keys)
                mixed = mixed * decay + (weights * self.kept(rows, keys)) @ values
            out[:, :, rows] = (mixed / total).where(total != 0, 0)
            if self.args.lse is not None:
                self.args["lse"][..., rows] = (top + total.log())[..., 0]

    def backward(self) -> None:
        spec, args = self.spec, self.args
        b, keys_in_all = len(self.q), self.k.shape[2]
        dk = self.q.new_zeros((b, spec.hg, keys_in_all, spec.d), dtype=self.dtype)
        dv = self.q.new_zeros((b, spec.hg, keys_in_all, spec.d_v), dtype=self.dtype)
        dbias = torch.zeros_like(args["dbias"], dtype=self.dtype) if spec.dbias else None
        for rows, key_tiles in self.tiles():
            q, dout = self.row_tile(self.q, rows), self.row_tile(self.view("dout"), rows)
            lse = self.row_tile(self.statistic("lse"), rows)
            if self.dtype is torch.float64:
                lse = self.refined(lse, q, rows, key_tiles)
            delta = (dout * self.row_tile(self.view("out"), rows)).sum(-1, keepdim=True)
            if spec.dlse:
                delta -= self.row_tile(self.statistic("dlse"), rows).where(lse != -math.inf, 0)
            lse = lse.where(lse != -math.inf, 0)
            dq = torch.zeros_like(q)
            for keys in key_tiles:
                k, v = self.key_tile(self.k, keys), self.key_tile(self.v, keys)
                capped, kept = self.capped(q, k), self.kept(rows, keys)
                weights = (self.scores(capped, rows, keys) - lse).exp()
                dscores = weights * ((dout @ v.mT) * kept - delta)
                if dbias is not None:
                    dbias.index_put_(self.bias_index(rows, keys), dscores, accumulate=True)
                if spec.softcap:
                    dscores = dscores * (1 - (capped / spec.softcap) ** 2)
                dq += dscores @ k
                dk[:, :, keys] += (dscores.mT @ q).unflatten(1, (spec.hg, -1)).sum(2)
                dv[:, :, keys] += ((weights * kept).mT @ dout).unflatten(1, (spec.hg, -1)).sum(2)
            self.view("dq")[:, :, rows] = dq * spec.scale
        for name, gradient in zip(GRADIENTS[1:], (dk.mul_(spec.scale), dv), strict=True):
            if self.kv_index is not None:
                whole = gradient.new_zeros(self.view(name).shape)
                gradient = whole.index_put_((self.kv_index,), gradient, accumulate=True)
            self.view(name).copy_(gradient)
        if dbias is not None:
            args["dbias"].copy_(dbias.mul_(self.bias_scale))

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
        if is_capturing(self.device):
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

    def view(self, name: Name) -> Tensor:
        return layouts.as_bhsd(self.args[name], self.spec.order)

    def statistic(self, name: Name) -> Tensor:
        return self.args[name].view(*self.q.shape[:-1], 1)

    def row_tile(self, tensor: Tensor, rows: slice) -> Tensor:
        return tensor[:, :, rows].to(self.dtype).where(self.live[:, None, rows, None], 0)

    def key_tile(self, tensor: Tensor, keys: slice) -> Tensor:
        tile = tensor[:, :, keys] if self.kv_index is None else tensor[self.kv_index, :, keys]
        tile = tile.to(self.dtype).where(self.real_keys[:, None, keys, None], 0)
        return tile.repeat_interleave(self.spec.h // self.spec.hg, dim=1)

    def columns(self, keys: slice) -> Tensor:
        return torch.arange(keys.start, keys.stop, device=self.device)

    def capped(self, q: Tensor, k: Tensor) -> Tensor:
        scores, cap = (q @ k.mT) * self.spec.scale, self.spec.softcap
        return cap * (scores / cap).tanh() if cap else scores

    def scores(self, scores: Tensor, rows: slice, keys: slice) -> Tensor:
        """The final scores of a tile, from its capped ones."""
        first, past, origin, past_sinks, diagonal = (
            x[:, None, rows, None]
            for x in (self.first, self.past, self.origin, self.past_sinks, self.diagonal)
        )
        key = self.columns(keys)
        if self.spec.bias:
            bias = self.args["bias"][self.bias_index(rows, keys)]
            scores = scores + bias.to(self.dtype) * self.bias_scale
        if self.spec.band.origin is not None:
            slopes = self.args["alibi_slopes"].to(self.dtype).reshape(-1, self.spec.h)
            slopes = slopes[self.within(slopes.shape, self.coordinates(rows, keys)[:2])]
            scores = scores - slopes * (key - origin - diagonal - self.spec.band.origin).abs()
        visible = ((first <= key) & (key < past)) | ((origin <= key) & (key < past_sinks))
        if self.mask is not None:
            shape = self.mask.shape
            sequence, head, query, key = self.coordinates(rows, keys)
            head = head // (self.spec.h // shape[1]) if shape[1] > 1 else head[:, :1]
            visible = visible & self.mask.shows(*self.within(shape, (sequence, head, query, key)))
        return scores.where(visible, -math.inf)

    def coordinates(self, rows: slice, keys: slice) -> tuple[Tensor, ...]:
        """A tile's sequence, head, query and key, the last two counted within the sequence."""
        head = torch.arange(self.spec.h, device=self.device)[None, :, None, None]
        sequence, query, origin = (
            x[:, None, rows, None] for x in (self.sequence, self.position, self.origin)
        )
        return sequence, head, query, self.columns(keys) - origin

    def bias_index(self, rows: slice, keys: slice) -> tuple[Tensor, ...]:
        return self.within(self.args["bias"].shape, self.coordinates(rows, keys))

    @staticmethod
    def within(shape: tuple[int, ...], indices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Clamping broadcasts the axes of size 1, and keeps hidden entries in bounds."""
        return tuple(index.clamp(0, size - 1) for index, size in zip(indices, shape, strict=True))

    def kept(self, rows: slice, keys: slice) -> Tensor | float:
        """Dropout's factors: a hash of `rng` and the coordinates, so both passes agree."""
        p = self.spec.dropout
        if not p:
            return 1.0
        seed, offset = self.args["rng"]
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
