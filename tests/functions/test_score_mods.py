"""`score_mod=` on every engine that takes it, and on every way in."""

import dataclasses

import pytest
import torch

import cudnn_attn as ca
from tests.support import score_mods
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
from tests.support.graphs import compiled


@pytest.fixture(
    params=[
        "reference",
        *(pytest.param(x, marks=pytest.mark.gpu) for x in ("sm90", "sm80", "cudnn")),
    ]
)
def engine(request):
    if request.param == "sm90":
        request.getfixturevalue("hopper")
    return request.param


def device_of(engine):
    return "cpu" if engine == "reference" else "cuda"


@pytest.mark.parametrize("name", sample(score_mods.ALL, 3))
def test_each_function(name, engine):
    case = Case(s_q=300, s_kv=333, score_mod=name, mask=CAUSAL, engine=engine)
    if engine == "cudnn" and name not in ("softcap", "slopes", "mixed"):
        with pytest.raises(ca.UnsupportedError, match="takes no score_mod with"):
            Inputs(case, "cuda").run()
    else:
        check(case, device_of(engine))


BESIDE = {
    "packed": packed([70, 0, 200], [300, 9, 150], mask={"window": (90, 20)}, stale=True, spare=3),
    "all_options": Case(s_q=200, softcap=3.0, alibi="h", sink_logits=True, dlse=True, d=128),
    "a_mask": Case(s_q=200, pattern="one_range"),
    "idle_rows": Case(s_q=200, s_kv=72, mask=CAUSAL),
    "one_query": padded(None, [300, 40], s_q=1, s_kv=300),
    "sink_tokens": Case(s_q=300, mask={"window": (40, 0), "sink_tokens": 4}, stale=True),
}


@pytest.mark.parametrize("name", sample(BESIDE, 4))
def test_beside_other_options(name, engine):
    check(dataclasses.replace(BESIDE[name], score_mod="mixed", engine=engine), device_of(engine))


