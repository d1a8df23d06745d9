"""Measures cudnn_attn beside its peers on this machine's GPU. docs/benchmarks.md has the method."""

import argparse
import functools
import importlib.util
import json
import os
import sys
from pathlib import Path

import cudnn
import torch

import cudnn_attn as ca

from . import (
    chart,
    engines,
    fallbacks,
    fastest,
    fp8,
    host,
    kernels,
    mask_costs,
    masks,
    models,
    options,
    peers,
    portable,
    pretraining,
    random_calls,
    ranks,
    rules,
    serving,
    shapes,
    startup,
    top_k,
    training,
    varlen,
    vllm_kernels,
    vllm_serving,
)
from .rows import DIAGONAL_ROWS, KERNEL_ROWS

GROUPS = {
    "fastest": [name for name in fastest.ROWS if name not in fastest.DOCUMENTS],
    "documents": list(fastest.DOCUMENTS),
    "random_calls": list(random_calls.ROWS),
    "deterministic": list(fastest.DETERMINISTIC_ROWS),
    "kernels": list(KERNEL_ROWS),
    "diagonals": list(DIAGONAL_ROWS),
    "training": list(training.ROWS),
    "engines": list(engines.ROWS),
    "fallbacks": list(fallbacks.ROWS),
    "varlen": list(varlen.ROWS),
    "masks": list(masks.ROWS),
    "odd_masks": list(masks.ODD_ROWS),
    "score_mods": list(masks.SCORE_ROWS),
    "mask_costs": list(mask_costs.ROWS),
    "serving": [*serving.STEPS, *serving.DECODES, *serving.ROWS],
    "steps": list(serving.STEPS),
    "decodes": list(serving.DECODES),
    "fp8": list(fp8.ROWS),
    "options": list(options.ROWS),
    "top_k_training": list(top_k.ROWS),
    "sm80": list(portable.ROWS),
    "host": list(host.ROWS),
    "models": list(models.ROWS),
    "pretraining": list(pretraining.ROWS),
    "ranks": list(ranks.ROWS),
    "rules": list(rules.ROWS),
    "stalls": [*shapes.ROWS, *startup.ROWS],
    "vllm_kernels": list(vllm_kernels.ROWS),
    "vllm_512": list(vllm_kernels.WIDE_ROWS),
    "vllm_fp8": list(vllm_kernels.FP8_ROWS),
    "vllm_serving": list(vllm_serving.ROWS),
}
TIMED = (
    training.ROWS
    | engines.ROWS
    | fallbacks.ROWS
    | varlen.ROWS
    | mask_costs.ROWS
    | serving.ROWS
    | fp8.ROWS
    | options.ROWS
    | top_k.ROWS
    | portable.ROWS
    | host.ROWS
    | models.ROWS
    | pretraining.ROWS
    | random_calls.ROWS
    | ranks.ROWS
    | rules.ROWS
    | vllm_kernels.ROWS
    | vllm_kernels.WIDE_ROWS
    | vllm_kernels.FP8_ROWS
    | vllm_serving.ROWS
)
TIMED |= {
    name: functools.partial(fastest.deterministic, row)
    for name, row in fastest.DETERMINISTIC_ROWS.items()
}
ROWS = [name for group in GROUPS.values() for name in group]
NEED_VLLM = vllm_kernels.ROWS | vllm_kernels.WIDE_ROWS | vllm_serving.ROWS


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=[*GROUPS, *ROWS], default=ROWS, metavar="ROW",
                        help="groups or rows: " + ", ".join([*GROUPS, *ROWS]))  # fmt: skip
    parser.add_argument("--peers", nargs="*", choices=list(peers.PEERS), default=list(peers.PEERS))
    parser.add_argument("--repeats", type=int, default=40, help="timed runs of each kernel")
    parser.add_argument("--tune", action="store_true", help="also time the fastest rows tuned")
    parser.add_argument("--exact-steps", type=int, default=32, help="steps given exact plans")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    parser.add_argument("--chart", type=Path, default=Path("benchmark.svg"))
    parser.add_argument("--draw", type=Path, metavar="JSON", help="only draw the chart of a run")
    arguments = parser.parse_args()
    if arguments.draw:
        return chart.draw(json.loads(arguments.draw.read_text()), arguments.chart)
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU")

    # Strict, so that a fallback cannot pass for cuDNN; no store, so that builds cost their all.
    os.environ |= {"CUDNN_ATTN_STRICT": "1", "CUDNN_ATTN_CACHE_DIR": "off"}
    results = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cudnn": cudnn.backend_version_string(),
        "frontend": cudnn.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in results.items()))
    results["rows"] = rows = {}
    names = dict.fromkeys(row for word in arguments.rows for row in GROUPS.get(word, [word]))
    if not importlib.util.find_spec("vllm") and names.keys() & NEED_VLLM:
        print("vLLM is not installed, so the rows that need it are left out")
        names = [name for name in names if name not in NEED_VLLM]

    def write():
        results["summary"] = {}
        for module, own in (
            (fastest, fastest.ROWS),
            (kernels, KERNEL_ROWS),
            (training, training.ROWS),
            (masks, masks.ROWS),
            (random_calls, random_calls.ROWS),
            (rules, rules.ROWS),
            (serving, serving.STEPS | serving.DECODES),
            (fp8, fp8.RACES),
            (vllm_kernels, vllm_kernels.ROWS | vllm_kernels.FP8_ROWS),
        ):
            results["summary"] |= module.summarise({n: rows[n] for n in rows if n in own})
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")

    first = [name for name in names if name in fastest.ROWS]
    rows |= fastest.measure_all(first, arguments.peers, arguments.repeats, arguments.tune)
    write()
    for name in (name for name in names if name not in first):
        ca.clear_store()  # it is off, so this only forgets what was tuned
        torch.manual_seed(0)
        rows[name] = measure(name, arguments)
        write()
        torch.cuda.empty_cache()
    print("", *(f"{key}: {value}" for key, value in results["summary"].items()), sep="\n")
    chart.draw(results, arguments.chart)


def measure(name, arguments):
    if name in KERNEL_ROWS:
        return kernels.measure(KERNEL_ROWS[name], arguments.peers, arguments.repeats)
    if name in DIAGONAL_ROWS:
        raw = [peer for peer in arguments.peers if peer == "raw"]
        return kernels.measure(DIAGONAL_ROWS[name], raw, arguments.repeats)
    if name in masks.ROWS:
        return masks.measure(name, "flex" in arguments.peers, arguments.repeats)
    if name in serving.STEPS | serving.DECODES:
        return serving.measure(name, arguments.peers, arguments.repeats)
    if name in TIMED:
        result = TIMED[name](arguments.repeats)
    else:
        result = (shapes.ROWS | startup.ROWS)[name](arguments.exact_steps)
    print(f"\n{name}", *(f"  {key}: {value}" for key, value in result.items()), sep="\n")
    return result


if __name__ == "__main__":
    main()
