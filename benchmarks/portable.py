"""The `sm80` engine on whichever GPU is here."""

import functools
import statistics

import cudnn_attn as ca

from . import kernels, masks, peers, serving
from .families import FAMILIES
from .rows import KERNEL_ROWS, Problem, noise, require_close
from .steps import Cache

(FA2,) = peers.PEERS["fa2"]
LENGTH = 8192
attend = functools.partial(ca.attention, engine="sm80")


def both_passes(result, name):
    return sum(result[direction][name] for direction in kernels.PASSES)


def against_flash_2(name, target, repeats):
    row, ours = KERNEL_ROWS[name], functools.partial(peers.ours, engine="sm80")
    result = kernels.compare(Problem(row), row.title, ["fa2"], repeats, ours)
    speed = both_passes(result, FA2) / both_passes(result, peers.OURS)
    return result | {f"speed over FA2 (target: at least {target})": round(speed, 3)}


def beside_causal(title, options_by_name, repeats):
    """At 2 x 8192. The default engine checks each result."""
    *inputs, dout = (noise(2, LENGTH, heads, 128) for heads in (32, 8, 8, 32))
    calls = {}
    for name, options in ({"plain": {"causal": True}} | options_by_name).items():
        ours, usual = (
            peers.differentiated(functools.partial(f, **options), inputs, dout)
            for f in (attend, ca.attention)
        )
        for got, wanted in zip(*([f(), *g()] for f, g in (ours, usual)), strict=True):
            require_close(got, wanted, name)
        calls[name] = ours
    result = kernels.timed(title, calls, {}, repeats)
    over = {name: both_passes(result, name) / both_passes(result, "plain") for name in calls}
    return result, over


def families(repeats):
    """A visible tile has 64 x 64 scores, of which some are shown."""
    given = {name: masks.of_family(name, LENGTH)[2] for name in FAMILIES}
    result, over = beside_causal("FlashMask's families", given, max(repeats // 4, 1))
    tiles = {name: int(sum(x["mask"].blocks(64)).sum()) for name, x in given.items()}
    each = {name: round(over[name] * tiles["causal"] / tiles[name], 3) for name in given}
    mean = round(statistics.geometric_mean(each.values()), 3)
    result["time for each visible tile, over the causal kernel's"] = each
    return result | {"on average (target: at most 1.25)": mean}


def scores(repeats):
    given = {"table": masks.relative_positions()[2], "softcap": {"causal": True, "softcap": 30.0}}
    result, over = beside_causal("Score options", given, repeats)
    return result | {
        f"{name}: time over plain (target: at most {target})": round(over[name], 3)
        for name, target in (("table", 2), ("softcap", 1.4))
    }


def against_sm90(steps, target, repeats):
    result = {}
    for name, step in steps.items():
        cache = Cache(step)
        calls = {
            x: serving.checked(cache, *serving.ours(cache, engine=x)) for x in ("sm80", "sm90")
        }
        result[name] = times = serving.replayed(calls, repeats)
        times["ratio"] = round(times["sm80"] / times["sm90"], 3)
    ratios = [times["ratio"] for times in result.values()]
    summary = round(statistics.geometric_mean(ratios), 3), max(ratios)
    return result | {f"time over sm90's: the mean and the worst{target}": summary}


_TARGETS = {
    "causal": 0.97,
    "heads16": 0.97,
    "d64": 0.97,
    "d256": 0.85,
    "docs32": 1.1,
    "docs128": 1.6,
}
ROWS = {f"sm80_{name}": functools.partial(against_flash_2, name, x) for name, x in _TARGETS.items()}
ROWS |= {
    "sm80_families": families,
    "sm80_scores": scores,
    "sm80_decodes": functools.partial(against_sm90, serving.DECODES, " (target: at most 1.15)"),
    "sm80_steps": functools.partial(against_sm90, serving.STEPS, ""),
}
