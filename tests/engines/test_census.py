"""Sixty calls of real models get a fast engine on every GPU."""

import itertools

import cudnn
import pytest
import torch

import cudnn_attn as ca
from cudnn_attn import masks
from cudnn_attn.runtime.profiles import PROFILES

DOCUMENTS = [700, 1500, 96, 2100, 1000, 300, 2496]
CAUSAL = {"causal": True}


def empty(*shape, dtype=torch.bfloat16, grad=True):
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def dense(b, s, h, hg, d, d_v=None, grad=True, **options):
    sizes = (h, d), (hg, d), (hg, d_v or d)
    return ca.describe(*(empty(b, s, *x, grad=grad) for x in sizes), **options)


def padded(b, s, *sizes, **options):
    return dense(b, s, *sizes, seqs=ca.Padded(s - 7 * torch.arange(b)), **options)


def packed(h, hg, d, **options):
    tensors = (empty(sum(DOCUMENTS), heads, d) for heads in (h, hg, hg))
    return ca.describe(*tensors, seqs=ca.Packed.from_lengths(DOCUMENTS), **options)


def paged(b, s_q, h, hg, d, keys=8192, page=16, fp8=False, **options):
    """`s_q` is one number, or one for each sequence."""
    table = torch.arange(b * keys // page).view(b, -1)
    k = empty(
        table.numel(), page, hg, d, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16, grad=False
    )
    bounds = None if isinstance(s_q, int) else torch.tensor([0, *s_q]).cumsum(0)
    q = empty(*((b, s_q) if bounds is None else (sum(s_q),)), h, d, grad=False)
    seqs = ca.Paged(table, torch.full((b,), keys), cu_seqlens_q=bounds)
    scales = ca.Scales(k=1.0, v=1.0) if fp8 else None
    return ca.describe(q, k, k[..., :512], causal=True, seqs=seqs, scales=scales, **options)


def by_distance(table):
    return lambda x, b, h, i, j: x + table[h, (j - i).clamp(-128, 128) + 128]


def block_diffusion(b, h, i, j):
    noisy = (j < 2048) & (i // 32 == j // 32) | (j >= 2048) & ((j - 2048) // 32 < i // 32)
    return torch.where(i < 2048, noisy, (j >= 2048) & (j // 32 <= i // 32))


def calls():
    document, slopes, gate = torch.arange(2048) // 300, torch.rand(16), torch.zeros(2, 2048)
    documents = masks.documents(DOCUMENTS, causal=True)
    top_k = (torch.rand(1, 8, 64, 64) < 0.15) | torch.eye(64, dtype=torch.bool)
    sinks = {"window": (127, 0), "sink_logits": torch.zeros(64)}

    def alibi(x, b, h, i, j):
        return x + slopes[h] * (j - i)

    def same_document(b, h, i, j):
        return (document[i] == document[j]) & (j <= i)

    def distance(x, b, h, i, j):
        return x - slopes[h] * ((i // 32 - j // 32).abs() + (i % 32 - j % 32).abs())

    # The engines of an A100 or an RTX card, and of a B200.
    return {
        ("cudnn", "cudnn"): [
            dense(2, 4096, 32, 8, 128, **CAUSAL),
            packed(32, 8, 128, **CAUSAL),
            padded(4, 2048, 32, 8, 128, **CAUSAL),
            dense(8, 1024, 12, 12, 64, dropout_p=0.1, **CAUSAL),
            dense(1, 8192, 32, 8, 128, window=(4095, 0)),
            packed(14, 2, 64, **CAUSAL),
            dense(2, 4096, 32, 32, 96, **CAUSAL),
            packed(64, 8, 64, **sinks),
            padded(4, 2048, 16, 16, 128, alibi_slopes=slopes, **CAUSAL),
            dense(64, 197, 12, 12, 64),
            dense(32, 512, 12, 12, 64, dropout_p=0.1, mask=torch.ones(32, 1, 1, 512).bool()),
            packed(12, 12, 64, window=(64, 64)),
            dense(16, 512, 12, 12, 64, bias=empty(1, 12, 512, 512)),
            dense(1, 4608, 24, 24, 128),
            packed(16, 16, 80),
            dense(1, 2048, 16, 16, 128, mask=(document[:, None] == document)[None, None]),
            paged(32, 1, 32, 8, 128),
            paged(1, 1, 32, 8, 128, keys=32768),
            paged(16, 1, 64, 8, 64, **sinks),
            paged(8, 1, 16, 8, 256, softcap=50.0),
            paged(8, 5, 32, 8, 128),
            paged(1, 2048, 32, 8, 128),
        ],
        ("cudnn sm80", "cudnn"): [
            dense(2, 4096, 16, 8, 256, softcap=50.0, **CAUSAL),
            dense(1, 4096, 32, 16, 128, softcap=50.0, **CAUSAL),
            packed(8, 4, 256, window=(1023, 0)),
            dense(2, 4096, 16, 2, 256, **CAUSAL),
            dense(1, 4096, 16, 16, 192, 128, **CAUSAL),
            dense(4, 256, 8, 8, 160),
        ],
        ("cudnn sm80", "cudnn sm80"): [
            dense(1, 4096, 8, 2, 512, **CAUSAL),
            dense(2, 4096, 1, 1, 512),
        ],
        ("cudnn sm80", "cudnn cudnn_intervals"): [packed(32, 8, 128, deterministic=True, **CAUSAL)],
        ("sm80", "cudnn_intervals"): [
            dense(1, 8192, 32, 8, 128, mask=documents),
            dense(1, 8192, 12, 12, 64, mask=masks.documents(DOCUMENTS)),
            dense(2, 2048, 8, 1, 256, mask=masks.prefix_lm(256, 2048)),
            dense(1, 4096, 32, 8, 128, mask=masks.shared_question([[2048, 1024, 1024]])),
            dense(1, 8192, 40, 8, 128, mask=masks.chunked(8192, 2048, causal=True)),
            dense(2, 4096, 12, 12, 64, mask=masks.global_window(4096, 64, (256, 256))),
            dense(2, 4096, 8, 8, 64, mask=masks.neighborhood((64, 64), (13, 13))),
            dense(
                1, 8192, 24, 24, 128, grad=False, mask=masks.neighborhood((8, 32, 32), (3, 13, 13))
            ),
            dense(1, 8192, 8, 8, 128, mask=masks.from_blocks(top_k, 128)),
            dense(1, 2048, 16, 16, 128, mask=masks.from_function(same_document, 1, 1, 2048, 2048)),
            dense(1, 4096, 16, 16, 64, mask=masks.from_function(block_diffusion, 1, 1, 4096, 4096)),
        ],
        ("sm80", "cudnn"): [
            dense(1, 8192, 32, 16, 128, softcap=50.0, mask=documents),
            dense(
                2, 2048, 16, 16, 128, score_mod=lambda x, b, h, i, j: x - 0.01 * (i - j), **CAUSAL
            ),
            dense(2, 2048, 16, 16, 128, score_mod=alibi, **CAUSAL),
            dense(2, 2048, 16, 16, 128, score_mod=lambda x, *_: 30 * torch.tanh(x / 30), **CAUSAL),
            dense(1, 8192, 16, 16, 128, score_mod=alibi, mask=documents),
        ],
        ("sm80", "sm80"): [
            dense(2, 2048, 12, 12, 64, score_mod=by_distance(torch.zeros(12, 257))),
            dense(2, 2048, 12, 12, 64, score_mod=by_distance(empty(12, 257, dtype=torch.float32))),
            dense(
                2,
                2048,
                16,
                16,
                64,
                score_mod=lambda x, b, h, i, j: x + gate[b, i] - gate[b, j],
                **CAUSAL,
            ),
            dense(2, 1024, 16, 16, 64, score_mod=distance),
            paged(1, 1, 16, 16, 128, alibi_slopes=slopes),
            paged(1, 16, 32, 8, 128, mask=masks.tree(torch.ones(1, 16, 16).bool().tril())),
            paged(8, [512] + [1] * 7, 32, 8, 128),
            paged(1, 2048, 32, 8, 128, page=1),
            paged(32, 1, 32, 8, 128, fp8=True),
            paged(1, 2048, 32, 8, 128, fp8=True),
            paged(8, 1, 16, 1, 576, page=64),
            paged(4, 1, 8, 2, 512),
            paged(8, 1, 32, 8, 128, batch_invariant=True),
        ],
    }


@pytest.mark.exhaustive
@pytest.mark.skipif(cudnn.backend_version() < 92400, reason="the engines are those from cuDNN 9.24")
def test_census(all_engines):
    groups = calls()
    assert sum(map(len, groups.values())) == 60
    for (of_others, of_b200), descriptors in groups.items():
        for desc, target in itertools.product(descriptors, PROFILES):
            wanted = {"h100": "sm90", "h200": "sm90", "b200": of_b200}.get(target, of_others)
            answer = ca.explain(desc, target=target)
            engines = dict.fromkeys(x.engine for x in (answer.forward, answer.backward) if x)
            assert " ".join(engines) == wanted, (target, desc)
