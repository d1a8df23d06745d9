"""Calls that are one option away from the tuned ones."""

import functools
import statistics

import torch
from torch.autograd import forward_ad

import cudnn_attn as ca

from . import kernels, peers, serving, steps, training, varlen
from .rows import Problem, noise, require_close


def dense_dropout(b, s, h, d, repeats):
    result = training.dense(b, s, h, d, repeats, dropout_p=0.1)
    return result | {"speed over SDPA (target: at least 1.3)": result[training.SPEEDS][0]}


def peak_bytes(forward_and_backward):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    forward_and_backward()
    return torch.cuda.max_memory_allocated() - before


def triangle(repeats):
    """384 x 384 x 4 x 32 with a learned bias. A key mask stands for the lengths of a `Padded`."""
    *inputs, dout = (noise(384, 384, 4, 32) for _ in range(4))
    leaves = [x.requires_grad_() for x in (*inputs, noise(1, 4, 384, 384))]
    lens = torch.randint(300, 385, (384,), device="cuda")
    visible = torch.arange(384, device="cuda") < lens[:, None, None, None]

    def step(**options):
        out = ca.attention(*leaves[:3], bias=leaves[3], **options)
        return out, *torch.autograd.grad(out, leaves, dout)

    calls = {
        "key mask": functools.partial(step, mask=visible),
        "Padded": functools.partial(step, seqs=ca.Padded(None, lens)),
    }
    for got, wanted in zip(*(call() for call in calls.values()), strict=True):
        require_close(got, wanted)
    times = kernels.microseconds(calls, repeats)
    peaks = [peak_bytes(call) for call in calls.values()]
    return {
        "microseconds": times,
        "speed (target: at least 0.85)": round(times["Padded"] / times["key mask"], 3),
        "memory over Padded's (target: at most 1.2)": round(peaks[0] / peaks[1], 3),
    }


def terms_over_pages(engine, repeats):
    """31 decodes and 2048 over 4096, with 32/16 heads. Each term hides what `causal` does."""
    cache = steps.Cache(steps.Step("", [4096] * 32, [2048] + [1] * 31, hg=16))
    offsets = cache.lens - steps.column(cache.queries)

    def is_shown(b, h, i, j):
        return j <= i + offsets[b]

    mask = ca.masks.from_function(is_shown, 32, 1, 2048, 4096, device="cuda")
    terms = {
        "plain": {},
        "a Mask": {"causal": False, "mask": mask},
        "a score_mod": {"score_mod": lambda score, b, h, i, j: score + 1e-6 * (j - i)},
        "a bool mask": {"causal": False, "mask": mask.to_dense()},
    }
    calls = {
        name: serving.checked(cache, *serving.ours(cache, engine=engine, **more))
        for name, more in terms.items()
    }
    times = serving.replayed(calls, repeats)
    over = {name: round(took / times["plain"], 3) for name, took in times.items()}
    return {"microseconds": times, "time over the plain step's (target: at most 1.3)": over}


def invariant(repeats):
    """Both run on pages, and split no keys."""
    result = {}
    for name in ("short", "window", "drafts9", "prefix64", "prefill", "mixed", "mixed_drafts"):
        cache = steps.Cache(steps.STEPS[name])
        calls = {
            peers.OURS: serving.checked(cache, *serving.ours(cache, batch_invariant=True)),
            serving.FA3: serving.checked(cache, *serving.theirs(cache, paged=True, num_splits=1)),
        }
        result[name] = times = serving.replayed(calls, repeats)
        times["speed"] = round(times[serving.FA3] / times[peers.OURS], 3)
    mean = statistics.geometric_mean(times["speed"] for times in result.values())
    return result | {"mean speed (target: at least 1.0)": round(mean, 3)}


def tangent(engine, tokens, repeats):
    """At 1 x tokens x 12 x 128. The `reference` engine checks the first queries."""
    primals, tangents = ([noise(1, tokens, 12, 128) for _ in range(3)] for _ in range(2))

    def pushed(engine, rows=tokens):
        with forward_ad.dual_level():
            q, k, v = map(forward_ad.make_dual, primals, tangents)
            return forward_ad.unpack_dual(ca.attention(q[:, :rows], k, v, engine=engine)).tangent

    with varlen.lenient():
        require_close(pushed(engine)[:, :128], pushed("reference", 128))
    calls = {
        "forward": functools.partial(ca.attention, *primals, engine=engine),
        "with its tangent": functools.partial(pushed, engine),
    }
    times = kernels.microseconds(calls, repeats)
    return {
        "microseconds": times,
        "time over the forward's (target: at most 4)": round(
            times["with its tangent"] / times["forward"], 3
        ),
        "memory over q's": round(peak_bytes(calls["with its tangent"]) / primals[0].nbytes, 2),
    }


def max_scores(repeats):
    problem = Problem(varlen.documents(32))
    buffer = torch.empty(problem.row.h, 16384, device="cuda")
    calls = {"plain": peers.ours(problem), "max_scores": peers.ours(problem, max_scores=buffer)}
    return kernels.timed(problem.row.title, calls, {}, repeats)


ROWS = {
    "dropout_64": functools.partial(dense_dropout, 32, 512, 12, 64),
    "dropout_128": functools.partial(dense_dropout, 4, 4096, 16, 128),
    "dropout_packed": functools.partial(varlen.measure, varlen.documents(64), None, (0.1,)),
    "swin_fp32": functools.partial(training.dense, 4096, 49, 3, 32, bias=torch.float32),
    "triangle": triangle,
    "invariant": invariant,
    "max_scores": max_scores,
}
for _engine in ("sm90", "sm80"):
    ROWS[f"terms_over_pages_{_engine}"] = functools.partial(terms_over_pages, _engine)
    ROWS |= {
        f"tangent_{n}_{_engine}": functools.partial(tangent, _engine, n) for n in (4096, 32768)
    }
