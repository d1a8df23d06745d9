"""Remedies for gradients that a backward graph does not compute."""

import torch

from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.base import Runner, Tensors
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import Spec

_COLUMNS = 16


def second_backward(spec: Spec, lower: Lower) -> Runner:
    """Adds the LSE's gradient, which reaches the scores as `weights * dlse`.

    A backward computes `weights * (dout @ v - sum(dout * out))`. So a second one, with v = 0,
    out = -1 and dout = dlse, gives exactly that term. Dropout does not enter it.
    """
    main = lower(spec.but(dlse=False))
    extra = lower(spec.but(dlse=False, dropout=0.0, d_v=_COLUMNS).copied("v"))
    summed = ("dq", "dk", "dbias") if spec.dbias else ("dq", "dk")

    def run(tensors: Tensors) -> None:
        main(tensors)
        out = tensors["q"].new_full((*tensors["q"].shape[:-1], _COLUMNS), -1)
        dout = torch.zeros_like(out)
        # Two columns carry the fp32 value: its rounding, and what the rounding lost.
        columns = layouts.as_bhsd(dout, spec.order)
        dlse = tensors["dlse"].where(tensors["lse"] != -torch.inf, 0)
        columns[..., 0] = dlse
        columns[..., 1] = dlse - columns[..., 0]
        v = tensors["v"].new_zeros((*tensors["v"].shape[:-1], _COLUMNS))
        parts = {name: torch.empty_like(tensors[name]) for name in summed}
        extra(tensors | parts | {"v": v, "out": out, "dout": dout, "dv": torch.empty_like(v)})
        for name, part in parts.items():
            tensors[name].add_(part)

    return run


def bias_gradient_apart(spec: Spec, lower: Lower) -> Runner:
    """cuDNN takes a bias's gradient after all of a `score_mod`'s backward, not before it."""
    for_bias, main = lower(spec.but(only_dbias=True)), lower(spec.but(dbias=False))

    def run(tensors: Tensors) -> None:
        for_bias(tensors)
        main(tensors)

    return run


def sum_shared_keys(spec: Spec, lower: Lower) -> Runner:
    """Gives each sequence gradients of its own, and adds up those that share a batch entry."""
    inner = lower(spec)
    axis = spec.order.index("b")

    def run(tensors: Tensors) -> None:
        own = {}
        for name in ("dk", "dv"):
            shape = list(tensors[name].shape)
            shape[axis] = tensors["q"].shape[axis]
            own[name] = tensors[name].new_empty(shape)
        inner(tensors | own)
        index = tensors["sides"].kv_batch_index.long().clamp(0, tensors["k"].shape[axis] - 1)
        for name, gradient in own.items():
            whole = tensors[name].movedim(axis, 0)
            total = whole.new_zeros(whole.shape, dtype=torch.float32)
            total.index_put_((index,), gradient.movedim(axis, 0).float(), accumulate=True)
            whole.copy_(total)

    return run
