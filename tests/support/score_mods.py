"""Score functions, each made from an `(h, WIDTH)` table. A "learned" one gives it a gradient."""

import math

import torch

WIDTH = 65


def softcap(table):
    return lambda score, b, h, q, k: 1.7 * torch.tanh(score / 1.7)


def slopes(table):
    factors = table[:, 0].abs() / 20
    return lambda score, b, h, q, k: score - factors[h] * (q - k).abs()


def mixed(table):
    """Only operations that cuDNN has too."""

    def modified(score, b, h, q, k):
        gated = torch.where(
            (q - k < 20) & ~(k < 3) | (score > 9), score, score * torch.sigmoid(score)
        )
        return gated - (q - k + 1.0).clamp(min=1).log() * table[h, 1].abs() / 4

    return modified


def hiding(table):
    return lambda score, b, h, q, k: score.masked_fill((q + k + b) % 3 == 0, -math.inf)


def learned_positions(table):
    return lambda score, b, h, q, k: score + table[h, (k - q).clamp(-32, 32) + 32]


def learned_periods(table):
    """No entry takes most of a row's weight, where its gradient would be what rounding leaves."""
    return lambda score, b, h, q, k: score + table[h, (k - q) % WIDTH]


def learned_buckets(table):
    """With buckets that grow as T5's do, and a learned temperature."""

    def modified(score, b, h, q, k):
        bucket = (torch.log2((q - k).abs() + 1.5) * 2).long()
        return score * torch.exp(table[h, -1] / 4) + table[h, bucket]

    return modified


ALL = {
    f.__name__: f
    for f in (softcap, slopes, mixed, hiding, learned_positions, learned_periods, learned_buckets)
}
