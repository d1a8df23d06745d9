import math

import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import Case, Inputs, padded, small


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
def test_two_halves_merge_into_the_whole_with_its_gradients(layout, device):
    mask = {"causal": True, "align": -8}  # so the first rows see no key in either half
    inputs = Inputs(Case(layout="_".join([layout] * 3), mask=mask, dlse=True), device)
    leaves, parts = inputs.leaves(), []
    for first in (0, 64):
        k, v = (leaves[name].narrow(layout.index("s"), first, 64) for name in "kv")
        options = {"causal": True, "align": -8 - first, "layout": layout}
        parts += ca.attention(leaves["q"], k, v, **options, return_lse=True)
    inputs.compare(inputs.differentiate(leaves, *ca.merge(*parts, layout=layout)))


def test_a_backward_takes_the_out_and_lse_of_a_merge(device):
    inputs = Inputs(padded([128, 70], [100, 128]), device)
    q, k, v = inputs.q, inputs.k, inputs.v
    lens_q, cut = inputs.seqs.lens_q, torch.tensor([40, 0], dtype=torch.int32, device=device)
    halves = ca.Padded(lens_q, cut), ca.Padded(lens_q, inputs.seqs.lens_kv - cut, starts_kv=cut)
    desc = ca.FADescriptor(b=2, h=4, hg=2, s_q=128, s_kv=128, d=64, mask_type="padding")
    plan = ca.plan_manager().get(desc, device)
    out, lse = ca.merge(*(x for seqs in halves for x in plan.forward(q, k, v, seqs=seqs)))
    parts = [plan.backward(inputs.dout, q, k, v, out, lse, seqs=seqs) for seqs in halves]
    sums = dict(zip(("dq", "dk", "dv"), map(torch.add, *parts), strict=True))
    inputs.compare({"out": out, "lse": lse} | sums)


def test_packed_merge_passes_gradcheck():
    out_a, out_b = torch.randn(2, 5, 2, 3, dtype=torch.float64)
    lse_a, lse_b = torch.randn(2, 2, 5, dtype=torch.float64)
    lse_a[0, 1] = -torch.inf
    leaves = [x.requires_grad_() for x in (out_a, lse_a, out_b, lse_b)]
    assert torch.autograd.gradcheck(ca.merge, leaves)


def test_fp64_attention_passes_gradcheck():
    leaves = small("cpu", b=1, s=5, h=2, hg=1, d=3, dtype=torch.float64, grad=True)
    assert torch.autograd.gradcheck(
        lambda *x: ca.attention(*x, causal=True), leaves, atol=1e-8, rtol=1e-7
    )


@pytest.mark.parametrize(("d", "wide"), [(64, False), (64, True), (30, False), (30, True)])
def test_merging_in_place(d, wide, device):
    out_a, out_b = torch.randn(2, 3, 50, 4, d, device=device, dtype=torch.bfloat16)
    lse_a, lse_b = torch.randn(2, 3, 4, 100, device=device)[..., ::2]
    lse_a[..., :10] = lse_b[..., 5:15] = -math.inf
    out_a[:, :10] = out_b[:, 5:15] = math.nan
    wanted = ca.merge(out_a.float(), lse_a, out_b.float(), lse_b)
    out_a = out_a.float() if wide else out_a
    ca.merge_(out_a, lse_a, out_b, lse_b)
    torch.testing.assert_close((out_a, lse_a), (wanted[0].to(out_a.dtype), wanted[1]))
    with pytest.raises(ca.InvalidInputError, match=r"^out_b: .*outside autograd"):
        ca.merge_(out_a, lse_a, out_b.requires_grad_(), lse_b)
