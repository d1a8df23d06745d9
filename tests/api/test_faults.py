"""Inputs that have broken attention libraries. Captured graphs are in test_cuda_graphs.py."""

import contextlib

import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import CAUSAL, Case, Inputs, check_forward, packed, padded, poison, small


def test_no_stale_plan(device):
    q, k, v = small(device)
    by_head = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]
    for inputs, scale in (
        ((q, k, v), None),
        ((q, k, v), 0.5),
        ([x.half() for x in (q, k, v)], None),
        (by_head, None),
        ([x.cpu() for x in (q, k, v)], None),
    ):
        check_forward(ca.attention(*inputs, scale=scale), *inputs, scale=scale)


def test_no_stale_backward_plan(device):
    inputs = Inputs(Case(mask=CAUSAL), device)
    wide = inputs.random(2, 128, 4, 80)
    for dout in (inputs.dout, wide[..., :64], wide[0, 0, 0, 0].expand(2, 128, 4, 64)):
        inputs.dout = dout
        inputs.compare(inputs.run())


@pytest.mark.parametrize("case", [Case(bias="hq"), packed([70, 58])])
def test_storage_offset_of_one_element(case, device):
    inputs = Inputs(case, device)
    for name in ("q", "k", "v", "dout", "bias") if case.bias else ("q", "k", "v", "dout"):
        x = getattr(inputs, name)
        setattr(inputs, name, x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x))
    inputs.compare(inputs.run())


def test_expanded_and_column_major_inputs(device):
    inputs = Inputs(Case(bias="q", bias_grad=False), device)
    inputs.q = inputs.q.mT.contiguous().mT
    inputs.k = inputs.k[:, :, :1].expand_as(inputs.k)
    inputs.v = inputs.v[:1].expand_as(inputs.v)
    inputs.bias = inputs.bias.mT.expand(2, 4, -1, -1)
    inputs.compare(inputs.run())


def test_heads_split_from_one_projection_are_read_in_place(device):
    inputs = Inputs(Case(mask=CAUSAL), device)
    inputs.q, inputs.k, inputs.v = inputs.random(2, 128, 8, 64).split([4, 2, 2], dim=2)
    inputs.compare(inputs.run())
    assert [record.workarounds for record in ca.cached_plans()] == [(), ()]


def test_window_edge(device):
    q = torch.zeros(1, 8, 1, 8, dtype=torch.bfloat16, device=device)
    eye = torch.eye(8, device=device)
    out = ca.attention(q, q, eye.to(q.dtype)[None, :, None], window=(1, 0))[0, :, 0]
    seen = eye + eye.roll(-1, 1).tril()
    assert torch.equal(out.float(), seen / seen.sum(1, keepdim=True))


def test_huge_window_and_offset(device):
    q, k, v = small(device)
    check_forward(ca.attention(q, k, v, window=(2**62, 2**62)), q, k, v)
    assert not ca.attention(q, k, v, causal=True, align=-(2**62)).any()


