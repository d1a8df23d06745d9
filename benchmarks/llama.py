"""Whole training steps of a transformers Llama, under "cudnn_attn" and under "sdpa"."""

import functools
import itertools
import operator
import random
import statistics
import time

import torch

import cudnn_attn as ca
from cudnn_attn.compat import transformers as adapter

# TinyLlama's sizes: 1.1 billion parameters.
SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 32000}
BATCHES = 4


def tokens(*shape):
    return torch.randint(SIZES["vocab_size"], shape, device="cuda")


def fixed(draw):
    ids = tokens(1, 8192)
    return {"input_ids": ids, "labels": ids}


def padded(draw):
    lens = [draw.randint(256, 4096) for _ in range(4)]
    ids = tokens(len(lens), max(lens))
    real = torch.arange(max(lens), device="cuda") < torch.tensor(lens, device="cuda")[:, None]
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}


def padding_free(draw):
    bounds = [0, *sorted(draw.sample(range(1, 16384), 7)), 16384]
    ids, rising = tokens(1, 16384), [torch.arange(b - a) for a, b in itertools.pairwise(bounds)]
    positions = torch.cat(rising).cuda()[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


def measure(make_batch, target, repeats, tuned=False):
    from transformers import AutoModelForCausalLM, LlamaConfig

    adapter.register()
    ca.clear_cache()
    with torch.device("cuda"):
        config = LlamaConfig(**SIZES, max_position_embeddings=16384, use_cache=False)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    optimizer, draw = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True), random.Random(0)
    batches, names = [make_batch(draw) for _ in range(BATCHES)], ["cudnn_attn", "sdpa"]

    def step(name, batch):
        model.set_attn_implementation(name)
        torch.cuda.synchronize()
        began = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        size = model.model.layers[0].self_attn.k_proj.weight.grad.float().norm()
        optimizer.zero_grad()
        return (loss.item(), size.item()), time.perf_counter() - began

    if tuned:
        step("cudnn_attn", batches[0])
        ca.tune(ca.cached_plans()[0].descriptor)
    times = {name: [[] for _ in batches] for name in names}
    for _, (i, batch) in itertools.product(range(1 + max(repeats // 20, 2)), enumerate(batches)):
        names.reverse()
        results = {name: step(name, batch) for name in names}
        torch.testing.assert_close(*(each for each, _ in results.values()), rtol=0.02, atol=0)
        for name, (_, took) in results.items():
            times[name][i].append(1000 * took)
    ours, theirs = (
        statistics.mean(statistics.median(each[1:]) for each in times[name]) for name in times
    )
    gaps = [list(map(operator.sub, a[1:], b[1:])) for a, b in zip(*times.values(), strict=True)]
    variance = statistics.mean(map(statistics.variance, gaps)) / sum(map(len, gaps))
    return {
        "ms a step": round(ours, 1),
        "under sdpa": round(theirs, 1),
        f"speed (target: at least {target})": round(theirs / ours, 3),
        "standard error of the gap, ms": round(variance**0.5, 2),
    }


ROWS = {
    "llama_fixed": functools.partial(measure, fixed, 1.0),
    "llama_padded": functools.partial(measure, padded, 1.15),
    "llama_padding_free": functools.partial(measure, padding_free, 1.3),
    "llama_fixed_tuned": functools.partial(measure, fixed, 1.0, tuned=True),
}
