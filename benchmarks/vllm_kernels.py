"""Our kernels against the best of those that vLLM ships, on the same pages, and over FP8 caches."""

import copy
import dataclasses
import functools
import statistics

import torch

import cudnn_attn as ca

from . import peers
from .peers import OURS
from .rows import Problem, Row, noise, require_close
from .serving import checked, replayed
from .steps import MLA, Step, column
from .vllm_steps import STEPS, Cache, flash, flash_mla, ours

FA3, FA4, FLASH_MLA = "FlashAttention-3", "FlashAttention-4", "FlashMLA"
TOP_K = f"{OURS}, masks.top_k"
SPEED, SHARE = "speed over the best peer", "time over bf16's"


def race(contenders, check, repeats):
    """Each contender makes its call. A peer that fails or is wrong gets no time."""
    calls, skipped = {}, {}
    for name, make in contenders.items():
        try:
            check(name, call := make())
            calls[name] = call
        except Exception as error:
            if name.startswith(OURS):
                raise
            skipped[name] = f"{type(error).__name__}: {str(error)[:200]}"
    times = replayed(calls, repeats)
    result = {"microseconds": times} | ({"skipped": skipped} if skipped else {})
    if theirs := [time for name, time in times.items() if not name.startswith(OURS)]:
        mine = [time for name, time in times.items() if name.startswith(OURS)]
        result[SPEED] = round(min(theirs) / min(mine), 3)
    return result


def race_on(cache, contenders, repeats):
    return race(contenders, lambda _, call: checked(cache, call, cache.options), repeats)


def paged(step, repeats):
    cache, version = Cache(step), 4 if step.d == 512 else 3
    contenders = {
        OURS: lambda: ours(cache),
        {3: FA3, 4: FA4}[version]: lambda: flash(cache, version),
    }
    contenders |= {FLASH_MLA: lambda: flash_mla(cache)} if step.mla else {}
    return {"title": step.title} | race_on(cache, contenders, repeats)


