"""Learned sink logits, for an engine whose kernels have none."""

import math

import torch

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import A, Runner
from cudnn_attn.engines.rewrites.base import Kind, Lower, Quirk, S
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.merge import MERGE_STATES, SINK_TERMS, merge_states
from cudnn_attn.kernels.ragged import Move, move_rows, prepare
from cudnn_attn.sequences.spans import Spans


def merge_sink_logits(spec: S, lower: Lower[S, A]) -> Runner[A]:
    """A sink is a part with one logit and no value. A backward needs only the LSE that has it."""
    inner = lower(spec.replace(sink_logits=False, lse=True))

    def run(args: A) -> None:
        staged = with_lse(args, spec.order)
        inner(staged)
        logits = args["sink_logits"].float()[:, None]
        merge_states(staged.out, staged["lse"], None, logits, spec.order)
        if spec.lse:
            hide_padding(args, spec.order)

    return inner if spec.backward else run


def hide_padding(args: Args, order: str) -> None:
    """Puts the LSE of padding rows back to -inf, since they have no sink either."""
    lse, info = args["lse"], args.seqlens
    if info is None or not info.pads_queries or not lse.numel():
        return
    if not lse.is_cuda:
        padding = ~Spans.of_queries(info).real()
        lse.masked_fill_(padding if info.packed_q else padding[:, None], -math.inf)
        return
    # With the queries as their own keys, no real row is left out for seeing no key.
    own = info._replace(starts_kv=info.starts_q, lens_kv=info.lens_q, limit_kv=info.limit_q)
    own = own._replace(keys=info.rows, packed_kv=info.packed_q, kv_batch_index=None)
    spans = prepare(own, (), Band(), declared=info.b)
    real = spans.table.begin_q, spans.table.end_q
    move_rows(info.device, Move.of(lse, layouts.lse_axes(order), info.b, *real))


def with_lse(args: A, order: str) -> A:
    if args.lse is not None:
        return args
    shape = layouts.lse_shape(order, args.q.shape)
    return args | {"lse": args.q.new_empty(shape, dtype=torch.float32)}


SINK_LOGITS: Quirk[Spec, Args] = Quirk(
    "sink logits are refused with one query and in a ragged backward",
    "a small kernel joins them to the result",
    kind=Kind.REFUSED,
    applies=lambda s: s.sink_logits,
    remedy=merge_sink_logits,
    kernels=(MERGE_STATES, SINK_TERMS),
    test="sink_logits",
)
