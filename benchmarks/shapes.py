"""What changing shapes cost: builds, time and memory, against plans built for each shape."""

import contextlib
import itertools
import math
import random
import resource
import threading
import time
import warnings
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cudnn_attn as ca

from .peers import flash_2_call, sdpa_call
from .rows import noise, require_close

H, HG, D = 32, 8, 128
SETTLING = 10  # the first steps, whose builds are not timed


def seconds(step, items, rounds=1):
    """The least wall time, over `rounds`, of one step for each item."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for item in items:
            step(item)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def wall_microseconds(calls, runs, steps):
    """For a step of each call, in its best run. The host is noisy, so the calls take turns."""
    times = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(runs), calls.items()):
        times[name].append(seconds(lambda _, call=call: call(), range(steps)))
    return {name: round(min(each) / steps * 1e6, 1) for name, each in times.items()}


def against_sdpa(calls, peer, runs, steps):
    """The same, with `peer` under each of SDPA's fused backends that takes it."""
    times, backends = dict.fromkeys(calls, math.inf), {}
    for name in ("cudnn", "flash", "efficient"):
        backend = getattr(SDPBackend, f"{name.upper()}_ATTENTION")
        with (
            contextlib.suppress(RuntimeError),
            warnings.catch_warnings(action="ignore"),
            sdpa_kernel(backend),
        ):
            peer()
            backends[f"SDPA {name}"], times[f"SDPA {name}"] = backend, math.inf
    for _, name in itertools.product(range(runs), times):
        with sdpa_kernel(backends[name]) if name in backends else contextlib.nullcontext():
            times[name] = min(
                times[name], *wall_microseconds({name: calls.get(name, peer)}, 1, steps).values()
            )
    return times


def training(packed, exact_steps):
    draw = random.Random(0)
    pools = [noise(16 * 4096, heads, D) for heads in (H, HG, HG, H)]
    batches = []
    for _ in range(1000):
        b, s = draw.randint(1, 16), draw.randint(64, 4096)
        lengths = [draw.randint(64, 4096) if packed else s for _ in range(b)]
        *inputs, dout = (
            pool[: sum(lengths)] if packed else pool[: b * s].unflatten(0, (b, s)) for pool in pools
        )
        seqs = ca.Packed.from_lengths(lengths, device="cuda") if packed else None
        batches.append(([x.requires_grad_() for x in inputs], dout, seqs))

    def stepper(attend):
        def step(batch):
            out = attend(*batch[0], batch[2])
            return out, *torch.autograd.grad(out, batch[0], batch[1])

        return step

    def peak(batch):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ours(batch)
        inputs = sum(x.nbytes for x in (*batch[0], batch[1]))
        return torch.cuda.max_memory_allocated() - before + inputs

    def flash_2(q, k, v, seqs):
        packing = (seqs.cu_seqlens_q, seqs.max_len_q) if seqs else (None, q.shape[1])
        return flash_2_call(q, k, v, *packing)

    ours = stepper(lambda q, k, v, seqs: ca.attention(q, k, v, causal=True, seqs=seqs))
    ca.clear_cache()
    first_steps = seconds(ours, batches[:SETTLING])
    with_builds = seconds(ours, batches[SETTLING:])
    builds = ca.cache_info().builds
    settled = seconds(ours, batches[SETTLING:])

    # Exact plans for all the steps would take minutes to build, so a sample stands for them.
    sample, largest = batches[-exact_steps:], max(batches, key=lambda batch: batch[1].numel())
    for batch in (*sample, largest):
        for got, wanted in zip(ours(batch), stepper(flash_2)(batch), strict=True):
            require_close(got, wanted)
    flexible, flexible_peak = seconds(ours, sample, 3), peak(largest)
    ca.set_cache_capacity(exact_steps + 256)
    ca.warm(ca.describe(*inputs, causal=True, seqs=seqs) for inputs, _, seqs in (*sample, largest))
    exact, exact_peak = seconds(ours, sample, 3), peak(largest)
    per_step = {"flexible plans": flexible, "exact plans": exact}
    per_step["SDPA flash"] = seconds(stepper(flash_2), sample, 3)
    if not packed:
        sdpa = stepper(lambda q, k, v, _: sdpa_call(SDPBackend.CUDNN_ATTENTION)(q, k, v))
        seconds(sdpa, batches[:SETTLING])
        per_step["SDPA cuDNN, building as it goes"] = seconds(sdpa, sample)
    return {
        "builds (target: at most 12)": builds,
        "time over exact plans (target: at most 1.25)": round(
            flexible / exact * with_builds / settled, 3
        ),
        "peak memory over exact plans (target: at most 1.5)": round(flexible_peak / exact_peak, 3),
        "seconds for the first ten steps, the rest, and the rest again": [
            round(x, 2) for x in (first_steps, with_builds, settled)
        ],
        "ms a step on the sample": {
            n: round(1000 * t / len(sample), 2) for n, t in per_step.items()
        },
    }


