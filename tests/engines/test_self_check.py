"""A kernel that fails its known case on an untested GPU is refused."""

import shutil

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.cli import doctor
from cudnn_attn.engines import dispatch
from cudnn_attn.engines.native import engine
from cudnn_attn.engines.registry import SM80
from cudnn_attn.engines.self_check import cases, verdicts
from cudnn_attn.engines.spec import PassKind, Spec
from cudnn_attn.runtime import jit
from cudnn_attn.runtime.target import Target
from tests.support.cases import CAUSAL, Case, Inputs, check_forward, padded, sample, small
from tests.support.emulator import emulated
from tests.support.stubs import stubbed_launches

REQUIRE = verdicts.require
needs_gxx = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture(autouse=True)
def no_verdicts_in_memory():
    verdicts._known_fault.cache_clear()
    yield
    verdicts._known_fault.cache_clear()


def stored_verdicts():
    return [x.kernel for x in ca.stored_plans() if x.kernel.startswith("self-check")]


STEP = {"s_q": 3, "s_kv": 704, "page_size": 16}
CALLS = {
    "plain": Case(d=64),
    "key_bias": Case(d=80, bias="b", bias_grad=False, softcap=2.0, dtype=torch.float16),
    "table": Case(bias="hq", alibi="h", pattern="eviction"),
    "invariant": Case(batch_invariant=True),
    "dropout": Case(dropout_p=0.1, max_scores=True, bias="hq", bias_dtype=torch.float32),
    "mask_over_pages": padded(None, [700, 33], pattern="eviction", bias="b", **STEP),
    "tree": padded(None, [700, 33], tree=3, mask={"window": (64, 0)}, fp8_cache=True, **STEP),
    "mla": padded(None, [700, 33], hg=1, d=576, d_v=512, mask=CAUSAL, **STEP),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_case_has_the_kernels_of_its_call(name):
    inputs, target = Inputs(CALLS[name], "cpu"), Target.named("a100")
    given = inputs.for_inference() if CALLS[name].page_size else inputs.arguments(inputs.leaves())
    desc = ca.describe(**given)

    def kernels_of(spec, configs):
        passes = (SM80.build(spec, target, config, dry=False) for config in configs)
        return {(x.entry, x.macros) for each in passes for x in each.untested}

    with stubbed_launches("a100"):
        for backward in {False, desc.is_training}:
            spec = Spec.of(desc, PassKind(backward, dbias=backward and name == "table"))
            specs = [x for _, x in cases.specs("sm80", cases.Case.of(spec))]
            checked = set().union(*(kernels_of(x, SM80.configs(x, target)) for x in specs))
            assert checked >= kernels_of(spec, SM80.configs(spec, target)) > set()


@needs_gxx
@pytest.mark.parametrize(
    "case",
    sample(
        [
            cases.Case(64, 64),
            cases.Case(64, 64, backward=True),
            cases.Case(64, 64, backward=True, mask=True, bias=True, bias_rows=True, dbias=True,
                       score_mod=True, learns=True),
            cases.Case(80, 80, torch.float16, softcap=True, alibi=True, bias=True),
            cases.Case(64, 64, serving=True, fp8_cache=True, tree=True, tree_window=True),
            cases.Case(64, 64, serving=True, mask=True, bias=True, score_mod=True, max_scores=True),
            cases.Case(64, 64, backward=True, dropout=True, bias=True, wide_bias=True, dbias=True),
            cases.Case(64, 64, tangent=True),
            cases.Case(576, 512, serving=True),
        ],
        1,
    ),
    ids=str,
)  # fmt: skip
def test_sound_kernels_pass(case, shared_folder, monkeypatch):
    monkeypatch.setattr(jit.Kernel, "cubin", lambda kernel, sm: repr(kernel.macros).encode())
    with emulated(shared_folder) as launched:
        assert not verdicts.fault_of(SM80, case, Target.named("a100"))
        count = len(launched)
        assert not verdicts.fault_of(SM80, case, Target.named("a100"))
    assert len(launched) == count > 0 and stored_verdicts() == ["self-check: passed"]
    assert not case.serving or {"serving", "merge_splits", "schedule_splits"} <= set(launched)


def test_a_kernel_that_fails_leaves_the_pass_to_the_next_engine(monkeypatch):
    """A launch that is stubbed writes nothing."""
    monkeypatch.setattr(jit.Kernel, "cubin", lambda kernel, sm: b"first")
    tensors, mask = small("cpu"), ca.masks.documents([20, 44], causal=True)

    def attend():
        ca.clear_cache()
        verdicts._known_fault.cache_clear()
        with stubbed_launches("a100") as launched, pytest.MonkeyPatch.context() as patch:
            patch.setattr(verdicts, "require", REQUIRE)
            patch.setenv("CUDNN_ATTN_ENGINES", "sm80,cudnn,reference")
            with pytest.warns(
                ca.FallbackWarning, match="sm80 failed its self-check.*mask.*out is off"
            ):
                ca.attention(*tensors, score_mod=lambda x, *_: x / 2, mask=mask)
        assert ca.cached_plans()[0].engine != "sm80"
        return launched.count("forward")

    assert (attend(), attend()) == (1, 0)
    monkeypatch.setattr(jit.Kernel, "cubin", lambda kernel, sm: b"second")
    assert attend() == 1


@pytest.fixture
def untested_gpu(monkeypatch):
    for module in (engine, dispatch):
        monkeypatch.setattr(module, "TESTED_ON", ())


@pytest.mark.gpu
@pytest.mark.parametrize("name", sample(CALLS, every=2))
def test_on_a_gpu(name, untested_gpu):
    inputs = Inputs(Case(**vars(CALLS[name]) | {"engine": "sm80"}), "cuda")
    inputs.compare(inputs.run())
    assert set(stored_verdicts()) == {"self-check: passed"}


@pytest.mark.gpu
def test_it_may_come_during_a_capture(untested_gpu):
    q, k, v = small("cuda", s=200)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ca.attention(q, k, v, engine="sm80")
    graph.replay()
    check_forward(out, q, k, v)
    assert stored_verdicts() == ["self-check: passed"]


@pytest.mark.gpu
def test_doctor_runs_the_cases(untested_gpu):
    report = doctor.examine().data
    assert report["self_checks"] == {str(x): "" for x in cases.SAMPLE}, report["problems"]
