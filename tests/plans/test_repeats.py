"""A call that is laid out like the last one takes that one's launches, and no other call does."""

import ctypes

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.plans import routing
from cudnn_attn.plans.executor import Executor
from cudnn_attn.runtime import recordings
from tests.support.cases import CAUSAL, Case, Inputs, check_forward, packed, padded, small
from tests.support.stubs import stubbed_launches


@pytest.fixture
def worked_out(monkeypatch):
    """The passes that took the long way."""

    def noted(self, kind, *rest):
        kinds.append(kind.direction)
        return run(self, kind, *rest)

    kinds, run = [], Executor._run
    monkeypatch.setattr(Executor, "_run", noted)
    return kinds


@pytest.mark.parametrize("kind", [ca.Padded, type("UsersOwn", (ca.Padded,), {})])
def test_which_calls_repeat(kind, worked_out, monkeypatch):
    def repeats(q, k, v, lens, **options):
        worked_out.clear()
        ca.attention(q, k, v, seqs=kind(lens), engine="sm90", **options)
        return not worked_out

    (q, k, v), lens = small("cpu"), torch.tensor([5, 9, 3])
    shifted = q.new_empty(q.numel() + 1)[1:].view(q.shape)
    with stubbed_launches():
        for changed in (
            (shifted, k, v, lens[:2]),
            (q, k, torch._neg_view(v), lens[:2]),
            (q, k, v, lens[1:]),
            (q, k, v, lens[::2]),
        ):
            repeats(q, k, v, lens[:2])
            assert repeats(*small("cpu"), lens[:2]) and not repeats(*changed)
        assert not any(repeats(q, k, v, lens[:2], sink_logits=torch.zeros(4)) for _ in range(2))
        monkeypatch.setenv("CUDNN_ATTN_CHECK", "1")
        assert not any(repeats(q, k, v, lens[:2]) for _ in range(2))


@pytest.mark.parametrize(
    ("s", "training", "grown"), [(1, False, 0), (1, False, 9), (70, False, 0), (70, True, 0)]
)
def test_a_repeat_sends_what_the_long_way_would(s, training, grown, worked_out, monkeypatch):
    def enqueue(launchers, pointers, *_):
        start = ctypes.c_void_p.from_address(pointers).value  # the structs lie before the pointers
        sent.append((launchers, ctypes.string_at(start, pointers - start)))

    def step(q, k, v):
        del sent[:], worked_out[:]
        made = iter(memory)
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "new_empty", lambda *a, **k: at(next(made), *a, **k))
            out = ca.attention(q, k, v, causal=True, engine="sm90")
            if training:
                torch.autograd.grad(out, (q, k, v), dout)
        return sent.copy(), len(worked_out)

    def at(buffer, like, size, dtype=None):
        shape = torch.empty(size, device="meta").shape
        return buffer.view(dtype or like.dtype)[: shape.numel()].view(shape)

    sent, memory = [], [torch.empty(2**22, dtype=torch.uint8) for _ in range(6)]
    monkeypatch.setattr(routing, "EXACT_SHAPES", 0 if grown else 3)
    first, second = (small("cpu", s=s, s_kv=70 + n, grad=training) for n in (0, grown))
    dout = torch.zeros_like(first[0])
    with stubbed_launches(), monkeypatch.context() as patch:
        patch.setattr(recordings, "enqueue", enqueue)
        wanted, passes = step(*second)
        ca.clear_cache()
        assert step(*first)[0] != wanted and passes == 1 + training
        assert step(*second) == (wanted, 0)


CASES = {
    "dense": Case(s_q=200, mask=CAUSAL),
    "fused": Case(b=40, s_q=700),
    "packed": packed([99, 3, 199], mask=CAUSAL),
    "decode": padded(None, [900, 40], s_q=1, s_kv=900, mask=CAUSAL, inference=True),
    "prefill": padded(None, [900, 400], s_q=200, s_kv=900, mask=CAUSAL, inference=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_repeats_are_right_on_other_tensors(name, hopper, worked_out):
    first, second = (Inputs(CASES[name], "cuda") for _ in range(2))
    second.seqs = first.seqs
    for inputs in (first, second):
        worked_out.clear()
        leaves = [
            x.detach().requires_grad_(not inputs.case.inference)
            for x in (inputs.q, inputs.k, inputs.v)
        ]
        out = ca.attention(*leaves, seqs=inputs.seqs, engine="sm90", **inputs.case.mask)
        gradients = torch.autograd.grad(out, leaves, inputs.dout) if out.requires_grad else ()
        repeated = not worked_out
        inputs.compare(dict(zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=False)))
    assert repeated


@pytest.mark.gpu
@pytest.mark.parametrize(("h", "d_v"), [(4, 64), (4, 32), (64, 64)])
@pytest.mark.parametrize("memory", ["view", "by_token", "by_head", "odd_stride"])
def test_a_growing_cache_is_right(memory, h, d_v, hopper, flexible_only, worked_out):
    def cache(x, keys):
        part = x[:, :keys]
        if memory == "odd_stride" and keys % 2:
            strides = part.stride(0) + 1, *part.stride()[1:]
            return x.new_empty_strided(part.shape, strides).copy_(part)
        if memory == "by_head":
            return part.transpose(1, 2).contiguous().transpose(1, 2)
        return part.contiguous() if memory == "by_token" else part

    q, k, v = (
        torch.randn(3, *sizes, dtype=torch.bfloat16, device="cuda")
        for sizes in ((1, h, 64), (2100, 2, 64), (2100, 2, d_v))
    )
    for keys in (1, 2, 3, 4, 1030, 1031, 2048, 2049, 2050, 1500, 2100, 2099):
        worked_out.clear()
        given = q, cache(k, keys), cache(v, keys)
        out = ca.attention(*given, causal=True, engine="sm90")
        repeated = not worked_out
        check_forward(out, *given, causal=True)
    assert repeated == (memory != "odd_stride")
