"""Every graph gets each of its tensors, and every kernel its struct. No result is looked at."""

import dataclasses
import gc
import weakref

import pytest

import cudnn_attn as ca
from cudnn_attn.engines.cudnn import quirks
from cudnn_attn.engines.cudnn.launch import BuiltGraph
from cudnn_attn.engines.registry import CUDNN
from cudnn_attn.plans import routing
from tests.support.cases import Inputs, small
from tests.support.stubs import stubbed_launches
from tests.support.workaround_cases import CASES, FP8_CASES, lower_the_limits

ALL = CASES | FP8_CASES


@pytest.mark.parametrize("flexible", [False, True], ids=["exact", "flexible"])
@pytest.mark.parametrize("name", ALL)
def test_a_case_reaches_its_graphs(name, flexible, monkeypatch):
    monkeypatch.setattr(routing, "EXACT_SHAPES", 0 if flexible else 3)
    with stubbed_launches() as launched:
        got = Inputs(ALL[name], "cpu").run()
    assert {record.engine for record in ca.cached_plans()} == {"cudnn"}
    assert launched.count("graph") >= 1 + ("dq" in got)


@pytest.mark.parametrize("quirk", quirks.QUIRKS, ids=lambda quirk: quirk.test)
def test_the_named_case_runs_the_row(quirk, monkeypatch):
    """On any version and GPU, and with every kernel that the row says it launches."""
    anywhere = dataclasses.replace(quirk, gpus=None, since=None, below=None, frontend=None)
    rows = tuple(anywhere if each is quirk else each for each in quirks.QUIRKS)
    monkeypatch.setattr(CUDNN, "rewrites", rows)
    lower_the_limits(monkeypatch, quirk.remedy)
    if quirk.test in ("growing_cache", "growing_drafts", "any_length"):
        monkeypatch.setattr(routing, "EXACT_SHAPES", 0)
    inputs = Inputs(ALL[quirk.test], "cpu")
    with stubbed_launches() as launched:
        ca.attention(**inputs.for_inference())
        inputs.run()
    assert any(str(quirk) in record.workarounds for record in ca.cached_plans())
    in_pytorch_on_a_cpu = {"recast", "sink_terms"}
    assert {kernel.entry for kernel in quirk.kernels} - in_pytorch_on_a_cpu <= set(launched)


def test_a_dropped_plan_frees_its_graphs_at_once():
    """With no garbage collection, so no runner may refer to itself."""
    gc.collect()
    gc.disable()
    try:
        with stubbed_launches():
            ca.attention(*small("cpu"))
        graphs = [weakref.ref(x) for x in gc.get_objects() if type(x) is BuiltGraph]
        ca.clear_cache()
        assert graphs and not any(graph() for graph in graphs)
    finally:
        gc.enable()
