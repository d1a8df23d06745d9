"""A cuDNN from before the table of workarounds, such as torch's CUDA 12.6 builds bring."""

import dataclasses

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.runtime import target
from cudnn_attn.runtime.target import Target
from tests.support.cases import CAUSAL, Inputs, packed

DESC = ca.FADescriptor(b=2, h=4, s_q=128, s_kv=128, d=64, mask_type="causal")
REFUSAL = r"needs cuDNN 9\.19 or later, not 9\.10\.2; upgrade torch"


@pytest.fixture(autouse=True)
def old_cudnn(all_engines, monkeypatch):
    monkeypatch.setattr(target, "_cudnn_version", lambda: 91002)


@pytest.mark.parametrize(("gpu", "engine"), [("h100", "sm90"), ("a100", "sm80")])
def test_another_engine_is_chosen(gpu, engine):
    answer = ca.explain(DESC, target=gpu)
    assert (answer.forward.engine, answer.backward.engine) == (engine, engine)


def test_cudnn_refuses_and_says_what_to_do():
    with pytest.raises(ca.UnsupportedError, match=REFUSAL):
        ca.build_graph(DESC, target="h100")
    with pytest.raises(ca.UnsupportedError, match=REFUSAL):
        ca.explain(dataclasses.replace(DESC, engine="cudnn"), target="h100")


@pytest.mark.gpu
@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
def test_another_engine_runs(dropout_p, lenient, monkeypatch):
    old = dataclasses.replace(Target.of(torch.device("cuda", 0)), cudnn_version=91002)
    monkeypatch.setattr(Target, "of", staticmethod(lambda device: old))
    inputs = Inputs(packed([70, 200, 1], mask=CAUSAL, dropout_p=dropout_p), "cuda")
    inputs.compare(inputs.run())
    assert {record.engine for record in ca.cached_plans()} in ({"sm90"}, {"sm80"}, {"torch"})
