"""Serving steps, each replayed from a CUDA graph, beside FlashAttention-3 on an unpaged cache."""

import functools
import importlib.util
import itertools
import math
import re
import subprocess
import sys
from pathlib import Path

import torch

import cudnn_attn as ca

from . import kernels, peers
from .rows import KERNEL_ROWS, Problem, noise, relative_error, require_close

H, HG, D, PAGE = 32, 8, 128, 16
BYTES_A_SECOND = 3.35e12  # an H100 SXM's memory, by its data sheet
FA3 = "FlashAttention-3"
UNEVEN = [round(16 * 2048 ** (i / 31)) for i in range(32)]  # from 16 to 32768


def captured(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def replayed(calls, repeats):
    return kernels.microseconds({name: captured(call) for name, call in calls.items()}, repeats, 1)


def flash_3():
    return importlib.util.find_spec("fa3_fwd_interface") and __import__("fa3_fwd_interface")


def column(values):
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


class Caches:
    """The same keys and values, dense, packed and in shuffled pages."""

    def __init__(self, lengths):
        self.lengths, self.lens, b, longest = lengths, column(lengths), len(lengths), max(lengths)
        self.dense = [noise(b, longest, HG, D) for _ in "kv"]
        self.table = torch.randperm(b * longest // PAGE, device="cuda").view(b, -1).int()
        self.pools = [x.view(-1, PAGE, HG, D)[self.table.flatten().argsort()] for x in self.dense]
        self.bounds = column(itertools.accumulate(lengths, initial=0))

    def packed(self):
        return [torch.cat([x[i, :n] for i, n in enumerate(self.lengths)]) for x in self.dense]

    def expected(self, q, i):
        """The formula for the queries of sequence `i`."""
        k, v = (x[i, : self.lengths[i]].float() for x in self.dense)
        scores = torch.einsum("igxd,jgd->gxij", q.float().unflatten(1, (HG, -1)), k) * D**-0.5
        hidden = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(len(k) - len(q) + 1)
        weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
        return torch.einsum("gxij,jgd->igxd", weights, v).flatten(1, 2)


def decode(lengths, queries, targets, repeats):
    caches, b = Caches(lengths), len(lengths)
    q, packed = noise(b, queries, H, D), caches.packed()
    in_a_row = ca.Packed(
        column(range(0, (b + 1) * queries, queries)), caches.bounds, max_len_q=queries
    )
    attend = functools.partial(ca.attention, causal=True)
    calls = {
        "paged": lambda: attend(q, *caches.pools, seqs=ca.Paged(caches.table, caches.lens)),
        "packed": lambda: attend(q.flatten(0, 1), *packed, seqs=in_a_row).view(q.shape),
        "dense": lambda: attend(q, *caches.dense, seqs=ca.Padded(None, caches.lens)),
    }
    if fa3 := flash_3():
        calls[FA3] = lambda: fa3.flash_attn_with_kvcache(
            q, *caches.dense, cache_seqlens=caches.lens, causal=True
        )
    for call in calls.values():
        require_close(call()[-1], caches.expected(q[-1], b - 1))
    times = replayed(calls, repeats)
    share = sum(x.nbytes for x in packed) / (times["paged"] * 1e-6) / BYTES_A_SECOND
    result = {"microseconds": times, "share of memory bandwidth, paged": round(share, 2)}
    for name, most in targets.items() if fa3 else ():
        result[f"{name} over {FA3} (target: at most {most})"] = round(times[name] / times[FA3], 3)
    return result


def mixed_batch(repeats):
    """One chunk of 2048 tokens and 63 decodes, each with 4096 keys."""
    caches, q = Caches([4096] * 64), noise(2048 + 63, H, D)
    table, lens, attend = caches.table, caches.lens, functools.partial(ca.attention, causal=True)
    seqs = ca.Paged(table, lens, cu_seqlens_q=column([0, *range(2048, 2048 + 64)]))
    calls = {
        "together": lambda: attend(q, *caches.pools, seqs=seqs),
        "the chunk": lambda: attend(
            q[None, :2048], *caches.pools, seqs=ca.Paged(table[:1], lens[:1])
        ),
        "the decodes": lambda: attend(
            q[2048:, None], *caches.pools, seqs=ca.Paged(table[1:], lens[1:])
        ),
    }
    together, chunk, decodes = (call() for call in calls.values())
    require_close(together, torch.cat([chunk[0], decodes[:, 0]]))
    require_close(together[:2048], caches.expected(q[:2048], 0))
    require_close(together[-1:], caches.expected(q[-1:], 63))
    times = replayed(calls, repeats)
    ratio = times["together"] / (times["the chunk"] + times["the decodes"])
    return {"microseconds": times, "over the two apart (target: at most 1.15)": round(ratio, 3)}


def fp8_prefill(repeats):
    """2 x 8192, causal. Errors are against the formula on the inputs before they are quantised."""
    problem = Problem(KERNEL_ROWS["causal"])
    wide = problem.q, problem.k, problem.v
    stored, scales = zip(*map(ca.quantize, wide), strict=True)
    attend = functools.partial(ca.attention, *stored, causal=True, scales=ca.Scales(*scales))
    calls = {"bf16 output": attend, "FP8 output": lambda: attend(out_dtype=torch.float8_e4m3fn)}
    if fa3 := flash_3():
        given = {
            f"{n}_descale": s.expand(2, HG).contiguous() for n, s in zip("qkv", scales, strict=True)
        }
        calls[FA3] = lambda: peers.first(fa3.flash_attn_func(*stored, causal=True, **given))
    quantising = functools.partial(ca.attention, causal=True, scales=ca.Scales())
    forward, backward = peers.differentiated(quantising, wide, problem.dout)
    errors = {
        n: relative_error(x, problem.expected[n])
        for n, x in problem.sample(forward().detach(), *backward()).items()
    }
    for name, call in calls.items():
        out = call().float() * (scales[2] if name == "FP8 output" else 1)
        errors[name] = relative_error(problem.sample(out)["out"], problem.expected["out"])
    if not max(errors.values()) < 0.2:
        raise ArithmeticError(f"a result is wrong: relative errors {errors}")
    times = replayed(calls, repeats)
    result = {"microseconds": times, "relative errors": {n: round(e, 3) for n, e in errors.items()}}
    result["microseconds from bf16 tensors"] = kernels.microseconds(
        {"forward": forward, "backward": backward}, repeats
    )
    for name in ("bf16 output", "FP8 output") if fa3 else ():
        result[f"{name} over {FA3}"] = round(times[name] / times[FA3], 3)
    return result


def fp8_cache(repeats):
    """A decode step at 8 x 8192, and the `append_kv` before it."""
    caches, q, new = Caches([8192] * 8), noise(8, 1, H, D), noise(2, 8, 1, HG, D)
    pools, (k_scale, v_scale) = zip(*map(ca.quantize, caches.pools), strict=True)
    seqs, scales, angles = (
        ca.Paged(caches.table, caches.lens),
        ca.Scales(k=k_scale, v=v_scale),
        noise(8192, D // 2),
    )
    out = ca.attention(q, *pools, seqs=seqs, scales=scales)
    error = relative_error(out[-1], caches.expected(q[-1], 7))
    if not error < 0.1:
        raise ArithmeticError(f"the result is wrong: relative error {error}")
    calls = {
        "attention": lambda: ca.attention(q, *pools, seqs=seqs, scales=scales),
        "append_kv": lambda: ca.append_kv(
            *pools, *new, seqs, q=q, rotary_cos=angles, rotary_sin=angles, scales=scales
        ),
    }
    return {"microseconds": replayed(calls, repeats), "relative error": round(error, 3)}


def generate(repeats):
    script = Path(__file__).parents[1] / "examples" / "generate.py"
    command = [sys.executable, script, "--model", "random", "--requests", "200", "--compare"]
    *_, work, builds, agreement = subprocess.check_output(command, text=True).splitlines()
    count = int(re.fullmatch(r"builds after warm-up: (\d+)", builds)[1])
    return {"builds after warm-up (target: 0)": count, "work": work, "agreement": agreement}


EVEN = {"paged": 1.0, "packed": 1.15}
ROWS = {
    "decode_1": functools.partial(decode, [32768], 1, EVEN),
    "decode_8": functools.partial(decode, [8192] * 8, 1, EVEN),
    "decode_64": functools.partial(decode, [4096] * 64, 1, EVEN),
    "decode_uneven": functools.partial(decode, UNEVEN, 1, {"paged": 1.15, "packed": 1.15}),
    "speculative": functools.partial(decode, [8192] * 32, 4, {"paged": 1.1}),
} | {row.__name__: row for row in (mixed_batch, fp8_prefill, fp8_cache, generate)}
