"""`engine=`, `CUDNN_ATTN_ENGINES`, and what a new engine has to provide."""

import dataclasses

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.descriptor.enums import EngineName
from cudnn_attn.engines import dispatch, registry, tunings
from cudnn_attn.engines.base import Choice, Config
from cudnn_attn.engines.spec import Feature
from cudnn_attn.runtime.target import Target
from tests.support.cases import CAUSAL, Case, check, check_forward, small

DESC = ca.FADescriptor(b=2, h=4, s_q=128, s_kv=128, d=64)


def engines(**changes):
    answer = ca.explain(dataclasses.replace(DESC, **changes), target="h100")
    return answer.forward.engine, answer.backward.engine


def test_every_name_is_an_engine():
    assert set(EngineName) == set(registry.ENGINES)


@pytest.mark.parametrize("name", registry.ENGINES)
def test_a_named_engine_runs_both_passes(name):
    assert engines(engine=name.upper()) == (name, name)
    assert name == "sm90" or engines(engine=name, mask_b=1, mask_row_ranges=1) == (name, name)


def test_a_named_engine_that_lacks_the_backward_refuses_the_forward():
    desc = dataclasses.replace(DESC, d=512, engine="cudnn")
    with pytest.raises(ca.UnsupportedError, match="256") as caught:
        dispatch.choose(
            dispatch.Spec.of(desc, dispatch.PassKind(False)), Target.named("h100"), dry=True
        )
    assert list(caught.value.reasons) == ["cudnn"]
    inference = ca.explain(dataclasses.replace(desc, is_training=False), target="h100")
    assert (inference.forward.engine, inference.forward.reason) == ("cudnn", "it was asked for")


def test_the_name_is_part_of_the_key_and_of_a_file(tmp_path):
    q, k, v = small("cpu")
    ca.attention(q, k, v)
    with pytest.raises(ca.UnsupportedError, match="needs a CUDA device"):
        ca.attention(q, k, v, engine="cudnn")
    with pytest.raises(ca.UnsupportedError, match="needs a CUDA device"):
        torch.compile(ca.attention, backend="eager", fullgraph=True)(q, k, v, engine="cudnn")
    check_forward(ca.attention(q, k, v, engine="reference"), q, k, v)
    assert [record.descriptor.engine for record in ca.cached_plans()] == [None, "reference"]
    ca.describe(q, k, v, engine="cudnn").to_file(tmp_path / "a.toml")
    assert ca.FADescriptor.from_file(tmp_path / "a.toml").engine == "cudnn"


def test_unknown_names(monkeypatch):
    with pytest.raises(ca.InvalidInputError, match=r"^engine.*did you mean 'cudnn'"):
        ca.attention(*small("cpu"), engine="cudn")
    with pytest.raises(ca.InvalidInputError, match=r"^desc.engine"):
        ca.build_graph(dataclasses.replace(DESC, engine="reference"), target="h100")
    monkeypatch.setenv("CUDNN_ATTN_ENGINES", "cudnn,flash")
    with pytest.raises(ca.InvalidInputError, match=r"^CUDNN_ATTN_ENGINES.*flash"):
        ca.attention(*small("cpu"))


def test_the_variable_limits_only_the_automatic_choice(monkeypatch):
    masked = {"mask_b": 1, "mask_row_ranges": 1}
    assert engines(**masked) == ("cudnn_intervals",) * 2
    monkeypatch.setenv("CUDNN_ATTN_ENGINES", "cudnn, reference")
    assert engines(**masked) == ("cudnn",) * 2
    assert engines(**masked, engine="cudnn_intervals") == ("cudnn_intervals",) * 2
    monkeypatch.setenv("CUDNN_ATTN_ENGINES", "cudnn_intervals")
    assert engines() == ("cudnn_intervals",) * 2
    with pytest.raises(ca.UnsupportedError, match=r"(?s)no softcap.*reference.*ENGINES"):
        engines(softcap=9.0)


@pytest.mark.parametrize(
    ("feature", "fields"),
    [
        (Feature.SOFTCAP, {"softcap": 9.0}),
        (Feature.ALIBI, {"bias_type": "alibi"}),
        (Feature.BIAS, {"bias_type": "post_scale_bias"}),
        (Feature.VARLEN, {"mask_type": "padding"}),
        (Feature.SHARED_KEYS, {"mask_type": "padding", "b_kv": 3}),
        (Feature.SINK_TOKENS, {"window_size_left": 9, "sink_tokens": 2}),
        (Feature.SINK_LOGITS, {"has_sink_logits": True}),
        (Feature.DROPOUT, {"dropout_probability": 0.1}),
        (Feature.DETERMINISTIC, {"deterministic": True}),
        (Feature.FP8, {"fwd_tensor_type": "e4m3"}),
    ],
)
def test_an_engine_never_gets_a_feature_that_it_does_not_declare(feature, fields, monkeypatch):
    monkeypatch.setattr(registry.CUDNN, "features", registry.CUDNN.features - {feature})
    answer = ca.explain(dataclasses.replace(DESC, **fields), target="h100").backward
    assert answer.engine != "cudnn" and answer.refusals["cudnn"] == f"takes no {feature}"


def test_a_tuning_lasts_as_long_as_its_engines_version(monkeypatch):
    target = dataclasses.replace(Target.named("h100"), index=0)
    choice = Choice("cudnn", Config("graph 0 on engine 8", (("graph", 0), ("engine", 8))))
    tuning = tunings.Tuning(choice, (ca.Timing(engine="cudnn", kernel="any", chosen=True),))
    tunings.keep(DESC, False, target, tuning)
    tunings.forget()
    assert tunings.find(DESC, False, target) == tuning
    monkeypatch.setattr(registry.CUDNN, "version", registry.CUDNN.version + 1)
    tunings.forget()
    assert tunings.find(DESC, False, target) is None


@pytest.mark.parametrize(("p", "engine"), [(0.0, "cudnn"), (0.1, "sm90")])
def test_a_tuning_moves_no_dropout_to_another_engine(p, engine, all_engines):
    target = dataclasses.replace(Target.named("h100"), index=0)
    desc = dataclasses.replace(DESC, dropout_probability=p)
    timings = (ca.Timing(engine="cudnn", kernel="any", chosen=True),)
    tunings.keep(desc, False, target, tunings.Tuning(Choice("cudnn"), timings))
    found = dispatch.candidates(dispatch.Spec.of(desc, dispatch.PassKind(False)), target)
    assert next(iter(found)).engine == engine


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::cudnn_attn.FallbackWarning")
def test_the_reference_by_name_on_a_gpu(monkeypatch):
    case = Case(mask=CAUSAL, engine="reference")
    with pytest.raises(ca.UnsupportedError, match="STRICT"):
        check(case, "cuda", "reference")
    monkeypatch.setenv("CUDNN_ATTN_STRICT", "0")
    check(case, "cuda", "reference")


@pytest.mark.parametrize(
    ("target", "fields", "expected"),
    [("h100", {}, True), ("a100", {}, False), ("h100", {"engine": "cudnn"}, False)],
    ids=str,
)
def test_only_sm90_is_deterministic_on_any_plan(target, fields, expected, all_engines):
    desc = ca.FADescriptor(
        b=2, h=4, s_q=256, s_kv=256, d=64, deterministic=True, flexible=True, **fields
    )
    assert dispatch.ignores_declared_sizes(desc, Target.named(target)) is expected
