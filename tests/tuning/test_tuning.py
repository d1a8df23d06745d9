"""`tune`, the table of defaults, and what each leaves behind."""

import dataclasses
import json

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.cli import main
from cudnn_attn.descriptor import buckets
from cudnn_attn.engines import dispatch, rules, tunings
from cudnn_attn.engines.base import Choice, Config
from cudnn_attn.engines.binding import binder
from cudnn_attn.plans.plan import executor_of
from cudnn_attn.runtime.target import Target
from cudnn_attn.tuning import search
from cudnn_attn.tuning.samples import Sample
from tests.support.cases import (
    CAUSAL,
    Case,
    Inputs,
    check,
    check_forward,
    packed,
    padded,
    sample,
    small,
)
from tests.support.programs import python
from tests.support.workaround_cases import CASES

GPU = torch.device("cuda", 0)


def descriptor_of(inputs):
    paged = inputs.case.page_size or inputs.case.fp8_cache
    return ca.describe(**(inputs.for_inference() if paged else inputs.leaves() | inputs.options))


def chosen(part):
    (winner,) = (timing for timing in part.timings if timing.chosen)
    return winner


@pytest.mark.parametrize("flexible", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_made_up_inputs_fit_any_descriptor(name, flexible, monkeypatch):
    monkeypatch.setattr("cudnn_attn.tuning.samples._USUAL_LENGTH", 64)
    inputs = Inputs(CASES[name], "cpu")
    desc, state = descriptor_of(inputs), torch.get_rng_state()
    if flexible:
        sizes = buckets.Sizes.of(desc._resolved)
        desc = buckets.with_token_capacity(buckets.to_flexible(desc, sm=80), *sizes[4:])
    made = Sample(desc._resolved, torch.device("cpu"), {"mask": inputs.mask} if desc.mask_b else {})
    made.lower_scores()
    out, _ = ca.plan_manager().get(desc, "cpu").forward(made.q, made.k, made.v, **made.inputs)
    assert out.shape == made.dout.shape and out.isfinite().all()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("fields", "engine"),
    [
        ({"b": 2, "s_q": 8192, "s_kv": 8192}, "cudnn_intervals"),
        ({"b": 32, "s_q": 4096, "s_kv": 4096, "layout": "thd_thd_thd"}, "cudnn_intervals"),
        ({"b": 2, "s_q": 1024, "s_kv": 1024}, "cudnn"),
        ({"b": 2, "s_q": 8192, "s_kv": 8192, "softcap": 30.0}, "cudnn"),
    ],
)
def test_each_pass_of_a_deterministic_call_has_its_own_engine(fields, engine):
    desc = ca.FADescriptor(h=32, d=128, mask_type="causal", deterministic=True, **fields)
    answer = ca.explain(desc, target="h100")
    assert (answer.forward.engine, answer.backward.engine) == ("cudnn", engine)
    assert answer.backward.reason in str(answer) and not answer.backward.timings


def test_bad_input_and_the_cpu():
    desc = ca.describe(*small("cpu"))
    assert ca.tune(desc, device="cpu").forward.engine == "reference"
    for name, call in {
        "desc": lambda: ca.tune("model.toml"),
        "desc: .*some queries": lambda: ca.tune(dataclasses.replace(desc, s_q=0)),
        "mask: .*a Mask": lambda: ca.tune(dataclasses.replace(desc, mask_b=1)),
        "mask: .*None": lambda: ca.tune(desc, mask=ca.masks.band(64)),
    }.items():
        with pytest.raises(ca.InvalidInputError, match=f"^{name}"):
            call()


def test_the_command_says_when_there_is_no_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    ca.describe(*small("cpu")).to_file(tmp_path / "a.toml")
    assert main(["tune", str(tmp_path / "a.toml")]) == 1
    assert "no GPU" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.thorough