def test_the_most_negative_bias_gives_no_nan(device):
    q, k, v = small(device, grad=True)
    bias = torch.zeros(1, 1, 64, 64, dtype=q.dtype, device=device)
    bias[..., 5, :] = bias[..., :9] = torch.finfo(q.dtype).min
    out = ca.attention(q, k, v, bias=bias)
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))
    check_forward(out[:, 6:], q[:, 6:], k[:, 9:], v[:, 9:])


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize(
    ("q_shape", "k_shape", "cu_seqlens"),
    [
        ((0, 8), (0, 8), None),
        ((2, 0), (2, 8), None),
        ((2, 8), (2, 0), None),
        ((0,), (0,), [0, 0]),
        ((8,), (0,), [0, 8]),
        ((8,), (8,), [0]),
    ],
)
def test_empty_parts(q_shape, k_shape, cu_seqlens, dropout_p, device):
    q, k, v = (
        torch.ones(*shape, 2, 16, dtype=torch.bfloat16, device=device, requires_grad=True)
        for shape in (q_shape, k_shape, k_shape)
    )
    seqs = cu_seqlens and ca.Packed(torch.tensor(cu_seqlens, device=device))
    with poison():
        out, lse = ca.attention(q, k, v, seqs=seqs, dropout_p=dropout_p, return_lse=True)
        gradients = torch.autograd.grad(out.sum(), (q, k, v))
    assert out.shape == q.shape and (lse == -torch.inf).all()
    assert not any(x.any() for x in (out, *gradients))


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True])
def test_offsets_past_two_to_the_31(is_packed, much_memory):
    b, tail = 2**31 // (256 * 16 * 128) + 2, Inputs(Case(s_q=256, h=16, d=128), "cuda")
    whole = []
    for end in (tail.q, tail.k, tail.v, tail.dout):  # zeros in front, so that a wrap shows
        x = end.new_zeros(b, *end.shape[1:])
        x[-2:] = end
        whole.append(x.flatten(0, 1) if is_packed else x)
    leaves = [x.requires_grad_() for x in whole[:3]]
    seqs = ca.Packed.from_lengths([256] * b, device="cuda") if is_packed else None
    out = ca.attention(*leaves, seqs=seqs)
    results = (out, *torch.autograd.grad(out, leaves, whole[3]))
    ends = [result.view(b, 256, -1, 128)[-2:] for result in results]
    tail.compare(dict(zip(("out", "dq", "dk", "dv"), ends, strict=True)))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [Case(), padded([128, 70])])
def test_views_whose_batch_entries_lie_far_apart(case, much_memory):
    inputs = Inputs(case, "cuda")
    memory = inputs.q.new_zeros(2, 2**31 + 2**20)
    for i, name in enumerate("qkv"):
        x = getattr(inputs, name)
        setattr(inputs, name, memory[:, 2**18 * i :][:, : x[0].numel()].view(x.shape).copy_(x))
    inputs.compare(inputs.run())


@pytest.mark.gpu
@pytest.mark.parametrize("case", [Case(), packed([70, 58])])
def test_runs_on_the_current_stream(case):
    inputs = Inputs(case, "cuda")
    inputs.run()
    real, inputs.q = inputs.q, torch.full_like(inputs.q, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        inputs.q.copy_(real)
        got = inputs.run()
    torch.cuda.synchronize()
    inputs.compare(got)


def test_autocast(device):
    q, k, v = small(device, dtype=torch.float32, grad=True)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            out = ca.attention(q, k, v, causal=True)
            out.sum().backward()
        check_forward(out, *(x.bfloat16() for x in (q, k, v)), causal=True)
    assert (out.dtype, q.grad.dtype) == (torch.bfloat16, torch.float32)


def test_saved_tensors_may_be_offloaded(device):
    inputs = Inputs(Case(layout="bs3hd", hg=4), device)
    with torch.autograd.graph.save_on_cpu():
        got = inputs.run()
    inputs.compare(got)


@pytest.mark.parametrize("by_switch", [False, True])
@pytest.mark.parametrize("case", [Case(s_q=1024), packed([700, 900])])
def test_deterministic_gradients_repeat_bit_for_bit(case, by_switch, device):
    inputs = Inputs(case, device)
    options = inputs.options | {"deterministic": not by_switch}
    leaves, runs = inputs.leaves(), []
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(by_switch)
        for _ in range(3):
            runs.append(inputs.differentiate(leaves, ca.attention(**leaves, **options), None))
    assert all(torch.equal(run[n], runs[0][n]) for run in runs for n in ("dq", "dk", "dv"))
    assert all(record.descriptor.deterministic for record in ca.cached_plans())


def test_the_reference_engine_never_holds_a_whole_score_matrix():
    q, k, v = small("cpu", b=1, s=4096, h=1, hg=1, d=8, grad=True)
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        ca.attention(q, k, v, causal=True).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < 4096 * 4096 / 16
