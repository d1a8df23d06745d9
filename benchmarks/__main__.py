"""Measures cudnn_attn beside its peers on this machine's GPU. docs/benchmarks.md has the method."""

import argparse
import json
import os
import sys
from pathlib import Path

import cudnn
import torch

from . import chart, kernels, llama, mask_costs, masks, peers, ranks, serving, shapes, startup
from .rows import DIAGONAL_ROWS, KERNEL_ROWS

GROUPS = {
    "kernels": list(KERNEL_ROWS),
    "diagonals": list(DIAGONAL_ROWS),
    "masks": list(masks.ROWS),
    "mask_costs": list(mask_costs.ROWS),
    "serving": list(serving.ROWS),
    "llama": list(llama.ROWS),
    "ranks": list(ranks.ROWS),
    "stalls": [*shapes.ROWS, *startup.ROWS],
}
TIMED = mask_costs.ROWS | serving.ROWS | llama.ROWS | ranks.ROWS
ROWS = [name for group in GROUPS.values() for name in group]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=[*GROUPS, *ROWS], default=ROWS, metavar="ROW",
                        help="groups or rows: " + ", ".join([*GROUPS, *ROWS]))  # fmt: skip
    parser.add_argument("--peers", nargs="*", choices=list(peers.PEERS), default=list(peers.PEERS))
    parser.add_argument("--repeats", type=int, default=40, help="timed runs of each kernel")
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
    for name in dict.fromkeys(row for word in arguments.rows for row in GROUPS.get(word, [word])):
        torch.manual_seed(0)
        if name in KERNEL_ROWS:
            rows[name] = kernels.measure(KERNEL_ROWS[name], arguments.peers, arguments.repeats)
        elif name in DIAGONAL_ROWS:
            raw = [peer for peer in arguments.peers if peer == "raw"]
            rows[name] = kernels.measure(DIAGONAL_ROWS[name], raw, arguments.repeats)
        elif name in masks.ROWS:
            rows[name] = masks.measure(name, "flex" in arguments.peers, arguments.repeats)
        else:
            if name in TIMED:
                rows[name] = TIMED[name](arguments.repeats)
            else:
                rows[name] = (shapes.ROWS | startup.ROWS)[name](arguments.exact_steps)
            print(
                f"\n{name}", *(f"  {key}: {value}" for key, value in rows[name].items()), sep="\n"
            )
        results["summary"] = kernels.summarise({n: rows[n] for n in rows if n in KERNEL_ROWS})
        results["summary"] |= masks.summarise({n: rows[n] for n in rows if n in masks.ROWS})
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
        torch.cuda.empty_cache()
    print("", *(f"{key}: {value}" for key, value in results["summary"].items()), sep="\n")
    if rows.keys() & KERNEL_ROWS.keys():
        chart.draw(results, arguments.chart)


if __name__ == "__main__":
    main()
