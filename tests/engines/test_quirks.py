"""Rows of the table of workarounds that no case reaches on an H100 as it stands."""

import dataclasses

import pytest

import cudnn_attn as ca
from cudnn_attn.engines.cudnn.quirks import QUIRKS
from cudnn_attn.engines.cudnn.remedies import heads
from cudnn_attn.engines.registry import CUDNN
from tests.support.cases import Case, check, packed
from tests.support.workaround_cases import CASES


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
        Case(s_q=130, s_kv=120, hg=4, bias="hq", mask={"causal": True}),
    ],
)
def test_a_few_heads_at_a_time(case, monkeypatch):
    """With a low limit. test_faults.py reaches the real one."""
    monkeypatch.setattr(heads, "LIMIT", 50_000)
    check(case, "cuda")
    assert any("few heads" in text for text in ca.cached_plans()[1].workarounds)
