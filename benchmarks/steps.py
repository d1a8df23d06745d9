"""The steps that a server runs, their inputs, and the check of a result."""

import itertools
import math
from dataclasses import dataclass, field

import torch

import cudnn_attn as ca

from .rows import noise

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Step:
    """Causal, with a bf16 q. `queries` is one number, or one for each sequence."""

    title: str
    keys: list
    queries: int | list = 1
    h: int = 32
    hg: int = 8
    d: int = 128
    d_v: int | None = None
    page: int = 16
    fp8: bool = False
    mla: bool = False  # v is the first 512 columns of k
    tree: bool = False
    sink_logits: bool = False
    spare_pages: int = 0
    options: dict = field(default_factory=dict)


MLA = {"hg": 1, "d": 576, "d_v": 512, "page": 64, "mla": True}
STEPS = {
    "short": Step("Decode, 1 x 1024", [1024]),
    "window": Step(
        "Decode, 64 x 4096, 64/8 x 64, window 128, sink logits",
        [4096] * 64, h=64, d=64, sink_logits=True, options={"window": (127, 0)},
    ),
    "softcap": Step(
        "Decode, 32 x 4096, 16/8 x 256, softcap",
        [4096] * 32, h=16, d=256, options={"softcap": 50.0}
    ),
    "alibi": Step("Decode with ALiBi, 1 x 16384", [16384], options={"alibi_slopes": True}),
    "drafts9": Step("9 drafts, 8 x 16384", [16384] * 8, 9),
    "drafts16": Step("16 drafts, 1 x 32768", [32768], 16),
    "drafts5": Step("5 drafts, 4 x 16384, 64/4 heads", [16384] * 4, 5, h=64, hg=4),
    "tree": Step("A tree of 16 drafts, 1 x 16384", [16384], 16, tree=True),
    "prefix64": Step("64 new tokens over 65536", [65536], 64),
    "prefix32": Step("32 new tokens over 32768, 8/1 heads", [32768], 32, h=8, hg=1),
    "prefill": Step("Prefill, 8192", [8192], 8192),
    "prefill256": Step("Prefill, 4096, 16/4 x 256", [4096], 4096, h=16, hg=4, d=256),
    "prefill192": Step("Prefill, 4096, 16/16 x 192/128", [4096], 4096, 16, 16, 192, 128),
    "pages1": Step("2048 over 8192, pages of 1", [8192], 2048, page=1),
    "mixed": Step("A chunk of 2048 and 63 decodes, over 4096", [4096] * 64, [2048] + [1] * 63),
    "mixed_drafts": Step(
        "A chunk of 512 and 63 x 5 drafts, over 4096", [4096] * 64, [512] + [5] * 63
    ),
    "mla128": Step("MLA, 128/1 heads, 32 x 4096", [4096] * 32, h=128, **MLA),
    "mla16": Step("MLA, 16/1 heads, 64 x 4096", [4096] * 64, h=16, **MLA),
    "fp8": Step("FP8 cache, decode, 64 x 4096", [4096] * 64, fp8=True),
    "fp8_pool": Step(
        "FP8 cache, pages of 1, 4 x 1024 in a 1 GB pool",
        [1024] * 4, page=1, fp8=True, spare_pages=2**19,
    ),
    "fp8_prefill": Step("FP8 cache, 2048 over 8192", [8192], 2048, fp8=True),
}  # fmt: skip

_LENGTHS = {
    "1x2048": [2048],
    "1x32768": [32768],
    "8x8192": [8192] * 8,
    "64x4096": [4096] * 64,
    "uneven": [round(16 * 2048 ** (i / 31)) for i in range(32)],  # from 16 to 32768
    "256x512": [512] * 256,
}
DECODES = {
    f"{kind}_{name}": Step(f"Decode, {name}, {kind}", keys, fp8=kind == "fp8")
    for kind in ("bf16", "fp8")
    for name, keys in _LENGTHS.items()
}


def column(values):
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


class Cache:
    """A step's tensors. It has the same keys and values twice: dense, and in shuffled pages."""

    def __init__(self, step):
        self.step, b, longest = step, len(step.keys), max(step.keys)
        self.is_mixed = isinstance(step.queries, list)
        self.queries = step.queries if self.is_mixed else [step.queries] * b
        self.starts = list(itertools.accumulate(self.queries, initial=0))
        self.lens, self.bounds = column(step.keys), column(self.starts) if self.is_mixed else None
        self.q = noise(
            *((self.starts[-1],) if self.is_mixed else (b, step.queries)), step.h, step.d
        )
        sizes = [step.d] if step.mla else [step.d, step.d_v or step.d]
        dense = [
            noise(b, longest, step.hg, d).to(E4M3 if step.fp8 else self.q.dtype) for d in sizes
        ]
        used = b * longest // step.page
        order = torch.randperm(used + step.spare_pages, device="cuda")
        self.table, source = order[:used].view(b, -1).int(), order.argsort() % used
        pools = [
            x.view(torch.uint8).view(used, step.page, step.hg, -1)[source].view(x.dtype)
            for x in dense
        ]
        self.dense, self.pools = ([*x, x[0][..., :512]][:2] for x in (dense, pools))
        self.options = {"causal": True} | step.options
        if step.fp8:
            one = torch.ones((), device="cuda")
            self.options["scales"] = ca.Scales(k=one, v=one)
        if step.sink_logits:
            self.options["sink_logits"] = torch.randn(step.h, device="cuda")
        if step.tree:
            eye = torch.eye(step.queries, device="cuda")
            self.options["mask"] = ca.masks.tree(torch.rand_like(eye)[None] + eye > 0.7)

    @property
    def seqs(self):
        return ca.Paged(self.table, self.lens, cu_seqlens_q=self.bounds)

    @property
    def bytes(self):
        """Of the keys and values."""
        return sum(self.step.keys) * sum(x[0, 0].nbytes for x in self.dense)

    def sample(self, out, i):
        """The part of a result that is checked: the last rows of sequence `i`."""
        past = self.starts[i + 1]
        return out.flatten(0, -3)[past - min(self.queries[i], 32) : past].float()

    def expected(self, i, options):
        q, keys, step = self.sample(self.q, i), self.step.keys[i], self.step
        k, v = (x[i, :keys].float() for x in self.dense)
        scores = torch.einsum("igxd,jgd->gxij", q.unflatten(1, (step.hg, -1)), k).flatten(0, 1)
        scores, key = scores * step.d**-0.5, torch.arange(keys, device="cuda")
        distance = key[-len(q) :, None] - key
        if cap := options.get("softcap"):
            scores = cap * (scores / cap).tanh()
        if "alibi_slopes" in options:
            scores -= ca.usual_slopes(step.h, device="cuda")[:, None, None] * distance
        visible = (distance >= 0) & (distance <= options.get("window", (keys,))[0])
        if "mask" in options:
            visible[:, -len(q) :] &= options["mask"].visible[0]
        scores = scores.masked_fill(~visible, -math.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        if "sink_logits" in options:
            lse = lse.logaddexp(options["sink_logits"][:, None, None])
        weights = (scores - lse).exp().unflatten(0, (step.hg, -1))
        return torch.einsum("gxij,jgd->igxd", weights, v).flatten(1, 2)
