"""The default choice of kernel against `tune`'s, on seeded shapes that are in no other table."""

import functools
import random
import statistics

import cudnn_attn as ca

from . import peers
from .kernels import PASSES, checked, microseconds
from .rows import Problem, Row

SHAPES = 20


def random_row(draw):
    s, hg = int(2 ** draw.uniform(7, 13.5)), draw.choice([1, 2, 4, 8, 12])
    h, d = hg * draw.choice([1, 1, 3, 4, 8]), draw.choice([64, 64, 80, 128, 128, 256])
    b = max(int(2 ** draw.uniform(23, 25)) // (s * h * d), 1)
    window = draw.choice([(None, 0), (None, 0), (None, None), (draw.randint(64, 2048), 0)])
    if draw.random() < 0.25:
        title = f"{b * s} tokens, {b + 3} documents, {h}/{hg} x {d}, window {window}"
        return Row(title, 1, b * s, None, h, hg, d, window, documents=b + 3)
    return Row(f"{b} x {s}, {h}/{hg} x {d}, window {window}", b, s, None, h, hg, d, window)


def against_tune(row, repeats):
    """For each pass, the tuned time over the default's."""
    ca.clear_cache()
    problem, times = Problem(row), []
    leaves = [x.detach().requires_grad_() for x in peers.operands(problem)]
    options = peers.our_options(problem)
    for tuned in (False, True):
        if tuned:
            ca.tune(ca.describe(*leaves, **options), seqs=options["seqs"])
        calls = dict(zip(PASSES, checked(problem, peers.ours), strict=True))
        times.append(microseconds(calls, repeats, 1))
    return {"title": row.title} | {n: round(times[1][n] / times[0][n], 2) for n in PASSES}


def summarise(rows):
    if not (speeds := [row[name] for row in rows.values() for name in PASSES]):
        return {}
    mean = round(statistics.geometric_mean(speeds), 3)
    return {"rules: speed over tune": mean, f"rules: the worst of {len(speeds)}": min(speeds)}


_DRAW = random.Random(0)
ROWS = {f"rules_{i}": functools.partial(against_tune, random_row(_DRAW)) for i in range(SHAPES)}