def test_the_command_leaves_a_winner_for_other_processes(tmp_path, capsys):
    desc = ca.describe(*small("cuda", s=2048, grad=True), causal=True)
    desc.to_file(tmp_path / "a.toml")
    assert main(["tune", "--json", str(tmp_path / "a.toml")]) == 0
    (report,) = json.loads(capsys.readouterr().out)["tuned"]
    answer = ca.explain(desc)
    for direction in ("forward", "backward"):
        part = getattr(answer, direction)
        timed = [each for each in part.timings if each.microseconds]
        assert {each.engine for each in timed} == {"cudnn", "cudnn_intervals"}
        assert any(each.kernel.startswith("sdpa_") for each in timed)
        assert len(report[direction]["timings"]) == len(part.timings)
        assert chosen(part).kernel.startswith(part.kernel) and str(chosen(part)) in str(answer)
    assert str(answer) in python("-m", "cudnn_attn", "explain", tmp_path / "a.toml")
    assert sum(plan.kernel.startswith("tuned") for plan in ca.stored_plans()) == 2
    ca.clear_store()
    assert not ca.explain(desc).forward.timings


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("d", sample([64, 128], 0))
def test_attention_is_right_on_each_sound_candidate(d, monkeypatch):
    case = Case(s_q=384, d=d, mask=CAUSAL)
    desc, seen, run = descriptor_of(Inputs(case, "cuda")), {}, search.Search.run

    def recording(trial):
        found = run(trial)
        seen[trial.spec.backward] = found, trial.sound()
        return found

    monkeypatch.setattr(search.Search, "run", recording)
    ca.tune(desc)
    for backward, (found, sound) in seen.items():
        assert len(sound) >= 3
        for choice in sound:
            target = Target.of(GPU)
            tunings.keep(desc, backward, target, found._replace(choice=choice))
            tunings.forget()  # so it comes back from the disk
            ca.clear_cache()
            for s in range(16, 21):  # even after the layer has gone over to a flexible plan
                ca.plan_for(*small("cuda", s=s, d=d), causal=True)
            inputs = Inputs(case, "cuda")
            inputs.compare(inputs.run())
            passes = executor_of(ca.plan_manager().get(desc)).passes
            assert [(x.engine, x.config) for v, x in passes.items() if v[0] == backward] == [choice]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    sample(
        [
            packed([300, 1, 90], mask=CAUSAL),
            Case(s_q=200, mask=CAUSAL, dropout_p=0.2),
            padded(None, [900, 40], s_q=1, s_kv=1024, page_size=16),
            Case(s_q=130, bias="hq", softcap=9.0),
        ],
        1,
    ),
)
def test_other_kinds_of_calls_stay_right(case):
    answer = ca.tune(descriptor_of(Inputs(case, "cuda")))
    assert chosen(answer.forward).microseconds > 0 and answer.forward.reason == "tune chose it"
    check(case, "cuda")


@pytest.mark.gpu
def test_a_candidate_that_is_wrong_is_not_chosen(monkeypatch):
    """Every kernel but the default's is followed by a fault, on one sample or the other."""
    build = dispatch.build

    def faulty(spec, target, among=None):
        ready = build(spec, target, among)

        def run(args):
            ready.run(args)
            hard = args.q.float().mean() < -1
            args.out.mul_(torch.where(hard, torch.nan, 1) if ready.config.knobs else 1.1)

        bind = binder(dataclasses.replace(ready, run=run), spec)
        return ready if ready.config == Config() else dataclasses.replace(ready, bind=bind)

    desc = ca.describe(*small("cuda"), seqs=ca.Padded(torch.tensor([9, 64], device="cuda")))
    monkeypatch.setattr(dispatch, "build", faulty)
    first, *others = ca.tune(desc).forward.timings
    assert first.chosen and others
    assert all(each.failure and each.microseconds is None for each in others)
    assert any(each.failure.startswith("wrong") for each in others)


@pytest.mark.gpu
def test_a_stored_winner_that_cudnn_now_refuses_is_passed_over():
    q, k, v = small("cuda")
    desc, timing = ca.describe(q, k, v), ca.Timing(engine="cudnn", kernel="gone", chosen=True)
    wanted, choice = (
        ca.attention(q, k, v),
        Choice("cudnn", Config("gone", (("graph", 0), ("engine", 9999)))),
    )
    tunings.keep(desc, False, Target.of(GPU), tunings.Tuning(choice, (timing,)))
    ca.clear_cache()
    assert torch.equal(ca.attention(q, k, v), wanted)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.thorough