AFTER_A_BIAS = {
    "learned": Case(s_q=150, bias="hq", score_mod="learned_positions", softcap=3.0),
    "bool_mask": Case(s_q=150, pattern="bool", score_mod="softcap"),
    "key_mask": Case(bias="b", bias_grad=False, hidden_rows=True, score_mod="softcap"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", AFTER_A_BIAS)
def test_it_comes_after_the_bias_and_cannot_show_what_that_hides(name, device, all_engines):
    check(AFTER_A_BIAS[name], device, "sm90")


@pytest.mark.thorough
def test_nan_in_a_hidden_score_reaches_nothing(engine):
    tensors = small(device_of(engine), s=150, grad=True)

    def results(distance):
        def score_mod(score, b, h, q, k):
            return score / distance(q - k + 1.0).sqrt()

        out = ca.attention(*tensors, causal=True, score_mod=score_mod, engine=engine)
        return out, *torch.autograd.grad(out, tensors, out.detach())

    torch.testing.assert_close(results(lambda x: x), results(torch.abs))


def test_what_it_captures_is_read_at_each_call(engine):
    q, k, v = small(device_of(engine))
    slopes, builds = torch.zeros(4, device=q.device), []
    for factor in (0.5, 2.0, 2, 0):
        slopes += 0.05

        def score_mod(score, b, h, q, k, factor=factor, slopes=slopes):
            return score * factor + slopes[h] * (k - q)

        out = ca.attention(q, k, v, score_mod=score_mod, engine=engine)
        check_forward(out, q, k, v, score_mod=lambda x, *place, f=score_mod: f(x, 0, *place))
        builds.append(ca.cache_info().builds)
    assert len(set(builds)) == 1 == ca.cache_info().size


def test_a_table_alone_may_need_a_gradient(device, all_engines):
    inputs = Inputs(Case(score_mod="learned_positions"), device)
    half = (inputs.table / 2).requires_grad_()

    def score_mod(score, b, h, q, k):
        return score + (half * 2)[h, (k - q).clamp(-32, 32) + 32]

    ca.attention(inputs.q, inputs.k, inputs.v, score_mod=score_mod).backward(inputs.dout)
    inputs.compare({"dtable": half.grad / 2})


@pytest.mark.thorough
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("padding", [None, 30])
def test_an_embedding(padding, is_compiled, device, all_engines, fresh_compiler):
    inputs = Inputs(Case(score_mod="learned_periods"), device)
    embedding = torch.nn.Embedding.from_pretrained(inputs.table.T, False, padding)

    def attend(q, k, v):
        def score_mod(score, b, h, i, j):
            return score + embedding((j - i) % score_mods.WIDTH)[h]

        return ca.attention(q, k, v, score_mod=score_mod)

    out = (compiled(attend, device) if is_compiled else attend)(inputs.q, inputs.k, inputs.v)
    (gradient,) = torch.autograd.grad(out, embedding.weight, inputs.dout)
    assert gradient[30].any() == (padding is None)
    if padding is not None:
        embedding.padding_idx = None
        whole = attend(inputs.q, inputs.k, inputs.v)
        gradient[30] = torch.autograd.grad(whole, embedding.weight, inputs.dout)[0][30]
    inputs.compare({"out": out, "dtable": gradient.T})


def in_16_parts(table):
    """`learned_periods`, with a tensor of its own for each sixteenth of the table."""
    parts = [table / 16 for _ in range(16)]
    return lambda x, b, h, q, k: x + sum(part[h, (k - q) % score_mods.WIDTH] for part in parts)


@pytest.mark.thorough
@pytest.mark.parametrize("is_compiled", [False, True])
def test_16_captured_tensors_get_gradients(is_compiled, device, all_engines, fresh_compiler):
    inputs = Inputs(Case(score_mod="learned_periods"), device)

    def attend(q, k, v, table):
        return ca.attention(q, k, v, score_mod=in_16_parts(table), return_lse=True)

    leaves, layer = inputs.leaves(), compiled(attend, device) if is_compiled else attend
    inputs.compare(inputs.differentiate(leaves, *layer(**leaves)))


@pytest.mark.parametrize("way", ["compiled", "checkpointed", "func"])
def test_through(way, device, all_engines):
    inputs = Inputs(Case(score_mod="learned_positions", pattern="documents"), device)

    def attend(leaves):
        return ca.attention(**inputs.arguments(leaves), return_lse=True)

    leaves = inputs.leaves()
    if way == "func":
        found = torch.func.grad(lambda x: (attend(x)[0] * inputs.dout).sum())(leaves)
        return inputs.compare({f"d{name}": x for name, x in found.items()})
    if way == "compiled":
        results = compiled(attend, device)(leaves)
    else:
        results = torch.utils.checkpoint.checkpoint(attend, leaves, use_reentrant=False)
    inputs.compare(inputs.differentiate(leaves, *results))


def test_exported(tmp_path):
    inputs = Inputs(Case(score_mod="learned_positions"), "cpu")

    class Layer(torch.nn.Module):
        def forward(self, q, k, v, table):
            return ca.attention(q, k, v, score_mod=inputs.score_mod({"table": table}))

    given = inputs.q, inputs.k, inputs.v, inputs.table
    torch.export.save(torch.export.export(Layer(), tuple(2 * x for x in given)), tmp_path / "m.pt2")
    inputs.compare({"out": torch.export.load(tmp_path / "m.pt2").module()(*given)})


def test_on_a_plan_from_a_file(device, all_engines, tmp_path):
    inputs = Inputs(Case(score_mod="slopes"), device)
    function, (q, k, v) = (
        inputs.score_mod({}),
        (x.requires_grad_() for x in (inputs.q, inputs.k, inputs.v)),
    )
    ca.describe(q, k, v, score_mod=function).to_file(tmp_path / "layer.toml")
    plan = ca.plan_manager().get(ca.FADescriptor.from_file(tmp_path / "layer.toml"), device)
    out, lse = plan.forward(q, k, v, score_mod=function)
    dq = plan.backward(inputs.dout, q, k, v, out, lse, score_mod=function)[0]
    inputs.compare({"out": out, "dq": dq})
    for other in (None, score_mods.softcap(None)):
        with pytest.raises(ca.InvalidInputError, match="score_mod"):
            plan.forward(q, k, v, score_mod=other)


@pytest.mark.parametrize("target", ["a100", "b200"])
def test_other_gpus(target):
    def engines(name):
        inputs = Inputs(Case(score_mod=name), "cpu")
        answer = ca.explain(ca.describe(**inputs.arguments(inputs.leaves())), target=target)
        return answer.forward.engine, answer.backward.engine

    assert engines("slopes") == engines("softcap") == ("cudnn", "cudnn")
    assert engines("learned_positions") == ("reference", "reference")
