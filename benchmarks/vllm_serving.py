"""The real vLLM engine on our backend and on its default one, which take turns on one GPU."""

import contextlib
import functools
import itertools
import random
import statistics
import time
from unittest import mock

import torch

from . import vllm_engines as engines
from .vllm_engines import OURS, Engine, generate, prompts_of
from .vllm_models import MODELS

DEFAULT, CHUNK, TURNS = "default", 8192, 2
_POWERS = [2**n for n in range(10)]
OPTIONS = {
    "max_model_len": 32768,
    "max_num_batched_tokens": CHUNK,
    "max_num_seqs": 256,
    "compilation_config": engines.graphs(_POWERS[3:], _POWERS[:9]),
}
# Each model's cache in GiB, and its target for the throughput. Two engines fit into 80 GB.
SETTINGS = {"llama_8b": (19, 1.04), "gpt_oss_20b": (8, 1.08)}
DECODES, FIRST_TOKENS, REQUESTS = [(1, 1024), (128, 1024)], {200: 25, 30000: 1}, 200


def seconds(llm, prompts, counts):
    assert llm.reset_prefix_cache()
    start = time.perf_counter()
    outputs = generate(llm, prompts, counts)
    taken = time.perf_counter() - start
    assert [len(x.outputs[0].token_ids) for x in outputs] == counts
    return taken


def throughput(llm):
    """Tokens a second, in and out, of requests that all arrive at once."""
    rng = random.Random(0)
    lengths = [min(8000, int(rng.lognormvariate(6.5, 1)) + 1) for _ in range(REQUESTS)]
    counts = [rng.randint(20, 200) for _ in lengths]
    return (sum(lengths) + sum(counts)) / seconds(llm, prompts_of(lengths, 0), counts)


def first_token(llm, length, repeats):
    return 1e3 * min(seconds(llm, prompts_of([length], 0), [1]) for _ in range(repeats))


def decode(llm, b, length, steps=40):
    """The median step in ms, while all `b` sequences decode."""
    engine, stamps = llm.llm_engine, []
    count = steps + b * length // (CHUNK - b) + 2  # the first also decode while others prefill
    for i, prompt in enumerate(prompts_of([length] * b, 1)):
        engine.add_request(str(i), {"prompt_token_ids": prompt}, engines.greedy(count))
    while engine.has_unfinished_requests():
        if len(engine.step()) == b:
            stamps.append(time.perf_counter())
    return 1e3 * statistics.median(y - x for x, y in itertools.pairwise(stamps[4:]))


def host(llm):
    """Microseconds in a layer's two calls, in steps that are too large for a CUDA graph."""
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    times = {"do_kv_cache_update": [], "forward": []}

    def timed(function, into, *arguments, **named):
        start = time.perf_counter()
        result = function(*arguments, **named)
        into.append(time.perf_counter() - start)
        return result

    with contextlib.ExitStack() as patches:
        for impl in (layer.impl for layer in layers if hasattr(layer, "kv_cache")):
            for name, into in times.items():
                wrapper = functools.partial(timed, getattr(impl, name), into)
                patches.enter_context(mock.patch.object(impl, name, wrapper))
        for extra in range(1, 6):
            seconds(llm, prompts_of([_POWERS[-1] + 20 * extra], 0), [1])
    return 1e6 * sum(map(statistics.median, times.values()))


def first_logprobs(llm):
    """It also warms what vLLM compiles only at the first request."""
    prompts = prompts_of([5, 40, 200, 3000] + [30] * 20, 2)
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    names = {x.get_attn_backend().get_name() for x in layers if hasattr(x, "kv_cache")}
    return engines.logprobs(generate(llm, prompts, [4] * len(prompts), logprobs=5)), sorted(names)


def measure(model, _):
    gib, target = SETTINGS[model]
    rows = {f"tokens a second (target: {target} or more)": (throughput,)}
    if model == "llama_8b":
        latency = "ms (target: speed of 0.99 or more)"
        rows |= {f"decode at {b} x {n}, {latency}": (decode, b, n) for b, n in DECODES}
        rows |= {
            f"first token after {x[0]}, {latency}": (first_token, *x) for x in FIRST_TOKENS.items()
        }
    rows["host microseconds for each layer (target: speed of 1 or more)"] = (host,)
    torch.cuda.empty_cache()
    with contextlib.ExitStack() as stack:
        options = OPTIONS | {"kv_cache_memory_bytes": gib * 2**30}
        pair = [stack.enter_context(Engine(MODELS[model], x, **options)) for x in (OURS, None)]
        (mine, _), (theirs, names) = (engine.run(first_logprobs) for engine in pair)
        if not (apart := engines.distance(theirs, mine)) < 0.15:
            raise ArithmeticError(f"a result is wrong: logprobs differ by {apart:.3g} on average")
        result = {DEFAULT: names, "mean difference of logprobs": round(apart, 4)}
        for title, call in rows.items():
            best = max if call[0] is throughput else min
            turns = [[engine.run(*call) for engine in pair] for _ in range(TURNS)]
            ours, default = map(best, zip(*turns, strict=True))
            speed = ours / default if best is max else default / ours
            result[title] = {
                OURS: round(ours, 3),
                DEFAULT: round(default, 3),
                "speed": round(speed, 3),
            }
            print(f"{model}: {title}: {result[title]}", flush=True)
    return result


ROWS = {f"vllm_{model}": functools.partial(measure, model) for model in SETTINGS}