def test_tuning_leaves_deterministic_bits_alone():
    inputs = Inputs(Case(s_q=640, mask=CAUSAL, deterministic=True), "cuda")
    before = inputs.run()
    assert len(ca.tune(descriptor_of(inputs)).backward.timings) > 1
    inputs.check_repeats(before, 3)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.thorough
def test_large_deterministic_backwards_on_intervals(monkeypatch):
    """With a low limit. All share one head geometry, and so one compile."""
    monkeypatch.setattr(rules, "_LARGE_WORKSPACE", 0)
    gaps = {"spans_q": [(3, 200), (250, 130)], "spans_kv": [(0, 90), (100, 290)]}
    for case in [
        Case(s_q=700, mask=CAUSAL),
        packed([300, 0, 1, 450], mask=CAUSAL),
        packed([300, 140], spare=9, mask={"window": (70, 5)}, sink_logits=True),
        dataclasses.replace(packed([200, 200], mask=CAUSAL), **gaps),
        Case(s_q=400, mask=CAUSAL, layout="bhsd_bhsd_bhsd", **gaps),
        padded([300, 0], s_q=300, logit=-120),
    ]:
        ca.clear_cache()
        inputs = Inputs(dataclasses.replace(case, deterministic=True, maxima=True), "cuda")
        got = inputs.run()
        inputs.compare(got)
        inputs.check_repeats(got, 1)
        assert [record.engine for record in ca.cached_plans()] == ["cudnn", "cudnn_intervals"]

    # Lengths that change in place are seen, and so are they in a captured graph.
    q, k, v = (x[0] for x in small("cuda", b=1, s=300))
    seqs = ca.Packed(torch.tensor([0, 100, 300], device="cuda"), max_len_q=256)
    plan = ca.plan_for(q, k, v, seqs=seqs, deterministic=True)

    def step():
        return plan.backward(q, q, k, v, *plan.forward(q, k, v, seqs=seqs), seqs=seqs)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    seqs.cu_seqlens_q[1] = 220
    graph.replay()
    for got, wanted in zip(step(), captured, strict=True):
        assert (got - wanted).float().norm() < 0.01 * wanted.float().norm()


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.thorough
def test_a_winner_on_intervals_is_first_built_inside_inductors_cuda_graphs():
    tensors = small("cuda", s=512, grad=True)
    desc = ca.describe(*tensors, causal=True)
    timings = (ca.Timing(engine="cudnn_intervals", kernel="any", chosen=True),)
    for backward in (False, True):
        tuning = tunings.Tuning(Choice("cudnn_intervals"), timings)
        tunings.keep(desc, backward, Target.of(GPU), tuning)
    torch.compiler.reset()
    compiled = torch.compile(ca.attention, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        tensors = small("cuda", s=512, grad=True)
        out = compiled(*tensors, causal=True)
        out.sum().backward()
        check_forward(out, *tensors, causal=True)
    assert [record.engine for record in ca.cached_plans()] == ["cudnn_intervals"] * 2


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.thorough
def test_interval_kernels_outlive_the_process_and_change_no_default(monkeypatch):
    for name in ("ENABLED", "DIR"):
        monkeypatch.delenv(f"FLEX_ATTENTION_CUTE_DSL_CACHE_{name}")
    script = """
import logging, sys, torch, cudnn_attn as ca
log = logging.getLogger("cudnn_attn")
log.setLevel("INFO")
log.addHandler(logging.StreamHandler(sys.stdout))
log.addFilter(lambda record: "Compiled" in record.msg)
q = torch.randn(1, 8192, 4, 64, device="cuda", dtype=torch.bfloat16)
print("engine", ca.explain(ca.describe(q, q, q, causal=True)).forward.engine)
masked = ca.attention(q, q, q, mask=ca.masks.band(8192, causal=True, device="cuda"))
assert torch.equal(ca.attention(q, q, q, causal=True, engine="cudnn_intervals"), masked)
print("engine", ca.explain(ca.describe(q, q, q, causal=True)).forward.engine)
"""
    first, second = (python("-c", script) for _ in range(2))
    assert "Compiled" in first and second == "engine cudnn\nengine cudnn\n"
