"""FlashMask's twelve families of masks.

Each is a function of the length. It gives `(causal, vectors)` for `from_flashmask`, and the same
mask written apart as a FlexAttention `mask_mod`.
"""

import random

import torch


class Documents:
    """Seeded random documents: each token's document, with that document's start and end."""

    def __init__(self, s):
        cuts = sorted(random.Random(s).sample(range(1, s), 4 if s <= 8192 else 11))
        bounds = torch.tensor([0, *cuts, s], dtype=torch.int32, device="cuda")
        self.of = torch.bucketize(positions(s), bounds[1:], right=True, out_int32=True)
        self.start, self.end, self.last = bounds[self.of], bounds[self.of + 1], cuts[-1]


def positions(s):
    return torch.arange(s, dtype=torch.int32, device="cuda")


def full(s):
    return (False, [s, 0]), lambda b, h, i, j: i >= 0


def causal(s):
    return (True, [s]), lambda b, h, i, j: j <= i


def sliding_window(s):
    w = s // 16
    return (True, [positions(s) + w]), lambda b, h, i, j: (j <= i) & (j > i - w)


def causal_document(s):
    docs = Documents(s)
    return (True, [docs.end]), lambda b, h, i, j: (j <= i) & (docs.of[i] == docs.of[j])


def document(s):
    docs = Documents(s)
    return (False, [docs.end, docs.start]), lambda b, h, i, j: docs.of[i] == docs.of[j]


def shared_question(s):
    """The first half of each document is a question, and three answers follow."""
    docs = Documents(s)
    size = docs.end - docs.start
    sixth = (positions(s) - docs.start) * 6 // size
    end = docs.end.where(sixth < 3, docs.start + ((sixth + 1) * size + 5) // 6)
    return (True, [end]), lambda b, h, i, j: (j <= i) & (i < end[j])


def global_window(s):
    count, w, key = s // 64, s // 32, positions(s)
    vectors = [(key + w + 1).where(key >= count, s), s, count, key - w]
    return (False, vectors), lambda b, h, i, j: (i < count) | (j < count) | ((i - j).abs() <= w)


def causal_blockwise(s):
    """Each document sees itself, and the last one sees them all."""
    docs = Documents(s)

    def visible(b, h, i, j):
        return (j <= i) & ((docs.of[i] == docs.of[j]) | (i >= docs.last))

    return (True, [docs.end, docs.last]), visible


def prefix_lm_causal(s):
    key = positions(s)
    return (False, [s, key.where(key >= s // 2, 0)]), lambda b, h, i, j: (j <= i) | (j < s // 2)


def prefix_lm_document(s):
    docs, key = Documents(s), positions(s)
    prefix = key < docs.start + (docs.end - docs.start) // 2

    def visible(b, h, i, j):
        return (docs.of[i] == docs.of[j]) & ((j <= i) | prefix[j])

    return (False, [docs.end, docs.start.where(prefix, key)]), visible


def qk_sparse(s):
    """A random fifth of the keys is dropped, and so is a run of queries."""
    kept, first, past = torch.rand(s, device="cuda") > 0.2, s // 2, s // 2 + s // 16
    vectors = [torch.where(kept, first, 0), torch.where(kept, past, s)]
    return (True, vectors), lambda b, h, i, j: (j <= i) & kept[j] & ((i < first) | (i >= past))


def random_eviction(s):
    key = positions(s)
    evicted = key + 1 + (torch.rand(s, device="cuda") * (s - key)).int()
    return (True, [evicted]), lambda b, h, i, j: (j <= i) & (i < evicted[j])


def indices_of(vectors, s):
    columns = [torch.as_tensor(x, device="cuda").expand(s).clamp(0, s).int() for x in vectors]
    return torch.stack(columns, -1)[None, None]


FAMILIES = {
    family.__name__: family
    for family in (
        *(full, causal, sliding_window, causal_document, document, shared_question, global_window),
        *(causal_blockwise, prefix_lm_causal, prefix_lm_document, qk_sparse, random_eviction),
    )
}
