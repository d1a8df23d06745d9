"""What each mask shows, apart from attention."""

import copy
import io
import pickle
import random

import pytest
import torch
from matplotlib.image import imread

import cudnn_attn as ca
from cudnn_attn.descriptor.band import Band
from cudnn_attn.masks.info import MaskInfo
from cudnn_attn.masks.toggles import Toggles
from cudnn_attn.masks.transpose import transposed
from tests.support import formula, patterns
from tests.support.cases import small
from tests.support.programs import code_blocks

KINDS = [*patterns.FLASHMASK, "one_range", "three_ranges", "noise"]
TILED = [*patterns.FUNCTIONS, "blocks", "small_blocks"]


def assert_shows(mask, expected):
    expected = expected if expected.dim() == 4 else expected[None, None]
    assert mask.shape == expected.shape
    assert torch.equal(mask.to_dense().cpu(), expected.cpu())
    assert mask.density == pytest.approx(expected.double().mean().item())
    toggles = mask._form if isinstance(mask._form, Toggles) else mask._form.toggles(10**6)
    assert torch.equal(transposed(toggles, 10**6).dense().cpu(), expected.cpu())


@pytest.mark.parametrize(
    "shape", [(2, 3, 40, 40), (1, 1, 300, 700), (1, 2, 530, 1), (1, 1, 600, 600)]
)
@pytest.mark.parametrize("kind", KINDS + TILED)
def test_flashmask_and_dense_forms(kind, shape, device):
    mask, expected = patterns.make(kind, shape, device)
    assert_shows(mask, expected)
    assert_shows(ca.masks.from_dense(expected), expected)


