"""Masks beside compiled FlexAttention, whose results also check ours."""

import contextlib
import functools
import statistics

import torch

import cudnn_attn as ca

from . import kernels, peers
from .families import FAMILIES, indices_of
from .rows import noise, require_close

TOKENS = 32768
(FLEX,) = peers.PEERS["flex"]
INTERVALS = "cudnn_intervals"


def of_family(name, s, b=None):
    (causal, vectors), visible = FAMILIES[name](s)
    mask = ca.masks.from_flashmask(indices_of(vectors, s), causal)
    return b or TOKENS // s, s, {"mask": mask}, visible


def sink_tokens():
    options = {"window": (1023, 0), "sink_tokens": 128}
    return 1, 16384, options, lambda b, h, i, j: (j <= i) & ((j > i - 1024) | (j < 128))


def with_scores(score_mod, family="causal", **options):
    """Ours gets `options` in place of the function, if there are any."""
    (_, vectors), visible = FAMILIES[family](8192)
    if family == "causal":
        return 4, 8192, {"causal": True, "score_mod": score_mod}, visible, score_mod
    mask = ca.masks.from_flashmask(indices_of(vectors, 8192), True)
    return 4, 8192, {"mask": mask} | options, visible, score_mod


def softcap(score, b, h, i, j):
    return 30 * torch.tanh(score / 30)


def alibi():
    slopes = ca.usual_slopes(32, device="cuda")
    return with_scores(lambda score, b, h, i, j: score + slopes[h] * (j - i))


def relative_positions():
    table = torch.randn(32, 257, device="cuda")
    return with_scores(lambda score, b, h, i, j: score + table[h, (j - i).clamp(-128, 128) + 128])


SCORE_ROWS = {
    "documents_softcap": lambda: with_scores(softcap, "causal_document", softcap=30.0),
    "softcap_function": lambda: with_scores(softcap),
    "alibi_function": alibi,
    "relative_positions": relative_positions,
}
FAMILY_ROWS = {
    f"{name}_{s // 1024}k": functools.partial(of_family, name, s)
    for s in (8192, 32768)
    for name in FAMILIES
}
# These have 28/4 heads, and also run on the frontend's kernels for masks.
ODD_ROWS = {f"{name}_odd": functools.partial(of_family, name, 16384, 1) for name in FAMILIES}
ODD_ROWS["sink_tokens_odd"] = sink_tokens
ROWS = FAMILY_ROWS | ODD_ROWS | SCORE_ROWS | {"sink_tokens": sink_tokens}


def measure(name, with_flex, repeats):
    b, s, options, visible, *score_mod = ROWS[name]()
    h, hg = (28, 4) if name in ODD_ROWS else (32, 8)
    *inputs, dout = (noise(b, s, heads, 128) for heads in (h, hg, hg, h))
    ca.clear_cache()
    attend = functools.partial(ca.attention, **options)
    calls = {peers.OURS: peers.differentiated(attend, inputs, dout)}
    ours = [calls[peers.OURS][0](), *calls[peers.OURS][1]()]
    engine = " + ".join(dict.fromkeys(record.engine for record in ca.cached_plans()))
    others = {FLEX: peers.flex_calls(visible, inputs, dout, *score_mod)} if with_flex else {}
    if name in ODD_ROWS:
        with contextlib.suppress(ca.UnsupportedError):  # as for rows with many ranges
            by_intervals = functools.partial(attend, engine=INTERVALS)
            others[INTERVALS] = peers.differentiated(by_intervals, inputs, dout)
    for forward, backward in others.values():
        for got, wanted in zip(ours, (forward(), *backward()), strict=True):
            require_close(got, wanted)
    result = kernels.timed(name, calls | others, {}, max(repeats // 4, 1)) | {"engine": engine}
    result["density"] = options["mask"].density if "mask" in options else None
    if with_flex:
        theirs, ours = (sum(result[d][who] for d in kernels.PASSES) for who in (FLEX, peers.OURS))
        result["speed"] = round(theirs / ours, 3)
        print(f"  {result['speed']} times as fast, on {result['engine']}")
    return result


def summarise(rows):
    speeds, summary = {name: row["speed"] for name, row in rows.items() if "speed" in row}, {}
    if scored := {name: speeds.pop(name) for name in SCORE_ROWS if name in speeds}:
        summary["over FlexAttention (targets: 1.6 for documents, and else 1.3)"] = scored
    if speeds:
        mean = round(statistics.geometric_mean(speeds.values()), 3)
        summary[f"{len(speeds)} masks over FlexAttention (target: at least 2)"] = mean
        summary["the worst of those (target: at least 1.3)"] = min(speeds.values())
    timed = {f"{name} {d}": row[d] for name, row in rows.items() for d in kernels.PASSES}
    over = {n: round(t[INTERVALS] / t[peers.OURS], 3) for n, t in timed.items() if INTERVALS in t}
    if over:
        summary[f"the worst pass over {INTERVALS} (target: at least 1)"] = kernels.worst_of(over)
    return summary
