"""Masks from functions, from blocks and for neighbourhoods, and masks made in traced code."""

import math
import pickle

import pytest
import torch

import cudnn_attn as ca
from tests.masks.test_masks import assert_shows
from tests.support import patterns
from tests.support.cases import Case, check, check_forward, small
from tests.support.graphs import compiled


def neighbours(shape, sizes):
    def of_axis(length, size):
        seen = torch.zeros(length, length, dtype=torch.bool)
        for i in range(length):
            first = min(max(i - size // 2, 0), length - size)
            seen[i, first : first + size] = True
        return seen

    whole = torch.ones(1, 1, dtype=torch.bool)
    for length, size in zip(shape, sizes, strict=True):
        whole = torch.kron(whole, of_axis(length, size))
    return whole


@pytest.mark.parametrize(
    ("shape", "sizes"), [((200,), (7,)), ((19, 30), (5, 8)), ((6, 9, 11), (3, 9, 4))]
)
def test_neighborhood(shape, sizes, device, all_engines):
    mask, seen = ca.masks.neighborhood(shape, sizes, device=device), neighbours(shape, sizes)
    assert_shows(mask, seen)
    assert (seen.sum(1) == math.prod(sizes)).all()
    q, k, v = small(device, b=1, s=len(seen))
    check_forward(ca.attention(q, k, v, mask=mask), q, k, v, shown=seen[None].to(device))


@pytest.mark.parametrize(("name", "engine"), [("documents", "cudnn"), ("dilated", "torch")])
def test_on_other_engines(name, engine, device, lenient):
    check(Case(b=1, s_q=256, pattern=name, softcap=1.7), device, engine)


def test_like_tiles_are_stored_once(device):
    length = 2**15 if device == "cuda" else 2**10
    mask = ca.masks.from_function(
        lambda b, h, q, k: (q + k) % 3 == 0, 1, 1, length, length, device=device
    )
    assert len(mask._form.patterns) <= 8
    assert mask.density == pytest.approx(1 / 3, abs=1e-5)


def test_it_is_an_ordinary_mask(device):
    of = torch.tensor([0, 0, 1, 1], device=device)
    mask = ca.masks.from_function(lambda b, h, q, k: (of[q] == of[k]) & (k <= q + h), None, 2, 4, 4)
    wanted, same = mask.to_dense(), ca.masks.documents([2, 2], causal=True)
    of.zero_()
    assert mask.device == of.device and mask.picture() == same.picture()
    assert mask.picture(2) == same.picture(2) and mask._repr_png_() == same._repr_png_()
    assert_shows(mask.select(1, [1]), wanted[:, 1:])
    for copy in (mask, mask.to("cpu"), pickle.loads(pickle.dumps(mask))):
        assert_shows(copy, wanted)


def test_the_blocks_of_any_mask(device):
    mask = ca.masks.documents([128, 172], causal=True, device=device)
    partial, full = (x[0, 0].int().tolist() for x in mask.blocks((128, 64)))
    assert partial == [[1, 1, 0, 0, 0], [0, 0, 1, 1, 0], [0, 0, 1, 1, 1]]
    assert not any(map(any, full)) and mask.blocks(64)[1].sum() == 2
    with pytest.raises(ca.InvalidInputError, match=r"block.*multiples of 64"):
        mask.blocks(32)


def makers(device):
    """Each takes a tensor from `draw`, and gives a mask of 192 tokens."""
    masks, on = ca.masks, {"device": device}
    causal = masks.band(192, causal=True, **on)

    def lengths():
        return torch.randint(20, 70, (3,), **on)

    def blocks():
        return torch.rand(1, 2, 3, 3, **on) < 0.6

    def indices():
        return patterns.flashmask_indices("two_gaps", (1, 1, 192, 192)).to(device)

    return {
        "documents": (lengths, lambda x: masks.documents(x, causal=True, length=192)),
        "flashmask": (indices, masks.from_flashmask),
        "blocks": (blocks, lambda x: masks.from_blocks(x, 64)),
        "dense": (lambda: torch.rand(192, 192, **on) < 0.5, masks.from_dense),
        "joined": (
            indices,
            lambda x: masks.from_flashmask(x) & causal | masks.neighborhood(192, 5, **on),
        ),
        "function": (
            lengths,
            lambda x: masks.from_function(lambda b, h, q, k: k < x[q % 3], 1, 1, 192, 192),
        ),
    }


@pytest.mark.parametrize("name", makers("cpu"))
def test_made_in_compiled_code(name, device, all_engines):
    (draw, make), (q, k, v) = makers(device)[name], small(device, s=192)
    step = compiled(
        lambda x, y: [ca.attention(q, k, v, mask=make(each)) for each in (x, y)],
        device,
    )
    torch.compiler.reset()
    for _ in range(2):
        given = draw(), draw()
        for x, out in zip(given, step(*given), strict=True):
            check_forward(out, q, k, v, shown=make(x).to_dense()[0])


def test_compiled_code_may_return_a_mask(device):
    draw, make = makers(device)["flashmask"]
    given = draw()
    assert_shows(compiled(make, device, fullgraph=False)(given), make(given).to_dense())


@pytest.mark.gpu
@pytest.mark.parametrize("name", makers("cpu"))
def test_made_in_a_cuda_graph(name, hopper, all_engines):
    (draw, make), (q, k, v) = makers("cuda")[name], small("cuda", s=192)
    given = draw()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mask = make(given)
        outs = [ca.attention(q, k, v, mask=mask) for _ in range(2)]
    for _ in range(2):
        given.copy_(draw())
        graph.replay()
        for out in outs:
            check_forward(out, q, k, v, shown=make(given).to_dense()[0])


@pytest.mark.gpu
def test_a_mask_first_used_in_a_capture_serves_before_any_replay(hopper, all_engines):
    (mask, seen), (q, k, v) = (
        patterns.make("eviction", (1, 1, 192, 192), "cuda"),
        small("cuda", s=192),
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ca.attention(q, k, v, mask=mask)
    check_forward(ca.attention(q, k, v, mask=mask), q, k, v, shown=seen[0])
    del mask
    graph.replay()
    check_forward(out, q, k, v, shown=seen[0])


BLOCKS = torch.ones(1, 1, 2, 3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("mask_mod.*bool", lambda m: m.from_function(lambda b, h, q, k: q - k, 1, 1, 4, 4)),
        ("mask_mod.*function", lambda m: m.from_function(None, 1, 1, 4, 4)),
        (
            "mask_mod.*meta",
            lambda m: m.from_function(lambda *x: BLOCKS[x], 1, 1, 4, 4, device="meta"),
        ),
        ("h:", lambda m: m.from_function(lambda *_: True, 1, 0, 4, 4)),
        ("s_kv", lambda m: m.from_function(lambda *_: True, 1, 1, 4, 0)),
        ("visible.*bool", lambda m: m.from_blocks(BLOCKS.int(), 64)),
        ("visible.*shape", lambda m: m.from_blocks(BLOCKS[0], 64)),
        ("block", lambda m: m.from_blocks(BLOCKS, 0)),
        ("block", lambda m: m.from_blocks(BLOCKS, (64, 64, 64))),
        ("s_q.*2 blocks of 64", lambda m: m.from_blocks(BLOCKS, 64, s_q=64)),
        ("s_kv.*3 blocks of 64", lambda m: m.from_blocks(BLOCKS, 64, s_kv=193)),
        ("shape", lambda m: m.neighborhood((2, 2, 2, 2), 1)),
        ("kernel_size", lambda m: m.neighborhood((4, 4), (3, 5))),
        ("kernel_size", lambda m: m.neighborhood((4, 4), (3,))),
        ("mask.*equal lengths", lambda m: m.neighborhood(4, 3) & m.band(5)),
    ],
)
def test_bad_masks(message, make):
    with pytest.raises(ca.InvalidInputError, match=message):
        make(ca.masks)
