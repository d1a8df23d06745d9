"""From cuDNN 9.25 on, a ragged backward must declare little more than its call has."""

import dataclasses

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.engines.cudnn import cache
from cudnn_attn.engines.cudnn.quirks import QUIRKS
from cudnn_attn.engines.cudnn.remedies import tight_bounds
from tests.engines.test_quirks import everywhere
from tests.support.cases import CAUSAL, Case, Inputs, packed, padded
from tests.support.stubs import stubbed_launches

LENGTHS = [300, 0, 90, *[20] * 57]
CASES = {
    "no_maxima": packed(LENGTHS, h=8, spare=9, mask=CAUSAL),
    "dropout": packed(LENGTHS, h=8, dropout_p=0.25, mask=CAUSAL),
    "dropout_with_maxima": packed(LENGTHS, LENGTHS[::-1], h=8, dropout_p=0.25, maxima=True),
    "alibi": packed(LENGTHS, LENGTHS[::-1], h=8, alibi="bh", mask=CAUSAL),
    "padded_dropout": padded([128, 9, 70], dropout_p=0.25, mask=CAUSAL),
    "dense_dropout": Case(s_q=77, s_kv=200, dropout_p=0.25, layout="bhsd_bhsd_bhsd"),
}


@pytest.fixture
def declared(monkeypatch):
    """The sizes of the last backward graph to be built, on whichever cuDNN is installed."""
    everywhere(monkeypatch, next(x for x in QUIRKS if x.remedy is tight_bounds.declare_less))
    sizes, as_built = [], cache._as_built

    def watched(spec):
        sizes[:] = (spec.b, spec.s_q, spec.s_kv) if spec.backward else sizes
        return as_built(spec)

    monkeypatch.setattr(cache, "_as_built", watched)
    return sizes


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_results_are_right_on_a_smaller_graph(name, declared, hopper):
    inputs = Inputs(CASES[name], "cuda")
    got = inputs.run()
    assert declared[0] <= 64 and declared[0] * max(declared[1:]) <= 2**15
    inputs.compare(got)


@pytest.mark.gpu
@pytest.mark.parametrize(("engine", "dropout_p"), [("cudnn", 0.25), ("torch", 0.0)])
def test_a_wrong_guess_leaves_no_trace(engine, dropout_p, declared, lenient):
    """The same shapes, with a longest sequence that grows and then shrinks."""
    long, short = [1000, 18, *[9] * 58], [250, 246, *[18] * 58]
    for lengths in ([*LENGTHS[:-1], 30], long, short):
        inputs = Inputs(packed(lengths, h=8, dropout_p=dropout_p, engine=engine), "cuda")
        inputs.compare(inputs.run())


@pytest.mark.parametrize("name", ["dropout", "no_maxima"])
def test_a_flexible_plan_declares_the_calls_sizes(name, declared, flexible_only):
    with stubbed_launches():
        Inputs(dataclasses.replace(CASES[name], maxima=True), "cpu").run()
    assert declared == [64, 512, 512]


@pytest.mark.gpu
def test_only_dropout_needs_a_maximum_in_a_capture(declared, hopper):
    inputs = Inputs(CASES["no_maxima"], "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs.run()
        ca.attention(inputs.q, inputs.k, inputs.v, seqs=inputs.seqs, dropout_p=0.1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = inputs.run()
        with pytest.raises(ca.InvalidInputError, match=r"^max_len_q.*capture"):
            ca.attention(inputs.q, inputs.k, inputs.v, seqs=inputs.seqs, dropout_p=0.1)
    graph.replay()
    inputs.compare(got)
