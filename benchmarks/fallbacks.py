"""What cuDNN refuses in one pass or both, beside PyTorch's own attention."""

import functools
import os
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention

import cudnn_attn as ca

from . import kernels, peers
from .rows import Problem, Row

_ROWS = {
    "fp32": (Row("fp32, 4 x 2048, 16/16 heads, d 64", 4, 2048, h=16, hg=16, d=64), torch.float32),
    "gemma4": (Row("1 x 4096, 8/2 heads, d 512", 1, 4096, h=8, hg=2, d=512), torch.bfloat16),
    "vae": (
        Row("4 x 4096, 1 head, d 512, full", 4, 4096, h=1, hg=1, d=512, window=(None, None)),
        torch.bfloat16,
    ),
}


def sdpa(problem):
    """With k and v repeated, since `enable_gqa` would send these to its unfused path."""
    row = problem.row

    def attend(q, k, v):
        k, v = (x.repeat_interleave(row.h // row.hg, 1) if row.h > row.hg else x for x in (k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=row.window[1] == 0)

    return peers.differentiated(peers.by_head(attend), peers.operands(problem), problem.dout)


def measure(row, dtype, repeats):
    problem = Problem(row)
    for name in ("q", "k", "v", "dout"):
        setattr(problem, name, getattr(problem, name).to(dtype))
    ca.clear_cache()
    with mock.patch.dict(os.environ, CUDNN_ATTN_STRICT="0"):
        contenders = {peers.OURS: peers.ours, "SDPA": sdpa}
        calls = {name: kernels.checked(problem, each) for name, each in contenders.items()}
        times = kernels.timed(row.title, calls, {}, repeats)
    ours, theirs = (sum(times[direction][name] for direction in kernels.PASSES) for name in calls)
    return {direction: times[direction] for direction in kernels.PASSES} | {
        "engines": [f"{record.engine}: {record.kernel}" for record in ca.cached_plans()],
        "time over SDPA's (target: at most 1.1 in fp32, and else 0.33)": round(ours / theirs, 3),
    }


ROWS = {name: functools.partial(measure, *row) for name, row in _ROWS.items()}
