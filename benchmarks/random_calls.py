"""Calls drawn from real models' configs, on the wall clock, against the best peer for each."""

import functools
import random

import torch

import cudnn_attn as ca

from . import kernels, peers
from .rows import Problem, Row
from .shapes import wall_microseconds

CALLS, SPEED = 30, "speed over the best peer"
RIVALS = "fa3", "fa4", "fa2", "sdpa-cudnn"
_CAUSAL, _FULL = (None, 0), (None, None)
# Query heads, key heads, the head size, the window, and the longest sequence that is drawn.
MODELS = {
    "Llama 3.2 1B": (32, 8, 64, _CAUSAL, 16384),
    "Llama 3.2 3B": (24, 8, 128, _CAUSAL, 16384),
    "Llama 3.1 70B, an eighth": (8, 1, 128, _CAUSAL, 16384),
    "Llama 4 Scout": (40, 8, 128, _CAUSAL, 8192),
    "Qwen2.5 0.5B": (14, 2, 64, _CAUSAL, 16384),
    "Qwen2.5 1.5B": (12, 2, 128, _CAUSAL, 16384),
    "Qwen2.5 7B": (28, 4, 128, _CAUSAL, 16384),
    "Qwen3 30B-A3B": (32, 4, 128, _CAUSAL, 8192),
    "Qwen3-Next": (16, 2, 256, _CAUSAL, 8192),
    "Mistral 7B": (32, 8, 128, (4095, 0), 16384),
    "Mixtral 8x22B": (48, 8, 128, _CAUSAL, 8192),
    "Gemma 3 1B": (4, 1, 256, (511, 0), 16384),
    "Gemma 3 27B": (32, 16, 128, (1023, 0), 16384),
    "gpt-oss": (64, 8, 64, (127, 0), 8192),
    "Phi-3 mini": (32, 32, 96, (2046, 0), 4096),
    "SmolLM2 135M": (9, 3, 64, _CAUSAL, 8192),
    "Falcon 7B": (71, 1, 64, _CAUSAL, 2048),
    "GPT-2": (12, 12, 64, _CAUSAL, 1024),
    "Pythia 2.8B": (32, 32, 80, _CAUSAL, 2048),
    "ModernBERT": (12, 12, 64, (64, 64), 8192),
    "Whisper large's encoder": (20, 20, 64, _FULL, 1500),
    "SigLIP So400m": (16, 16, 72, _FULL, 1024),
    "FLUX.1": (24, 24, 128, _FULL, 4608),
}


def random_call(draw):
    """A row, and whether it trains. A step has from 4k to 32k tokens."""
    name = draw.choice(list(MODELS))
    h, hg, d, window, longest = MODELS[name]
    s, tokens = int(longest / 2 ** draw.uniform(0, 4)), int(2 ** draw.uniform(12, 15))
    sizes, trains = (None, h, hg, d, window), draw.random() < 0.75
    if draw.random() < 0.4:
        row = Row(f"{name}: {tokens} packed tokens", 1, tokens, *sizes, median=max(s // 4, 64))
    else:
        row = Row(f"{name}: {max(tokens // s, 1)} x {s}", max(tokens // s, 1), s, *sizes)
    return row, trains


def against_the_best(row, trains, repeats):
    ca.clear_cache()
    calls, _ = kernels.contenders(problem := Problem(row), RIVALS)
    steps = {
        name: both_passes(forward, problem.dout) if trains else torch.no_grad()(forward)
        for name, (forward, _) in calls.items()
    }
    del calls  # their backwards hold activations
    times = wall_microseconds(steps, repeats, 10)
    ours, best = times.pop(peers.OURS), min(times, key=times.get)
    title = f"{row.title}, {'both passes' if trains else 'forward'}"
    return {
        "title": title,
        peers.OURS: ours,
        best: times[best],
        SPEED: round(times[best] / ours, 3),
    }


def both_passes(forward, dout):
    def step():
        out = forward()
        torch.autograd.grad(out, forward.args, dout.view(out.shape))

    return step


def summarise(rows):
    speeds = {row["title"]: row[SPEED] for row in rows.values()}
    return kernels.mean_and_worst("random calls", speeds, SPEED, 0.9)


_DRAW = random.Random(0)
ROWS = {
    f"random_{i}": functools.partial(against_the_best, *random_call(_DRAW)) for i in range(CALLS)
}
