"""The shapes that kernels are timed on, their inputs, and the check of a result."""

import itertools
import random
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Row:
    """bf16, aligned bottom-right. With `documents` or a `median`, the `s_q` tokens are packed."""

    title: str
    b: int
    s_q: int
    s_kv: int | None = None
    h: int = 32
    hg: int = 8
    d: int = 128
    window: tuple = (None, 0)
    documents: int = 0  # cut at random points
    median: int = 0  # of log-normal lengths up to 8192, as in real text
    softcap: float | None = None
    separate_offsets: bool = False  # the host cannot tell that both sides have the same lengths

    @property
    def is_packed(self):
        return bool(self.documents or self.median)

    @property
    def bounds(self):
        if not self.median:
            cuts = random.Random(0).sample(range(1, self.s_q), max(self.documents - 1, 0))
            return [0, *sorted(cuts), self.s_q]
        draw, found = random.Random(self.s_q + self.h), [0]
        while found[-1] < self.s_q:
            length = min(1 + int(self.median * draw.lognormvariate(0, 1.3)), 8192)
            found.append(min(found[-1] + length, self.s_q))
        return found


KERNEL_ROWS = {
    "causal": Row("2 x 8192", 2, 8192),
    "window": Row("2 x 8192, window 1024", 2, 8192, window=(1023, 0)),
    "heads16": Row("4 x 4096, 16/16 heads", 4, 4096, h=16, hg=16),
    "d64": Row("4 x 4096, 32/32 heads, d 64", 4, 4096, hg=32, d=64),
    "d256": Row("2 x 8192, 8/8 heads, d 256", 2, 8192, h=8, d=256),
    "docs32": Row("32k tokens, 32 documents", 1, 32768, documents=32),
    "docs128": Row("32k tokens, 128 documents", 1, 32768, documents=128),
}

# The FlashAttention-3 paper's: 16k tokens in a batch, and a width of 2048.
GRID_ROWS = {
    f"d{d}_{s}k_{name}": Row(
        f"{16 // s} x {s}k, d {d}, {name}", 16 // s, 1024 * s, None, 2048 // d, 2048 // d, d, window
    )
    for d in (64, 128, 256)
    for name, window in (("causal", (None, 0)), ("full", (None, None)))
    for s in (1, 4, 16)
}

# Groups of 5 to 7 heads, as in Qwen 2.5, Llama 4 and Mixtral 8x22B.
DOCUMENT_ROWS = {
    f"{k}k_{h}_{hg}": Row(f"{k}k tokens, {h}/{hg} x {d}", 1, 1024 * k, None, h, hg, d, median=600)
    for k, h, hg, d in [
        (8, 28, 4, 128), (16, 28, 4, 128), (32, 28, 4, 128), (16, 40, 8, 128), (32, 48, 8, 128),
        (16, 12, 2, 128), (16, 14, 2, 64), (32, 14, 2, 64), (32, 7, 1, 128),
    ]
}  # fmt: skip

SOFTCAP_ROW = Row("2 x 8192, softcap 30", 2, 8192, softcap=30.0)

# Bands whose right edge is not the top-left diagonal.
DIAGONAL_ROWS = {
    "offset": Row("2 x 4096 queries, 8192 keys", 2, 4096, 8192),
    "offset_window": Row("the same, window 1024", 2, 4096, 8192, window=(1023, 0)),
    "two_sided": Row("2 x 8192, window 512 each side", 2, 8192, window=(512, 512)),
    "docs_two_sided": Row(
        "8 documents, window 64 each side", 1, 32768, window=(64, 64), documents=8
    ),
    "docs8": Row("8 documents", 1, 32768, documents=8),
    "docs8_unknown": Row("the same, offset unknown", 1, 32768, documents=8, separate_offsets=True),
    "docs32_unknown": Row(
        "32 documents, offset unknown", 1, 32768, documents=32, separate_offsets=True
    ),
}


def noise(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def relative_error(got, wanted):
    return float((got.detach().float() - wanted.detach()).norm() / wanted.detach().float().norm())


def require_close(got, wanted, name="a result"):
    error = relative_error(got, wanted)
    if not error < 0.01:
        raise ArithmeticError(f"{name} is wrong: relative error {error:.3g}")


class Problem:
    """A row's tensors, `(b, s, h, d)`; a packed row has a batch of one."""

    def __init__(self, row):
        self.row, self.s_kv = row, row.s_kv or row.s_q
        self.q, self.dout = (self.random(row.s_q, row.h) for _ in range(2))
        self.k, self.v = (self.random(self.s_kv, row.hg) for _ in range(2))
        self.bounds = row.bounds
        self.cu_seqlens = torch.tensor(self.bounds, dtype=torch.int32, device="cuda")
        self.longest = int(self.cu_seqlens.diff().max())
        self.expected = self.formula()

    def random(self, length, heads):
        return noise(self.row.b, length, heads, self.row.d)

    def sample(self, out=None, dq=None, dk=None, dv=None):
        """The part of each result that is checked: the last batch entry's last group of heads."""
        group = self.row.h // self.row.hg
        given = {"out": (out, self.q), "dq": (dq, self.q), "dk": (dk, self.k), "dv": (dv, self.k)}
        return {
            name: x.reshape(like.shape)[-1, :, -group if like is self.q else -1 :].float()
            for name, (x, like) in given.items()
            if x is not None
        }

    def formula(self):
        dout, *inputs = self.sample(self.dout, self.q, self.k, self.v).values()
        q, k, v = (x.requires_grad_() for x in inputs)
        (left, right), outs = self.row.window, []
        for first, past in itertools.pairwise(self.bounds):
            rows, keys = slice(first, past), slice(first, past if self.row.is_packed else None)
            scores = torch.einsum("ihd,jd->hij", q[rows], k[keys, 0]) * self.row.d**-0.5
            scores = cap * (scores / cap).tanh() if (cap := self.row.softcap) else scores
            offset = scores.shape[2] - scores.shape[1]
            visible = torch.ones_like(scores[0], dtype=torch.bool)
            visible = visible if right is None else visible.tril(offset + right)
            visible = visible if left is None else visible.triu(offset - left)
            weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
            out = torch.einsum("hij,jd->ihd", weights, v[keys, 0])
            out.backward(dout[rows])
            outs.append(out.detach())
        return {"out": torch.cat(outs), "dq": q.grad, "dk": k.grad, "dv": v.grad}

    def check(self, *results):
        for name, got in self.sample(*results).items():
            require_close(got, self.expected[name], name)
