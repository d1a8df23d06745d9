"""The dense formula that every result is compared with. It shares no code with the library."""

import math

import torch


def visible(len_q, len_kv, *, causal=False, window=None, align="bottom_right", device="cpu"):
    offset = {"bottom_right": len_kv - len_q, "top_left": 0}.get(align, align)
    left, right = window or (None, None)
    i = torch.arange(len_q, device=device)[:, None] + offset
    j = torch.arange(len_kv, device=device)[None, :]
    seen = torch.ones(len_q, len_kv, dtype=torch.bool, device=device)
    if causal:
        seen &= j <= i
    if right is not None:
        seen &= j <= i + right
    if left is not None:
        seen &= j >= i - left
    return seen


def attend(q, k, v, *, scale=None, bias=None, pre_scale=False, keep=None, **mask):
    """One sequence: q, k and v are (tokens, heads, d). Returns its output, and an (h, s_q) LSE.

    Everything is computed in q's dtype. `keep` holds dropout's factors, (h, s_q, s_kv).
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    if bias is not None:
        scores = scores + (bias * scale if pre_scale else bias).to(q.dtype)
    seen = visible(len(q), len(k), device=q.device, **mask) & (scores != -math.inf)
    blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, -math.inf).masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0)
    if keep is not None:
        weights = weights * keep.to(q.dtype)
    lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return torch.einsum("hij,jhd->ihd", weights, v), lse


def assert_close(name, got, exact, rough, dtype, cancelled=0.0):
    """The one tolerance rule.

    `exact` is the formula in fp64, and `rough` the same in the input's `dtype`. The largest error
    may be twice `rough`'s, or three times for a gradient, plus a floor of one rounding.
    Where `exact` is what is left when larger terms cancel, `cancelled` is their size.
    """
    assert got.shape == exact.shape, name
    got, exact, rough = (x.detach().double() for x in (got, exact, rough))
    assert not got.isnan().any(), f"{name} holds NaN"
    infinite = exact.isinf()
    assert torch.equal(got.isinf(), infinite), f"{name} is infinite in the wrong places"
    assert torch.equal(got[infinite], exact[infinite]), f"{name} has the wrong infinity"
    if infinite.all():
        return
    got, exact, rough = got[~infinite], exact[~infinite], rough[~infinite]
    # The LSE is stored in fp32, whatever the input's dtype.
    eps = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    floor = eps * max(exact.abs().max(), cancelled) + 1e-5
    allowed = (3 if name.startswith("d") else 2) * (rough - exact).abs().max() + floor
    error = (got - exact).abs().max()
    assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"
