"""Random masks, each as what `attention` takes and as a bool tensor that is made apart from it."""

import torch

import cudnn_attn as ca

from . import formula

FLASHMASK = {
    "eviction": (True, 1),
    "causal_gap": (True, 2),
    "between": (False, 2),
    "two_gaps": (False, 4),
}


def flashmask_indices(name, shape):
    b, h, s_q, s_kv = shape
    indices = torch.randint(0, s_q + 1, (b, h, s_kv, FLASHMASK[name][1]), dtype=torch.int32)
    if name == "eviction":
        indices += torch.arange(s_kv)[:, None]
    return indices.clamp(max=s_q)


def ranges(shape, count):
    """Up to `count` ranges in each row, which drift slowly. Every ninth row sees nothing."""
    b, h, s_q, s_kv = shape
    bounds = torch.rand(b, h, 1, 2 * count).sort().values + torch.arange(s_q)[:, None] / s_q / 3
    seen = (torch.arange(s_kv)[:, None] >= (bounds[..., None, :] - 0.2) * s_kv).sum(-1) % 2 == 1
    seen[:, :, 4::9] &= count == 1
    return seen


def documents(shape, device):
    of = (torch.rand(shape[0], max(shape[2:]), device=device) < 0.005).cumsum(1)
    return lambda b, h, q, k: (of[b, q] == of[b, k]) & (k <= q)


def prefix_lm(shape, device):
    prefix = torch.randint(0, shape[3], shape[:2], device=device)
    return lambda b, h, q, k: (k < prefix[b, h]) | (k <= q)


def sliding_tiles(shape, device):
    """Tiles of 48 tokens in rows of 4, each of which sees the 3 x 3 around it."""

    def visible(b, h, q, k):
        own, other = q // 48, k // 48
        across = (own % 4).clamp(1, 2) - other % 4
        return ((own // 4 - other // 4).abs() <= 1) & (torch.abs(across) <= 1)

    return visible


def dilated(shape, device):
    return lambda b, h, q, k: ((q - k).abs() <= 200) & ((q - k) % (h + 2) == 0)


def block_diffusion(shape, device):
    """A noisy copy of a text, and then the clean one, in blocks of 20."""
    half = shape[2] // 2

    def visible(b, h, q, k):
        clean_q, clean_k = q >= half, k >= half
        own, other = torch.where(clean_q, q - half, q) // 20, (k - half * clean_k.int()) // 20
        past = clean_k & torch.where(clean_q, other <= own, other < own)
        return past | (~clean_q & ~clean_k & (own == other))

    return visible


FUNCTIONS = {f.__name__: f for f in (documents, prefix_lm, sliding_tiles, dilated, block_diffusion)}


def make(name, shape, device):
    if name in ("dropped", "dropped_causal"):  # random keys, and a run of queries
        kept = torch.rand(*shape[:2], shape[3], 1) < 0.6
        indices = torch.where(kept, torch.tensor([9, 30, 0, 0]), torch.tensor([0, shape[2], 0, 0]))
        causal = name == "dropped_causal"
        indices = indices[..., : 2 if causal else 4].to(device, torch.int32)
        mask = ca.masks.from_flashmask(indices, causal, shape[2])
        return mask, formula.flashmask_visible(indices, causal, shape[2])
    if name in FLASHMASK:
        indices, causal = flashmask_indices(name, shape).to(device), FLASHMASK[name][0]
        mask = ca.masks.from_flashmask(indices, causal, shape[2])
        return mask, formula.flashmask_visible(indices, causal, shape[2])
    if name in ("one_range", "three_ranges"):
        seen = ranges(shape, 1 if name == "one_range" else 3).to(device)
        return ca.masks.from_dense(seen), seen
    if name in ("blocks", "small_blocks"):
        size = (128, 64) if name == "blocks" else (24, 50)
        counts = (-(-n // m) for n, m in zip(shape[2:], size, strict=True))
        visible = (torch.rand(*shape[:2], *counts) < 0.5).to(device)
        seen = visible.repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)
        mask = ca.masks.from_blocks(visible, size, s_q=shape[2], s_kv=shape[3])
        return mask, seen[:, :, : shape[2], : shape[3]]
    if name in FUNCTIONS:
        function = FUNCTIONS[name](shape, device)
        place = torch.meshgrid(*(torch.arange(n, device=device) for n in shape), indexing="ij")
        return ca.masks.from_function(function, *shape, device=device), function(*place)
    if name == "bool_documents":
        seen = make("documents", shape, device)[1]
        return seen, seen
    seen = (torch.rand(shape) < 0.4).to(device)
    seen[:, :, 4::9] = False
    if name == "bits":
        lens = ([size] * shape[0] for size in shape[2:])
        return ca.masks.pack(*lens, mask=seen[:, 0]), seen[:, :1]
    return {"bool": lambda x: x, "noise": ca.masks.from_dense}[name](seen), seen
