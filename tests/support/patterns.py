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
    seen = (torch.rand(shape) < 0.4).to(device)
    seen[:, :, 4::9] = False
    if name == "bits":
        lens = ([size] * shape[0] for size in shape[2:])
        return ca.masks.pack(*lens, mask=seen[:, 0]), seen[:, :1]
    return {"bool": lambda x: x, "noise": ca.masks.from_dense}[name](seen), seen
