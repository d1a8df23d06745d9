"""A backward over a padded or packed batch, whose lengths are read back and become a mask."""

import functools

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.args import KEY_SIDE, Args, Names, Tensors
from cudnn_attn.engines.base import Runner
from cudnn_attn.engines.flex.kernel import BlockMaskPlan, FlexKernel
from cudnn_attn.engines.rewrites.unseen import isolated
from cudnn_attn.sequences.spans import KeyRanges, Spans

_INPUTS: Names = ("q", "k", "v", "out", "dout")


def with_lengths(kernel: FlexKernel) -> Runner[Args]:
    """Every layer of a step has the same lengths, so the last plan of tiles is kept."""
    spec = kernel.spec
    last: list[tuple[object, BlockMaskPlan]] = []

    def run(args: Args) -> None:
        info = args.batch(spec.order)
        q, kv, batch = Spans.of_queries(info), Spans.of_keys(info), 1 if spec.packed else info.b
        values = torch.stack([q.starts, kv.starts, q.lens, kv.lens]).tolist()
        held = next(iter(last), None)
        if held is None or held[0] != (info.rows, info.keys, values):
            kernel.set_up()
            bounds = functools.partial(_bounds, q, kv, spec.band)
            held = (info.rows, info.keys, values), kernel.lasting_plan(bounds, batch, info.keys)
            last[:] = [held]
        staged: Tensors = {}
        for spans, lens in ((q, values[2]), (kv, values[3])):
            if sum(lens) < batch * spans.rows:  # whole tiles are read, padding and all
                padding = ~spans.real()[:, None, :, None]
                for name in _INPUTS:
                    if (name in KEY_SIDE) == (spans is kv):
                        staged[name] = args[name].clone()
                        layouts.as_bhsd(staged[name], spec.order).masked_fill_(padding, 0)
        kernel.run(args | staged, held[1])

    return isolated(spec, run) if spec.packed else run


def _bounds(q: Spans, kv: Spans, band: Band) -> Tensor:
    ranges = KeyRanges.of(q, kv, band)
    bounds = torch.stack([ranges.first, ranges.past], -1)
    return bounds.where(ranges.real[..., None], 0).int()[:, None]
