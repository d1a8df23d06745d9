"""The remedy that moves the diagonal of a ragged batch, by a shift that only the device knows."""

from dataclasses import replace

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.base import Runner, Tensors
from cudnn_attn.engines.cudnn.remedies.dense import worth_prepending
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import QUERY_SIDE, Spec
from cudnn_attn.kernels.ragged import Move, move_rows
from cudnn_attn.kernels.structs import Rows
from cudnn_attn.sequences import Side, Sides
from cudnn_attn.sequences.spans import Extent


def worth_realigning(spec: Spec) -> bool:
    """Judged by the mean length that the tensors have room for."""
    if not spec.band.floating and not spec.band.high:
        return False
    s_q, s_kv = spec.s_q, spec.s_kv
    if spec.by_tokens and not spec.dropout:  # a dropout mask must not follow the token counts
        s_q, s_kv = min(s_q, spec.tokens_q // spec.b), min(s_kv, spec.tokens_kv // spec.b)
    return worth_prepending(spec.band.hull, s_q, s_kv)


def realign_queries(spec: Spec, lower: Lower) -> Runner:
    """Copies each sequence's queries to where the band's edge is its top-left diagonal.

    A shift down puts idle rows in front. A shift up drops rows, and only those that see no key.
    """
    band = spec.band
    edge = band.low if band.high is None else band.high
    assert edge is not None
    growth = max(edge, 0)
    # With a floating band, the moved queries number `len_kv + edge`, so they take the keys' room.
    s_q = (spec.s_kv if band.floating else spec.s_q) + growth
    tokens = (spec.tokens_kv if band.floating else spec.tokens_q) + spec.b * growth
    by_row = spec.bias is not None and not spec.bias.one_row
    moved = spec.but(
        s_q=s_q,
        tokens_q=tokens if spec.by_tokens else 0,
        band=replace(band.shifted(-edge), floating=False),
        bias=spec.bias._replace(b=spec.b) if spec.bias and by_row else spec.bias,
    )
    inner = lower(moved.copied(*QUERY_SIDE))
    axes = {name: spec.order for name in spec.operands if name in QUERY_SIDE}
    if spec.lse:
        axes["lse"] = layouts.lse_axes(spec.order)
    results = axes.keys() & (("dq",) if spec.backward else ("out", "lse"))

    def run(tensors: Tensors) -> None:
        sides = tensors["sides"]
        extent = Extent.of(tensors["q"], tensors["k"], sides, spec.order)
        q, kv = extent.spans(sides, (spec.s_q, spec.s_kv), tensors["q"].device)
        rows, keys = extent.rows, extent.keys
        count = len(q.lens)
        shift = kv.lens - q.lens + edge if band.floating else torch.full_like(q.lens, edge)
        lens = (q.lens + shift).clamp(min=0)
        starts, bounds, room = (
            torch.zeros_like(lens),
            None,
            (keys if band.floating else rows) + growth,
        )
        if spec.packed:
            bounds = torch.cat([starts[:1], lens.cumsum(0)])
            starts, room = bounds[:-1], (keys if band.floating else rows) + count * growth
        # Each sequence's copied rows: where they begin and end after the move, and before it.
        after, before = torch.minimum(shift.clamp(min=0), lens), (-shift).clamp(min=0)
        before = q.starts + torch.minimum(before, q.lens)
        table = torch.stack([starts + after, starts + lens, before, q.starts + q.lens]).int()
        new_begin, new_end, old_begin, old_end = (row.data_ptr() for row in table)

        grown, going, coming = {}, [], []
        for name, order in axes.items():
            sizes = zip(order, tensors[name].shape, strict=True)
            grown[name] = tensors[name].new_empty([room if a in "st" else n for a, n in sizes])
            old, new = Rows(tensors[name], order), Rows(grown[name], order)
            if name in results:
                coming.append(Move(old, old_begin, old_end, new, new_begin))
            else:
                going.append(Move(new, new_begin, new_end, old, old_begin))
        if by_row:
            grown["bias"] = _shift_rows(tensors["bias"], shift, s_q)
            if spec.dbias:
                grown["dbias"] = torch.empty_like(grown["bias"])
        move_rows(going, count)
        moved_sides = Sides(Side(bounds, lens), sides.kv, sides.kv_batch_index)
        inner(tensors | grown | {"sides": moved_sides})
        move_rows(coming, count)
        if by_row and spec.dbias:
            dbias = _shift_rows(grown["dbias"], -shift, spec.s_q)
            tensors["dbias"].copy_(dbias.sum_to_size(tensors["dbias"].shape))

    return run


def _shift_rows(bias: Tensor, shift: Tensor, rows: int) -> Tensor:
    """A bias of `rows` rows for each sequence, moved down by its shift, with zeros in the gaps."""
    _, heads, length, keys = bias.shape
    source = (torch.arange(rows, device=bias.device) - shift[:, None])[:, None, :, None]
    index = source.clamp(0, length - 1)
    moved = bias.expand(len(shift), -1, -1, -1).gather(2, index.expand(-1, heads, -1, keys))
    return moved.masked_fill_(index != source, 0)
