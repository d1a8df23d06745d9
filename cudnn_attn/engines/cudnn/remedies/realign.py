"""The remedy that moves the diagonal of a ragged batch, by a shift that only the device knows."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import QUERY_SIDE, Name, Tensors
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.engines.cudnn.remedies.dense import worth_prepending
from cudnn_attn.kernels.ragged import Move, move_rows
from cudnn_attn.kernels.ranges import check_lengths
from cudnn_attn.kernels.structs import Rows
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans


def worth_realigning(spec: GraphSpec) -> bool:
    """Judged by the mean length, if the sequences fill their tensors."""
    if not spec.band.per_sequence_offset and not spec.band.high:
        return False
    s_q, s_kv = spec.s_q, spec.s_kv
    if spec.by_tokens and not spec.dropout:  # a dropout mask must not follow the token counts
        s_q, s_kv = min(s_q, spec.tokens_q // spec.b), min(s_kv, spec.tokens_kv // spec.b)
    return worth_prepending(spec.band.hull, s_q, s_kv)


def realign_queries(spec: GraphSpec, lower: Lower) -> Runner:
    """Copies each sequence's queries to where the band's edge is its top-left diagonal.

    A shift down prepends rows of zeros. A shift up drops rows, and only those that see no key.
    """
    band, by_sequence = spec.band, spec.band.per_sequence_offset
    edge = band.low if band.high is None else band.high
    assert edge is not None
    growth = max(edge, 0)
    # Under bottom-right alignment a sequence ends up with `len_kv + edge` queries.
    s_q = (spec.s_kv if by_sequence else spec.s_q) + growth
    tokens = (spec.tokens_kv if by_sequence else spec.tokens_q) + spec.b * growth
    by_row = spec.bias is not None and not spec.bias.one_row
    moved = spec.replace(
        s_q=s_q,
        tokens_q=tokens if spec.by_tokens else 0,
        band=replace(band.shifted(-edge), per_sequence_offset=False),
        bias=spec.bias._replace(b=spec.b) if spec.bias and by_row else spec.bias,
    )
    inner = lower(moved.copied(*QUERY_SIDE))
    axes: dict[Name, str] = {name: spec.order for name in spec.operands if name in QUERY_SIDE}
    if spec.lse:
        axes["lse"] = layouts.lse_axes(spec.order)
    results = ("dq",) if spec.backward else ("out", "lse")

    def run(args: GraphArgs) -> None:
        info = args.batch(spec.order)
        check_lengths(info)  # the kernels get other lengths
        q, kv, count = Spans.of_queries(info), Spans.of_keys(info), info.b
        if spec.can_cut_front:  # the new rows would see the keys behind the window
            kv, info = _from_first_seen_key(spec, q, kv, info)
        shift = kv.lens - q.lens + edge if by_sequence else torch.full_like(q.lens, edge)
        lens = (q.lens + shift).clamp(min=0).where(q.lens > 0, 0)
        starts, bounds = torch.zeros_like(lens), None
        rows = info.keys if by_sequence else info.rows
        rows += (count if spec.packed else 1) * growth
        if spec.packed:
            bounds = torch.cat([starts[:1], lens.cumsum(0)])
            starts = bounds[:-1]
        # Each sequence's copied rows: where they begin and end after the move, and before it.
        after, before = torch.minimum(shift.clamp(min=0), lens), (-shift).clamp(min=0)
        before = q.starts + torch.minimum(before, q.lens)
        table = torch.stack([starts + after, starts + lens, before, q.starts + q.lens]).int()
        new_begin, new_end, old_begin, old_end = (row.data_ptr() for row in table)

        grown, going, coming = Tensors(), [], []
        for name, order in axes.items():
            sizes = zip(order, args[name].shape, strict=True)
            grown[name] = args[name].new_empty([rows if a in "st" else n for a, n in sizes])
            old, new = (args[name], order), (grown[name], order)
            if name in results:
                coming.append(Move.of(*old, count, old_begin, old_end, Rows.of(*new), new_begin))
            else:
                going.append(Move.of(*new, count, new_begin, new_end, Rows.of(*old), old_begin))
        if by_row:
            grown["bias"] = _shift_rows(args["bias"], shift, s_q)
            if spec.dbias:
                grown["dbias"] = torch.empty_like(grown["bias"])
        move_rows(info.device, *going)
        after_move = info._replace(rows=rows, starts_q=bounds, lens_q=lens, limit_q=None)
        inner((args | grown).with_seqlens(after_move))
        move_rows(info.device, *coming)
        if by_row and spec.dbias:
            dbias = _shift_rows(grown["dbias"], -shift, spec.s_q)
            args["dbias"].copy_(dbias.sum_to_size(args["dbias"].shape))

    return run


def _from_first_seen_key(
    spec: GraphSpec, q: Spans, kv: Spans, info: SeqlenInfo
) -> tuple[Spans, SeqlenInfo]:
    unseen = (kv.lens - q.lens + (spec.band.low or 0)).clamp(min=0).minimum(kv.lens)
    kv = kv._replace(starts=kv.starts + unseen, lens=kv.lens - unseen)
    starts = pad(kv.starts, (0, 1), value=kv.rows) if kv.packed else kv.starts
    return kv, info._replace(starts_kv=starts, lens_kv=kv.lens)


def _shift_rows(bias: Tensor, shift: Tensor, rows: int) -> Tensor:
    """A bias of `rows` rows for each sequence, moved down by its shift, with zeros in the gaps."""
    _, heads, length, keys = bias.shape
    source = (torch.arange(rows, device=bias.device) - shift[:, None])[:, None, :, None]
    index = source.clamp(0, length - 1)
    moved = bias.expand(len(shift), -1, -1, -1).gather(2, index.expand(-1, heads, -1, keys))
    return moved.masked_fill_(index != source, 0)
