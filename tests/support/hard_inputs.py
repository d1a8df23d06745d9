"""Kinds of input that N(0, 1) never gives. Each changes a case, its tensors, or both."""

import dataclasses

import torch

from .cases import Inputs


def sharp_logits(case, device):
    inputs = Inputs(case, device)
    inputs.q.mul_(4)
    return inputs


def with_key_logits(case, device, of_keys):
    """Adds `of_keys(count)` to each row of a sequence's scores."""
    inputs = Inputs(case, device)
    inputs.q[..., 0] = case.d**0.5
    for entry, span in zip(inputs.kv_entries, inputs.spans_kv, strict=True):
        inputs.rows(inputs.k, entry, span)[..., 0] = of_keys(span[1]).to(device)[:, None]
    inputs.poison_padding()
    return inputs


def rising_logits(case, device):
    return with_key_logits(case, device, lambda count: torch.linspace(-40, 40, count))


def falling_logits(case, device):
    return with_key_logits(case, device, lambda count: torch.linspace(40, -40, count))


def a_sink_key(case, device):
    inputs = with_key_logits(case, device, lambda count: 9.0 * (torch.arange(count) == 0))
    inputs.v.add_(4), inputs.dout.add_(1)
    return inputs


def logits_near_minus_120(case, device):
    return Inputs(dataclasses.replace(case, logit=-120, softcap=None), device)


def large_finite_fills(case, device):
    """A bias hides whole blocks of keys and some others, but never a row's first."""
    fields = {"bias": "hq", "bias_grad": False, "mask": {}, "pattern": None, "page_size": None}
    inputs = Inputs(dataclasses.replace(case, **fields), device)
    key = torch.arange(inputs.bias.shape[-1], device=device)
    hidden = (key >= 40) | ((key > 0) & (torch.rand(inputs.bias.shape, device=device) < 0.3))
    inputs.bias.masked_fill_(hidden, max(-1e9, torch.finfo(case.dtype).min))
    return inputs


def values_with_a_mean(case, device):
    inputs = Inputs(case, device)
    inputs.v.add_(2), inputs.dout.add_(1)
    return inputs


def odd_strides(case, device):
    """Each tensor starts at an odd element, and has NaN between its rows."""
    inputs = Inputs(case, device)
    for name in ("q", "k", "v", "dout", "bias"):
        if (x := getattr(inputs, name)) is not None:
            room = x.new_full((*x.shape[:-1], x.shape[-1] + 3), torch.nan)
            setattr(inputs, name, room[..., 1:-2].copy_(x))
    return inputs


def a_negative_scale(case, device):
    return Inputs(dataclasses.replace(case, scale=-(case.d**-0.5)), device)


KINDS = {
    kind.__name__: kind
    for kind in (
        *(sharp_logits, rising_logits, falling_logits, a_sink_key, logits_near_minus_120),
        *(large_finite_fills, values_with_a_mean, odd_strides, a_negative_scale),
    )
}
