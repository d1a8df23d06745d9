"""What no query sees reaches nothing, and the same call gives the same bits."""

import math

import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import Case, Inputs, check, check_forward, packed, padded, sample, small

WINDOW = {"mask": {"causal": True, "window": (7, 0)}, "stale": True}
SINKS = {"mask": {"window": (30, 0), "sink_tokens": 19}, "stale": True}
CASES = {
    "pages": padded(None, [48], s_q=9, s_kv=48, page_size=16, **WINDOW),
    "bias_of_one_query": padded(None, [5], h=2, s_q=1, s_kv=8, bias="bh", bias_grad=False),
    "cache": padded(None, [300, 100], s_q=70, s_kv=300, **WINDOW),
    "pages_and_sinks": packed([9, 40], [300, 170], page_size=16, **SINKS),
    "pages_of_two": padded(None, [47], s_q=9, s_kv=48, page_size=2, **WINDOW),
    "pages_of_one": padded(None, [47], s_q=9, s_kv=48, page_size=1, **SINKS),
    "sinks_in_one_graph": padded(None, [320], s_q=9, s_kv=320, page_size=16, bias="h", **SINKS),
    "fp8_pages": padded(None, [48], s_q=9, s_kv=48, page_size=16, fp8_cache=True, **WINDOW),
    "decode": padded(None, [700, 333], s_q=3, s_kv=704, page_size=16, **SINKS),
    "realigned": packed([900, 0, 1200], [1100, 50, 1500], **WINDOW),
    "top_left": padded([9, 70], [128, 100], mask={"causal": True, "align": 0}, stale=True),
    "dense": Case(s_q=40, s_kv=300, dropout_p=0.25, **SINKS),
}


@pytest.mark.parametrize("name", sample(CASES, 4))
def test_nan_where_no_query_looks(name, device):
    check(CASES[name], device)


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
@pytest.mark.parametrize("engine", [None, "torch", "reference"])
def test_a_neighbours_nan(engine, name, device, lenient):
    inputs = Inputs(packed([2, 2, 150], engine=engine), device)
    clean = inputs.run()
    getattr(inputs, name)[3] = math.nan
    got, others = inputs.run(), torch.arange(154, device=device) // 2 != 1
    for result in ("out", "dq", "dk", "dv"):
        torch.testing.assert_close(got[result][others], clean[result][others])
    spoilt = {"q": [3], "dout": []}.get(name, [2, 3])
    assert got["out"].isnan().any(2).any(1).nonzero().flatten().tolist() == spoilt
    assert got["dq"][3].isnan().any()


@pytest.mark.gpu
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("b", "s", "s_kv"), [(60, 3, 799), (8, 2, 8192), (8, 1, 8192)])
def test_a_decode_step_repeats_bit_for_bit(b, s, s_kv, biased):
    q, k, v = small("cuda", b=b, s=s, h=32, hg=8, d=128, s_kv=s_kv, dtype=torch.float16)
    bias = q.new_empty(b, 1, 1, s_kv).normal_() if biased else None
    first = ca.attention(q, k, v, bias=bias)
    for size in (1, 30, 1e4, math.nan) * 2:
        litter = [size * torch.randn(2**n, dtype=q.dtype, device="cuda") for n in range(10, 23)]
        del litter
        assert torch.equal(ca.attention(q, k, v, bias=bias), first)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", sample(["cudnn", "cudnn_intervals"], 1))
def test_a_mask_freed_while_another_stream_reads_it(engine):
    q, k, v = small("cuda", b=1, s=640, grad=True)
    mask = ca.masks.documents([200, 440], causal=True, device="cuda")
    wanted = ca.attention(q, k, v, mask=mask, engine=engine)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        got = ca.attention(q, k, v, mask=mask, engine=engine).detach()
    wanted = wanted.detach()
    del mask
    litter = [
        torch.zeros(2**n, dtype=torch.int32, device="cuda") for n in range(14) for _ in "x" * 50
    ]
    torch.cuda.synchronize()
    assert litter and torch.equal(got, wanted)


@pytest.mark.parametrize("name", ["q", "k", "v", "dout", "bias", "sink_logits", "slopes"])
def test_a_lazily_negated_tensor(name, device):
    inputs = Inputs(Case(bias="hq", sink_logits=True, alibi="h"), device)
    setattr(inputs, name, torch._neg_view(-getattr(inputs, name)))
    inputs.compare(inputs.run())


def test_lazily_negated_tensors_elsewhere(device):
    q, k, v = small(device)
    ca.attention(q, k, v)
    check_forward(ca.attention(q, k, torch._neg_view(v)), q, k, -v)
    stored, scale = ca.quantize(torch._neg_view(q))
    assert torch.equal(stored.float(), ca.quantize(-q)[0].float()) and scale > 0
    seqs, cache = ca.Padded(None, torch.tensor([64, 64], device=device)), torch.zeros_like(k)
    ca.append_kv(cache, cache.clone(), torch._neg_view(k), v, seqs)
    assert torch.equal(cache, -k)
    with pytest.raises(ca.InvalidInputError, match="k_cache"):
        ca.append_kv(torch._neg_view(cache), cache.clone(), k, v, seqs)


@pytest.mark.parametrize(
    "fields", [{"scale": 1e-38}, {"scale": -1e-20}, {"softcap": 1e12}, {"softcap": 3e38}], ids=str
)
def test_extreme_numbers(fields, device, lenient):
    """Such a softcap changes no score."""
    inputs = Inputs(Case(mask={"causal": True}, **fields), device)
    inputs.compare(inputs.run(), softcap=None)
    engine = "torch" if fields.get("softcap", 0) > 2**40 else "cudnn"
    assert device == "cpu" or {record.engine for record in ca.cached_plans()} == {engine}
