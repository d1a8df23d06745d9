"""Every layout, mask and feature against the dense formula, on the CPU and on cuDNN."""

import random

import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import CAUSAL, Case, check, packed, padded, sample

MASKS = {
    "none": {},
    "causal": CAUSAL,
    "top_left": {"causal": True, "align": "top_left"},
    "offset": {"causal": True, "align": 9},
    "negative_offset": {"causal": True, "align": -9},
    "window": {"window": (40, 0)},
    "two_sided": {"window": (40, 17)},
    "left_only": {"window": (40, None)},
    "right_only": {"window": (None, 17)},
    "offset_window": {"window": (5, 3), "align": 20},
}
BATCHES = {
    "dense_wide": lambda **f: Case(s_q=100, s_kv=170, **f),
    "dense_tall": lambda **f: Case(s_q=170, s_kv=100, **f),
    "padded": lambda **f: padded([100, 31, 0], [60, 170, 5], s_q=100, s_kv=170, **f),
    "packed": lambda **f: packed([100, 31, 0, 7], [60, 170, 5, 0], spare=3, **f),
}
FEATURES = {
    "fp16": Case(dtype=torch.float16, mask=CAUSAL),
    "multi_head": Case(hg=4, mask=CAUSAL),
    "multi_query": Case(hg=1, mask=CAUSAL),
    "d_1": Case(d=1),
    "d_128": Case(d=128, s_q=300, mask=CAUSAL),
    "d_192_128": Case(d=192, d_v=128, mask=CAUSAL),
    "d_256": Case(d=256, mask=CAUSAL),
    "d_64_128": Case(d_v=128),
    "packed_d_72": packed([70, 130], d=72, mask=CAUSAL),
    "packed_d_v": packed([70, 130], d=192, d_v=128, hg=4, mask=CAUSAL),
    "packed_fused_kv": packed([70, 130], hg=4, layout="thd_th2d"),
    "one_key_bhsd": Case(s_q=50, s_kv=1, layout="bhsd_bhsd_bhsd"),
    "one_query_bhsd": Case(s_q=1, s_kv=50, layout="bhsd_bhsd_bhsd"),
    "one_head_sbhd": Case(b=1, hg=1, layout="sbhd_sbhd_sbhd"),
    "scale": Case(scale=0.3),
    "zero_scale": Case(scale=0.0, mask=CAUSAL),
    "decode": Case(s_q=1, s_kv=300, mask=CAUSAL),
    "decode_window": Case(s_q=1, s_kv=300, mask={"window": (37, 0)}),
    "one_key": Case(s_q=50, s_kv=1),
    "left_padding": Case(spans_q=[(28, 100), (127, 1)], mask=CAUSAL),
    "both_paddings": Case(spans_q=[(5, 60), (0, 128)], spans_kv=[(0, 90), (3, 77)], mask=CAUSAL),
    "padded_bhsd": Case(spans_q=[(28, 90), (0, 50)], layout="bhsd_bhsd_bhsd", mask=CAUSAL),
    "padded_sbhd": Case(spans_q=[(28, 90), (0, 50)], layout="sbhd_sb2hd", mask=CAUSAL),
    "padded_decode_window": padded(None, [32, 128], s_q=1, s_kv=128, mask={"window": (40, 0)}),
    "padded_two_sided": Case(s_q=900, spans_q=[(9, 800), (0, 77)], mask={"window": (64, 64)}),
    "used": Case(s_q=300, spans_q=[(4, 100), (128, 70)], layout="thd_thd_thd", mask=CAUSAL),
    "trailing_tokens": packed([144, 288, 512], spare=2, mask=CAUSAL),
    "many_sequences": packed([i % 5 for i in range(300)], mask=CAUSAL),
    "bias_full": Case(bias="bhq", mask=CAUSAL),
    "bias_batch": Case(bias="bq"),
    "bias_shared": Case(bias="q", s_q=197),
    "bias_one_row": Case(bias="b", s_q=197),
    "bias_fp32": Case(dtype=torch.float16, bias="hq", bias_dtype=torch.float32),
    "bias_offset_causal": Case(b=1, s_q=384, s_kv=643, bias="hq", mask=CAUSAL),
    "bias_offset_window": Case(b=1, s_q=900, s_kv=999, bias="hq", mask={"window": (50, 0)}),
    "bias_hidden_rows": Case(bias="hq", hidden_rows=True),
    "bias_padded": padded([128, 70], bias="bhq", mask=CAUSAL),
    "bias_padded_hidden_rows": padded([128, 70], bias="hq", hidden_rows=True),
    "bias_packed": packed([70, 130], bias="hq", mask=CAUSAL),
    "bias_packed_cross": packed([70, 130], [99, 60], bias="bq", mask=CAUSAL),
    "bias_packed_left_only": packed([70, 130], [99, 60], bias="hq", mask={"window": (9, None)}),
    "dropout_odd_lengths": Case(s_q=100, s_kv=170, dropout_p=0.25, mask=CAUSAL),
    "dropout_decode": Case(s_q=1, s_kv=170, dropout_p=0.25),
    "dropout_single_token": Case(s_q=1, s_kv=1, dropout_p=0.5),
    "dropout_window": Case(b=1, s_q=900, dropout_p=0.25, mask={"window": (30, 30)}),
    "dropout_packed": packed([70, 130], dropout_p=0.25, mask=CAUSAL),
    "dropout_packed_cross": packed([70, 130], [99, 60], dropout_p=0.25, mask=CAUSAL),
    "dropout_d_256": Case(d=256, dropout_p=0.25),
    "deterministic": Case(s_q=300, deterministic=True, mask=CAUSAL),
    "deterministic_window": Case(s_q=300, deterministic=True, mask={"window": (40, 0)}),
    "deterministic_packed": packed([70, 300], deterministic=True, mask=CAUSAL),
    "dlse_packed": packed([70, 130], [99, 60], spare=5, dlse=True, mask=CAUSAL),
    "dlse_dropout_bias": Case(dlse=True, dropout_p=0.25, bias="hq", layout="sbhd_sbhd_sbhd"),
    "dlse_d_256": Case(dlse=True, d=256),
    "negative_logits_causal": Case(s_q=100, s_kv=170, logit=-120, mask=CAUSAL),
    "negative_logits_packed": packed([70, 1, 130], logit=-120),
    "large_logits": Case(s_q=100, logit=120),
}


