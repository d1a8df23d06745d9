"""Runs a packed or a padded batch on PyTorch's varlen FlashAttention-2."""

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import layouts
from cudnn_attn.engines import maxima
from cudnn_attn.engines.args import GRADIENTS, INPUTS, Args, Name
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.rewrites.base import Launch
from cudnn_attn.engines.spec import Spec
from cudnn_attn.engines.torch.operators import aligned_rows, flash_backward, flash_forward
from cudnn_attn.kernels.ragged import Move, RaggedOffsets, move_rows, prepare
from cudnn_attn.kernels.ranges import check_lengths
from cudnn_attn.kernels.structs import Rows
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

NAME = "varlen flash_attention"
_TILE = 128  # tokens


def takes(spec: Spec) -> bool:
    return not (spec.b_kv or spec.page_size) and (not spec.band.bounded or spec.band.holds_diagonal)


def launch(spec: Spec, other: Launch[Args]) -> Launch[Args]:
    """The operator's diagonal is the bottom-right one. `other` runs any other band."""
    varlen, band = _varlen(spec), spec.band
    if not band.bounded or band.per_sequence_offset or spec.kind.same_lengths:
        return Launch(spec, NAME, varlen)

    def run(args: Args) -> None:
        if _has_same_lengths(info := args.batch(spec.order)):
            return varlen(args)
        check_lengths(info)
        return other.run(args)

    return Launch(spec, f"{NAME} in self-attention, else {other.kernel}", run)


def _has_same_lengths(info: SeqlenInfo) -> bool:
    return info.shared and info.rows == info.keys


def _varlen(spec: Spec) -> Runner[Args]:
    band, order, lse_axes = spec.band, spec.order, layouts.lse_axes(spec.order)
    is_causal = band.low is None and band.high == 0
    window, guess = None, maxima.Guess()
    if band.bounded and not is_causal:
        window = -1 if band.low is None else -band.low, -1 if band.high is None else band.high

    def by_token(x: Tensor) -> Tensor:
        return layouts.as_bhsd(x, order).transpose(1, 2)

    def rounded(max_q: int, max_kv: int) -> maxima.Bounds:
        """Never 1, where the operator folds a group's heads into the query. It closes an open
        window at `max_kv`, which must then reach past every query."""
        max_kv = max_kv if window is None else max(max_q, max_kv)
        return round_up(max(max_q, 1), _TILE), round_up(max(max_kv, 1), _TILE)

    def run(args: Args) -> None:
        info = args.batch(order)
        made = prepare(info.bounded(info.longest_q, info.longest_kv), (), band, declared=info.b)
        is_gapless = info.packed_q and _has_same_lengths(info) and info.lens_q is None
        bounds = (made.rows("begin_q"),) * 2 if is_gapless else _with_gaps(made, info)
        queries = info.b, made.table.begin_q, made.table.end_q
        keys = info.b, made.table.begin_kv, made.table.end_kv

        def flat(name: Name) -> Tensor:
            return aligned_rows(by_token(args[name]).flatten(0, 1))

        def keep(name: Name, found: Tensor) -> None:
            shaped = found if spec.packed else found.unflatten(0, (info.b, -1))
            args.take(name, shaped if spec.packed else shaped.permute(*map("bshd".index, order)))

        def forward(longest: maxima.Bounds) -> None:
            operands, sizes = tuple(map(flat, INPUTS)), (*bounds, *longest)
            out, lse = flash_forward(operands, sizes, spec.scale, is_causal, window)
            keep("out", out)
            moves = [Move.of(args.out, order, *queries)]
            if args.lse is not None:
                origin = lse if spec.packed else lse.unflatten(1, (info.b, -1)).transpose(0, 1)
                rows = Rows.of(origin, lse_axes)
                moves.append(Move.of(args.lse, lse_axes, *queries, rows, made.table.begin_q))
            move_rows(info.device, *moves)

        if not spec.backward:
            return guess.run(info, rounded, forward)
        lse = args["lse"] if spec.packed else args["lse"].transpose(0, 1).flatten(1).contiguous()
        operands = flat("dout"), *map(flat, INPUTS), flat("out"), lse
        sizes = *bounds, *rounded(*maxima.longest(info))
        found = flash_backward(operands, sizes, spec.scale, is_causal, window)
        for name, gradient in zip(GRADIENTS, found, strict=True):
            keep(name, gradient)
        spans = zip(GRADIENTS, (queries, keys, keys), strict=True)
        return move_rows(info.device, *(Move.of(args[name], order, *span) for name, span in spans))

    return run


def _with_gaps(made: RaggedOffsets, info: SeqlenInfo) -> tuple[Tensor, Tensor]:
    """`cu_seqlens` has no gaps, so the unused queries after each sequence become a sequence with
    no keys, and its unused keys one with no queries."""
    begin_q, end_q, begin_kv, end_kv = map(made.rows, ("begin_q", "end_q", "begin_kv", "end_kv"))
    of_q = torch.stack([begin_q, end_q, begin_q.roll(-1)], 1)
    of_kv = torch.stack([begin_kv, end_kv, end_kv], 1)
    if not info.packed_q:
        entry = torch.arange(info.b + 1, dtype=torch.int32, device=info.device)[:, None]
        of_q, of_kv = of_q + entry * info.rows, of_kv + entry * info.keys
        of_q[:, 2] += info.rows
    return of_q.flatten()[:-2], of_kv.flatten()[:-2]
