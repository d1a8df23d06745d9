"""What a call costs the host, on the wall clock, in turns with SDPA."""

import functools
import itertools
import types

import torch
from torch.nn.functional import scaled_dot_product_attention

import cudnn_attn as ca
from cudnn_attn.api.attention import attention_by_head
from cudnn_attn.compat import sdpa

from .rows import noise, require_close
from .shapes import against_sdpa, wall_microseconds
from .steps import MLA, Cache, Step

LAYERS, SHAPE = 12, (8, 128, 12, 64)


def small_forward(_):
    q, k, v = (noise(*SHAPE) for _ in range(3))
    by_head = [x.transpose(1, 2) for x in (q, k, v)]
    plan = ca.plan_manager().get(ca.describe(q, k, v))
    calls = {
        "attention": lambda: ca.attention(q, k, v),
        "plan.forward": lambda: plan.forward(q, k, v),
        "the SDPA adapter": lambda: sdpa.scaled_dot_product_attention(*by_head),
    }
    peer = functools.partial(scaled_dot_product_attention, *by_head)
    require_close(calls["attention"](), peer().transpose(1, 2))
    return _with_speeds(against_sdpa(calls, peer, 15, 500), {"attention": 1.3})


def chain(compiles, _):
    """Microseconds for each layer, in both passes."""
    leaves = [noise(*SHAPE).transpose(1, 2).requires_grad_() for _ in range(1 + 2 * LAYERS)]
    dout = torch.ones_like(leaves[0])

    def stepper(attend):
        def layers(*tensors):
            out = tensors[0]
            for k, v in zip(tensors[1::2], tensors[2::2], strict=True):
                out = attend(out, k, v)
            return out

        def step():
            """Compiled code keeps the backend of SDPA that it was traced under."""
            backend = (
                torch.backends.cuda.cudnn_sdp_enabled(),
                torch.backends.cuda.flash_sdp_enabled(),
            )
            if backend not in runs:
                own = types.FunctionType(
                    layers.__code__.replace(), globals(), closure=layers.__closure__
                )
                runs[backend] = torch.compile(own, fullgraph=True) if compiles else layers
            return torch.autograd.grad(runs[backend](*leaves), leaves, dout)

        runs = {}
        return step

    torch.compiler.reset()
    calls, targets = {"sm90": stepper(sdpa.scaled_dot_product_attention)}, {"sm90": 1.1}
    if not compiles:  # what the adapter calls, for an engine by name
        on_cudnn = functools.partial(attention_by_head, by_token=False, engine="cudnn")
        calls, targets = calls | {"cudnn": stepper(on_cudnn)}, {"sm90": 1.0, "cudnn": 0.8}
    peer = stepper(scaled_dot_product_attention)
    for call in calls.values():
        require_close(call()[-1], peer()[-1])
    times = against_sdpa(calls, peer, 15, 10)
    return _with_speeds({name: round(x / LAYERS, 1) for name, x in times.items()}, targets)


def options(_):
    """A forward on tiny tensors."""
    q, k, v = (noise(2, 64, 4, 64) for _ in range(3))
    table, seqs = torch.randn(64, device="cuda"), ca.Packed.from_lengths([64, 64], device="cuda")
    given = {
        "none": {},
        "bias": {"bias": noise(1, 4, 64, 64)},
        "bool key mask": {"mask": (table > -1).view(1, 1, 1, 64)},
        "Mask": {"mask": ca.masks.documents([20, 44], device="cuda")},
        "score_mod": {"score_mod": lambda score, b, h, i, j: score + table[j]},
        "ALiBi and sinks": {"alibi_slopes": True, "sink_logits": table[:4]},
    }
    calls = {name: functools.partial(ca.attention, q, k, v, **x) for name, x in given.items()}
    calls["packed"] = functools.partial(
        ca.attention, *(x.flatten(0, 1) for x in (q, k, v)), seqs=seqs
    )
    for name, more in (("tree", {"tree": True}), ("MLA", MLA), ("FP8 cache", {"fp8": True})):
        cache = Cache(Step("", [64] * 2, 2, h=4, **{"hg": 2} | more))
        calls[name] = functools.partial(
            ca.attention, cache.q, *cache.pools, seqs=cache.seqs, **cache.options
        )
    return {"microseconds": wall_microseconds(calls, 9, 100)}


def paged_steps(_):
    """The first layer of a server's step. The tensors are made beforehand, and are too small to
    keep the GPU busy. No token count occurs twice in a run."""
    result, pools = {}, [noise(64, 16, 1, 64) for _ in "kv"]

    def step(b, tokens):
        column = functools.partial(torch.tensor, dtype=torch.int32, device="cuda")
        bounds = column([*range(b), tokens])
        lens = bounds.diff() + 16
        seqs = ca.Paged(
            column([range(64)] * b), lens, cu_seqlens_q=bounds, max_len_q=tokens - b + 1
        )
        return noise(tokens, 4, 64), seqs

    def cycling(steps):
        each = itertools.cycle(steps)

        def call():
            q, seqs = next(each)
            return ca.attention(q, *pools, seqs=seqs, causal=True)

        return call

    for name, sizes in (
        ("mixed", [(8, tokens) for tokens in range(300, 400)]),
        ("decode", [(b, b) for b in range(65, 129)]),
    ):
        ca.clear_cache()
        middle, count = sizes[len(sizes) // 2], len(sizes)
        calls = {"repeated": cycling([step(*middle)])}
        calls["new lengths"] = cycling([step(*middle) for _ in sizes])
        times = wall_microseconds(calls, 15, count)  # before any size has varied
        times |= wall_microseconds(
            {"new token count": cycling([step(*x) for x in sizes])}, 15, count
        )
        result[f"{name}: microseconds"] = times
        for what, target in (("new lengths", 1.3), ("new token count", 3)):
            ratio = round(times[what] / times["repeated"], 2)
            result[f"{name}: {what} over repeated (target: at most {target})"] = ratio
    return result


def _with_speeds(times, targets):
    best = min(took for name, took in times.items() if name.startswith("SDPA"))
    speeds = {
        f"{name}: speed (target: at least {target})": round(best / times[name], 2)
        for name, target in targets.items()
    }
    return {"microseconds": times} | speeds


ROWS = {
    "host_forward": small_forward,
    "host_chain": functools.partial(chain, False),
    "host_compiled": functools.partial(chain, True),
    "host_options": options,
    "host_paged": paged_steps,
}
