"""The `reference` engine: tiled PyTorch on any device, with memory linear in length."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.engines.args import KEY_SIDE, Args, Name
from cudnn_attn.engines.base import DEFAULT, Config, Pass
from cudnn_attn.engines.rewrites.base import Launch, Lowering, Quirk
from cudnn_attn.engines.rewrites.filled_rows import has_lost_its_sum
from cudnn_attn.engines.rewrites.fp8 import WIDEN_FP8
from cudnn_attn.engines.rewrites.trees import TREE_AS_BIAS
from cudnn_attn.engines.spec import Feature, Spec
from cudnn_attn.engines.tiles import Sums, Tiles, tiled
from cudnn_attn.functions.derivative import derivative
from cudnn_attn.functions.evaluation import Evaluation
from cudnn_attn.functions.intervals import stays_in_range
from cudnn_attn.functions.program import with_gradients
from cudnn_attn.functions.strays import strays_of_program
from cudnn_attn.kernels.ranges import check_strays
from cudnn_attn.runtime.target import Target

_TILE_ROWS, _TILE_KEYS = 128, 512


class ReferenceEngine:
    name = "reference"
    version = 1
    ignores_declared_sizes = False
    needs_mask_ranges = True
    features = frozenset(Feature) - {Feature.BATCH_INVARIANT}
    rewrites: Sequence[Quirk[Any, Any]] = (
        # A tree's rewrite may copy pages, and would leave their scales behind.
        dataclasses.replace(WIDEN_FP8, applies=lambda s: s.token_scales),
        TREE_AS_BIAS,
        WIDEN_FP8,
    )

    def refusals(self, spec: Spec, target: Target) -> list[str]:
        return []

    def needs_maxima(self, target: Target) -> bool:
        return False

    def configs(self, spec: Spec, target: Target) -> Sequence[Config]:
        return [DEFAULT]

    def build(self, spec: Spec, target: Target, config: Config, *, dry: bool) -> Pass:
        lowering = Lowering(target, _launch, dry=dry)
        return lowering.finish(self.name, lowering.lower(spec, self.rewrites), needs_bounds=False)


def _launch(spec: Spec, number: int) -> Launch[Args]:
    if spec.tangent:  # any captured float may have one
        spec = spec.replace(score_mod=with_gradients(spec.score_mod))
    compute = _backward if spec.backward else _tangent if spec.tangent else _forward
    return Launch(spec, "tiled PyTorch", tiled(spec, compute))


def _forward(call: Tiles) -> None:
    out, spec = call.view("out"), call.spec
    for rows, key_tiles in _tiles(call):
        q, top = _rows(call, call.q, rows), call.lse_before_keys(rows)
        total = (top != -math.inf).to(call.dtype)
        mixed = q.new_zeros((*q.shape[:-1], spec.d_v))
        for keys in key_tiles:
            capped = _capped(spec, q, _keys(call, call.k, keys))
            scores = _scores(call, capped, rows, keys, checks_indices=True)[0]
            best = scores.amax(-1, keepdim=True)
            if spec.max_scores:
                call.statistic("max_scores")[:, :, rows].clamp_(min=best.float())
            before, top = top, torch.maximum(top, best)
            base = top.where(top != -math.inf, 0)
            weights, decay = (scores - base).exp(), (before - base).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            mixed = mixed * decay + (weights * _kept(call, rows, keys)) @ _keys(call, call.v, keys)
        out[:, :, rows] = (mixed / total).where(total != 0, 0)
        if call.args.lse is not None:
            call.args.lse[..., rows] = (top + total.log())[..., 0]


def _backward(call: Tiles) -> None:
    spec, sums = call.spec, Sums(call)
    for rows, key_tiles in _tiles(call):
        q, dout = _rows(call, call.q, rows), _rows(call, call.view("dout"), rows)
        lse, total = _refined(call, q, rows, key_tiles)
        delta = (dout * _rows(call, call.view("out"), rows)).sum(-1, keepdim=True)
        if spec.dlse:
            delta -= _rows(call, call.statistic("dlse"), rows).where(lse != -math.inf, 0)
        lse = lse.where(lse != -math.inf, 0)
        dq = torch.zeros_like(q)
        for keys in key_tiles:
            k, v = _keys(call, call.k, keys), _keys(call, call.v, keys)
            capped, kept = _capped(spec, q, k), _kept(call, rows, keys)
            scores, modified = _scores(call, capped, rows, keys)
            weights = (scores - lse).exp() / total
            dscores = weights * ((dout @ v.mT) * kept - delta)
            dscores = dscores if modified is None else _before_score_mod(call, modified, dscores)
            if spec.dbias:
                sums.add_to_bias(rows, keys, dscores)
            if spec.softcap:
                dscores = dscores * (1 - (capped / spec.softcap) ** 2)
            dq += dscores @ k
            sums.dk[:, :, keys] += (dscores.mT @ q).unflatten(1, (spec.hg, -1)).sum(2)
            sums.dv[:, :, keys] += ((weights * kept).mT @ dout).unflatten(1, (spec.hg, -1)).sum(2)
        call.view("dq")[:, :, rows] = dq * spec.scale
    sums.dk.mul_(spec.scale)
    sums.write()


def _tangent(call: Tiles) -> None:
    """With `T` the weights times the scores' tangents, the LSE's is the sum of `T` over a row."""
    spec, args = call.spec, call.args
    linear: dict[Name, Name] = {"bias": "dbias", "alibi_slopes": "dslopes"}
    terms = Tiles(spec, args | {name: args[linear[name]] for name in args.present(linear)})
    for rows, key_tiles in _tiles(call):
        q, dq, out = (_rows(call, call.view(name), rows) for name in ("q", "dq", "out"))
        lse, total = _refined(call, q, rows, key_tiles)
        mixed, dlse = torch.zeros_like(out), torch.zeros_like(lse)
        for keys in key_tiles:
            k, v, dk, dv = (_keys(call, call.view(name), keys) for name in KEY_SIDE)
            capped, kept = _capped(spec, q, k), _kept(call, rows, keys)
            scores, modified = _scores(call, capped, rows, keys)
            weights = (scores - lse.where(lse != -math.inf, 0)).exp() / total
            dscores = (dq @ k.mT + q @ dk.mT) * spec.scale
            if spec.softcap:
                dscores = dscores * (1 - (capped / spec.softcap) ** 2)
            dscores = dscores if (added := terms.added(rows, keys)) is None else dscores + added
            dscores = dscores if modified is None else _after_score_mod(call, modified, dscores)
            moved = (weights * dscores).where(weights != 0, 0)
            mixed += (moved * kept) @ v + (weights * kept) @ dv
            dlse += moved.sum(-1, keepdim=True)
        call.view("dout")[:, :, rows] = mixed - dlse * out
        call.statistic("dlse")[:, :, rows] = dlse


def _refined(
    call: Tiles, q: Tensor, rows: slice, key_tiles: list[slice]
) -> tuple[Tensor, Tensor | float]:
    """The LSE is stored in fp32. Where it is this call's own and has lost digits that matter, the
    row's largest score takes its place, with the sum that the weights must be divided by."""
    lse = _rows(call, call.statistic("lse"), rows)
    if not (call.dtype is torch.float64 or call.spec.bias or call.spec.score_mod):
        return lse, 1.0
    top = call.lse_before_keys(rows)
    total = (top != -math.inf).to(call.dtype)
    for keys in key_tiles:
        scores = _scores(call, _capped(call.spec, q, _keys(call, call.k, keys)), rows, keys)[0]
        before, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
        base = top.where(top != -math.inf, 0)
        total = total * (before - base).exp() + (scores - base).exp().sum(-1, keepdim=True)
    is_own = ((top + total.log()).float() == lse) & (total != 0)
    is_own |= has_lost_its_sum(lse, top)
    return top.where(is_own, lse), total.where(is_own, 1)


