"""The case of each row in the table of workarounds gives the formula's results."""

import dataclasses

import pytest

import cudnn_attn as ca
from cudnn_attn.engines.cudnn.quirks import QUIRKS
from cudnn_attn.engines.registry import CUDNN
from tests.support.cases import Inputs, check
from tests.support.formula_graph import FormulaGraph
from tests.support.stubs import stubbed_launches
from tests.support.workaround_cases import CASES, lower_the_limits


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_workaround(name):
    check(CASES[name], "cuda")


# The others launch kernels of ours, or need more of a graph. test_wiring.py follows those on a CPU.
IN_PYTORCH = [
    *("lse_gradient", "odd_head_size", "odd_strides", "idle_rows", "offset_causal"),
    *("offset_window", "single_token", "pre_scale_bias", "one_key_bias", "one_row_bias"),
    *("negative_scale", "negative_logits", "negative_logits_with_bias", "tall_window"),
    *("softcap", "alibi", "alibi_decode", "narrow_keys_wide_values", "too_many_heads"),
]


@pytest.mark.parametrize("quirk", [x for x in QUIRKS if x.test in IN_PYTORCH], ids=lambda x: x.test)
def test_workaround_around_the_formula(quirk, monkeypatch):
    """The `cudnn` engine on a CPU, with this row for any version and GPU."""
    anywhere = dataclasses.replace(quirk, gpus=None, since=None, below=None, frontend=None)
    monkeypatch.setattr(CUDNN, "rewrites", tuple(anywhere if x is quirk else x for x in QUIRKS))
    lower_the_limits(monkeypatch, quirk.remedy)
    inputs = Inputs(CASES[quirk.test], "cpu")
    with stubbed_launches(graph_type=FormulaGraph) as launched:
        inferred = {"out": ca.attention(**inputs.for_inference())}
        trained = inputs.run()
    assert set(launched) - {"row_totals"} == {"graph"}  # it changes only rows under a huge bias
    assert any(str(quirk) in record.workarounds for record in ca.cached_plans())
    inputs.compare(inferred), inputs.compare(trained)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_the_reference_engine_needs_no_workaround(name):
    check(CASES[name], "cpu")
