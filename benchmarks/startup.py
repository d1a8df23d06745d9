"""What the first calls of a new process cost."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cudnn
import torch
from torch.nn.attention import SDPBackend

import cudnn_attn as ca

from . import raw
from .peers import sdpa_call
from .rows import Problem, Row, noise, require_close

BACKENDS = {"SDPA cuDNN": SDPBackend.CUDNN_ATTENTION, "SDPA flash": SDPBackend.FLASH_ATTENTION}


def warm_store(_):
    """Runs `first_calls` in two new processes: one fills a store, and the next finds it full."""
    with tempfile.TemporaryDirectory() as folder:
        other = raw.forward(Problem(Row("", 1, 128, d=64)), cudnn.attention_implementation.AUTO)
        Path(folder, "other").write_bytes(other.graph.serialize(as_bytes=True))
        command = [sys.executable, "-m", __name__, folder]
        # The driver has a cache of compiled code too, which would hide a compile.
        environment = os.environ | {"CUDNN_ATTN_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        cold, warm = (json.loads(subprocess.check_output(command, env=environment)) for _ in "12")
    return {
        "ms with an empty store (target: at most 3000 a pass, or 5000 with a mask)": cold["ms"],
        "ms with a warm store (target: at most 30 a plan)": warm["ms"],
        "plans compiled with a warm store (target: 0)": warm["compiled"],
    }


def first_calls(folder):
    stored = len(ca.stored_plans())
    inputs = [noise(2, 1024, heads, 128).requires_grad_() for heads in (32, 8, 8)]
    seqs, dout = ca.Packed.from_lengths([1024, 1024], device="cuda"), noise(2, 1024, 32, 128)
    torch.autograd.grad(inputs[0] * 2, inputs[0], dout)  # PyTorch's own start-up
    times = {}

    def timed(name, call):
        began = time.perf_counter()
        result = call()
        torch.cuda.synchronize()
        times[name] = round(1000 * (time.perf_counter() - began), 1)
        return result

    def start_cudnn():
        """A handle, and one unrelated plan, make cuDNN load its libraries."""
        handle = cudnn.create_handle()
        cudnn.pygraph(handle=handle).deserialize(handle, Path(folder, "other").read_bytes())

    timed("cuDNN's own start-up", start_cudnn)
    out = timed("dense forward", lambda: ca.attention(*inputs, causal=True))
    timed("dense backward", lambda: torch.autograd.grad(out, inputs, dout))
    flat = [x.flatten(0, 1) for x in inputs]
    packed = timed("packed forward", lambda: ca.attention(*flat, causal=True, seqs=seqs))
    timed("packed backward", lambda: torch.autograd.grad(packed, inputs, dout.flatten(0, 1)))
    require_close(packed, out.flatten(0, 1))
    mask = timed(
        "from_function",
        lambda: ca.masks.from_function(lambda b, h, i, j: j <= i, 1, 1, 1024, 1024, device="cuda"),
    )
    for name, options in (
        ("mask", {"mask": mask}),
        ("score_mod", {"causal": True, "score_mod": lambda x, b, h, i, j: x + (j - i) * 0.01}),
    ):
        masked = timed(f"{name} forward", functools.partial(ca.attention, *inputs, **options))
        timed(f"{name} backward", functools.partial(torch.autograd.grad, masked, inputs, dout))
    for name, backend in BACKENDS.items():
        timed(f"{name}, dense forward", functools.partial(sdpa_call(backend), *inputs))
    return {"ms": times, "compiled": len(ca.stored_plans()) - stored}


ROWS = {"store": warm_store}

if __name__ == "__main__":
    print(json.dumps(first_calls(sys.argv[1])))
