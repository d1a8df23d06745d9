"""Runs a ragged backward on a graph that declares little more than the call has.

The small kernels around it launch CTAs for every declared token of every declared sequence.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.runtime.memo import Memo
from cudnn_attn.sequences.lengths import is_capturing
from cudnn_attn.sequences.seqlen_info import SeqlenInfo, Side

CHEAP_ROWS = 2**18  # declared tokens times heads, whose CTAs take about 40 microseconds


class _Copy(NamedTuple):
    source: Tensor  # held, so that no other tensor gets its id
    version: int
    values: Tensor
    done: torch.cuda.Event


_copies = Memo[int, _Copy](64)


def may_declare_too_much(spec: GraphSpec) -> bool:
    """A bias or a mask bounds the lengths already, and a dropout mask follows the declared ones."""
    is_training = spec.backward or (spec.packed and spec.descriptor.is_training)
    is_large = spec.b * max(spec.s_q, spec.s_kv) * spec.h > CHEAP_ROWS
    is_free = not (spec.bias or spec.mask or spec.dropout)
    return is_training and spec.by_tokens and is_large and is_free


def declare_less(spec: GraphSpec, lower: Lower) -> Runner:
    """With no `max_len`, the forward starts a copy of the lengths to the host. The backward waits
    only for that copy, so the GPU keeps the work that was queued since."""

    @functools.cache
    def declaring(b: int, s_q: int, s_kv: int) -> Runner:
        slopes_b = b if spec.slopes_b > 1 else spec.slopes_b
        return lower(spec.replace(b=b, s_q=s_q, s_kv=s_kv, slopes_b=slopes_b))

    whole = declaring(spec.b, spec.s_q, spec.s_kv)

    def forward(args: GraphArgs) -> None:
        sides = filter(None, _unbounded(args.batch(spec.order), spec.h))
        for column in {id(x): x for x in map(_column, sides)}.values():
            _start_copy(column)
        whole(args)

    def backward(args: GraphArgs) -> None:
        info = args.batch(spec.order)
        b = min(_power_of_2(max(info.b, 4)), spec.b)
        least, (of_q, of_kv) = max(CHEAP_ROWS // (2 * b * spec.h), 128), _unbounded(info, spec.h)
        s_q = min(_power_of_2(max(_longest(of_q) if of_q else info.longest_q, least)), spec.s_q)
        s_kv = min(
            _power_of_2(max(_longest(of_kv) if of_kv else info.longest_kv, least)), spec.s_kv
        )
        if info.packed_q:
            args = args.with_seqlens(info.bounded(s_q, s_kv))
        declaring(b, s_q, s_kv)(args)

    return backward if spec.backward else forward


def _unbounded(info: SeqlenInfo, heads: int) -> tuple[Side | None, Side | None]:
    """The sides whose longest sequence is worth reading."""
    is_large = info.b * max(info.rows, info.keys) * heads > CHEAP_ROWS
    if not (info.packed_q and is_large and info.device.type == "cuda") or is_capturing(info.device):
        return None, None
    of_q, of_kv = info.max_len_q is None, info.max_len_kv is None
    return info.side_q if of_q else None, info.side_kv if of_kv else None


def _column(side: Side) -> Tensor:
    column = side.starts if side.lens is None else side.lens
    assert column is not None
    return column


def _version(column: Tensor) -> int:
    return 0 if column.is_inference() else column._version


def _start_copy(column: Tensor) -> _Copy:
    copy = _Copy(column, _version(column), column.to("cpu", non_blocking=True), torch.cuda.Event())
    copy.done.record()
    return _copies.keep(id(column), copy)


def _longest(side: Side) -> int:
    copy = _copies.get(id(column := _column(side)))
    if copy is None or copy.version != _version(column):
        copy = _start_copy(column)
    copy.done.synchronize()
    return int((copy.values.diff() if side.lens is None else copy.values).max())


def _power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
