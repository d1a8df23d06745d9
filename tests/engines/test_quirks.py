"""Rows of the table of workarounds that no case reaches on an H100 as it stands."""

import dataclasses

import pytest

import cudnn_attn as ca
from cudnn_attn.engines.cudnn.quirks import QUIRKS
from cudnn_attn.engines.cudnn.remedies import batch, heads
from cudnn_attn.engines.registry import CUDNN
from tests.support.cases import CAUSAL, Case, check, packed, padded, sample
from tests.support.workaround_cases import CASES, lower_the_limits


def everywhere(monkeypatch, quirk):
    anywhere = dataclasses.replace(quirk, gpus=None, since=None, below=None)
    monkeypatch.setattr(CUDNN, "rewrites", tuple(anywhere if q is quirk else q for q in QUIRKS))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["packed_causal", "stale_cache_prefill"])
def test_the_dense_lse_of_other_gpus_works_here_too(name, monkeypatch):
    everywhere(monkeypatch, next(quirk for quirk in QUIRKS if "ragged LSE" in quirk.reason))
    check(CASES[name], "cuda")
    assert any("ragged LSE" in text for text in ca.cached_plans()[1].workarounds)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        CASES["too_many_elements"],
        packed([70, 130], h=6, hg=1, bias="q"),
        Case(s_q=130, s_kv=120, hg=4, bias="hq", mask=CAUSAL),
        CASES["too_many_heads"],
        packed([70, 130], dropout_p=0.25, mask=CAUSAL),
    ],
)
def test_a_few_heads_at_a_time(case, monkeypatch):
    """With a low limit. test_faults.py reaches the real one."""
    lower_the_limits(monkeypatch, heads.split_heads)
    check(case, "cuda")
    assert any("few heads" in text for text in ca.cached_plans()[1].workarounds)


LENGTHS = [128, 70, 9, 0, 55, 1]
MANY = {
    "padded": CASES["too_many_sequences"],
    "dense": Case(b=6, s_q=77, layout="sbhd_sbhd_sbhd", bias="hq", alibi="bh"),
    "paged": padded(None, LENGTHS, s_q=20, s_kv=128, page_size=16, mask=CAUSAL),
    "dropout": packed(LENGTHS, dropout_p=0.25),
    "decode": padded(None, [4 * n for n in LENGTHS], h=2, hg=1, s_q=2, s_kv=512, mask=CAUSAL),
    "mask": Case(b=6, pattern="one_range", pattern_axes="b", softcap=1.7),
    "alibi": packed(LENGTHS, LENGTHS[::-1], alibi="bh", mask=CAUSAL),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", sample(MANY, 3))
def test_a_part_of_the_batch_at_a_time(name, monkeypatch):
    lower_the_limits(monkeypatch, batch.split_batch)
    check(MANY[name], "cuda")
    assert any("65535 sequences" in text for text in ca.cached_plans()[0].workarounds)


@pytest.mark.gpu
@pytest.mark.parametrize("reason", ["d_v is larger", "but 192/128"])
def test_the_padded_heads_of_blackwell_work_here_too(reason, monkeypatch):
    everywhere(monkeypatch, next(quirk for quirk in QUIRKS if reason in quirk.reason))
    check(CASES["narrow_keys_wide_values"], "cuda")
    assert any(reason in text for text in ca.cached_plans()[1].workarounds)