def growing_cache(b, exact_steps):
    q, k, v = noise(b, 1, H, D), noise(b, 4096, HG, D), noise(b, 4096, HG, D)
    caches = [(k[:, :length], v[:, :length]) for length in range(1, 4097)]
    stride = max(len(caches) // exact_steps, 1)
    sample = caches[stride // 2 :: stride]  # evenly spread, so its mean stands for the whole

    def ours(cache):
        return ca.attention(q, *cache, causal=True)

    by_head = {id(cache): [x.transpose(1, 2) for x in (q, *cache)] for cache in caches}

    def sdpa(cache):
        return scaled_dot_product_attention(*by_head[id(cache)], enable_gqa=True)

    ca.clear_cache()
    seconds(ours, caches[:SETTLING])
    steps = len(caches) - SETTLING
    per_step = {"flexible plans, with builds": seconds(ours, caches[SETTLING:]) / steps}
    builds = ca.cache_info().builds
    per_step["flexible plans"] = seconds(ours, caches[SETTLING:]) / steps
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for cache in sample:
            require_close(ours(cache), sdpa(cache).transpose(1, 2))
        per_step["SDPA flash"] = seconds(sdpa, caches) / len(caches)
    ca.set_cache_capacity(len(sample) + 256)
    ca.warm(ca.describe(q, *cache, causal=True) for cache in sample)
    per_step["exact plans"] = seconds(ours, sample * 32, 3) / len(sample) / 32
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        seconds(sdpa, caches[1:SETTLING])  # it refuses a single key
        per_step["SDPA cuDNN, building as it goes"] = seconds(sdpa, sample) / len(sample)
    ratio = per_step["flexible plans, with builds"] / per_step["exact plans"]
    return {
        "builds (target: at most 12)": builds,
        "time over exact plans (target: at most 1.3)": round(ratio, 3),
        "microseconds a step": {name: round(1e6 * t, 1) for name, t in per_step.items()},
    }


def threads(_):
    """Sixteen threads, two at a time, share 1,000 lengths."""
    lengths, right = random.Random(0).sample(range(16, 2048), 1000), []

    def work(share):
        for length in share:
            q, k, v = noise(1, length, H, D), noise(1, length, HG, D), noise(1, length, HG, D)
            require_close(ca.attention(q, k, v, causal=True), flash_2_call(q, k, v, None, length))
            right.append(length)

    ca.clear_cache()
    host, gpu = [], []
    for first in range(0, 16, 2):
        pair = [threading.Thread(target=work, args=(lengths[i::16],)) for i in (first, first + 1)]
        for thread in pair:
            thread.start()
        for thread in pair:
            thread.join()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        gpu.append((total - free) // 2**20)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        host.append(pages * resource.getpagesize() // 2**20)
    return {
        "right results (target: 1000)": len(right),
        "host MiB after each pair": host,
        "GPU MiB after each pair": gpu,
        "plans left": ca.cache_info(all_threads=True).size,
    }


ROWS = {
    "random_dense": lambda n: training(False, n),
    "random_packed": lambda n: training(True, n),
    "growing_b1": lambda n: growing_cache(1, n),
    "growing_b32": lambda n: growing_cache(32, n),
    "threads": threads,
}
