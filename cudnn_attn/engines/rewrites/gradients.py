"""Rewrites for gradients that an engine's backward does not compute."""

import torch

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.args import GRADIENTS, Args, Names, Tensors
from cudnn_attn.engines.base import A, Runner
from cudnn_attn.engines.rewrites.base import Kind, Lower, Quirk, S
from cudnn_attn.engines.spec import Spec

_COLUMNS = 16


def second_backward(spec: S, lower: Lower[S, A]) -> Runner[A]:
    """Adds the LSE's gradient, which reaches the scores as `weights * dlse`.

    A backward computes `weights * (dout @ v - sum(dout * out))`. So a second one, with v = 0,
    out = -1 and dout = dlse, gives exactly that term. Dropout does not enter it.
    """
    main = lower(spec.replace(dlse=False))
    extra = lower(spec.replace(dlse=False, dropout=0.0, d_v=_COLUMNS).copied("v"))
    summed: Names = ("dq", "dk", "dbias") if spec.dbias else ("dq", "dk")

    def run(args: A) -> None:
        main(args)
        out = args.q.new_full((*args.q.shape[:-1], _COLUMNS), -1)
        dout = torch.zeros_like(out)
        # Two columns carry the fp32 value: its rounding, and what the rounding lost.
        columns = layouts.as_bhsd(dout, spec.order)
        dlse = args["dlse"].where(args["lse"] != -torch.inf, 0)
        columns[..., 0] = dlse
        columns[..., 1] = dlse - columns[..., 0]
        v = args.v.new_zeros((*args.v.shape[:-1], _COLUMNS))
        parts: Tensors = {name: torch.empty_like(args[name]) for name in summed}
        extra(args | parts | {"v": v, "out": out, "dout": dout, "dv": torch.empty_like(v)})
        for name, part in parts.items():
            args[name].add_(part)

    return run


def sum_shared_keys(spec: S, lower: Lower[S, A]) -> Runner[A]:
    """Gives each sequence gradients of its own, and adds up those that share a batch entry."""
    inner = lower(spec)
    axis = spec.order.index("b")

    def run(args: A) -> None:
        own: Tensors = {}
        for name in GRADIENTS[1:]:
            shape = list(args[name].shape)
            shape[axis] = args.q.shape[axis]
            own[name] = args[name].new_empty(shape)
        inner(args | own)
        index = args.batch(spec.order).kv_entries()
        for name, gradient in own.items():
            whole = args[name].movedim(axis, 0)
            total = whole.new_zeros(whole.shape, dtype=torch.float32)
            total.index_put_((index,), gradient.movedim(axis, 0).float(), accumulate=True)
            whole.copy_(total)

    return run


LSE_GRADIENT: Quirk[Spec, Args] = Quirk(
    "a backward takes no gradient for the LSE",
    "a second, narrow backward adds it",
    kind=Kind.REFUSED,
    applies=lambda s: s.dlse,
    remedy=second_backward,
    test="lse_gradient",
)
SHARED_KEYS: Quirk[Spec, Args] = Quirk(
    "sequences that share keys overwrite one another's key gradients",
    "each gets its own, and they are added",
    kind=Kind.WRONG,
    applies=lambda s: s.backward and s.b_kv,
    remedy=sum_shared_keys,
    test="shared_keys",
)
