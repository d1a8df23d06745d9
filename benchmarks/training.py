"""Both passes of the calls that real models make, beside what their users would run instead."""

import functools
import random
import statistics

import torch
from torch.nn.functional import scaled_dot_product_attention

import cudnn_attn as ca
from cudnn_attn.compat import sdpa

from . import kernels, peers
from .rows import noise, require_close
from .shapes import against_sdpa, wall_microseconds

SPEEDS = "speed on the GPU, and on the wall clock"


def compare(ours, theirs, inputs, repeats, checked=True, is_sdpa=True):
    """GPU times have the host running ahead. The wall clock is the best of 9 runs, in turns."""
    leaves, dout = [x.requires_grad_() for x in inputs], torch.randn_like(inputs[0])

    def step(attend):
        out = attend(*leaves)
        return out, *torch.autograd.grad(out, leaves, dout)

    ca.clear_cache()
    calls = {"ours": functools.partial(step, ours), "peer": functools.partial(step, theirs)}
    for got, wanted in zip(calls["ours"](), calls["peer"](), strict=True) if checked else ():
        require_close(got, wanted)
    gpu = kernels.microseconds(calls, repeats)
    if is_sdpa:
        wall = against_sdpa({"ours": calls["ours"]}, calls["peer"], 9, 40)
        wall = {"ours": wall.pop("ours"), "peer": min(wall.values())}
    else:
        wall = wall_microseconds(calls, 9, 40)
    return {
        "GPU microseconds": gpu,
        "wall clock": wall,
        SPEEDS: [round(t["peer"] / t["ours"], 2) for t in (gpu, wall)],
        "engines": [record.engine for record in ca.cached_plans()],
    }


def dense(b, s, h, d, repeats, *, keys=None, mask=None, bias=None, dropout_p=0.0):
    """Through the SDPA adapter, on `(b, h, s, d)` views of token-major tensors."""
    inputs = [noise(b, n, h, d).transpose(1, 2) for n in (s, keys or s, keys or s)]
    inputs += [noise(1, h, s, s).to(bias)] if bias else []
    mask = mask and mask(b, s)

    def through(function):
        def attend(q, k, v, added=mask):
            return function(q, k, v, added, dropout_p)

        return torch.autocast("cuda", torch.bfloat16)(attend) if bias is torch.float32 else attend

    functions = sdpa.scaled_dot_product_attention, scaled_dot_product_attention
    return compare(*map(through, functions), inputs, repeats, checked=not dropout_p)


def key_mask(b, s):
    lens = torch.randint(s // 4, s + 1, (b, 1, 1, 1), device="cuda")
    return torch.arange(s, device="cuda") < lens


def document_mask(b, s):
    document = (torch.rand(b, 1, s, device="cuda") < 4 / s).cumsum(-1)
    return (document[..., None] == document[..., None, :]).tril()


def packed(lengths, h, hg, d, causal, repeats):
    seqs = ca.Packed.from_lengths(lengths, device="cuda")
    given = {"cu_seqlens": seqs.cu_seqlens_q, "window": (None, 0 if causal else None)}
    theirs = functools.partial(peers.flash_2_call, longest=max(lengths), **given)
    ours = functools.partial(ca.attention, causal=causal, seqs=seqs)
    return compare(
        ours, theirs, [noise(sum(lengths), n, d) for n in (h, hg, hg)], repeats, is_sdpa=False
    )


def summarise(rows):
    if not rows:
        return {}
    gpu, wall = zip(*(row[SPEEDS] for row in rows.values()), strict=True)
    return {
        "training: speed on the GPU (target: 1.4)": round(statistics.geometric_mean(gpu), 3),
        f"training: the worst of {len(rows)} on the GPU (target: 0.97)": min(gpu),
        "training: the worst on the wall clock, with no dropout (target: 0.9)": min(
            (speed for name, speed in zip(rows, wall, strict=True) if name != "bert"), default=None
        ),
    }


_SHORT = random.Random(0).choices(range(8, 65), k=1024)
ROWS = {
    "small": functools.partial(dense, 8, 128, 12, 64),
    "vit": functools.partial(dense, 256, 197, 12, 64),
    "cross": functools.partial(dense, 4, 4096, 10, 64, keys=77),
    "bert": functools.partial(dense, 32, 512, 12, 64, mask=key_mask, dropout_p=0.1),
    "t5": functools.partial(dense, 16, 512, 12, 64, bias=torch.bfloat16),
    "swin": functools.partial(dense, 4096, 49, 3, 32, bias=torch.bfloat16),
    "bool_documents": functools.partial(dense, 4, 2048, 16, 128, mask=document_mask),
    "packed_small": functools.partial(packed, [700, 300, 548, 500], 32, 8, 64, True),
    "packed_windows": functools.partial(packed, [64] * 128, 16, 16, 80, False),
    "packed_short": functools.partial(packed, _SHORT, 12, 12, 64, False),
}
