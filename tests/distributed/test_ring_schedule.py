"""Who holds which tokens and computes which pairs, for more ranks than processes can be had."""

import itertools
import random

import pytest
import torch

from cudnn_attn.distributed._layout import count, layout
from cudnn_attn.distributed._schedule import Band, RingSide, schedule
from tests.support import formula


def random_bounds(draw, tokens, documents):
    return (0, *sorted(draw.choices(range(tokens + 1), k=documents - 1)), tokens)


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
def test_ranks_get_equal_tokens_and_equal_causal_work(ranks):
    draw = random.Random(ranks)
    for documents in [1, 2, 5, 32, 500] * 2:
        tokens = draw.randint(100_000, 200_000)
        bounds = random_bounds(draw, tokens, documents)
        position = torch.cat([torch.arange(b - a) for a, b in itertools.pairwise(bounds)])
        held = layout(bounds, tokens, ranks)
        runs = sorted((run.start, run.stop) for each in held for run in each)
        assert [start for start, _ in runs] + [tokens] == [0] + [stop for _, stop in runs]
        assert max(map(count, held)) - min(map(count, held)) <= 1 and len(runs) <= 2 * ranks
        work = [sum(position[run.start : run.stop].sum() for run in each) for each in held]
        assert max(work) <= 1.05 * position.sum() / ranks


@pytest.mark.parametrize("seed", range(150))
def test_each_visible_pair_is_computed_once_and_each_sent_key_is_seen(seed):
    draw = random.Random(seed)
    ranks, documents = draw.randint(2, 7), draw.choice([1, 1, 4])
    sides = []
    for tokens in (draw.randint(0, 120) for _ in range(draw.choice([1, 1, 2]))):
        bounds = random_bounds(draw, tokens, documents)
        spans = tuple(itertools.starmap(range, itertools.pairwise(bounds)))
        sides.append(RingSide(spans, layout(bounds, tokens, ranks)))
    queries, keys = sides[0], sides[-1]
    window = draw.choice([None, 0, 5, 40]), draw.choice([None, 0, 0, 11])
    mask = {"window": window, "align": draw.choice(["bottom_right", "top_left", 3, -6])}
    mask["sink_tokens"] = draw.choice([0, 0, 4]) * (window[0] is not None)
    band = Band(*window, mask["align"], mask["sink_tokens"], draw.random() < 0.3)
    wanted = torch.block_diag(
        *(
            formula.visible(len(q), len(k), **mask).long()
            for q, k in zip(queries.documents, keys.documents, strict=True)
        )
    )
    computed = torch.zeros_like(wanted)
    plans = [schedule(queries, keys, band, rank) for rank in range(ranks)]

    def flat(runs):
        return torch.tensor([i for run in runs for i in run], dtype=torch.int64)

    def add(rows, columns, **options):
        shown = formula.visible(len(rows), len(columns), **options)
        computed[rows[:, None], columns] += shown
        return shown

    for rank, plan in enumerate(plans):
        rows, arrived = flat(queries.held[rank]), [(plan.own, flat(keys.held[rank]))]
        for first, length in plan.diagonal:
            add(rows[first : first + length], rows[first : first + length], **mask)
        for i, step in enumerate(plan.steps):
            source = (rank - step.distance) % ranks
            assert plans[source].steps[i].sent == step.received
            columns = flat(keys.held[source])[flat(step.received)]
            assert wanted[rows][:, columns].any(0).all()
            arrived.append((step.blocks, columns))
        for blocks, columns in arrived:
            for block in blocks:
                shown = add(rows[flat([block.rows])], columns[flat([block.keys])], **block.band)
                assert shown.any(0).all() and shown.any(1).all()
    assert torch.equal(computed, wanted)
