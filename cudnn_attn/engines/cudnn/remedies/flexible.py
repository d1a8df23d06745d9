"""The remedies that let one graph serve every call up to a flexible descriptor's sizes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.buckets import is_decode_step, token_major_strides
from cudnn_attn.engines.args import CACHES, INPUTS, Names, Tensors
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.engines.spec import Stride


def run_as_ragged(spec: GraphSpec, lower: Lower) -> Runner:
    """A ragged graph fixes the strides of heads and tokens, but not of batch entries.

    So it reads token-major tensors in place, whatever their sizes. Others go through a copy.
    """
    order = "thd" if spec.packed else "bshd"
    axes = [spec.order.index(axis) for axis in order]
    ragged = spec.replace(order=order, ragged=True, strided=())
    pools: Names = CACHES if spec.page_size else ()  # they stay as they are
    strided = [(name, spec.stride(name)) for name in pools]
    in_place = CACHES if spec.backward else INPUTS  # a backward's q must have dq's strides
    for name in in_place:
        if name in pools:
            continue
        _, heads, tokens, d = spec.dims(name)
        given, usual = spec.stride(name), ragged.stride(name)
        steps = token_major_strides(
            (tokens, heads, d), given.batch, (given.token, given.head, given.element)
        )
        if steps and steps[:2] != (usual.token, usual.head):
            strided.append((name, Stride(usual.batch, steps[1], steps[0], 1)))
    ragged = ragged.replace(strided=tuple(sorted(strided)))
    inner = lower(ragged)
    wanted = {name: (ragged.stride(name).token, ragged.stride(name).head, 1) for name in INPUTS}

    def run(args: GraphArgs) -> None:
        views = {name: args[name] for name in spec.operands}
        if spec.order != order:
            views = {name: view.permute(axes) for name, view in views.items()}
        staged: Tensors = {}
        for name, view in views.items():
            if name in pools:
                staged[name] = view
            elif name in spec.results:
                staged[name] = view if view.is_contiguous() else view.new_empty(view.shape)
            elif name in in_place:
                staged[name] = _with_strides(view, wanted[name])
            else:
                staged[name] = view.contiguous()
        if spec.bias:
            bias = args["bias"]
            bias = (
                bias.expand(args.batch(spec.order).b, -1, -1, -1)
                if len(bias) < spec.bias.b
                else bias
            )
            rows, keys = bias.shape[2:]
            more_rows = 0 if spec.bias.one_row else spec.s_q - rows
            margins = 0, spec.s_kv - keys, 0, more_rows, 0, 0, 0, spec.bias.b - len(bias)
            staged["bias"] = pad(bias, margins) if any(margins) else bias
            if spec.dbias:
                staged["dbias"] = bias.new_empty(staged["bias"].shape)
        inner(args | staged)
        for name in spec.results:
            if staged[name] is not views[name]:
                views[name].copy_(staged[name])
        if spec.dbias:
            found = staged["dbias"][: len(bias), :, :rows, :keys]
            args["dbias"].copy_(found.sum_to_size(args["dbias"].shape))

    return run


def is_head_major_decode(spec: GraphSpec) -> bool:
    by_head = spec.bias or spec.mask or spec.slopes_b or spec.score_mod or spec.dropout
    if not spec.flexible or spec.ragged or spec.backward or by_head or spec.order != "bhsd":
        return False
    head_major = spec.hg > 1 and any(spec.stride(n).head > spec.stride(n).token for n in CACHES)
    return head_major and is_decode_step(spec.b, spec.s_q, spec.s_kv)


def heads_as_batch(spec: GraphSpec, lower: Lower) -> Runner:
    """A ragged graph takes each batch entry's address at run time."""
    group = spec.h // spec.hg
    inner = lower(spec.replace(b=spec.b * spec.hg, h=group, hg=1, strided=()))

    def run(args: GraphArgs) -> None:
        count, names = len(args.q) * spec.hg, args.present((*spec.operands, "lse"))
        inner(args | {name: args[name].reshape(count, -1, *args[name].shape[2:]) for name in names})

    return run


def _with_strides(view: Tensor, wanted: tuple[int, int, int]) -> Tensor:
    """The view, or a copy, with these strides for tokens, heads and elements."""
    shape, strides = view.shape, view.stride()
    batch_fits = len(shape) == 3 or shape[0] == 1 or strides[0] % 8 == 0
    if batch_fits and layouts.same_strides(shape[-3:], strides[-3:], wanted):
        return view
    batch = (shape[1] * wanted[0],) if len(shape) == 4 else ()
    copy = torch.empty_strided(shape, batch + wanted, dtype=view.dtype, device=view.device)
    return copy.copy_(view)
