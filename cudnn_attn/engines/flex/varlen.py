"""A backward over a padded or packed batch, whose lengths are read back and become a mask."""

import functools

import torch
from torch import Tensor

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.base import Runner, Tensors
from cudnn_attn.engines.flex.kernel import Kernel, Prepared
from cudnn_attn.engines.spec import KEY_SIDE
from cudnn_attn.sequences.spans import Extent, Spans


def with_lengths(kernel: Kernel) -> Runner:
    """Every layer of a step has the same lengths, so the last plan of tiles is kept."""
    spec = kernel.spec
    last: list[tuple[object, Prepared]] = []

    def run(tensors: Tensors) -> None:
        extent = Extent.of(tensors["q"], tensors["k"], tensors["sides"], spec.order)
        q, kv = extent.spans(tensors["sides"], (spec.s_q, spec.s_kv), tensors["q"].device)
        values, batch = torch.stack([*q, *kv]).tolist(), 1 if spec.packed else extent.count
        held = next(iter(last), None)
        if held is None or held[0] != (extent, values):
            bounds = functools.partial(_bounds, q, kv, extent, spec.band)
            held = (extent, values), kernel.lasting_plan(bounds, batch, extent.keys)
            last[:] = [held]
        staged: Tensors = {"prepared": held[1]}
        for keys, spans, rows in ((False, q, extent.rows), (True, kv, extent.keys)):
            if sum(values[1 + 2 * keys]) < batch * rows:  # whole tiles are read, padding and all
                real = spans.locate(rows, spec.packed)[2][:, None, :, None]
                for name in ("q", "k", "v", "out", "dout"):
                    if (name in KEY_SIDE) == keys:
                        staged[name] = tensors[name].clone()
                        layouts.as_bhsd(staged[name], spec.order).masked_fill_(~real, 0)
        kernel(tensors | staged)

    return run


def _bounds(q: Spans, kv: Spans, extent: Extent, band: Band) -> Tensor:
    sequence, position, real = q.locate(extent.rows, extent.packed_q)
    lens = kv.lens[sequence]
    diagonal = position + (lens - q.lens[sequence] if band.floating else 0)
    first = torch.zeros_like(lens) if band.low is None else diagonal + band.low
    past = lens if band.high is None else diagonal + band.high + 1
    within = torch.stack([first, past], -1).clamp(min=0).minimum(lens[..., None])
    return (within + kv.starts[sequence][..., None]).where(real[..., None], 0).int()[:, None]
