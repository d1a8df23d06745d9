"""The table of workarounds agrees with its cases and its page. test_attention.py runs the cases."""

import dataclasses

import pytest

import cudnn_attn as ca
from cudnn_attn.descriptor import buckets
from cudnn_attn.engines import dispatch as selection
from cudnn_attn.engines.base import Variant
from cudnn_attn.engines.cudnn import engine
from cudnn_attn.engines.cudnn.quirks import QUIRKS
from cudnn_attn.engines.rewrites import heads
from cudnn_attn.runtime.target import Site
from tests.support.cases import Case, Inputs, check, packed
from tests.support.programs import ROOT
from tests.support.workaround_cases import CASES


def everywhere(monkeypatch, quirk):
    anywhere = dataclasses.replace(quirk, gpus=None, since=None, below=None)
    monkeypatch.setattr(engine, "QUIRKS", tuple(anywhere if q is quirk else q for q in QUIRKS))


@pytest.mark.parametrize("quirk", QUIRKS, ids=lambda quirk: quirk.test)
def test_the_named_case_reaches_the_row(quirk, monkeypatch):
    site = Site.of_target("h100")
    everywhere(monkeypatch, quirk)
    monkeypatch.setattr(
        heads, "LIMIT", 50_000 if quirk.remedy is heads.split_heads else heads.LIMIT
    )
    case = CASES[quirk.test]
    inputs = Inputs(case, "cpu")
    desc = ca.describe(
        **(inputs.for_inference() if case.page_size else inputs.leaves() | inputs.options)
    )
    if quirk.test in ("growing_cache", "any_length"):
        desc = buckets.generalise(desc, free=True)
    variants = (
        Variant(False),
        Variant(True, dbias=desc._resolved.bias_requires_grad, dlse=case.dlse),
    )
    passes = [
        selection.choose(desc, variant, site, dry=True)
        for variant in variants[: 1 + desc.is_training]
    ]
    assert any(str(quirk) in each.workarounds for each in passes)


def test_the_page_lists_every_row():
    page = (ROOT / "docs" / "workarounds.md").read_text().lower()
    for quirk in QUIRKS:
        versions = f"below {quirk.below[0]}.{quirk.below[1]}" if quirk.below else "all"
        versions = f"from {quirk.since[0]}.{quirk.since[1]}" if quirk.since else versions
        gpus = ", ".join(f"sm_{major}x" for major in quirk.gpus) if quirk.gpus else "all"
        assert f"| {quirk.reason} | {quirk.fix} | {versions} | {gpus} |".lower() in page
    assert sum(line.startswith("| ") for line in page.splitlines()) == len(QUIRKS) + 3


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