def shared_prefix(b, prefix, own, h, hg, repeats):
    """In one call, and in two that read the prefix once, whose results are merged."""
    cache = Cache(Step("", [prefix + own] * b, h=h, hg=hg), shared=prefix // 16)

    def part(keys, queries, table):
        found = copy.copy(cache)
        found.step = dataclasses.replace(cache.step, keys=keys)
        found.queries, found.table, found.lens = [queries] * len(keys), table, column(keys)
        found.bounds = column(range(0, b + 1, queries))
        return found

    parts = part([prefix], b, cache.table[:1]), part([own] * b, 1, cache.table[:, prefix // 16 :])

    def our_cascade():
        first, second = (ours(x, causal=False, return_lse=True) for x in parts)

        def call():
            ca.merge_(*(found := first()), *second())
            return found[0]

        return call

    def their_cascade():
        from vllm._custom_ops import merge_attn_states

        first, second = (flash(x, causal=False, return_softmax_lse=True) for x in parts)
        out = torch.empty_like(cache.q)
        return lambda: (merge_attn_states(out, *first(), *second()), out)[1]

    contenders = {OURS: lambda: ours(cache), f"{OURS}, cascade": our_cascade}
    contenders |= {FA3: lambda: flash(cache), f"{FA3}, cascade": their_cascade}
    return race_on(cache, contenders, repeats)


def unpaged_flash(version, causal, *arguments):
    from vllm.vllm_flash_attn import flash_attn_varlen_func as attend

    return lambda: attend(*arguments, causal=causal, return_softmax_lse=True, fa_version=version)


def mla_prefill(b, s_q, s_kv, h, repeats):
    """With each head's K and V: new tokens causally, or over a chunk of their context."""
    q, k, v = noise(b * s_q, h, 192), noise(b * s_kv, h, 192), noise(b * s_kv, h, 256)[..., 128:]
    causal, of_q = s_q == s_kv, column(range(0, b * s_q + 1, s_q))
    of_kv = of_q if causal else column(range(0, b * s_kv + 1, s_kv))
    seqs = ca.Packed(of_q, of_kv, max_len_q=s_q, max_len_kv=s_kv)
    # The last query sees all of its sequence's keys in either case.
    scores = torch.einsum("hd,jhd->hj", q[-1].float(), k[-s_kv:].float()) * 192**-0.5
    wanted = torch.einsum("hj,jhd->hd", scores.softmax(-1), v[-s_kv:].float())

    def mine():
        return lambda: ca.attention(q, k, v, seqs=seqs, causal=causal, return_lse=True)

    contenders = {
        OURS: mine,
        FA3: lambda: unpaged_flash(3, causal, q, k, v, s_q, of_q, s_kv, of_kv),
    }
    return race(contenders, lambda _, call: require_close(call()[0][-1], wanted), repeats)


def head_size_512(b, s_q, s_kv, h, hg, causal, repeats):
    """The training forward. Only vLLM's FlashAttention-4 has this head size on Hopper."""
    window = None, 0 if causal else None
    problem = Problem(Row("", b, s_q, s_kv, h, hg, 512, window))
    q, k, v = (x.flatten(0, 1) for x in (problem.q, problem.k, problem.v))
    of_q, of_kv = (column(range(0, b * s + 1, s)) for s in (s_q, s_kv))
    contenders = {
        OURS: lambda: peers.ours(problem)[0],
        FA4: lambda: unpaged_flash(4, causal, q, k, v, s_q, of_q, s_kv, of_kv),
    }
    return race(contenders, lambda _, call: problem.check(peers.first(call())), repeats)


def top_k(b, s, h, n, repeats, top=2048):
    """DeepSeek-V3.2's sparse MLA. Each query is a sequence, over pages of one token.

    `masks.top_k` gets the keys' positions and pages of 64, and so must find the rows itself.
    """
    cache = Cache(Step("", [n] * b, s, h, **MLA | {"page": 1}))
    rows, device = b * s, cache.q.device
    picks = torch.rand(rows, n, device=device).topk(top).indices
    owners = torch.arange(rows, device=device)[:, None] // s
    pages = torch.arange(b * n // 64, dtype=torch.int32, device=device).view(b, -1)
    by_mask = {"seqs": ca.Paged(pages, cache.lens, cu_seqlens_q=cache.bounds, max_len_q=s)}
    by_mask |= {"mask": ca.masks.top_k(picks.int()[:, None]), "q_rope": cache.q[..., 512:]}
    cache.table = (picks + n * owners).int()
    cache.step = dataclasses.replace(cache.step, keys=[top] * rows, queries=1)
    cache.queries, cache.starts = [1] * rows, list(range(rows + 1))
    cache.lens, cache.bounds = column(cache.step.keys), column(cache.starts)
    cache.dense = [dataclasses.replace(x, table=cache.table) for x in cache.dense]

    def sparse():
        from vllm.v1.attention.ops.flashmla import flash_mla_sparse_fwd

        given = cache.q, cache.pools[0][:, 0], cache.table[:, None], 576**-0.5
        return lambda: flash_mla_sparse_fwd(*given)[0][:, :h]

    def masked():
        q, k = cache.q[..., :512].contiguous(), cache.pools[0].view(-1, 64, 1, 576)
        v = k[..., :512]
        return lambda: ca.attention(q, k, v, **by_mask)

    contenders = {OURS: lambda: ours(cache), TOP_K: masked, FLASH_MLA: sparse}
    result = race_on(cache, contenders | {FA3: lambda: flash(cache, most_splits=0)}, repeats)
    if FLASH_MLA in (times := result["microseconds"]):
        speed = round(times[FLASH_MLA] / times[TOP_K], 3)
        result[f"masks.top_k's speed over {FLASH_MLA} (target: at least 1.0)"] = speed
    return result


def fp8(step, repeats):
    caches = {name: Cache(dataclasses.replace(step, fp8=name == "FP8")) for name in ("bf16", "FP8")}
    times = replayed({n: checked(x, ours(x), x.options) for n, x in caches.items()}, repeats)
    return {
        "title": step.title,
        "microseconds": times,
        SHARE: round(times["FP8"] / times["bf16"], 3),
    }


def _rows(function, name, shapes):
    return {f"vllm_{name.format(*x)}": functools.partial(function, *x) for x in shapes}


ROWS = {f"vllm_{name}": functools.partial(paged, step) for name, step in STEPS.items()}
ROWS |= _rows(
    shared_prefix,
    "prefix_{}x{}_{}_{}_{}",
    [(16, 2048, 256, 32, 8), (64, 8192, 512, 32, 8), (256, 32768, 256, 32, 8),
     (128, 8192, 512, 8, 1)],
)  # fmt: skip
ROWS |= _rows(
    mla_prefill,
    "mla_prefill_{}x{}_over_{}_{}",
    [(1, 8192, 8192, 16), (1, 4096, 4096, 128), (8, 1024, 1024, 16), (1, 2048, 32768, 16),
     (1, 600, 65536, 16)],
)  # fmt: skip
ROWS |= _rows(
    top_k,
    "top_k_{}x{}_{}_over_{}",
    [(64, 2, 128, 8192), (64, 1, 16, 8192), (4, 1, 128, 32768), (1, 4096, 128, 32768),
     (1, 4096, 16, 32768)],
)  # fmt: skip

WIDE_ROWS = _rows(
    head_size_512,
    "512_{}x{}_over_{}_{}_{}",
    [(1, 4096, 4096, 8, 2, True), (1, 2048, 8192, 32, 4, True), (4, 4096, 4096, 1, 1, False)],
)

# Memory bounds the bf16 step of these: it reads over 100 MB, and does few FLOPs for each byte.
_BOUND_BY_MEMORY = [
    "decode_1x32768", "decode_64x4096", "decode_uneven", "q4_8_1_64x4096", "oss_decode",
    "page576_decode_64x8192", "d512_decode", "mla_q1_16_64x8192", "mla_q2_16_64x8192",
    "mla_q1_64_64x8192",
]  # fmt: skip
_OTHERS = ["decode_8x2048", "mla_q1_128_64x8192", "mla_q2_128_64x8192", "mla_q1_16_1x32768"]
FP8_ROWS = {f"vllm_fp8_{n}": functools.partial(fp8, STEPS[n]) for n in _BOUND_BY_MEMORY + _OTHERS}


def summarise(rows):
    summary = {}
    if speeds := {name: row[SPEED] for name, row in rows.items() if SPEED in row}:
        mean, slow = statistics.geometric_mean(speeds.values()), sorted(speeds, key=speeds.get)
        summary[f"vLLM's kernels: mean {SPEED}, of {len(speeds)} (target: 1.15)"] = round(mean, 3)
        summary["vLLM's kernels: the worst, and all under 0.95 (target: none)"] = {
            name: speeds[name] for name in slow if name == slow[0] or speeds[name] < 0.95
        }
    if alone := [name for name in rows if name in ROWS and name not in speeds]:
        summary["vLLM's kernels: rows where no peer ran"] = alone
    for names, target in ((_BOUND_BY_MEMORY, 0.75), (_OTHERS, 1)):
        if shares := {n: rows[f"vllm_fp8_{n}"][SHARE] for n in names if f"vllm_fp8_{n}" in rows}:
            summary[f"decode over an FP8 cache: {SHARE} (target: at most {target})"] = shares
    return summary