@pytest.mark.parametrize("seed", range(25))
def test_and_or_and_stack(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    lengths = draw.choice([(70, 70), (300, 300), (33, 90), (90, 33)])
    shapes = [(draw.choice([1, 2]), draw.choice([1, 3]), *lengths) for _ in range(3)]
    (a, x), (b, y), (c, z) = (
        patterns.make(draw.choice(KINDS + TILED[: seed % 2 * 9]), s, device) for s in shapes
    )
    causal, triangle = (
        ca.masks.band(*lengths, causal=True, align=0, device=device),
        x.new_ones(lengths).tril(),
    )
    assert_shows(a & b, x & y)
    assert_shows(a | b, x | y)
    assert_shows((a & causal) | (causal & c), (x | z) & triangle)
    assert_shows((a & b & causal) | c, (x & y & triangle) | z)
    heads = max(x.shape[1], y.shape[1])
    assert_shows(ca.masks.stack([a, b]), torch.cat([m.expand(-1, heads, -1, -1) for m in (x, y)]))


def test_builders(device):
    i, j, on = torch.arange(20)[:, None], torch.arange(20), {"device": device}
    document = torch.tensor([0] * 5 + [1] * 12 + [2] * 3)
    same, real = document[i] == document[j], i < 17
    assert_shows(ca.masks.documents([5, 0, 12, 3], **on), same)
    assert_shows(
        ca.masks.documents(torch.tensor([5, 12], **on), causal=True, length=20),
        same & real & (j <= i),
    )
    assert_shows(ca.masks.prefix_lm(7, 20, **on), (j <= i) | (j < 7))
    prefix = (j < 2) | ((j >= 5) & (j < 11))
    assert_shows(
        ca.masks.prefix_lm([2, 6], [5, 12], length=20, **on), same & real & ((j <= i) | prefix)
    )
    assert_shows(ca.masks.chunked(20, 6, **on), i // 6 == j // 6)
    assert_shows(ca.masks.chunked(20, 99, causal=True, **on), j <= i)
    part = torch.tensor([0] * 2 + [1] * 3 + [0] * 4 + [1] * 3 + [2] * 5 + [0] * 3)
    shared = same & (j <= i) & ((part[j] == 0) | (part[i] == part[j]))
    assert_shows(ca.masks.shared_question([[2, 3], [4, 3, 5], [3]], **on), shared)
    near = (j >= i - 4) & (j <= i + 2)
    assert_shows(ca.masks.global_window(20, 3, (4, 2), **on), near | (i < 3) | (j < 3))
    assert_shows(
        ca.masks.global_window(20, 3, (4, None), causal=True, **on), (near | (j < 3)) & (j <= i)
    )


@pytest.mark.parametrize("seed", range(40))
def test_band(seed):
    draw = random.Random(seed)
    lengths = draw.randint(1, 30), draw.randint(1, 30)
    options = {
        "causal": draw.random() < 0.3,
        "window": tuple(draw.choice([None, 0, 3, 10**12]) for _ in range(2)),
        "sink_tokens": draw.choice([0, 2, 99]),
        "align": draw.choice(["top_left", "bottom_right", -4, 7, 50]),
    }
    assert_shows(ca.masks.band(*lengths, **options), formula.visible(*lengths, **options))


def test_from_dense_finds_the_structure(device):
    def form(visible):
        return MaskInfo(ca.masks.from_dense(visible)._form).key[2:]

    documents = ca.masks.documents([300, 400], causal=True, device=device).to_dense()
    assert form(documents) == (1, 1, True)
    evicted = patterns.make("eviction", (1, 1, 900, 900), device)[1]
    assert form(evicted) == (0, 1, True)
    assert ca.masks.from_dense(evicted)._form.at.shape == (1, 1, 900, 8)
    assert ca.masks.from_dense(documents.expand(5, 4, -1, -1)).shape == (1, 1, 700, 700)


@pytest.mark.parametrize("kind", ["dropped", "dropped_causal"])
@pytest.mark.parametrize("band", [Band(), Band(-200, 30), Band(-200, sinks=9), Band(high=-900)])
def test_dropped_keys_are_sorted_into_few_ranges(kind, band, device):
    mask, expected = patterns.make(kind, (2, 1, 700, 700), device)
    structure = MaskInfo(mask._form).ranges
    assert structure.rows is None and structure.key.row_ranges == 64
    bounds = structure.bounds_within(band)
    assert bounds.shape[3] <= 8
    expected &= Toggles.of_bounds(band.bounds(700, 700, device), 700, True).parity(
        torch.arange(700, device=device).int()
    )
    in_order = expected.take_along_dim(structure.order[:, None, None], 3)
    assert torch.equal(Toggles.of_bounds(bounds, 700, True).dense(), in_order)


def test_a_mask_is_prepared_once_and_owns_its_values(device):
    indices = patterns.flashmask_indices("between", (1, 1, 64, 64)).to(device)
    mask, expected = ca.masks.from_flashmask(indices), formula.flashmask_visible(indices, False, 64)
    indices.zero_()
    assert MaskInfo(mask._form).ranges is MaskInfo(mask._form).ranges
    for same in (mask, mask.to("cpu"), copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        assert_shows(same, expected)


def test_pictures():
    mask = ca.masks.documents([2, 2], causal=True)
    assert mask.picture() == "██······\n████····\n····██··\n····████"
    assert mask.picture(2) == "▓▓··\n··▓▓"
    assert str(mask).startswith("Mask(shape=(1, 1, 4, 4), device='cpu'), 37.5% visible\n██")
    by_key = ca.masks.from_flashmask(torch.tensor([[[[2], [2], [4], [4]]]]), causal=True)
    assert by_key.picture() == mask.picture()
    image = imread(io.BytesIO(ca.masks.band(2**17, 2**18, causal=True)._repr_png_()))
    assert image.shape == (128, 256) and image[0, 0] == image[-1, -2] < image[0, -1]


def test_the_gallery_is_current():
    blocks = [block.strip() for block in code_blocks("docs/gallery.md")]
    assert len(blocks) > 6
    for block in blocks:
        code, picture = block.split("\n# ", 1)
        assert eval(code, {"ca": ca, "torch": torch}).picture(16) == picture.replace("\n# ", "\n")


def rows(*values, shape=(1, 1, -1, 2)):
    return torch.tensor(values, dtype=torch.int32).view(shape)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        (r"indices\[0, 0, 1, 0\].*s_q = 2, got 3", lambda m: m.from_flashmask(rows(2, 0, 3, 0))),
        (r"indices\[0, 0, 0, 1\].*got -1", lambda m: m.from_flashmask(rows(2, -1, 2, 0))),
        ("indices.*2 or 4", lambda m: m.from_flashmask(rows(1, 1, shape=(1, 1, 2, 1)))),
        ("indices.*1 or 2", lambda m: m.from_flashmask(rows(1, 1, 1, 1, shape=(1, 1, 1, 4)), True)),
        ("indices.*int32", lambda m: m.from_flashmask(rows(1, 1).float())),
        ("s_q", lambda m: m.from_flashmask(rows(0, 0), s_q=0)),
        ("visible.*bool", lambda m: m.from_dense(torch.ones(4, 4))),
        ("visible.*shape", lambda m: m.from_dense(torch.ones(2, 4, 4, dtype=torch.bool))),
        (r"lengths\[1\]", lambda m: m.documents([3, -1])),
        ("lengths", lambda m: m.documents([])),
        ("length.*5 tokens", lambda m: m.documents([3, 2], length=4)),
        ("device", lambda m: m.documents([3], device="abacus")),
        ("prefix", lambda m: m.prefix_lm(9, 8)),
        ("prefix", lambda m: m.prefix_lm([1], [4, 4])),
        ("chunk", lambda m: m.chunked(8, 0)),
        (r"groups\[0\]", lambda m: m.shared_question([3, 4])),
        (r"window\[0\]", lambda m: m.global_window(8, 1, (-1, 0))),
        ("mask.*equal lengths", lambda m: m.band(4) & m.band(5)),
        ("mask.*equal or 1", lambda m: m.stack([m.band(4)] * 2) | m.stack([m.band(4)] * 3)),
        ("mask.*&", lambda m: m.band(4) and m.band(4)),
        ("masks", lambda m: m.stack([])),
        ("head", lambda m: m.band(4).picture(head=1)),
    ],
)
def test_bad_masks(message, make):
    with pytest.raises(ca.InvalidInputError, match=message):
        make(ca.masks)


VISIBLE = torch.ones(1, 1, 64, 64, dtype=torch.bool)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("mask.*s_q = 64", {"mask": ca.masks.band(63, 64)}),
        ("mask.*s_kv = 64", {"mask": VISIBLE[..., :9]}),
        ("mask.*b = 2", {"mask": ca.masks.stack([ca.masks.band(64)] * 3)}),
        ("mask.*hg = 2", {"mask": VISIBLE.expand(1, 3, -1, -1)}),
        ("mask.*shape", {"mask": VISIBLE[0, 0]}),
        ("mask.*s_q = 64", {"mask": ca.masks.pack([9, 9], [64, 64])}),
        ("mask.*goes in bias", {"mask": VISIBLE.float()}),
        ("mask.*got str", {"mask": "causal"}),
        ("mask.*meta", {"mask": ca.masks.band(64).to("meta")}),
        ("sink_tokens", {"sink_tokens": -1}),
        ("softcap", {"softcap": 0.0}),
        ("softcap", {"softcap": float("inf")}),
        ("sm_margin", {"sm_margin": 1.5}),
        ("sink_logits.*h = 4", {"sink_logits": torch.zeros(2)}),
        ("sink_logits.*dtype", {"sink_logits": torch.zeros(4, dtype=torch.int32)}),
        ("alibi_slopes.*b = 2", {"alibi_slopes": torch.zeros(3, 4)}),
        ("alibi_slopes.*no gradient", {"alibi_slopes": torch.zeros(4, requires_grad=True)}),
        ("alibi_slopes.*tensor", {"alibi_slopes": [0.5] * 4}),
    ],
)
def test_bad_arguments_of_attention(message, arguments):
    with pytest.raises(ca.InvalidInputError, match=message):
        ca.attention(*small("cpu"), **arguments)
    assert ca.cache_info().misses == 0


