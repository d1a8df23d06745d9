"""Remedies that run padded and packed batches through cuDNN's ragged offsets."""

from ... import layouts
from ...graph.sdpa import offsets_name
from ...graph.spec import QUERY_SIDE, Spec
from ...kernels.ragged import Follows, Move, Rows, move_rows, prepare
from ..base import Runner, Tensors
from . import Lower


def address_by_offsets(spec: Spec, lower: Lower) -> Runner:
    """Turns the caller's lengths into clamped lengths and ragged offsets, on the device."""
    inner = lower(spec)
    axis = layouts.token_axis(spec.order)
    steps = {}
    for name in spec.operands:
        keys = Follows.INDEXED_KEYS if name in ("k", "v") else Follows.KEYS
        stride = spec.stride(name)
        steps[name] = (Follows.QUERIES if name in QUERY_SIDE else keys, stride.batch, stride.token)
    steps["lse"] = (Follows.QUERIES, 0 if spec.packed else spec.s_q * spec.h, spec.h)
    names, strides = [offsets_name(name) for name in steps], list(steps.values())

    def run(tensors: Tensors) -> None:
        q, sides = tensors["q"], tensors["sides"]
        prepared = prepare(
            sides,
            strides,
            band=spec.band,
            packed=spec.packed,
            count=sides.q.starts.shape[0] - 1 if spec.packed else spec.b,
            declared=spec.b,
            batch_kv=spec.b_kv or spec.b,
            rows=(q.shape[axis], tensors["k"].shape[axis]),
            limits=(spec.s_q, spec.s_kv),
            device=q.device,
        )
        table = prepared.table
        added = {"prepared": prepared, "lens_q": table.lens_q, "lens_kv": table.lens_kv}
        inner(tensors | added | dict(zip(names, prepared.offsets, strict=True)))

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
        sizes = {"b": tensors["prepared"].sequences, "s": spec.s_q, "h": spec.h, "t": lse.shape[-1]}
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
        _, count, table, _ = tensors["prepared"]
        lse, staged = Rows(tensors["lse"], lse_axes), stage(tensors)
        if spec.dense_lse:
            move_rows([Move(staged, 0, table.lens_q, lse, table.starts_q, hidden_lse=1)], count)
        else:
            move = Move(staged, table.begin_q, table.end_q, lse, table.begin_q, hidden_lse=1)
            move_rows([move], count)
        inner(tensors | {"lse": staged.tensor})
        dq, dk, dv = (Rows(tensors[name], spec.order) for name in spec.results)
        keys = table.begin_kv, table.end_kv
        move_rows([Move(dq, table.begin_q, table.end_q), Move(dk, *keys), Move(dv, *keys)], count)

    return backward if spec.backward else forward
