"""A pass's `bind`: its runner, with what every engine needs around that."""

import torch

from cudnn_attn.descriptor import resolve
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Pass, Runner
from cudnn_attn.engines.rewrites.sinks import hide_padding
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.ranges import check_lengths
from cudnn_attn.masks.indices import named_keys
from cudnn_attn.masks.info import MaskInfo, outlives_its_call
from cudnn_attn.runtime import settings
from cudnn_attn.runtime.faults import checking_now
from cudnn_attn.runtime.launches import assumed, step
from cudnn_attn.runtime.torch_private import is_profiling


def binder(built: Pass, spec: Spec) -> Runner[Args]:
    """A recordable runner gives the launch its kernels. Any other becomes a step of the launch."""
    desc, name = resolve(spec.descriptor), f"cudnn_attn.{spec.kind.direction}[{built.engine}]"
    needs_bounds = built.needs_bounds or Band.needs_bounds(desc)

    def launch(args: Args) -> None:
        info = args.seqlens
        no_sequence = info is not None and not info.b
        is_empty = no_sequence or not args.q.numel() or not args.k.numel()
        if info is not None and not no_sequence:
            if info.packed_q and needs_bounds:
                args.seqlens = info = info.bounded(desc.s_q, desc.s_kv)
            if not (info.shared if is_empty else built.checks_lengths):
                check_lengths(info)
        if args.q_rope is not None and args.q.shape[-1] != built.q_rope_from:
            whole = args.q.new_empty((*args.q.shape[:-1], spec.d))
            step(torch.cat, (args.q, args.q_rope), -1, out=whole)
            args.q, args.q_rope = whole, None
        if not is_empty:
            step(profiled if assumed(is_profiling) else built.run, args)
        elif not spec.tangent:
            step(write_empty, args, no_sequence)
        if args.mask is not None and args.q.is_cuda and outlives_its_call(args.mask):
            step(MaskInfo.keep_while_read, args.mask)

    def write_empty(args: Args, no_sequence: bool) -> None:
        args.write_empty(spec.backward)
        if args.indices is not None and args.q.numel() and not no_sequence:
            named_keys(args.indices, args.batch(desc.order))  # any key is out of range
        if args.sink_logits is not None and spec.lse and not (spec.backward or no_sequence):
            args["lse"].copy_(args.sink_logits[:, None])
            hide_padding(args, desc.order)

    def profiled(args: Args) -> None:
        with torch.profiler.record_function(name):
            built.run(args)

    def launch_and_wait(args: Args) -> None:
        with checking_now(args.q.device):
            launch(args)

    def bind(args: Args) -> None:
        has_values = any(x is not None for x in (args.seqlens, args.score_mod, args.indices))
        if has_values and assumed(settings.checking):
            return step(launch_and_wait, args)
        return launch(args)

    return bind