@pytest.mark.parametrize("layout", sample(map(str, ca.Layout), every=3))
def test_layout(layout, device):
    fields = {"layout": layout, "hg": 4 if "3" in layout else 2, "mask": CAUSAL}
    check(packed([70, 130], **fields) if layout[0] == "t" else Case(**fields), device)
    assert {record.descriptor.layout for record in ca.cached_plans()} == {layout}
    assert not any("is copied" in text for r in ca.cached_plans() for text in r.workarounds)


@pytest.mark.parametrize("mask", sample(MASKS, every=3))
@pytest.mark.parametrize("batch", BATCHES)
def test_mask(batch, mask, device):
    check(BATCHES[batch](mask=MASKS[mask]), device)


@pytest.mark.parametrize("name", sample(FEATURES, every=3))
def test_feature(name, device):
    check(FEATURES[name], device)


def random_case(seed):
    draw = random.Random(seed)
    layout, b = str(draw.choice(list(ca.Layout))), draw.randint(1, 4)
    fused, hg, d = "3" in layout, draw.choice([1, 2, 3]), draw.choice([16, 40, 64, 100, 128])
    s_q = draw.choice([1, 2, 63, 128, 200, 450])
    s_kv = s_q if fused or draw.random() < 0.3 else draw.choice([1, 17, 128, 333, 600])

    def spans(rows):
        if layout[0] == "t":
            cuts = sorted(draw.randint(0, rows) for _ in range(b - 1))
            rooms = zip([0, *cuts], [*cuts, rows], strict=True)
            return [(a, z - a - (draw.random() < 0.2) * ((z - a) // 2)) for a, z in rooms]
        starts = [draw.choice([0, draw.randrange(rows)]) for _ in range(b)]
        return [(start, draw.randint(1, rows - start)) for start in starts]

    ragged = layout[0] == "t" or draw.random() < 0.4
    sides = [draw.choice([None, 0, 1, 30, 200]) for _ in range(2)]
    return Case(
        b=b,
        h=hg if fused else hg * draw.choice([1, 2, 4]),
        hg=hg,
        s_q=s_q,
        s_kv=s_kv,
        d=d,
        d_v=draw.choice([d, d, 32, 80]) if layout.count("_") == 2 else d,
        dtype=draw.choice([torch.bfloat16, torch.float16]),
        layout=layout,
        mask={
            "causal": draw.random() < 0.5,
            "window": draw.choice([None, tuple(sides)]),
            "align": draw.choice(
                ["bottom_right", "bottom_right", "top_left", draw.randint(-40, 40)]
            ),
        },
        spans_q=spans(s_q) if ragged else None,
        spans_kv=spans(s_kv) if ragged and (s_q != s_kv or draw.random() < 0.5) else None,
        maxima=draw.random() < 0.5,
        bias=draw.choice([None] * 6 + ["bhq", "hq", "q", "b"]),
        bias_grad=draw.random() < 0.7,
        scale=draw.choice([None, None, 0.05]),
        dropout_p=draw.choice([0.0, 0.0, 0.0, 0.2]),
        deterministic=draw.random() < 0.2,
        dlse=draw.random() < 0.15,
        logit=draw.choice([None, None, None, -120]),
    )


@pytest.mark.parametrize("seed", sample(range(40), 6))
def test_random_combination(seed, device):
    check(random_case(seed), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("batch", BATCHES)
def test_full_precision_on_the_cpu(batch, dtype):
    check(BATCHES[batch](dtype=dtype, mask=MASKS["two_sided"], bias="hq", dlse=True), "cpu")
