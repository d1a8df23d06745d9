"""An input for each row of the table of workarounds, under the name that the row gives."""

import torch

from cudnn_attn.engines.cudnn import quirks
from cudnn_attn.engines.cudnn.remedies import batch, heads

from .cases import CAUSAL, Case, packed, padded

CASES = {
    "tree": padded(None, [100, 39], s_q=7, page_size=16, s_kv=112, tree=7, mask=CAUSAL),
    "growing_cache": Case(s_q=1, s_kv=333, mask=CAUSAL, layout="bhsd_bhsd_bhsd"),
    "growing_drafts": Case(s_q=3, s_kv=333, mask=CAUSAL, layout="bhsd_bhsd_bhsd", inference=True),
    "dense_decode": Case(s_q=1, s_kv=4333, mask={"window": (900, 0)}),
    "any_length": Case(s_q=77, mask=CAUSAL),
    "lse_gradient": Case(mask=CAUSAL, dlse=True),
    "odd_head_size": Case(d=60, d_v=35, mask=CAUSAL),
    "wide_keys_narrow_values": packed([300, 150], d=256, d_v=128),
    "odd_strides": Case(spare_columns=1, mask=CAUSAL),
    "shared_keys": padded([128, 70, 9], [100, 128, 55], kv_batch_index=[3, 0, 3]),
    "idle_rows": Case(s_q=200, s_kv=72, mask=CAUSAL),
    "offset_causal": Case(b=1, s_q=384, s_kv=640, mask=CAUSAL),
    "offset_window": Case(b=1, s_q=1024, s_kv=1200, mask={"window": (100, 28)}),
    "single_token": Case(s_q=1, s_kv=1),
    "bottom_right_with_bias": padded([128, 70], [100, 128], mask=CAUSAL, bias="hq"),
    "packed_two_sided_window": packed([900, 5, 1500], mask={"window": (64, 64)}),
    "ragged_decode_lse": packed([1, 1, 1], [40, 7, 129], maxima=True),
    "ragged_single_token": packed([1, 1], maxima=True),
    "pre_scale_bias": Case(bias="hq", bias_dtype=torch.float16),
    "one_key_bias": Case(b=3, s_q=2, s_kv=1, bias="b"),
    "one_key_full_bias": padded([50, 9], [1, 1], s_q=50, s_kv=1, bias="bhq", dlse=True),
    "bias_padding": padded([100, 39, 128], [24, 128, 90], bias="bhq"),
    "one_row_bias": Case(bias="b", bias_grad=False),
    "negative_scale": Case(scale=-0.125, mask=CAUSAL),
    "too_many_elements": packed([70, 130], h=6, mask=CAUSAL),
    "packed_fused_qkv": packed([70, 130, 9], hg=4, layout="t3hd"),
    "negative_logits": Case(b=1, h=2, s_q=1, s_kv=128, logit=-120),
    "negative_logits_with_bias": Case(s_q=704, bias="q", bias_grad=False, logit=-120),
    "tall_window": Case(s_q=200, s_kv=150, mask={"window": (80, 0), "align": "top_left"}),
    "packed_causal": packed([70, 200, 1, 129], mask=CAUSAL),
    "dropout": Case(dropout_p=0.25, mask=CAUSAL),
    "stale_cache": padded(None, [32, 64, 96, 48], s_q=1, s_kv=128),
    "stale_cache_prefill": padded(None, [32, 64, 96, 48], s_q=30, s_kv=128),
    "filled_rows": Case(bias="bq", mask=CAUSAL),
    "many_documents": packed([300, 0, 90, *[20] * 60], h=8, spare=9, mask=CAUSAL),
    "decreasing_offsets": packed([70, 200, 1, 129], spare=9),
    "sink_logits": packed([70, 4, 130], [99, 0, 60], spare=3, sink_logits=True, mask=CAUSAL),
    "sink_tokens": Case(s_q=200, mask={"window": (40, 0), "sink_tokens": 4}),
    "softcap": Case(softcap=1.7, mask=CAUSAL),
    "softcap_bias_padding": padded([100, 39], [24, 128], softcap=1.7, bias="bhq"),
    "alibi": Case(alibi="usual", h=6, mask=CAUSAL),
    "alibi_decode": Case(s_q=1, s_kv=300, alibi="usual", mask=CAUSAL),
    "alibi_padded_decode": padded(None, [32, 128], s_q=1, s_kv=128, hg=4, alibi="h", mask=CAUSAL),
    "alibi_for_each_sequence": packed([100, 31, 0, 7], [60, 170, 5, 0], alibi="bh", mask=CAUSAL),
    "score_mod": Case(s_q=200, score_mod="mixed", mask=CAUSAL),
    "score_mod_decode": Case(s_q=1, s_kv=300, score_mod="slopes"),
    "mask_by_key": Case(b=1, s_q=640, pattern="eviction"),
    "mask_with_idle_rows": Case(s_q=170, s_kv=100, pattern="one_range", softcap=1.7, mask=CAUSAL),
    "speculative_decode": padded(None, [700, 2, 333], s_q=4, s_kv=704, mask=CAUSAL),
    "mixed_batch": packed([1, 130, 3, 0, 1], [700, 333, 290, 50, 1], page_size=16, mask=CAUSAL),
    "paged_prefill": padded(None, [200, 71], s_q=70, s_kv=208, page_size=16, mask=CAUSAL),
    "short_paged_decode": padded(None, [32, 7], s_q=1, s_kv=32, page_size=16, deterministic=True),
    "fp8_cache": packed([1, 130, 3], [700, 333, 290], page_size=16, fp8_cache=True, mask=CAUSAL),
    "unseen_keys": padded(
        [9, 70], [200, 128], s_q=70, s_kv=200, bias="hq", mask={"window": (7, 0)}, stale=True
    ),
    "narrow_keys_wide_values": Case(d=64, d_v=160, softcap=1.7, mask=CAUSAL),
    "too_many_heads": Case(h=6, hg=1, bias="hq", alibi="h", mask=CAUSAL),
    "too_many_sequences": padded([128, 70, 9, 0, 55, 1], bias="bhq", mask=CAUSAL),
    "no_keys": packed([4, 4], [0, 8]),
}

# api/test_fp8.py compares such results by a rule of their own.
FP8_CASES = {
    "fp8": Case(s_q=256, d=128, fp8=True),
    "fp8_causal": Case(s_q=256, d=128, fp8=True, mask=CAUSAL),
    "fp8_many_keys": Case(b=1, s_q=64, s_kv=1100, d=128, fp8=True),
    "fp8_packed": packed([70, 200, 1], fp8=True, mask=CAUSAL),
}


def lower_the_limits(monkeypatch, remedy):
    """So that a small case is split. api/test_limits.py reaches the real limits."""
    if remedy in (heads.split_heads, batch.split_batch):
        monkeypatch.setattr(heads, "LIMIT", 50_000 if remedy is heads.split_heads else 2**31)
        monkeypatch.setattr(heads, "GRID_LIMIT", 5)
        monkeypatch.setattr(quirks, "GRID_LIMIT", 5)
        monkeypatch.setattr(batch, "BATCH_PART", 4)
