"""`max_scores=`. The tests of our kernels have cases for it too."""

import dataclasses
import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest

import cudnn_attn as ca
from cudnn_attn.compat.flex_attention import flex_attention
from tests.support.cases import CAUSAL, Case, Inputs, check, packed, padded, small

CASES = {
    "blind_rows": padded([150, 9], [70, 150], s_q=150, mask=CAUSAL, sink_logits=True),
    "packed": packed([70, 0, 9], spare=3, softcap=1.7, alibi="h", dropout_p=0.2),
    "terms": Case(layout="sbhd_sbhd_sbhd", bias="hq", pattern="eviction", score_mod="hiding"),
    "paged": padded(None, [700, 40], s_q=2, s_kv=700, page_size=16, fp8_cache=True),
}


@pytest.mark.parametrize("name", CASES)
def test_on_the_reference(name):
    check(dataclasses.replace(CASES[name], max_scores=True), "cpu")


def exact(q, k):
    return torch.einsum("bihd,bjhd->bhij", q.double(), k.double()).amax(-1).float() / 8


def test_each_call_fills_its_own_buffer(device, all_engines):
    for _ in range(3):
        q, k, v = small(device, hg=4, grad=True)
        found = torch.full((2, 64, 4), math.nan, device=device).mT
        ca.attention(q, k, v, max_scores=found).sum().backward()
        torch.testing.assert_close(found, exact(q, k), atol=1e-4, rtol=1e-4)
    assert not found.requires_grad


def test_compiled(device, all_engines, fresh_compiler):
    inputs = Inputs(Case(mask=CAUSAL, max_scores=True), device)
    leaves, found = inputs.leaves(), inputs.per_row(math.nan)
    attend = torch.compile(ca.attention, fullgraph=True)
    out, lse = attend(**leaves, causal=True, return_lse=True, max_scores=found)
    inputs.compare(inputs.differentiate(leaves, out, lse) | {"max_scores": found})


def test_a_plan_takes_the_buffer():
    q, k, v = small("cpu", hg=4)
    found = torch.empty(2, 4, 64)
    plan = ca.plan_for(q, k, v, max_scores=found)
    assert plan.descriptor.has_max_scores
    assert torch.equal(plan.forward(q, k, v, max_scores=found)[0], plan.forward(q, k, v)[0])
    torch.testing.assert_close(found, exact(q, k))
    with pytest.raises(ca.InvalidInputError, match=r"max_scores.*has_max_scores"):
        ca.plan_for(q, k, v).forward(q, k, v, max_scores=found)


def test_through_the_flex_attention_adapter():
    q, k, v = small("cpu", hg=4)
    given = {"score_mod": lambda s, b, h, i, j: s - 3, "return_aux": AuxRequest(max_scores=True)}
    found = flex_attention(*(x.transpose(1, 2) for x in (q, k, v)), **given)[1]
    assert found.lse is None
    torch.testing.assert_close(found.max_scores, exact(q, k) - 3)


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (True, "a tensor"),
        (torch.empty(2, 64, 4), "shape"),
        (torch.empty(2, 4, 64, dtype=torch.bfloat16), "float32"),
        (torch.empty(2, 4, 64, requires_grad=True), "requires a gradient"),
        (torch.empty(64).expand(2, 4, 64), "overlap"),
    ],
)
def test_a_bad_buffer(buffer, message):
    with pytest.raises(ca.InvalidInputError, match=f"^max_scores.*{message}"):
        ca.attention(*small("cpu"), max_scores=buffer)
