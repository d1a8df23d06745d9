"""Steps over vLLM's own cache layout, beside the kernels that it ships, called as it calls them.

A peer's schedule is made outside the timing, since a server makes it once for all layers.
"""

import dataclasses
import itertools
import random

import torch

import cudnn_attn as ca

from . import steps
from .rows import noise
from .steps import E4M3, MLA, Step, column

TABLE_TOKENS = 131072  # a server's table is as wide as its longest context
_rng = random.Random(1)
UNEVEN = [min(30000, int(_rng.lognormvariate(7.3, 1)) + 1) for _ in range(128)]
_LOCAL = [_rng.randint(1, 8192) for _ in range(64)]
_OSS = {"h": 64, "d": 64, "sink_logits": True}
_OSS_WINDOW = _OSS | {"options": {"window": (127, 0)}}
_D256 = {"h": 16, "hg": 2, "d": 256}
_D512 = {"hg": 4, "d": 512, "page": 64}

STEPS = {
    **{
        f"decode_{b}x{n}": Step(f"Decode, {b} x {n}", [n] * b)
        for b, n in [(1, 1024), (1, 32768), (8, 2048), (64, 4096), (512, 512)]
    },
    "decode_uneven": Step("Decode, 128 uneven", UNEVEN),
    **{
        f"q{s}_{h}_{hg}_{b}x{n}": Step(f"{b} x {s} over {n}, {h}/{hg} heads", [n] * b, s, h, hg)
        for s, h, hg, b, n in [
            (1, 8, 1, 8, 2048), (1, 8, 1, 128, 4096), (1, 64, 4, 64, 4096),
            (4, 32, 8, 64, 4096), (4, 8, 1, 64, 4096), (4, 8, 1, 8, 4096),
        ]
    },
    "prefill_8192": Step("Prefill, 8192", [8192], 8192),
    "prefill_200": Step("Prefill, 200", [200], 200),
    "prefill_16x512": Step("Prefill, 16 x 512", [512] * 16, 512),
    "chunk": Step("2048 over 32768", [32768], 2048),
    **{
        f"mixed_{n}": Step(f"128 decodes, {n} over 4096", [*UNEVEN, 4096], [1] * 128 + [n])
        for n in (1920, 100)
    },
    "oss_window_decode": Step("gpt-oss, window, decode, 128 x 4096", [4096] * 128, **_OSS_WINDOW),
    "oss_decode": Step("gpt-oss, decode, 64 x 4096", [4096] * 64, **_OSS),
    "oss_window_prefill": Step("gpt-oss, window, prefill, 8192", [8192], 8192, **_OSS_WINDOW),
    "oss_prefill": Step("gpt-oss, prefill, 8192", [8192], 8192, **_OSS),
    **{
        f"page{page}_{name}": Step(f"Pages of {page}, {name}", keys, s, page=page, **_D256)
        for name, keys, s in [
            ("decode_64x8192", [8192] * 64, 1), ("decode_1x32768", [32768], 1),
            ("3_drafts_32x8192", [8192] * 32, 3), ("4224_over_16896", [16896], 4224),
        ]
        for page in (528, 576)
    },
    "local_prefill": Step("Llama 4's chunks, prefill", [8192, 3808], [4384, 3808], h=40),
    "local_decode": Step("Llama 4's chunks, 64 decodes", _LOCAL, h=40),
    **{
        f"mla_q{s}_{h}_{b}x{n}": Step(f"MLA {h}/1, {b} x {s} over {n}", [n] * b, s, h, **MLA)
        for b, n, h, s in [
            (64, 8192, 128, 1), (64, 8192, 128, 2), (64, 8192, 16, 1), (64, 8192, 16, 2),
            (64, 8192, 64, 1), (1, 32768, 16, 1), (4, 4096, 128, 1),
        ]
    },
    "d512_decode": Step("32/4 x 512, decode, 32 x 8192", [8192] * 32, **_D512),
    "d512_chunk": Step("32/4 x 512, 2048 over 8192", [8192], 2048, **_D512),
}  # fmt: skip


