"""Other GPUs: what cuDNN compiles for each, and an A100's path run on whichever GPU is here."""

import contextlib
import dataclasses

import cudnn
import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.descriptor import resolve
from cudnn_attn.engines import dispatch
from cudnn_attn.engines.cudnn import cache, handles
from cudnn_attn.engines.cudnn.graph.sdpa import make_graph
from cudnn_attn.engines.spec import PassKind, Spec
from cudnn_attn.plans import routing
from cudnn_attn.runtime.profiles import PROFILES
from cudnn_attn.runtime.target import Target
from tests.engines.test_graphs import FILES
from tests.support.cases import CAUSAL, Case, Inputs, packed, padded, sample
from tests.support.workaround_cases import CASES

AMPERE_STYLE = ("a100", "rtx4090", "rtx5090")
BACKWARD_IN_PYTORCH = {
    "deepseek_v3": AMPERE_STYLE,
    "gemma2_9b": AMPERE_STYLE,
    "t5_base": (*AMPERE_STYLE, "b200"),
}


@pytest.mark.exhaustive
@pytest.mark.driver
@pytest.mark.skipif(torch.cuda.is_available(), reason="it takes minutes, and runs with no GPU")
@pytest.mark.parametrize("target", PROFILES)
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_each_model_compiles(path, target):
    """With NVIDIA's link stub for a driver, a kernel is compiled, and then fails only to load."""
    desc, gpu = ca.FADescriptor.from_file(path), Target.named(target)
    for backward in {False, desc.is_training}:
        spec = Spec.of(desc, PassKind.usual(resolve(desc), backward))
        chosen = dispatch.choose(spec, gpu, dry=True)
        may_refuse = backward and target in BACKWARD_IN_PYTORCH.get(path.stem, ())
        assert chosen.engine == "cudnn" or (may_refuse and chosen.engine == "torch")
        for launched in chosen.launched if chosen.engine == "cudnn" else ():
            graph, plans = cache._candidates(cache._as_built(launched), gpu)
            with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="CUDA_DRIVER"):
                graph.build_plan_at_index(next(iter(plans)))


@pytest.mark.parametrize("target", PROFILES)
def test_no_workaround_case_lands_on_the_reference(target):
    for case in CASES.values():
        inputs = Inputs(case, "cpu")
        given = inputs.for_inference() if case.page_size else inputs.arguments(inputs.leaves())
        answer = ca.explain(ca.describe(**given), target=target)
        assert "reference" not in (
            answer.forward.engine,
            (answer.backward or answer.forward).engine,
        )


@pytest.mark.parametrize("target", PROFILES)
def test_decode_splits_its_keys_everywhere(target):
    sizes = {"b": 1, "h": 32, "hg": 8, "s_q": 1, "s_kv": 32768, "d": 128, "is_training": False}
    for fields in ({"page_size": 16}, {"flexible": True}):
        answer = ca.explain(ca.FADescriptor(**sizes, **fields), target=target)
        assert any("split-KV" in text or "one page" in text for text in answer.forward.workarounds)


@pytest.fixture
def as_a100(monkeypatch):
    """An A100's workarounds and buckets, with the forward kernel that it is given.

    A newer GPU refuses Ampere's backward kernel, so that graph is only written as for sm_80.
    """
    here, a100 = Target.of(torch.device("cuda", 0)), Target.named("a100")
    pretended, real = dataclasses.replace(here, name="as an A100", sm=80), cache._candidates

    def candidates(spec, target):
        offered, plans = real(spec, a100)
        extra = {"sm_version": 80} if spec.backward else {}
        graph = make_graph(spec, **handles.graph_arguments(target), **extra)
        graph.build_operation_graph()
        if spec.backward:
            graph.create_execution_plans([cudnn.heur_mode.A])
        for index in () if spec.backward else plans:
            with contextlib.suppress(*cache.CUDNN_ERRORS):
                graph.create_execution_plan(*offered.get_engine_and_knobs_at_index(index))
        names = map(graph.get_plan_name_at_index, range(graph.get_execution_plan_count()))
        plans = {i: name for i, name in enumerate(names) if name.startswith(cache.PLAN_PREFIX)}
        return (graph, plans) if plans else real(spec, target)

    monkeypatch.setattr(Target, "of", staticmethod(lambda device: pretended))
    monkeypatch.setattr(cache, "_candidates", candidates)


CACHE = {"s_q": 1, "s_kv": 704, "page_size": 16}
ON_AN_A100 = {
    "one_query": padded(None, [100, 60], s_q=1, s_kv=128),
    "one_token_each": packed([1, 1], maxima=True),
    "bias_padding": dataclasses.replace(CASES["bias_padding"], bias_grad=False),
    "paged_decode": padded(None, [700, 333, 0], **CACHE, mask=CAUSAL, d=128),
    "growing_cache": Case(s_q=1, s_kv=333, mask={"window": (64, 0)}, stale=True),
    "wide_heads": Case(d=256, s_q=200, mask=CAUSAL),
    "packed_window": packed([300, 1, 0, 150], mask={"window": (64, 0)}),
    "paged_softcap": padded(None, [700, 333], **CACHE, mask=CAUSAL, softcap=3.0),
    "paged_sinks": padded(None, [700, 333], **CACHE, mask={"window": (64, 0), "sink_tokens": 4}),
    "left_padded": Case(spans_q=[(30, 98), (0, 128)], mask=CAUSAL),
} | {name: case for name, case in CASES.items() if name != "bias_padding"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", sample(ON_AN_A100, 6))
def test_as_an_a100(name, as_a100, lenient, monkeypatch):
    if name in ("growing_cache", "growing_drafts", "any_length"):
        monkeypatch.setattr(routing, "EXACT_SHAPES", 0)
    inputs = Inputs(ON_AN_A100[name], "cuda")
    inputs.compare(inputs.run())
    forward, *rest = (record.engine for record in ca.cached_plans())
    assert forward == "cudnn" and set(rest) <= {"cudnn", "torch"}
    assert "torch" not in rest or name not in ("one_query", "one_token_each", "bias_padding")


MIXED = {
    "softcap": Case(s_q=300, d=128, mask=CAUSAL, softcap=3.0),
    "wide_heads": packed([300, 1, 0, 150], d=256, mask={"window": (64, 0)}),
    "sink_logits": Case(s_q=200, d=192, d_v=128, mask=CAUSAL, sink_logits=True, dlse=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", MIXED)
def test_a_backward_on_sm80_after_a_forward_on_cudnn(name, as_a100, all_engines):
    inputs = Inputs(MIXED[name], "cuda")
    inputs.compare(inputs.run())
    assert [record.engine for record in ca.cached_plans()] == ["cudnn", "sm80"]
