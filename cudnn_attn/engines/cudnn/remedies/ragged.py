"""Remedies that run padded and packed batches through cuDNN's ragged offsets."""

import cudnn
import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.base import Runner, Tensors
from cudnn_attn.engines.cudnn.graph.sdpa import offsets_name
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import QUERY_SIDE, Spec
from cudnn_attn.kernels.ragged import Follows, Move, move_rows, prepare
from cudnn_attn.kernels.structs import Rows
from cudnn_attn.sequences.spans import Extent


def can_reorder(spec: Spec) -> bool:
    """Nothing but the offsets may know a sequence by its number."""
    numbered = spec.bias or spec.dropout or spec.written or spec.dense_lse
    return spec.backward and spec.ragged and not numbered


def has_idle_workspace(spec: Spec) -> bool:
    """Each query head's dk and dv are kept in the input's dtype, in room that is sized for fp32."""
    grouped = spec.backward and spec.by_tokens and spec.h > spec.hg
    return grouped and cudnn.__version__.startswith("1.35.")


def declare_half_the_keys(spec: Spec, lower: Lower) -> Runner:
    """That frontend uses their number for this room alone."""
    return lower(spec.but(tokens_kv=-(-spec.tokens_kv // 2)))


def address_by_offsets(spec: Spec, lower: Lower) -> Runner:
    """Turns the caller's lengths into clamped lengths and ragged offsets, on the device."""
    inner = lower(spec)
    batch_axis = spec.order.find("b")
    names = [name for name in spec.operands if name in QUERY_SIDE or not spec.page_size]
    follows = {name: Follows.QUERIES if name in QUERY_SIDE else Follows.KEYS for name in names}
    if spec.b_kv:
        follows |= {"k": Follows.INDEXED_KEYS, "v": Follows.INDEXED_KEYS}
    operands = [(n, offsets_name(n), follows[n], spec.stride(n).token) for n in names]

    def run(tensors: Tensors) -> None:
        q, sides = tensors["q"], tensors["sides"]
        extent = Extent.of(q, tensors["k"], sides, spec.order)
        steps = {
            key: (side, 0 if spec.packed else tensors[name].stride(batch_axis), token)
            for name, key, side, token in operands
        }
        lse_step = 0 if spec.packed else extent.rows * spec.h
        steps[offsets_name("lse")] = (Follows.QUERIES, lse_step, spec.h)
        distinct = list(dict.fromkeys(steps.values()))
        prepared = prepare(
            sides,
            distinct,
            band=spec.reach,
            extent=extent,
            declared=spec.b,
            limits=(spec.s_q, spec.s_kv),
            longest_first=spec.longest_first,
            served=tensors.get("served", 0),
            device=q.device,
        )
        added: Tensors = {key: prepared.offsets[distinct.index(s)] for key, s in steps.items()}
        added |= {"prepared": prepared, "lens_q": prepared.lens_q, "lens_kv": prepared.lens_kv}
        inner(tensors | added)

    return run


def clear_bias_padding(spec: Spec, lower: Lower) -> Runner:
    inner = lower(spec)

    def run(tensors: Tensors) -> None:
        bias, prepared = tensors["bias"], tensors["prepared"]

        def beyond(column: Tensor, size: int) -> Tensor:
            lens = column.view(torch.int32)[: prepared.sequences, None]
            lens = lens if len(bias) > 1 else lens.amax(0, keepdim=True)
            return torch.arange(size, device=bias.device) >= lens

        padding = beyond(prepared.lens_kv, bias.shape[3])[:, None, None, :]
        if bias.shape[2] > 1:
            padding = padding | beyond(prepared.lens_q, bias.shape[2])[:, None, :, None]
        inner(tensors | {"bias": bias.masked_fill(padding, 0).contiguous()})

    return run


def fill_idle_rows(spec: Spec, lower: Lower) -> Runner:
    """Writes the rows that cuDNN leaves out, and carries the LSE to or from its token-major form.

    On its way into a backward, an LSE of -inf becomes +inf, which makes every weight exactly 0.
    """
    inner = lower(spec)
    lse_axes = layouts.lse_axes(spec.order)
    staged_axes = "bhs" if spec.dense_lse else "th" if spec.packed else "bsh"

    def stage(tensors: Tensors) -> Rows:
        lse = tensors["lse"]
        b, rows = (spec.b, spec.s_q) if spec.dense_lse else (lse.shape[0], lse.shape[-1])
        sizes = {"b": b, "h": spec.h, "s": rows, "t": rows}
        return Rows(lse.new_empty([sizes[axis] for axis in staged_axes]), staged_axes)

    def forward(tensors: Tensors) -> None:
        table = tensors["prepared"].table
        moves = [Move(Rows(tensors["out"], spec.order), table.begin_q, table.end_q)]
        if spec.lse:
            lse, staged = Rows(tensors["lse"], lse_axes), stage(tensors)
            moves.append(Move(lse, table.begin_q, table.end_q, staged, table.begin_q))
            tensors = tensors | {"lse": staged.tensor}
        inner(tensors)
        move_rows(moves, tensors["prepared"].sequences)

    def backward(tensors: Tensors) -> None:
        count, table, *_ = tensors["prepared"]
        lse, staged = Rows(tensors["lse"], lse_axes), stage(tensors)
        if spec.dense_lse:
            move = Move(staged, 0, table.lens_q, lse, table.starts_q, hidden_lse=1)
        else:
            move = Move(staged, table.begin_q, table.end_q, lse, table.begin_q, hidden_lse=1)
        move_rows([move], count)
        inner(tensors | {"lse": staged.tensor})
        dq, dk, dv = (Rows(tensors[name], spec.order) for name in spec.results)
        keys = table.begin_kv, table.end_kv
        move_rows([Move(dq, table.begin_q, table.end_q), Move(dk, *keys), Move(dv, *keys)], count)

    return backward if spec.backward else forward
