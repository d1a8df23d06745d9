"""The forward in eight bits, beside the FP8 kernels of FlashAttention and FlashMLA.

An error is the relative RMS against the fp32 formula, on the inputs before they were quantised.
"""

import dataclasses
import functools
import statistics

import torch

import cudnn_attn as ca

from . import kernels, peers, vllm_kernels, vllm_steps
from .peers import OURS
from .rows import GRID_ROWS, KERNEL_ROWS, Problem, noise, relative_error
from .serving import flash_3
from .steps import E4M3, Step, column
from .vllm_kernels import FA3, FA4, FLASH_MLA, SPEED

ERRORS = "errors, %"
DENSE = {"causal": KERNEL_ROWS["causal"]} | {n: x for n, x in GRID_ROWS.items() if "_16k" in n}
_SERVING = "mla_q1_16_64x8192", "mla_q1_128_64x8192", "d512_decode", "q4_8_1_64x4096"
STEPS = {name: vllm_steps.STEPS[name] for name in (*_SERVING, "prefill_8192")} | {
    "d64_prefill": Step("64/8 x 64, prefill, 8192", [8192], 8192, 64, 8, 64),
    "d256_prefill": Step("16/2 x 256, prefill, 8192", [8192], 8192, 16, 2, 256),
}


def race(contenders, error_of, repeats):
    """As `vllm_kernels.race`, with the error of each contender that gets a time."""
    errors = {}

    def check(name, call):
        if not (error := error_of(call)) < 0.2:
            raise ArithmeticError(f"a result is wrong: relative error {error:.3g}")
        errors[name] = round(100 * error, 2)

    return vllm_kernels.race(contenders, check, repeats) | {ERRORS: errors}


def quantised(*wide):
    """The stored tensors, our scales, and FlashAttention's."""
    stored, scales = zip(*map(ca.quantize, wide), strict=True)
    shape = wide[1].shape[::2]
    given = {
        f"{n}_descale": x.expand(shape).contiguous() for n, x in zip("qkv", scales, strict=True)
    }
    return stored, ca.Scales(*scales), given


def dense(row, repeats):
    problem, causal = Problem(row), row.window[1] == 0
    stored, scales, given = quantised(problem.q, problem.k, problem.v)

    def flash_4():
        from vllm.vllm_flash_attn import flash_attn_varlen_func as attend

        bounds = column(range(0, row.b * row.s_q + 1, row.s_q))
        arguments = *(x.flatten(0, 1) for x in stored), row.s_q, bounds, row.s_q, bounds
        out = torch.empty_like(problem.q).flatten(0, 1)
        return lambda: attend(*arguments, causal=causal, out=out, fa_version=4, **given)

    def error_of(call):
        return relative_error(problem.sample(peers.first(call()))["out"], problem.expected["out"])

    contenders = {
        OURS: lambda: lambda: ca.attention(*stored, causal=causal, scales=scales),
        FA3: lambda: lambda: flash_3().flash_attn_func(*stored, causal=causal, **given),
        FA4: flash_4,
    }
    return {"title": row.title} | race(contenders, error_of, repeats)


def paged(step, repeats):
    """The cache is exact in FP8, so an error is that of q's rounding and of the kernel."""
    cache = vllm_steps.Cache(dataclasses.replace(step, fp8=True))
    wide, one = cache.q, cache.options["scales"].k
    wanted, cache.q = cache.expected(0, cache.options), wide.to(E4M3)
    options = {"seqs": cache.seqs, "causal": True, "scales": ca.Scales(one, one, one)}

    def flash(version):
        given = {f"{name}_descale": one.expand(len(step.keys), step.hg) for name in "qkv"}
        if step.d == 512:  # it has no kernel for an FP8 q
            cache.q = wide
        return vllm_steps.flash(cache, version, out=torch.empty_like(wide), **given)

    def flash_mla():
        from vllm.v1.attention.ops import flashmla

        schedule = flashmla.get_mla_metadata_dense_fp8(cache.lens, step.h, 1)
        given = q[:, None], cache.pools[0], cache.table, cache.lens, 512, *schedule
        rest = step.d**-0.5, True, one.reshape(1), one.reshape(1)
        return lambda: flashmla.flash_mla_with_kvcache_fp8(*given, *rest)[0]

    q = cache.q
    contenders = {OURS: lambda: lambda: ca.attention(q, *cache.pools, **options)}
    if step.mla:
        contenders[FLASH_MLA] = flash_mla
    else:
        contenders |= {FA3: lambda: flash(3)} if step.d <= 256 else {}
        contenders[FA4] = lambda: flash(4)

    def error_of(call):
        return relative_error(cache.sample(call(), 0), wanted)

    return {"title": step.title} | race(contenders, error_of, repeats)


def wan(repeats):
    """1 x 32760 x 12 x 128. Our time includes quantising, and FlashAttention-3's does not."""
    q, k, v = (noise(1, 32760, 12, 128) for _ in range(3))
    channels = torch.arange(128, device="cuda") % 32 == 0
    keys = {"normal": k, "4 channels x 20": k.where(~channels, 20 * k)}
    keys["4 channels + 20"] = k.where(~channels, k + 20)

    def calls(k):
        stored, _, given = quantised(q, k, v)
        found = {
            OURS: lambda: ca.attention(q, k, v, scales=ca.Scales()),
            "bf16": lambda: ca.attention(q, k, v),
        }
        fa3 = flash_3()
        return found | ({FA3: lambda: fa3.flash_attn_func(*stored, **given)} if fa3 else {})

    result = {"microseconds": (times := kernels.microseconds(calls(k), repeats))}
    result["speed over bf16 (target: 1.2)"] = round(times["bf16"] / times[OURS], 3)
    for title, x in keys.items():
        weights = (q[0, ::32, 0].float() @ x[0, :, 0].float().T * 128**-0.5).softmax(1)
        wanted = weights @ v[0, :, 0].float()
        result[f"{ERRORS}, k {title}"] = {
            name: round(100 * relative_error(peers.first(call())[0, ::32, 0], wanted), 2)
            for name, call in calls(x).items()
        }
    return result


def training(repeats):
    """2 x 8192, causal, from bf16 tensors with `Scales()`."""
    problem = Problem(KERNEL_ROWS["causal"])
    forward, backward = peers.ours(problem, scales=ca.Scales())
    errors = {
        name: round(100 * relative_error(x, problem.expected[name]), 2)
        for name, x in problem.sample(forward().detach(), *backward()).items()
    }
    times = kernels.microseconds({"forward": forward, "backward": backward}, repeats)
    return {"microseconds": times, ERRORS: errors}


RACES = {f"fp8_{name}": functools.partial(dense, row) for name, row in DENSE.items()}
RACES |= {f"fp8_{name}": functools.partial(paged, step) for name, step in STEPS.items()}
ROWS = RACES | {"fp8_wan": wan, "fp8_training": training}


def summarise(rows):
    speeds = {name: row[SPEED] for name, row in rows.items() if SPEED in row}
    if not speeds:
        return {}
    worst = min(speeds, key=speeds.get)
    return {
        f"FP8: mean {SPEED} (target: 1.0)": round(statistics.geometric_mean(speeds.values()), 3),
        "FP8: the worst (target: 0.9)": {worst: speeds[worst]},
        "FP8: rows where a peer's error is smaller (target: none)": [
            name for name in speeds if rows[name][ERRORS][OURS] > min(rows[name][ERRORS].values())
        ],
    }
