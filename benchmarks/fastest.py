"""Each pass against the fastest peer's: by default, and if asked after `tune`."""

import gc
import itertools
import time

import torch

import cudnn_attn as ca

from . import kernels, peers
from .kernels import PASSES
from .rows import DOCUMENT_ROWS, GRID_ROWS, KERNEL_ROWS, SOFTCAP_ROW, Problem

WORKLOADS = {f"fastest_{name}": row for name, row in (KERNEL_ROWS | GRID_ROWS).items()}
DOCUMENTS = {f"documents_{name}": row for name, row in DOCUMENT_ROWS.items()}
ROWS = WORKLOADS | DOCUMENTS | {"fastest_softcap": SOFTCAP_ROW}
DETERMINISTIC_ROWS = {
    f"deterministic_{name}": KERNEL_ROWS[name] for name in ("causal", "docs32", "d64")
}
STAGES = ("default", "tuned")
RIVALS = [name for peer in ("fa3", "fa4") for name in peers.PEERS[peer]]


def measure_all(names, chosen, repeats, tune):
    rivals = [peer for peer in chosen if peer in ("fa3", "fa4", "cudnn")]
    results = {name: {"title": ROWS[name].title} for name in names}
    for stage in STAGES[: 1 + tune]:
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
    own = [record for record in ca.cached_plans() if not record.descriptor.engine]
    result["kernels"] = {record.direction: f"{record.engine}: {record.kernel}" for record in own}
    result["speed"] = {
        direction: round(min(theirs) / result[direction][peers.OURS], 3)
        for direction in PASSES
        if (theirs := [time for who, time in result[direction].items() if who in RIVALS])
    }
    if RIVALS[0] in result["backward"]:
        ours, flash_3 = (peak_bytes(problem, each) for each in (peers.ours, peers.flash_3))
        result["memory"] = round(ours / flash_3, 3)
    print("  speed", result["speed"], "memory", result.get("memory"), *result["kernels"].values())
    return result


def peak_bytes(problem, contender, **options):
    """Of both passes, beyond their inputs."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    # Autograd's own thread could free this pass's tensors during the next one's measurement.
    with torch.autograd.set_multithreading_enabled(False):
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
        "time over the usual (target: at most 1.25)": round(times[True] / times[False], 3),
        "extra MB (target: at most 0)": round((repeatable - plain) / 1e6),
        "engines": [
            (r.descriptor.deterministic, r.engine)
            for r in ca.cached_plans()
            if r.direction == "backward"
        ],
    }


def summarise(rows):
    summary, means = {}, {"workloads": (WORKLOADS, 1.13), "documents": (DOCUMENTS, 1.3)}
    for stage, (kind, (names, target)) in itertools.product(STAGES, means.items()):
        runs = {name: row[stage] for name, row in rows.items() if name in names and stage in row}
        speeds = {f"{n} {d}": x for n, run in runs.items() for d, x in run["speed"].items()}
        title = f"{kind}, {stage}"
        of_mean = f"speed over the fastest peer (target: {target})"
        summary |= kernels.mean_and_worst(title, speeds, of_mean, 1)
        if memory := [run["memory"] for run in runs.values() if "memory" in run]:
            summary[f"{title}: peak memory over FlashAttention-3's, at worst (target: 1)"] = max(
                memory
            )
    return summary
