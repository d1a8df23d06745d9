"""The remedy for sink tokens, the first keys that stay visible beside a window."""

from dataclasses import replace

import torch

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.args import KEY_SIDE, Names, Tensors
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.engines.rewrites.sinks import with_lse
from cudnn_attn.kernels.merge import merge_states
from cudnn_attn.sequences.spans import Spans


def can_split(spec: GraphSpec) -> bool:
    """A bias or a mask is read for every score anyway, and a dropout mask follows its graph."""
    return bool(spec.band.sinks) and not (spec.bias or spec.mask or spec.score_mod or spec.dropout)


def split_off_sink_tokens(spec: GraphSpec, lower: Lower) -> Runner:
    """One launch for the window, and one for the sinks that lie to the left of it."""
    band, axis = spec.band, layouts.token_axis(spec.order)
    assert band.low is not None
    count, left = band.sinks, Band(high=band.low - 1, origin=band.origin)
    if spec.ragged:  # with the keys cut short, the lengths no longer tell where the diagonal is
        few = spec.viewed(
            s_kv=round_up(count, max(spec.page_size, 128)),
            band=replace(left, per_sequence_offset=True),
            shifts=True,
        )
    else:
        few = spec.viewed(s_kv=count, band=left.within(spec.s_q, count)).copied("dk", "dv")
    window = lower(spec.replace(band=replace(band, sinks=0), lse=True))
    sinks = lower(few.replace(lse=True))
    summed: Names = spec.results if spec.backward else ("out", "lse")

    def run(args: GraphArgs) -> None:
        args = with_lse(args, spec.order)
        window(args)
        if spec.ragged:
            part = _cut_short(spec, args)
        else:
            names = args.present(KEY_SIDE)
            part = args | {name: args[name].narrow(axis, 0, count) for name in names}
        own: Tensors = {name: part[name].new_empty(part[name].shape) for name in summed}
        sinks(part | own)
        if not spec.backward:
            return merge_states(args.out, args["lse"], own["out"], own["lse"], spec.order)
        for name in summed:
            part[name].add_(own[name])

    return run


def _cut_short(spec: GraphSpec, args: GraphArgs) -> GraphArgs:
    """With only the sinks left of some query's window, and the offset that each diagonal had."""
    info, band = args.batch(spec.order), spec.band
    queries, keys = Spans.of_queries(info).lens, Spans.of_keys(info).lens
    shifts = torch.zeros(spec.b, dtype=torch.int32, device=info.device)
    if band.per_sequence_offset:
        shifts[: info.b] = keys - queries
    lens = keys.minimum(queries + shifts[: info.b] + ((band.low or 0) - 1))
    info = info._replace(lens_kv=lens.clamp(0, band.sinks))
    return args.with_seqlens(info).bind({"shifts": shifts})
