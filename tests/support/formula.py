"""The dense formula that every result is compared with. It shares no code with the library."""

import math

import torch


def offset_of(len_q, len_kv, align):
    return {"bottom_right": len_kv - len_q, "top_left": 0}.get(align, align)


def positions(length, tree, device):
    """A draft follows the first draft by the number of other drafts that it sees."""
    found = list(range(length))
    for draft, row in enumerate([] if tree is None else tree.tolist()):
        if (slot := length - len(tree) + draft) >= 0:
            found[slot] = length - len(tree) + sum(row) - row[draft]
    return torch.tensor(found, dtype=torch.int64, device=device)


def distances(len_q, len_kv, align, tree, device):
    """From each query's diagonal to each key."""
    i, j = (positions(length, tree, device) for length in (len_q, len_kv))
    return j - i[:, None] - offset_of(len_q, len_kv, align)


def visible(
    len_q,
    len_kv,
    *,
    causal=False,
    window=None,
    sink_tokens=0,
    align="bottom_right",
    tree=None,
    device="cpu",
):
    """The band. A `tree` only gives the drafts their positions."""
    left, right = window or (None, None)
    i = torch.arange(len_q, device=device)[:, None] + offset_of(len_q, len_kv, align)
    j = torch.arange(len_kv, device=device)[None, :]
    seen = torch.ones(len_q, len_kv, dtype=torch.bool, device=device)
    if causal:
        seen &= j <= i
    if right is not None:
        seen &= j <= i + right
    if left is not None:
        seen &= (distances(len_q, len_kv, align, tree, device) >= -left) | (j < sink_tokens)
    return seen


def flashmask_visible(indices, causal, s_q):
    s_kv, n = indices.shape[2:]
    i, j = (torch.arange(size, device=indices.device) for size in (s_q, s_kv))
    i, (a, *rest) = i[:, None], indices[:, :, None].unbind(-1)
    if causal:
        return ~((j > i + s_kv - s_q) | ((i >= a) if n == 1 else (a <= i) & (i < rest[0])))
    if n == 2:
        return ~((i >= a) | (i < rest[0]))
    return ~(((a <= i) & (i < rest[0])) | ((rest[1] <= i) & (i < rest[2])))


def usual_slopes(h):
    n = 2 ** int(math.log2(h))
    slopes = [2 ** (-8 * k / n) for k in range(1, n + 1)]
    slopes += [2 ** (-4 * (2 * k - 1) / n) for k in range(1, h - n + 1)]
    return torch.tensor(slopes, dtype=torch.float64)


def attend(
    q,
    k,
    v,
    *,
    scale=None,
    bias=None,
    pre_scale=False,
    keep=None,
    softcap=None,
    slopes=None,
    sinks=None,
    shown=None,
    score_mod=None,
    maxima=None,
    **mask,
):
    """One sequence: q, k and v are (tokens, heads, d). Returns its output, and an (h, s_q) LSE.

    Everything is computed in q's dtype. `keep` holds dropout's factors, (h, s_q, s_kv), and `shown`
    is a bool mask with any number of heads that divides h. `maxima` gets each row's largest score.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + (bias * scale if pre_scale else bias).to(q.dtype)
    if slopes is not None:
        align = mask.get("align", "bottom_right")
        distance = distances(len(q), len(k), align, mask.get("tree"), q.device)
        scores = scores - (slopes.to(q.device)[:, None, None] * distance.abs()).to(q.dtype)
    seen = visible(len(q), len(k), device=q.device, **mask) & (scores != -math.inf)
    if shown is not None:
        seen = seen & shown.repeat_interleave(len(seen) // len(shown), dim=0)
    if score_mod is not None:  # of the scores, the head, the query and the key
        place = (torch.arange(n, device=q.device) for n in scores.shape)
        modified = score_mod(scores.where(seen, 0), *torch.meshgrid(*place, indexing="ij"))
        scores = modified.to(q.dtype).expand_as(scores)
        seen = seen & (scores != -math.inf)
    if maxima is not None and len(k):
        maxima.copy_(scores.detach().masked_fill(~seen, -math.inf).amax(-1))
    if sinks is not None:  # one more key, which has no value
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, len(q), 1)], -1)
        seen = torch.cat([seen, scores[..., -1:] != -math.inf], -1)
    blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, -math.inf).masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0)[..., : len(k)]
    if keep is not None:
        weights = weights * keep.to(q.dtype)
    lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return torch.einsum("hij,jhd->ihd", weights, v), lse


def assert_close(name, got, exact, rough, dtype, cancelled=0.0, softcap=False):
    """The one tolerance rule.

    `exact` is the formula in fp64, and `rough` the same in the input's `dtype`. The largest error
    may be twice `rough`'s, or three times for a gradient or with softcap, plus a floor of one
    rounding. Where `exact` is what is left when larger terms cancel, `cancelled` is their size.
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
    allowed = (3 if name.startswith("d") or softcap else 2) * (rough - exact).abs().max() + floor
    error = (got - exact).abs().max()
    assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"