@pytest.mark.parametrize(
    ("message", "fields", "inputs"),
    [
        ("mask.*None, unless", {}, {"mask": VISIBLE}),
        ("mask.*a value", {"mask_b": 1}, {}),
        ("mask.*a Mask", {"mask_b": 1}, {"mask": VISIBLE}),
        ("mask.*shape", {"mask_b": 2}, {"mask": ca.masks.band(64)}),
        (
            "mask_row_ranges = 1",
            {"mask_b": 1, "mask_row_ranges": 1},
            {"mask": ca.masks.global_window(64, 2, (3, 3))},
        ),
        (
            "mask_key_edges = 1",
            {"mask_b": 1, "mask_key_edges": 1},
            {"mask": ca.masks.chunked(64, 9)},
        ),
        ("mask_causal", {"mask_b": 1, "mask_causal": True}, {"mask": ca.masks.band(64)}),
        ("mask.*shape", {"bias_type": "post_scale_bias"}, {"mask": VISIBLE}),
        ("sink_logits", {"has_sink_logits": True}, {}),
        ("sink_logits", {}, {"sink_logits": torch.zeros(4)}),
        ("alibi_slopes", {}, {"alibi_slopes": torch.zeros(4)}),
        ("alibi_slopes", {"bias_type": "alibi"}, {"alibi_slopes": torch.zeros(2, 4)}),
    ],
)
def test_bad_arguments_of_a_plan(message, fields, inputs):
    plan = ca.plan_manager().get(
        ca.FADescriptor(b=2, h=4, hg=2, s_q=64, s_kv=64, d=64, **fields), "cpu"
    )
    with pytest.raises(ca.InvalidInputError, match=message):
        plan.forward(*small("cpu"), **inputs)
