import pytest
import torch

import cudnn_attn as ca

from .cases import Case, Inputs, padded, small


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
