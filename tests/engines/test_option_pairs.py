"""Every pair of options runs on our kernels, or has a row in the table of docs/kernels.md."""

import itertools
import math
import re

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.engines.dispatch import choose
from cudnn_attn.engines.spec import PassKind, Spec
from cudnn_attn.runtime.target import Target
from tests.support.cases import NATIVE, Case, Inputs, packed, padded
from tests.support.programs import ROOT

# A pair that sets one field twice is not a pair.
OPTIONS = {
    "causal": {"mask": {"causal": True}},
    "a window": {"mask": {"window": (9, 0), "sink_tokens": 2}},
    "padding": {"batch": "padded"},
    "packing": {"batch": "packed"},
    "pages": {"page_size": 16},
    "an FP8 cache": {"fp8_cache": True},
    "FP8 arithmetic": {"fp8": True, "fp8_cache": False, "page_size": None},
    "a tree": {"tree": 4, "pattern": None},
    "top-k keys": {"top_k": 8, "pattern": None},
    "a `Mask`": {"pattern": "eviction"},
    "a bool mask": {"pattern": "bool"},
    "a bias": {"bias": "hq", "bias_grad": False},
    "an fp32 bias": {"bias": "hq", "bias_grad": False, "bias_dtype": torch.float32},
    "a learned bias": {"bias": "hq"},
    "a learned bias of one row": {"bias": "h"},
    "a `score_mod`": {"score_mod": "mixed"},
    "a learned `score_mod`": {"score_mod": "learned_periods"},
    "softcap": {"softcap": 30.0},
    "ALiBi": {"alibi": "h"},
    "sink logits": {"sink_logits": True},
    "dropout": {"dropout_p": 0.1},
    "`deterministic`": {"deterministic": True},
    "`batch_invariant`": {"batch_invariant": True},
    "`max_scores`": {"max_scores": True},
    "`sm_margin`": {"sm_margin": 8},
    "head size 512": {"d": 512},
    "an odd head size": {"d": 36},
}


def exceptions():
    page = (ROOT / "docs" / "kernels.md").read_text().partition("### What they refuse")[2]
    rows = re.findall(r"^\| ([^|]+) \| ([^|]+) \| [^|]+ \|$", page.partition("\n#")[0], re.M)[1:]
    return {
        frozenset((a.casefold(), b.casefold()))
        for firsts, seconds in rows
        for a, b in itertools.product(*(re.split(", | or ", x) for x in (firsts, seconds)))
    }


def descriptors(fields):
    """That of a call with gradients, and that of the same call with none."""
    make = {"padded": padded, "packed": packed}.get(fields.pop("batch", None))
    if fields.get("page_size"):
        case = (
            packed([32, 9], **fields) if make is packed else padded(None, [32, 9], s_q=32, **fields)
        )
    else:
        case = make([32, 9], **fields) if make else Case(s_q=32, **fields)
    inputs = Inputs(case, "cpu")
    given = inputs.for_inference()
    given |= {"max_scores": inputs.per_row(math.nan)} if case.max_scores else {}
    learned = {name: x for name, x in inputs.leaves().items() if name not in "kv"}
    return ca.describe(**given | inputs.arguments(learned) | {"seqs": given["seqs"]}), ca.describe(
        **given
    )


def engines_of(desc, target):
    try:
        answer = ca.explain(desc, target=target)
    except ca.UnsupportedError:
        return {None}
    return {each.engine for each in (answer.forward, answer.backward) if each}


@pytest.mark.parametrize("first", list(OPTIONS)[:-1])
@pytest.mark.parametrize(("engine", "target"), [("sm90", "h100"), ("sm80", "a100")])
def test_each_pair(first, engine, target, monkeypatch):
    monkeypatch.setenv("CUDNN_ATTN_ENGINES", engine)
    names, refused, listed = list(OPTIONS), set(), set()
    for second in names[names.index(first) + 1 :]:
        if OPTIONS[first].keys().isdisjoint(OPTIONS[second]):
            each = descriptors(OPTIONS[first] | OPTIONS[second])
            refused |= {second for desc in each if engines_of(desc, target) != {engine}}
            listed |= {second} if {first.casefold(), second.casefold()} in exceptions() else set()
    assert refused == listed


def test_the_table_names_only_these_options():
    assert set().union(*exceptions()) <= {name.casefold() for name in OPTIONS}


WITH_DROPOUT = [name for name in OPTIONS if re.search("bias|mod|ask|ing|det|max|ALiBi", name)]


@pytest.mark.driver
@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["h100", "a100", "b200"])
def test_dropout_draws_one_mask_in_either_pass_and_grad_mode(target, all_engines):
    """A checkpointed layer runs with no gradients first. Only cuDNN has draws of its own."""
    extras = [{}, OPTIONS["`deterministic`"]]
    for names, extra in itertools.product(itertools.combinations(WITH_DROPOUT, 2), extras):
        fields = OPTIONS[names[0]] | OPTIONS[names[1]] | extra | OPTIONS["dropout"]
        engines = set().union(*(engines_of(desc, target) for desc in descriptors(fields)))
        assert engines == {"cudnn"} or "cudnn" not in engines, (names, extra, engines)


@pytest.mark.parametrize("target", ["h100", "a100", "b200"])
def test_a_tangent_is_fused_by_default(target, all_engines):
    for fields in ({}, {"batch": "padded"}, {"batch": "packed", **OPTIONS["a window"]}):
        for desc in descriptors(dict(fields)):
            spec = Spec.of(desc, PassKind(False, tangent=True))
            assert choose(spec, Target.named(target), dry=True).engine in NATIVE