class Cache(steps.Cache):
    """Packed queries, and shuffled pages whose rows hold K, then V. The first may be `shared`."""

    def __init__(self, step, shared=0):
        self.step, b, self.is_mixed = step, len(step.keys), True
        self.queries = step.queries if isinstance(step.queries, list) else [step.queries] * b
        self.starts = list(itertools.accumulate(self.queries, initial=0))
        self.lens, self.bounds = column(step.keys), column(self.starts)
        self.q = noise(self.starts[-1], step.h, step.d)
        counts = [-(-n // step.page) - shared for n in step.keys]
        common, *owned = torch.randperm(shared + sum(counts)).split([shared, *counts])
        table = torch.zeros(b, -(-TABLE_TOKENS // step.page), dtype=torch.int32)
        for row, own in zip(table, owned, strict=True):
            row[: shared + len(own)] = torch.cat([common, own])
        self.table = table.to(self.q.device)
        pool = noise(shared + sum(counts), step.page, step.hg, step.d * (1 if step.mla else 2))
        pool = pool.to(E4M3) if step.fp8 else pool
        self.pools = [pool, pool[..., :512]] if step.mla else list(pool.split(step.d, -1))
        self.dense = [_Unpaged(x, self.table) for x in self.pools]
        self.options = {"causal": True} | step.options
        if step.fp8:
            one = torch.ones((), device=self.q.device)
            self.options["scales"] = ca.Scales(k=one, v=one)
        if step.sink_logits:  # vLLM's are in bf16, which the backend converts once
            self.options["sink_logits"] = noise(step.h).float()

    @property
    def seqs(self):
        return dataclasses.replace(super().seqs, max_len_q=max(self.queries))


@dataclasses.dataclass
class _Unpaged:
    """`[i, :n]` is the first `n` rows of sequence `i`."""

    pool: torch.Tensor
    table: torch.Tensor

    def __getitem__(self, index):
        i, rows = index
        pages = self.table[i, : -(-rows.stop // self.pool.shape[1])]
        return self.pool.view(torch.uint8)[pages].view(self.pool.dtype).flatten(0, 1)[rows]


def ours(cache, **more):
    (k, v), q, options = cache.pools, cache.q, cache.options | {"seqs": cache.seqs} | more
    if cache.step.mla:
        q, options["q_rope"] = q[..., :512].contiguous(), q[..., 512:]
    return lambda: ca.attention(q, k, v, **options)


def flash(cache, version=3, causal=True, most_splits=32, **more):
    """vLLM allows that many splits in the steps that it captures, which have up to 512 tokens."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    step, q, (k, v) = cache.step, cache.q, cache.pools
    longest_q, longest = max(cache.queries), max(step.keys)
    splits = most_splits if version == 3 and len(q) <= 512 else 0
    both = {"causal": causal, "window_size": step.options.get("window", (-1, -1))}
    both["num_splits"] = splits
    if step.mla:
        more["q_v"], q, k = q[..., :512], q[..., 512:], k[..., 512:]
    if step.sink_logits:
        more["s_aux"] = cache.options["sink_logits"].to(q.dtype)
    if version == 3:
        sizes = len(step.keys), longest_q, longest, step.h, step.hg, q.shape[-1]
        more["scheduler_metadata"] = get_scheduler_metadata(
            *sizes, cache.lens, q.dtype, v.shape[-1], cache.bounds, page_size=step.page, **both
        )
    more |= both | {"seqused_k": cache.lens, "block_table": cache.table, "fa_version": version}
    more |= {"softmax_scale": step.d**-0.5, "window_size": list(both["window_size"])}
    return lambda: flash_attn_varlen_func(q, k, v, longest_q, cache.bounds, longest, **more)


def flash_mla(cache):
    from vllm.v1.attention.ops import flashmla

    q, schedule = cache.q.unflatten(0, (len(cache.lens), -1)), flashmla.get_mla_metadata()[0]
    given = q, cache.pools[0], cache.table, cache.lens, 512, schedule
    options = {"softmax_scale": cache.step.d**-0.5, "causal": True}
    return lambda: flashmla.flash_mla_with_kvcache(*given, **options)[0]
