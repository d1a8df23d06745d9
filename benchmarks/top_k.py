"""Both passes of top-k attention in MLA, beside the frontend's kernels called directly."""

import functools

import torch

import cudnn_attn as ca

from . import kernels
from .peers import OURS
from .rows import noise, require_close

FRONTEND, TARGET = "the frontend's kernels", 0.97


def causal_indices(s, top):
    """Random earlier keys, and then -1 where a query has too few."""
    best, keys = (1 + torch.rand(s, s, device="cuda")).tril_().topk(top)
    return keys.where(best > 0, -1).int()


def last_query(q, kv, sinks, indices, dout):
    """Its output and its gradient, by the formula."""
    query, keys = q[-1].detach().float().requires_grad_(), kv.detach()[indices[-1]].float()
    scores = torch.cat([query @ keys.T * q.shape[-1] ** -0.5, sinks.detach()[:, None]], 1)
    out = scores.softmax(1)[:, :-1] @ keys[:, :512]
    return out.detach(), *torch.autograd.grad(out, query, dout[-1].float())


def both_passes(s, top, h, d, repeats):
    from cudnn import deepseek_sparse_attention as frontend

    q, kv, dout, indices = noise(s, h, d), noise(s, d), noise(s, h, 512), causal_indices(s, top)
    sinks, lengths = noise(h).float(), (indices >= 0).sum(1, dtype=torch.int32)
    leaves = [x.detach().requires_grad_() for x in (q[None], kv[None, :, None], sinks)]
    mask = ca.masks.top_k(indices[None, None])

    def ours():
        x, k, logits = leaves
        out = ca.attention(x, k, k[..., :512], mask=mask, sink_logits=logits, causal=True)
        dq, dk, _ = torch.autograd.grad(out, leaves, dout[None])
        return out[0], dq[0], dk[0, :, 0]

    def theirs():
        found = frontend.sparse_attention_forward_wrapper(
            q, kv, indices, attn_sink=sinks, topk_length=lengths
        )
        gradients = frontend.sparse_attention_backward_wrapper(
            q, kv, found["out"], dout, found["lse"], sinks, indices, topk_length=lengths
        )
        return found["out"], gradients["dq"], gradients["dkv"]

    ca.clear_cache()
    got = ours()
    for x, wanted in zip(got, last_query(q, kv, sinks, indices, dout), strict=False):
        require_close(x[-1], wanted)
    for x, wanted in zip(got, theirs(), strict=True):
        require_close(x, wanted)
    times = kernels.microseconds({OURS: ours, FRONTEND: theirs}, repeats)
    return {
        "microseconds": times,
        f"speed (target: at least {TARGET})": round(times[FRONTEND] / times[OURS], 3),
        "engines": sorted({record.engine for record in ca.cached_plans()}),
    }


ROWS = {
    "top_{1}_of_{0}_{2}x{3}".format(*sizes): functools.partial(both_passes, *sizes)
    for sizes in [(16384, 640, 64, 512), (8192, 2048, 128, 576)]
}
