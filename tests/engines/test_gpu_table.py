"""Keeps the table of what runs where, in docs/gpus.md, true."""

import re

import cudnn
import pytest

import cudnn_attn as ca
from tests.support import patterns
from tests.support.cases import small
from tests.support.programs import ROOT

S = 1024
SECTION = (ROOT / "docs" / "gpus.md").read_text().split("\n## ")[1]
(_, *COLUMNS), *ROWS = (line.split(" | ") for line in re.findall(r"^\| (.+) \|$", SECTION, re.M))
TABLE = {row: cells for row, *cells in ROWS}
PADDED = {"mask_type": "padding"}
BIAS = {"bias_type": "post_scale_bias"}
STEP = {"s_q": 1, "is_training": False}
PAGES = {"page_size": 16}
FP8_CACHE = STEP | {"kv_tensor_type": "e4m3"}


def described(*changes):
    sizes = {"b": 2, "h": 4, "hg": 2, "s_q": S, "s_kv": S, "d": 128}
    return [ca.FADescriptor(**sizes | fields) for fields in changes]


def called(name, *values, **options):
    return [ca.describe(*small("cpu", b=1, s=S, grad=True), **{name: x}, **options) for x in values]


def one_range():
    lengths = [300, S - 300]
    documents = (ca.masks.documents(lengths, causal=causal) for causal in (False, True))
    return *documents, ca.masks.prefix_lm([9, 90], lengths)


DESCRIPTORS = {
    "Forward, head sizes up to 256": lambda: described({"d": 64}, {"d": 256}),
    "Backward, head sizes up to 128": lambda: described({"d": 64}, PADDED),
    "Backward, head sizes up to 256": lambda: described({"d": 160}, {"d": 256}),
    "Backward, larger head sizes": lambda: described({"d": 512}),
    "Dropout": lambda: described({"dropout_probability": 0.1}),
    "A bias for each query": lambda: described(BIAS),
    "A bias's gradient in a padded or packed batch": lambda: described(BIAS | PADDED),
    "Backward with softcap, or padded with ALiBi or `deterministic=True`": lambda: described(
        {"softcap": 30.0},
        {"mask_type": "padding_causal_bottom_right", "bias_type": "alibi"},
        PADDED | {"deterministic": True},
    ),
    "Decode, and paged caches": lambda: described(STEP, STEP | {"page_size": 16}),
    "An FP8 cache, a tree, a mixed step, or decode with ALiBi or MLA": lambda: described(
        FP8_CACHE,
        FP8_CACHE | PAGES,
        STEP | PAGES | {"s_q": 8, "tree_drafts": 8},
        STEP
        | PAGES
        | {"s_q": 512, "layout": "thd_thd_thd", "mask_type": "padding_causal_bottom_right"},
        STEP | PAGES | {"bias_type": "alibi"},
        STEP | PAGES | {"d": 576, "d_v": 512},
    ),
    "A bias, a mask or a `score_mod` over pages": lambda: described(
        STEP | PAGES | BIAS, STEP | PAGES | {"s_q": 512, "mask_b": 1}
    ),
    "Forward with `max_scores`": lambda: described({"has_max_scores": True}),
    "`batch_invariant=True`": lambda: described({"batch_invariant": True}),
    "A [`score_mod`](functions.md#what-each-engine-takes)": lambda: called(
        "score_mod", lambda score, b, h, i, j: score - 0.01 * (i - j)
    ),
    "A `Mask`": lambda: called(
        "mask",
        *one_range(),
        ca.masks.shared_question([[300, 24, S - 324]]),
        ca.masks.global_window(S, 9, (40, 40)),
        patterns.make("noise", (1, 1, S, S), "cpu")[0],
    ),
    "[Top-k keys](top-k.md)": lambda: described({"top_k": 64}, {"top_k": 64, "h": 32}),
    "A `Mask` with softcap": lambda: called("mask", *one_range(), softcap=30.0),
    "Forward in [FP8](fp8.md)": lambda: described({"fwd_tensor_type": "e4m3"}),
    "fp32": lambda: described({"fwd_tensor_type": "float32"}),
    "fp64": lambda: described({"fwd_tensor_type": "float64"}),
}


def test_every_row_has_descriptors():
    assert list(TABLE) == list(DESCRIPTORS)


@pytest.mark.skipif(cudnn.backend_version() < 92400, reason="the table starts at cuDNN 9.24")
@pytest.mark.parametrize("row", DESCRIPTORS)
def test_row(row, all_engines, lenient):
    wanted, got, descriptors = {}, {}, DESCRIPTORS[row]()
    for column, cell in zip(COLUMNS, TABLE[row], strict=True):
        if cell != "The same":
            engine = re.match(r"`(\w+)`", cell)[1]
        for gpu in column.lower().replace(" ", "").split(","):
            answers = [ca.explain(desc, target=gpu) for desc in descriptors]
            passes = [x.forward if "Forward" in row else x.backward or x.forward for x in answers]
            wanted[gpu], got[gpu] = [engine] * len(passes), [part.engine for part in passes]
    assert got == wanted


@pytest.mark.parametrize("gpu", ["a100", "rtx4090", "rtx5090", "b200", "h100"])
def test_only_hopper_is_given_the_kernel_for_an_fp8_cache(gpu):
    (desc,) = described(FP8_CACHE | {"page_size": 16, "engine": "cudnn"})
    answer = ca.explain(desc, target=gpu).forward
    widened = any("widened" in text for text in answer.workarounds)
    assert ("sm90" in answer.kernel, widened) == (gpu == "h100", gpu != "h100")
