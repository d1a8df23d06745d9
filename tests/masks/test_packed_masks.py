"""`ca.masks.pack`. The stored vectors come from a simulation, and not from TensorRT-LLM itself."""

import hashlib
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import check_forward, poison, reported, small
from tests.support.graphs import compiled

VECTORS = json.loads(Path(__file__).with_name("packed_mask_vectors.json").read_text())
DTYPES = [torch.bool, torch.int32, torch.float16, torch.bfloat16, torch.float32]


def bit_by_bit(seen, lens_q, lens_kv):
    starts = np.cumsum([0, *(-(-n // 128) * 128 for n in lens_q)])
    width = -(-seen.shape[2] // 256) * 256
    words = np.zeros(starts[-1] * width // 32, dtype=np.uint32)
    for start, each, len_q, len_kv in zip(
        starts, seen.cpu().numpy(), lens_q, lens_kv, strict=False
    ):
        r, c = np.nonzero(each[:len_q, :len_kv])
        r = r + start
        word = (
            128 * (r // 64 * (width // 64) + c // 64)
            + 32 * (r % 64 // 16)
            + 4 * (r % 8)
            + c % 8 // 2
        )
        bit = 4 * (c % 64 // 8) + 2 * (r % 16 // 8) + c % 2
        np.bitwise_or.at(words, word, (1 << bit).astype(np.uint32))
    return starts.tolist(), torch.from_numpy(words.view(np.int32)).view(starts[-1], width // 32)


def assert_packs(packed, seen, lens_q, lens_kv):
    starts, words = bit_by_bit(seen, lens_q, lens_kv)
    assert packed.cu_mask_rows.tolist() == starts
    assert (
        torch.equal(packed.words[: starts[-1]].cpu(), words)
        and not packed.words[starts[-1] :].any()
    )
    real = torch.zeros_like(seen)
    for each, len_q, len_kv in zip(real, lens_q, lens_kv, strict=True):
        each[:len_q, :len_kv] = True
    assert torch.equal(packed.to_dense()[:, 0].cpu(), (seen & real).cpu())


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["inputs"]["mask_type"])
def test_stored_vectors(vector, device):
    given = vector["inputs"]
    options = {"kind": given["mask_type"].removesuffix("_causal"), "window": given.get("window")}
    if given["mask_type"] == "custom":
        mask = (torch.arange(12)[:, None] + torch.arange(260)) % 3
        options |= {"mask": mask.to(device, torch.int32), "valid_value": given["valid_pos_val"]}
    lens = (torch.tensor(given[side], device=device) for side in ("q_lens", "kv_lens"))
    packed = ca.masks.pack(*lens, **options)
    assert packed.cu_mask_rows.tolist() == vector["cu_mask_rows"]
    assert list(packed.words.shape) == vector["shape"] and packed.words.dtype == torch.int32
    assert packed.to_dense().sum() == vector["set_bits"]
    digest = hashlib.sha256(packed.words.cpu().numpy().astype("<i4").tobytes()).hexdigest()
    assert digest == vector["sha256_of_little_endian_words"]


@pytest.mark.parametrize("seed", range(30))
def test_every_kind_and_type(seed, device):
    draw, dtype = random.Random(seed), DTYPES[seed % 5]
    b, max_q, max_kv = (
        draw.randint(1, 4),
        draw.choice([1, 70, 200]),
        draw.choice([5, 256, 272, 601]),
    )
    lens_q, lens_kv = (
        [draw.choice([0, n, draw.randint(0, n)]) for _ in range(b)] for n in (max_q, max_kv)
    )
    lens = [
        torch.tensor(x, dtype=draw.choice([torch.int32, torch.int64]), device=device)
        for x in (lens_q, lens_kv)
    ]
    maxima, r, c = (
        {"max_len_q": max_q, "max_len_kv": max_kv},
        torch.arange(max_q)[:, None],
        torch.arange(max_kv),
    )
    with poison():
        for options, seen in [
            ({"kind": "padding"}, r + c >= 0),
            ({}, c <= r),
            ({"kind": "sliding_window", "window": 19}, (c <= r) & (c > r - 19)),
        ]:
            assert_packs(
                ca.masks.pack(*lens, **options, **maxima), seen.repeat(b, 1, 1), lens_q, lens_kv
            )
        values = torch.randint(-1, 2, (b, max_q, max_kv), device=device).to(dtype)
        if dtype.is_floating_point:
            values[..., ::7], values[..., 3::7] = math.nan, -0.0
        valid = draw.choice([0, 1] if dtype == torch.bool else [-1, 0, 1])
        tokens = torch.cat([each[:n] for each, n in zip(values, lens_q, strict=True)])
        for mask in (values, tokens, values.mT.contiguous().mT):
            packed = ca.masks.pack(*lens, mask=mask, valid_value=valid, **maxima)
            assert_packs(packed, values == valid, lens_q, lens_kv)


def test_many_sequences_into_a_given_buffer(device):
    lens, out = (
        [i % 3 for i in range(300)],
        torch.full((300 * 128, 8), -1, dtype=torch.int32, device=device),
    )
    packed = ca.masks.pack(lens, lens, out=out)
    assert packed.words is out
    assert_packs(packed, torch.ones(300, 2, 2, dtype=torch.bool).tril(), lens, lens)


def tree_step(q, k, v, lens_q, lens_kv, tree):
    mask = ca.masks.pack(lens_q, lens_kv, mask=tree)
    return ca.attention(q, k, v, mask=mask, seqs=ca.Padded(lens_q, lens_kv))


def test_a_tree_of_drafts_compiled_or_captured(each_engine):
    device = each_engine.device
    q, k, v = small(device, b=1, s=8, s_kv=90)
    lens_q, lens_kv = (torch.tensor([n], device=device) for n in (8, 90))
    tree = torch.ones(1, 8, 90, dtype=torch.bool, device=device)
    step = compiled(tree_step, device)
    out = step(q, k, v, lens_q, lens_kv, tree)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = tree_step(q, k, v, lens_q, lens_kv, tree)
    tree[..., 52:60] = (torch.rand(8, 8) < 0.5).tril()
    lens_kv.fill_(60)
    if device == "cuda":
        graph.replay()
        check_forward(out, q, k[:, :60], v[:, :60], shown=tree[..., :60])
    check_forward(
        step(q, k, v, lens_q, lens_kv, tree), q, k[:, :60], v[:, :60], shown=tree[..., :60]
    )


@pytest.mark.gpu
def test_lengths_on_a_gpu_are_clamped_or_checked(monkeypatch):
    lens = torch.tensor([999, -5], device="cuda")
    with reported("^lens_(q|kv): expected lengths from 0 to max_len", "cuda"):
        packed = ca.masks.pack(lens, lens, kind="padding", max_len_q=9, max_len_kv=9)
    assert_packs(packed, torch.ones(2, 9, 9, dtype=torch.bool), [9, 0], [9, 0])
    monkeypatch.setenv("CUDNN_ATTN_CHECK", "1")
    with pytest.raises(ca.InvalidInputError, match=r"lens_q\[0\]"):
        ca.masks.pack(lens, lens, max_len_q=9, max_len_kv=9)


MASK = torch.ones(2, 3, 4, dtype=torch.bool)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("kind.*did you mean 'causal'", {"kind": "casual"}),
        ("window.*a value", {"kind": "sliding_window"}),
        ("window.*None, unless", {"window": 3}),
        ("mask.*a value", {"kind": "custom"}),
        ("mask.*None, unless", {"kind": "causal", "mask": MASK}),
        ("mask.*dtype", {"mask": MASK.double()}),
        ("mask.*b = 2", {"mask": MASK[:1]}),
        ("mask.*5 queries", {"mask": MASK[0]}),
        (r"lens_kv\[1\]", {"mask": MASK[..., :3]}),
        ("max_len_q", {"mask": MASK, "max_len_q": 4}),
        ("valid_value", {"mask": MASK, "valid_value": 2}),
        ("valid_value", {"valid_value": 0}),
        (r"lens_q\[0\]", {"max_len_q": 2}),
        ("lens_kv", {"lens_kv": [1]}),
        ("lens_q", {"lens_q": torch.ones(2)}),
        ("out.*256, 8", {"out": torch.zeros(128, 8, dtype=torch.int32)}),
        ("out.*contiguous", {"out": torch.zeros(8, 256, dtype=torch.int32).T}),
    ],
)
def test_bad_arguments(message, arguments):
    with pytest.raises(ca.InvalidInputError, match=message):
        ca.masks.pack(**{"lens_q": [3, 2], "lens_kv": [1, 4]} | arguments)
