"""Remedies that run padded and packed batches through cuDNN's ragged offsets."""

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import GRADIENTS, QUERY_SIDE, Name
from cudnn_attn.engines.cudnn.graph.sdpa import offsets_name
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.kernels.ragged import Follows, Move, Offsets, move_rows, prepare
from cudnn_attn.kernels.structs import Rows


def can_reorder(spec: GraphSpec) -> bool:
    """Whether the offsets and the lengths are the only operands that are indexed by sequence."""
    numbered = spec.bias or spec.dropout or spec.needs_score_mod or spec.dense_lse
    return spec.backward and spec.ragged and not numbered


def declare_half_the_keys(spec: GraphSpec, lower: Lower) -> Runner:
    """The frontend uses their number only to size each query head's dk and dv, as if in fp32."""
    return lower(spec.replace(tokens_kv=-(-spec.tokens_kv // 2)))


def address_by_offsets(spec: GraphSpec, lower: Lower) -> Runner:
    """Turns the caller's lengths into clamped lengths and ragged offsets, on the device."""
    inner = lower(spec)
    batch_axis, reach = spec.order.find("b"), spec.reach
    names = [name for name in spec.operands if name in QUERY_SIDE or not spec.page_size]
    follows: dict[Name, Follows] = {
        name: Follows.QUERIES if name in QUERY_SIDE else Follows.KEYS for name in names
    }
    if spec.b_kv:
        follows |= {"k": Follows.INDEXED_KEYS, "v": Follows.INDEXED_KEYS}
    operands = [(n, offsets_name(n), follows[n], spec.stride(n).token) for n in names]

    def run(args: GraphArgs) -> None:
        info = args.batch(spec.order)
        steps = {
            key: Offsets(side, 0 if spec.packed else args[name].stride(batch_axis), token)
            for name, key, side, token in operands
        }
        lse_step = 0 if spec.packed else info.rows * spec.h
        steps[offsets_name("lse")] = Offsets(Follows.QUERIES, lse_step, spec.h)
        distinct = tuple(dict.fromkeys(steps.values()))
        made = prepare(
            info,
            distinct,
            reach,
            declared=spec.b,
            skip_up_to=spec.skip_up_to,
            longest_first=spec.longest_first,
            cut_front=spec.can_cut_front,
        )
        offsets = {key: made.offsets[distinct.index(step)] for key, step in steps.items()}
        staged = args.bind(offsets | {"lens_q": made.lens_q, "lens_kv": made.lens_kv})
        staged.ragged = made
        inner(staged)

    return run


def clear_bias_padding(spec: GraphSpec, lower: Lower) -> Runner:
    inner = lower(spec)

    def run(args: GraphArgs) -> None:
        bias, ragged = args["bias"], args.ragged

        def beyond(column: Tensor, size: int) -> Tensor:
            lens = column.view(torch.int32)[: max(len(bias), ragged.sequences), None]
            lens = lens if len(bias) > 1 else lens.amax(0, keepdim=True)
            return torch.arange(size, device=bias.device) >= lens

        padding = beyond(ragged.lens_kv, bias.shape[3])[:, None, None, :]
        if bias.shape[2] > 1:
            padding = padding | beyond(ragged.lens_q, bias.shape[2])[:, None, :, None]
        inner(args | {"bias": bias.masked_fill(padding, 0).contiguous()})

    return run


def fill_idle_rows(spec: GraphSpec, lower: Lower) -> Runner:
    """Writes the rows that cuDNN leaves out, and carries the LSE to or from its token-major form.

    On its way into a backward, an LSE of -inf becomes +inf, which makes every weight exactly 0.
    """
    inner = lower(spec)
    lse_axes = layouts.lse_axes(spec.order)
    staged_axes = "bhs" if spec.dense_lse else "th" if spec.packed else "bsh"

    def stage(lse: Tensor) -> Tensor:
        b, rows = (spec.b, spec.declared_rows) if spec.dense_lse else (len(lse), lse.shape[-1])
        sizes = {"b": b, "h": spec.h, "s": rows, "t": rows}
        return lse.new_empty([sizes[axis] for axis in staged_axes])

    def forward(args: GraphArgs) -> None:
        count, table, lse = args.ragged.sequences, args.ragged.table, args.lse
        queries = count, table.begin_q, table.end_q
        moves = [Move.of(args.out, spec.order, *queries)]
        if lse is not None:
            args = args | {"lse": stage(lse)}
            origin = Rows.of(args["lse"], staged_axes)
            moves.append(Move.of(lse, lse_axes, *queries, origin, table.begin_q))
        inner(args)
        move_rows(args.q.device, *moves)

    def backward(args: GraphArgs) -> None:
        count, table, device = args.ragged.sequences, args.ragged.table, args.q.device
        queries, keys = (count, table.begin_q, table.end_q), (count, table.begin_kv, table.end_kv)
        lse, staged = Rows.of(args["lse"], lse_axes), stage(args["lse"])
        rows = (count, 0, table.lens_q) if spec.dense_lse else queries
        source = table.starts_q if spec.dense_lse else table.begin_q
        move_rows(device, Move.of(staged, staged_axes, *rows, lse, source, hidden_lse=1))
        inner(args | {"lse": staged})
        spans = zip(GRADIENTS, (queries, keys, keys), strict=True)
        move_rows(device, *(Move.of(args[name], spec.order, *span) for name, span in spans))

    return backward if spec.backward else forward
