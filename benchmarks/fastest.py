"""Each pass against the fastest peer's: by default, and then after `tune`."""

import statistics
import time

import torch

import cudnn_attn as ca

from . import kernels, peers
from .kernels import PASSES
from .rows import GRID_ROWS, KERNEL_ROWS, Problem

ROWS = {f"fastest_{name}": row for name, row in (KERNEL_ROWS | GRID_ROWS).items()}
DETERMINISTIC_ROWS = {f"deterministic_{name}": KERNEL_ROWS[name] for name in ("causal", "docs32")}
STAGES = ("default", "tuned")
(FLASH_4,) = peers.PEERS["fa4"]


def measure_all(names, chosen, repeats):
    rivals = [peer for peer in chosen if peer in ("fa3", "fa4", "fa2")]
    results = {name: {"title": ROWS[name].title} for name in names}
    for stage in STAGES:
        for name in names:
            results[name][stage] = measure(ROWS[name], stage, rivals, repeats)
            torch.cuda.empty_cache()
    return results


def measure(row, stage, rivals, repeats):
    torch.manual_seed(0)
    ca.clear_cache()
    problem, result = Problem(row), {}
    if stage == "tuned":
        leaves, options = (
            [x.detach().requires_grad_() for x in peers.operands(problem)],
            peers.our_options(problem),
        )
        began = time.perf_counter()
        answer = ca.tune(ca.describe(*leaves, **options), seqs=options["seqs"])
        result["seconds to tune"] = round(time.perf_counter() - began, 1)
        result["candidates"] = {d: list(map(str, getattr(answer, d).timings)) for d in PASSES}
    result |= kernels.compare(problem, f"{row.title}, {stage}", rivals, repeats)
    result["kernels"] = {record.direction: record.kernel for record in ca.cached_plans()}
    result["speed"] = {
        d: round(
            min(t for who, t in result[d].items() if who != peers.OURS) / result[d][peers.OURS], 3
        )
        for d in PASSES
        if len(result[d]) > 1
    }
    if FLASH_4 in result["backward"]:
        ours, theirs = (peak_bytes(problem, each) for each in (peers.ours, peers.flash_4))
        result["memory"] = round(ours / theirs, 3)
    print("  speed", result["speed"], "memory", result.get("memory"), *result["kernels"].values())
    return result


def peak_bytes(problem, contender, **options):
    """Of both passes, beyond their inputs."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    contender(problem, **options)[1]()
    return torch.cuda.max_memory_allocated() - before


def deterministic(row, repeats):
    ca.clear_cache()
    problem = Problem(row)
    calls = {mode: peers.ours(problem, deterministic=mode) for mode in (False, True)}
    first = calls[True][1]()
    problem.check(calls[True][0](), *first)
    if not all(map(torch.equal, first, calls[True][1]())):
        raise ArithmeticError("the deterministic gradients differ between runs")
    times = kernels.microseconds({mode: each[1] for mode, each in calls.items()}, repeats)
    plain, repeatable = (peak_bytes(problem, peers.ours, deterministic=mode) for mode in calls)
    return {
        "backward, microseconds": times[False],
        "deterministic": times[True],
        "time over the usual (target: at most 2)": round(times[True] / times[False], 3),
        "extra MB (target: under 2000)": round((repeatable - plain) / 1e6),
        "engines": [
            (r.descriptor.deterministic, r.engine)
            for r in ca.cached_plans()
            if r.direction == "backward"
        ],
    }


def summarise(rows):
    summary = {}
    for stage, target in zip(STAGES, (0.9, 1.0), strict=True):
        speeds = {
            f"{name} {direction}": speed
            for name, row in rows.items()
            for direction, speed in row[stage]["speed"].items()
        }
        if speeds:
            mean, worst = statistics.geometric_mean(speeds.values()), min(speeds, key=speeds.get)
            summary[f"{stage}: speed over the fastest peer (target: at least {target})"] = round(
                mean, 3
            )
            floor = " (target: at least 0.85)" * (stage == "tuned")
            summary[f"{stage}: the worst of {len(speeds)}{floor}"] = f"{speeds[worst]}, {worst}"
    if memory := [row[s]["memory"] for row in rows.values() for s in STAGES if "memory" in row[s]]:
        summary["peak memory over FlashAttention-4's, at worst (target: at most 1.25)"] = max(
            memory
        )
    return summary
