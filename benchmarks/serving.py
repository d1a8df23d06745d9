"""Serving steps, each replayed from a CUDA graph, beside FlashAttention-3."""

import dataclasses
import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import cudnn_attn as ca
from cudnn_attn.runtime.jit import Kernel

from . import kernels, steps
from .peers import OURS
from .rows import noise, relative_error
from .shapes import wall_microseconds
from .steps import E4M3, Cache

FA3, FA3_PAGED, READ, BF16 = "FlashAttention-3", "FlashAttention-3, paged", "only reading", "bf16"
STEPS = {f"serving_{name}": step for name, step in steps.STEPS.items()}
DECODES = {f"decode_{name}": step for name, step in steps.DECODES.items()}
FP8_PREFILL = "serving_fp8_prefill"  # the peer computes in FP8, so it is not among the mean


class Words(NamedTuple):
    first: int
    count: int
    sink: int


ONLY_READ = Kernel(
    Path(__file__).with_name("read.cu"), "only_read", Words, defines={"DEPTH": 4}, threads=512
)


def captured(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def replayed(calls, repeats):
    return kernels.microseconds({name: captured(call) for name, call in calls.items()}, repeats, 1)


def flash_3():
    return importlib.util.find_spec("fa3_fwd_interface") and __import__("fa3_fwd_interface")


def ours(cache, **more):
    options = cache.options | {"seqs": cache.seqs} | more
    return lambda: ca.attention(cache.q, *cache.pools, **options), cache.options


def theirs(cache, paged, **more):
    """It runs plain causal attention for a tree, ALiBi or sink logits, and needs q in FP8 too."""
    step, q, (k, v) = cache.step, cache.q, cache.pools if paged else cache.dense
    kept = {name: x for name, x in step.options.items() if name in ("window", "softcap")}
    given = {name.replace("window", "window_size"): x for name, x in kept.items()}
    given |= {"causal": True, "cache_seqlens": cache.lens, "softmax_scale": step.d**-0.5}
    given |= {"page_table": cache.table} if paged else {}
    if cache.is_mixed:
        given |= {"cu_seqlens_q": cache.bounds, "max_seqlen_q": max(cache.queries)}
    if step.mla:
        given["qv"], q, k = q[..., :512], q[..., 512:], k[..., 512:]
    special = step.fp8 or step.mla or "softcap" in kept or step.d_v
    module = importlib.import_module("fa3_fwd_interface" if special else "flash_attn_interface")
    q = q.to(E4M3) if step.fp8 else q
    return lambda: module.flash_attn_with_kvcache(q, k, v, **given, **more), kept


def checked(cache, call, options, most=0.01):
    out = call()
    for i in {0, len(cache.queries) - 1}:
        if not (error := relative_error(cache.sample(out, i), cache.expected(i, options))) < most:
            raise ArithmeticError(f"a result is wrong: relative error {error:.3g}")
    return call


def only_reading(size):
    memory = torch.randint(2**31 - 1, (size // 4,), dtype=torch.int32, device="cuda")
    words = Words(memory.data_ptr(), size // 16, memory.data_ptr())
    return lambda: ONLY_READ.launch(memory.device, words, -(-words.count // 2048))


def measure(name, chosen, repeats):
    ca.clear_cache()
    cache, skipped = Cache(step := (STEPS | DECODES)[name]), {}
    calls = {OURS: checked(cache, *ours(cache))}
    engines = [record.engine for record in ca.cached_plans()]
    torch.cuda.reset_peak_memory_stats()
    before, size = torch.cuda.memory_allocated(), calls[OURS]().nbytes
    extra = torch.cuda.max_memory_allocated() - before - size
    for peer, paged in ((FA3, False), (FA3_PAGED, True)) if "fa3" in chosen else ():
        try:
            calls[peer] = checked(cache, *theirs(cache, paged), 0.1 if step.fp8 else 0.01)
        except (ImportError, RuntimeError, ArithmeticError) as error:
            skipped[peer] = f"{type(error).__name__}: {str(error).splitlines()[0][:120]}"
    if "cudnn" in chosen:
        calls["on cudnn"] = checked(cache, *ours(cache, engine="cudnn"))
    if name in DECODES:
        calls[READ] = only_reading(cache.bytes)
    if name == FP8_PREFILL:
        wide = Cache(dataclasses.replace(step, fp8=False))
        calls[BF16] = checked(wide, *ours(wide))
    times = replayed(calls, repeats)
    print(f"{step.title:56}", *engines, times, f"{extra / 1e6:.1f} MB", *skipped.values())
    return {"title": step.title, "microseconds": times, "extra bytes": extra, "skipped": skipped}


def summarise(rows):
    times, summary = {name: row["microseconds"] for name, row in rows.items()}, {}
    peered = {n: t for n, t in times.items() if n in STEPS and n != FP8_PREFILL and FA3 in t}
    speeds = {name: round(t[FA3] / t[OURS], 3) for name, t in peered.items()}
    of_mean = "speed over unpaged FlashAttention-3 (target: 1.17)"
    summary |= kernels.mean_and_worst("serving", speeds, of_mean, 0.97)
    if over := {n: round(t[OURS] - 1.08 * t[READ], 1) for n, t in times.items() if n in DECODES}:
        summary["decode: microseconds beyond 1.08 times reading (target: at most 7)"] = over
    if t := times.get(FP8_PREFILL):
        summary["prefill over FP8, over bf16 (target: at most 1.15)"] = round(t[OURS] / t[BF16], 3)
    return summary


def serving_host(_):
    """Of calls on tiny tensors, the best of 30 runs of 100, in turns."""
    decode, mixed = (Cache(steps.Step("", [64] * 2, n, h=4, hg=2)) for n in (1, [9, 1]))
    seqs, new, angles = decode.seqs, noise(2, 1, 2, 128), noise(64, 64)
    rope = {"q": decode.q, "rotary_cos": angles, "rotary_sin": angles}
    calls = {"decode": ours(decode)[0], "mixed": ours(mixed)[0]}
    calls["append_kv"] = lambda: ca.append_kv(*decode.pools, new, new, seqs, **rope)
    if flash_3():
        calls[FA3] = theirs(decode, paged=True)[0]
    times = wall_microseconds(calls, 30, 100)
    return {"microseconds (targets: 0.6, 0.6 and 0.4 times FlashAttention-3's)": times}


def generate(repeats):
    script = Path(__file__).parents[1] / "examples" / "generate.py"
    command = [sys.executable, script, "--model", "random", "--requests", "200", "--compare"]
    *_, work, builds, agreement = subprocess.check_output(command, text=True).splitlines()
    count = int(re.fullmatch(r"builds after warm-up: (\d+)", builds)[1])
    return {"builds after warm-up (target: 0)": count, "work": work, "agreement": agreement}


ROWS = {row.__name__: row for row in (serving_host, generate)}