def _tiles(call: Tiles) -> Iterator[tuple[slice, list[slice]]]:
    for rows, ranges in call.rows_with_keys(_TILE_ROWS):
        firsts = ((j, end) for begin, end in ranges for j in range(begin, end, _TILE_KEYS))
        yield rows, [slice(j, min(j + _TILE_KEYS, end)) for j, end in firsts]


def _rows(call: Tiles, tensor: Tensor, rows: slice) -> Tensor:
    return call.row_tile(tensor, rows).to(call.dtype)


def _keys(call: Tiles, tensor: Tensor, keys: slice) -> Tensor:
    tile = call.key_tile(tensor, keys).to(call.dtype)
    return tile.repeat_interleave(call.spec.h // call.spec.hg, dim=1)


def _capped(spec: Spec, q: Tensor, k: Tensor) -> Tensor:
    scores, cap = (q @ k.mT) * spec.scale, spec.softcap
    return cap * (scores / cap).tanh() if cap else scores


def _scores(
    call: Tiles, capped: Tensor, rows: slice, keys: slice, checks_indices: bool = False
) -> tuple[Tensor, Evaluation | None]:
    """With the score_mod's values, if there is one."""
    added, visible = call.added(rows, keys), call.visible(rows, keys)
    scores, traced = capped if added is None else capped + added, call.args.score_mod
    if traced is None:
        return scores.where(visible, -math.inf), None
    found, inputs = derivative(call.spec.score_mod), (scores, *call.coordinates(rows, keys))
    values, visible = Evaluation(found.steps, traced, inputs), visible & (scores != -math.inf)
    sizes = call.info.b, call.spec.h, call.info.rows, call.info.keys
    if checks_indices and not stays_in_range(traced, sizes):
        steps, strays = strays_of_program(call.spec.score_mod)
        if strays[-1]:
            stray = Evaluation(steps, traced, inputs)[strays[-1]]
            check_strays(stray.where(visible, 0), Fault.SCORE_MOD)
    return values[found.result].where(visible, -math.inf).expand_as(scores), values


def _before_score_mod(call: Tiles, values: Evaluation, dscores: Tensor) -> Tensor:
    """Also adds to the captured tensors' gradients. A hidden score's derivative may be NaN."""
    found = derivative(call.spec.score_mod)
    for load, by in found.by_loads:
        if (gradient := call.args.dcaptured.get(load.args[0])) is not None:
            terms, offsets = (dscores * values[by]).where(dscores != 0, 0), values.offsets(load)
            terms = terms.sum_to_size(offsets.shape).to(gradient.dtype)
            gradient.view(-1).index_put_((offsets.flatten(),), terms.flatten(), accumulate=True)
    return (dscores * values[found.slope]).where(dscores != 0, 0)


def _after_score_mod(call: Tiles, values: Evaluation, dscores: Tensor) -> Tensor:
    """The tangent of its result, from those of its score and of the captured tensors."""
    found = derivative(call.spec.score_mod)
    dscores = dscores * values[found.slope]
    for load, by in found.by_loads:
        if (tangent := call.args.dcaptured.get(load.args[0])) is not None:
            dscores = dscores + values[by] * tangent.take(values.offsets(load))
    return dscores


def _kept(call: Tiles, rows: slice, keys: slice) -> Tensor | float:
    p = call.spec.dropout
    return call.kept(rows, keys).to(call.dtype) / (1 - p) if p else 1.0
