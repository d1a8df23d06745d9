"""Keeps NaN in what a query does not see out of its results.

A kernel multiplies whole tiles and then gives the hidden entries a weight of 0, but 0 * NaN is NaN.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.engines.args import CACHES, GRADIENTS, INPUTS, KEY_SIDE, Args, Name, Names, Tensors
from cudnn_attn.engines.base import A, Runner
from cudnn_attn.engines.rewrites.base import Kind, Lower, Quirk, S
from cudnn_attn.engines.spec import Spec
from cudnn_attn.kernels.ranges import check_lengths
from cudnn_attn.sequences.lengths import is_capturing
from cudnn_attn.sequences.spans import KeyRanges, Spans, seen_keys


def may_hide_keys(spec: Spec) -> bool:
    """Whether the band may hide a real key from all of its sequence's queries."""
    if spec.ragged or spec.flexible:
        return spec.band.bounded and not (spec.kind.same_lengths and spec.band.holds_diagonal)
    return not spec.band.shows_every_key(spec.s_q, spec.s_kv)


def clear_unseen_keys(spec: S, lower: Lower[S, A]) -> Runner[A]:
    """Runs on copies of k and v with zeros for such keys, and for padding."""
    inner = lower(spec.replace(b_kv=0).copied(*CACHES))
    axes = ["bhsd".index(axis) for axis in spec.order.replace("thd", "bshd")]

    def run(args: A) -> None:
        info, caches = args.batch(spec.order), {name: args[name] for name in CACHES}
        if args.seqlens is None and spec.band.shows_every_key(info.rows, info.keys):
            return inner(args | {name: x.contiguous() for name, x in caches.items()})
        seen = seen_keys(info, spec.band)[:, None, :, None].permute(axes)
        for name, x in caches.items():
            bits = x.view(torch.uint8) if x.element_size() == 1 else x
            if spec.b_kv:  # sequences that share keys may not see the same ones
                bits = bits.index_select(spec.order.index("b"), info.kv_entries())
            bits = bits.where(seen[0] if spec.packed else seen, 0)
            caches[name] = bits.contiguous().view(x.dtype)
        if spec.b_kv:
            check_lengths(info)  # the kernels get no index
            args = args.with_seqlens(info._replace(kv_batch_index=None, batch_kv=info.b))
        return inner(args | caches)

    return run


def isolated(spec: Spec, inner: Runner[A]) -> Runner[A]:
    """For an engine that takes a packed batch as one sequence under a mask.

    It gets finite numbers alone, and then the results that a NaN or an infinity reaches become NaN.
    """
    names: Names = (*INPUTS, "out", "dout") if spec.backward else CACHES
    names = (*names, "dlse") if spec.dlse else KEY_SIDE if spec.tangent else names

    def run(args: A) -> None:
        if not is_capturing(args.q.device):
            wide = torch.promote_types(args.q.dtype, torch.float32)
            if torch.stack([args[name].sum(dtype=wide) for name in names]).isfinite().all():
                return inner(args)
        finite: Tensors = {name: args[name].nan_to_num(0, 0, 0) for name in names}
        if spec.backward:
            finite["lse"] = args["lse"].nan_to_num(math.inf, math.inf, -math.inf)
        inner(args | finite)
        return (_spoil_sequences if spec.backward else _spoil_rows)(spec, args, names)

    return run


def _spoilt(args: Args, name: Name) -> Tensor:
    """`(tokens, heads)`: whether a row holds anything but finite numbers."""
    bad = ~args[name].isfinite()
    return bad.T if name == "dlse" else bad.any(-1)


def _any_between(flags: Tensor, begin: Tensor, end: Tensor) -> Tensor:
    counts = pad(flags.cumsum(0), (0, 0, 1, 0))
    return counts[end] > counts[begin]


def _spoil_rows(spec: Spec, args: Args, names: Names) -> None:
    info = args.batch(spec.order)
    ranges = KeyRanges.of(Spans.of_queries(info), Spans.of_keys(info), spec.band)
    for name in names:
        bad = _spoilt(args, name)
        rows = _any_between(bad, ranges.first[0], ranges.past[0])
        rows |= _any_between(bad, ranges.origin[0], ranges.past_sinks[0])
        rows = rows.repeat_interleave(spec.h // spec.hg, 1)
        out, lse = (args["dout"], args.dlse) if spec.tangent else (args.out, args.lse)
        out.masked_fill_(rows[..., None], math.nan)
        if name in ("k", "dk") and lse is not None:
            lse.masked_fill_(rows.T, math.nan)


def _spoil_sequences(spec: Spec, args: Args, names: Names) -> None:
    """All gradients of such a sequence's key head, so that a loss scaler still sees an overflow."""
    info = args.batch(spec.order)
    q, kv, seen = Spans.of_queries(info), Spans.of_keys(info), seen_keys(info, spec.band)[0]
    live = (args["lse"] != -math.inf).T
    spoilt = torch.zeros((info.b, spec.hg), dtype=torch.bool, device=info.device)
    for name in names:
        spans, read = (kv, seen[:, None]) if name in KEY_SIDE else (q, live)
        bad = (_spoilt(args, name) & read).unflatten(1, (spec.hg, -1)).any(2)
        spoilt |= _any_between(bad, spans.starts, spans.starts + spans.lens)
    for name in GRADIENTS:
        sequence, _, real = (kv if name in KEY_SIDE else q).locate()
        rows = spoilt[sequence[0]] & (seen if name in KEY_SIDE else real[0])[:, None]
        args[name].unflatten(1, (spec.hg, -1)).masked_fill_(rows[..., None, None], math.nan)
    for gradient in args.dcaptured.values():
        gradient.masked_fill_(spoilt.any(), math.nan)
    if spec.dbias:
        entries = spoilt.any(1) if len(args["dbias"]) > 1 else spoilt.any()[None]
        args["dbias"].masked_fill_(entries[:, None, None, None], math.nan)


UNSEEN_KEYS: Quirk[Any, Any] = Quirk(
    "NaN in a key that no query sees reaches real rows",
    "such keys are zeroed, in a copy",
    kind=Kind.WRONG,
    applies=may_hide_keys,
    remedy=clear_unseen_keys,
    test="unseen_keys",
)
