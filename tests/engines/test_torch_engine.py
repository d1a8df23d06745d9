"""The `torch` engine: which operator it picks, and each one's results."""

import dataclasses

import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import CAUSAL, Case, Inputs, check, packed, padded, small

FP32 = {"dtype": torch.float32}
FLASH, EFFICIENT, MATMUL = "flash_attention", "efficient_attention", "matmul in blocks"
BLOCKS, VARLEN = f"{EFFICIENT} in blocks", f"varlen {FLASH}"
TOP_LEFT = f"{VARLEN} in self-attention, else {BLOCKS}"
CASES = {
    "wide_heads": (Case(s_q=200, d=256, mask=CAUSAL), FLASH),
    "more_keys": (Case(s_q=70, s_kv=190, mask=CAUSAL, layout="bhsd_bhsd_bhsd"), FLASH),
    "window": (Case(s_q=200, mask={"window": (40, 9)}, dtype=torch.float16), FLASH),
    "one_sided_window": (Case(s_q=200, mask={"window": (40, None)}), FLASH),
    "one_query": (Case(s_q=1, s_kv=190), FLASH),
    "fp32": (Case(s_q=201, hg=4, mask=CAUSAL, layout="bs3hd", **FP32), EFFICIENT),
    "fp32_more_keys": (Case(s_q=70, s_kv=190, d=36, mask=CAUSAL, **FP32), EFFICIENT),
    "narrow_values": (Case(d=192, d_v=128, mask=CAUSAL, deterministic=True), EFFICIENT),
    "bias": (Case(s_q=77, bias="hq", hidden_rows=True, **FP32), EFFICIENT),
    "key_bias": (Case(s_q=130, bias="b", layout="sbhd_sbhd_sbhd"), EFFICIENT),
    "negative_logits": (Case(s_q=77, logit=-120, d_v=32), EFFICIENT),
    "packed": (packed([1300, 0, 900, 1], d=256, mask=CAUSAL, spare=7), TOP_LEFT),
    "packed_cross": (packed([70, 0, 200, 9], [300, 5, 30, 0], mask=CAUSAL, maxima=True), VARLEN),
    "packed_single_queries": (packed([1, 0, 1], [300, 5, 30], spare=2, maxima=True), VARLEN),
    "packed_with_gaps": (
        Case(b=2, s_q=400, layout="t3hd", hg=4, spans_q=[(5, 100), (170, 200)]),
        VARLEN,
    ),
    "packed_window": (
        packed([300, 20], [60, 250], mask={"window": (40, 70)}, stale=True, d=36),
        VARLEN,
    ),
    "packed_open_window": (packed([300, 20], [60, 90], mask={"window": (40, None)}), VARLEN),
    "padded": (padded([100, 39], [24, 128], mask=CAUSAL, layout="bhsd_bhsd_bhsd"), VARLEN),
    "left_padded": (Case(spans_q=[(30, 98), (0, 70)], mask=CAUSAL), TOP_LEFT),
    "packed_fp32": (packed([1300, 0, 900, 1], mask=CAUSAL, **FP32), BLOCKS),
    "packed_top_left": (packed([70, 9], [30, 99], mask=CAUSAL | {"align": "top_left"}), TOP_LEFT),
    "padded_bias": (padded([100, 39], [24, 128], bias="bhq", **FP32), BLOCKS),
    "mask": (Case(b=1, s_q=300, pattern="three_ranges", **FP32), BLOCKS),
    "huge_heads": (Case(b=1, s_q=1100, d=512, mask=CAUSAL), MATMUL),
    "softcap": (Case(softcap=1.7, d=256, mask=CAUSAL), MATMUL),
    "dropout": (Case(dropout_p=0.25, **FP32), MATMUL),
}


SLOW = {name: pytest.param(name, marks=pytest.mark.exhaustive) for name in ("huge_heads", "packed")}


@pytest.mark.parametrize("name", [SLOW.get(name, name) for name in CASES])
def test_operator(name, device, lenient):
    case, operator = CASES[name]
    case = dataclasses.replace(case, engine="torch")
    check(case, device)
    assert {r.kernel for r in ca.cached_plans()} == {operator if device == "cuda" else MATMUL}
    trained = next(r.descriptor for r in ca.cached_plans() if r.direction == "backward")
    answer = ca.explain(trained, target="a100")
    assert answer.forward.kernel == answer.backward.kernel == operator


@pytest.mark.gpu
def test_a_given_buffer_is_filled_and_not_replaced(lenient):
    q, k, v = (x[0] for x in small("cuda"))
    options = {"seqs": ca.Packed.from_lengths([40, 20], device="cuda"), "engine": "torch"}
    room = torch.ones(2, *q.shape, dtype=q.dtype, device="cuda")
    ca.attention(q, k, v, out=room[1], **options)
    assert torch.equal(room[1], ca.attention(q, k, v, **options))


def test_it_draws_the_dropout_mask_of_the_reference(device, lenient):
    """On a GPU that is a kernel's, and on a CPU PyTorch's."""
    case = packed([70, 130], dropout_p=0.25, engine="reference", **FP32)
    wanted = Inputs(case, "cpu").dropout_factors()
    got = Inputs(dataclasses.replace(case, engine="torch"), device).dropout_factors()
    assert all(torch.equal(a.cpu(), b) for a, b in zip(got, wanted, strict=True))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
def test_it_is_the_quiet_default_for_fp32_and_can_be_captured(lenient):
    q, k, v = small("cuda", s=1500, **FP32)
    seqs = ca.Packed.from_lengths([1100, 400], device="cuda")
    wanted = ca.attention(q[0], k[0], v[0], causal=True, seqs=seqs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = ca.attention(q[0], k[0], v[0], causal=True, seqs=seqs)
    graph.replay()
    torch.testing.assert_close(got, wanted)
    assert [record.engine for record in ca.cached_plans()] == ["torch"]
