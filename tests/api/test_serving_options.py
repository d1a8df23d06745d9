"""`out=`, trees of drafts, `batch_invariant`, scales for each head and `slot_mapping`."""

import dataclasses
import functools
import math

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.api import call
from cudnn_attn.compat.flash_attn import flash_attn_with_kvcache
from tests.support.cases import (
    CAUSAL,
    Case,
    Inputs,
    check,
    check_forward,
    packed,
    padded,
    reported,
    sample,
    small,
)
from tests.support.graphs import compiled

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize("kind", ["plain", "strided", "q itself", "compiled"])
def test_out(kind, device):
    q, k, v = small(device)
    attend = compiled(ca.attention, device) if kind == "compiled" else ca.attention
    for _ in range(2):  # the second takes the fast path
        given = q.clone()
        buffers = {"strided": q.new_empty(2, 64, 4, 80)[..., :64], "q itself": given}
        buffer = buffers.get(kind, torch.full_like(q, torch.nan))
        version = buffer._version
        out, lse = attend(given, k, v, out=buffer, return_lse=True)
        assert out is buffer and lse.shape == (2, 4, 64) and buffer._version > version
        check_forward(buffer, q, k, v)


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize(
    ("message", "make", "grad"),
    [
        ("out.*shape", lambda q: q[:1].clone(), False),
        ("out.*dtype", lambda q: q.float(), False),
        ("out.*tensor", lambda q: 5, False),
        ("out.*overlap", lambda q: q[:1].clone().expand_as(q), False),
        ("out.*no_grad", lambda q: q.detach().clone(), True),
        ("out.*no_grad", lambda q: q.clone().requires_grad_(), False),
    ],
)
def test_a_bad_out(message, make, grad, repeated):
    q, k, v = small("cpu", grad=grad)
    if repeated:
        ca.attention(q, k, v)
    with pytest.raises(ca.InvalidInputError, match=message):
        ca.attention(q, k, v, out=make(q))


WINDOW = {"mask": {"window": (3, 0), "sink_tokens": 2}, "stale": True}
TREES = {
    "window": Case(s_q=6, s_kv=90, tree=6, inference=True, **WINDOW),
    "window_over_pages": packed([9, 1, 20], [70, 30, 33], tree=9, page_size=4, **WINDOW),
    "window_over_shared_keys": padded(
        None, [90, 40], s_q=6, s_kv=90, tree=6, kv_batch_index=[1, 1], inference=True, **WINDOW
    ),
    "window_in_training": packed([5, 2], [70, 9], tree=5, alibi="bh", **WINDOW),
    "alibi": padded([6, 2], [90, 40], s_q=6, s_kv=90, tree=6, alibi="h", bias="b", inference=True),
    "dense": Case(s_q=6, s_kv=90, tree=6, inference=True),
    "mixed": packed([5, 1, 20], [70, 3, 33], tree=5, mask=CAUSAL, page_size=16),
    "with_a_bias": padded([6, 2], [90, 40], s_q=6, s_kv=90, tree=6, bias="hq", inference=True),
    "with_a_key_bias": packed([5, 2], [70, 9], tree=5, bias="b", maxima=True, inference=True),
    "training": padded([6, 2], [90, 40], s_q=6, s_kv=90, tree=4, bias="hq"),
    "training_packed": packed([5, 2], [70, 9], tree=5, mask=CAUSAL),
}


@pytest.mark.parametrize("flexible", [False, True])
@pytest.mark.parametrize("name", sample(TREES, every=2))
def test_a_tree(name, flexible, device, request):
    if flexible:
        request.getfixturevalue("flexible_only")
    check(TREES[name], device)


@pytest.mark.parametrize("training", [False, True])
def test_a_draft_is_placed_by_its_depth(training, device, all_engines):
    """One cached key, a root and its two children. Each output is its row's weights."""
    visible = torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]], device=device).bool()
    q = torch.zeros(1, 3, 1, 64, dtype=torch.bfloat16, device=device, requires_grad=training)
    v = torch.eye(4, 64, dtype=q.dtype, device=device)[None, :, None]
    attend = functools.partial(ca.attention, q, 0 * v, v, mask=ca.masks.tree(visible))
    weights = attend(window=(1, 0))[0, :, 0, :4]
    assert weights.tolist() == [[0.5, 0.5, 0, 0], [0, 0.5, 0.5, 0], [0, 0.5, 0, 0.5]]
    weights = attend(alibi_slopes=torch.tensor([math.log(2)], device=device))[0, 2, 0, :4]
    torch.testing.assert_close(weights, weights.new_tensor([1, 2, 0, 4]) / 7)


def test_a_tree_compiled_and_on_a_plan(device):
    inputs = Inputs(TREES["dense"], device)
    q, k, v, visible = inputs.q, inputs.k, inputs.v, inputs.mask.visible
    step = compiled(lambda q, k, v, x: ca.attention(q, k, v, mask=ca.masks.tree(x)), device)
    inputs.compare({"out": step(q, k, v, visible)})
    plan = ca.plan_manager().get(ca.describe(q, k, v, mask=inputs.mask), device=device)
    assert plan.descriptor.tree_drafts == 6
    inputs.compare({"out": plan.forward(q, k, v, mask=inputs.mask)[0]})
    for mask in (None, ca.masks.tree(visible[:, 1:, 1:]), inputs.shown):
        with pytest.raises(ca.InvalidInputError, match="mask"):
            plan.forward(q, k, v, mask=mask)
    with pytest.raises(ca.UnsupportedError, match="tree"):
        ca.build_graph(plan.descriptor, target="h100")


@pytest.mark.parametrize(
    ("message", "visible"),
    [
        ("visible.*bool", torch.ones(2, 4, 4)),
        ("visible.*drafts", torch.ones(2, 4, 5, dtype=torch.bool)),
        ("mask.*b = 2", torch.ones(3, 4, 4, dtype=torch.bool)),
        ("mask.*meta", torch.ones(2, 4, 4, dtype=torch.bool, device="meta")),
    ],
)
def test_a_bad_tree(message, visible):
    with pytest.raises(ca.InvalidInputError, match=message):
        ca.attention(*small("cpu"), mask=ca.masks.tree(visible))


def test_batch_invariant_is_never_ignored():
    q, k, v = small("cpu", s=1, s_kv=64)
    ca.attention(q, k, v, batch_invariant=False)
    with pytest.raises(ca.InvalidInputError, match="batch_invariant"):
        ca.attention(q, k, v, batch_invariant=0)
    for attend in (ca.attention, compiled(ca.attention, "cpu")):
        with pytest.raises(ca.UnsupportedError, match="batch_invariant"):
            attend(q, k, v, batch_invariant=True)
    with pytest.raises(ca.UnsupportedError, match="batch_invariant"):
        flash_attn_with_kvcache(q, k, v, num_splits=1)
    check_forward(flash_attn_with_kvcache(q, k, v, num_splits=4), q, k, v)


@pytest.mark.parametrize("page_size", [None, 2, 16])
@pytest.mark.parametrize("layout", ["bshd_bshd_bshd", "bhsd_bhsd_bhsd"])
def test_a_scale_for_each_key_head(layout, page_size, device):
    fields = {"page_size": page_size, "layout": layout, "fp8_cache": True, "head_scales": True}
    check(padded(None, [70, 33], s_q=3, s_kv=80, mask=CAUSAL, **fields), device)


def test_scales_for_each_head_with_a_gradient():
    inputs = Inputs(Case(s_q=3, s_kv=80, fp8_cache=True, head_scales=True), "cpu")
    given = inputs.for_inference()
    out = ca.attention(**given | {"q": (q := inputs.q.clone().requires_grad_())})
    inputs.compare({"out": out, "dq": torch.autograd.grad(out, q, inputs.dout)[0]})


def test_a_repeated_step_skips_the_checks_but_reads_its_own_tensors(device, monkeypatch):
    fields = {"fp8_cache": True, "head_scales": True, "sink_logits": True, "alibi": "h", "tree": 3}
    case = padded(None, [70, 33], s_q=3, s_kv=80, page_size=16, **fields)
    Inputs(case, device).run()
    inputs = Inputs(case, device)
    with monkeypatch.context() as patch:
        patch.delattr(call, "checked_call")
        inputs.compare(inputs.run())
    inputs.sink_logits = inputs.sink_logits[:3]
    with pytest.raises(ca.InvalidInputError, match="sink_logits"):
        inputs.run()


def test_bad_scales_for_each_head():
    q, k, v = small("cpu")
    for cache, count in ((E4M3, 4), (q.dtype, 2)):
        with pytest.raises(ca.InvalidInputError, match=r"scales\.k.*2 key heads"):
            ca.attention(q, k.to(cache), v.to(cache), scales=ca.Scales(k=torch.ones(count)))


def test_only_the_pages_in_the_table_are_widened():
    q, k, v = small("cpu", b=4096, s=1, s_kv=16)
    seqs = ca.Paged(torch.tensor([[9, 4000]]), torch.tensor([30]))
    pools = k.to(E4M3), v.to(E4M3)
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        out = ca.attention(q[:1], *pools, seqs=seqs, scales=ca.Scales())
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < k.numel() / 16
    check_forward(out, q[:1], *(x.bfloat16()[[9, 4000]].view(1, 32, 2, 64)[:, :30] for x in pools))


@pytest.mark.parametrize("attend", [lambda x, device: x, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", ["paged", "packed queries", "padded"])
def test_slot_mapping(kind, attend, device):
    _, k, v = small(device, b=2, s=3)
    slots = torch.tensor([[17, -1, 0], [31, -9, 9]], device=device)
    table, lens = torch.zeros(2, 2, dtype=torch.int32, device=device), slots.new_full((2,), 3)
    seqs, shape = (
        (ca.Padded(None, lens), (2, 16)) if kind == "padded" else (ca.Paged(table, lens), (4, 8))
    )
    scales = ca.Scales(k=torch.tensor([0.5, 2.0], device=device), v=0.25)
    caches = [torch.zeros(*shape, 2, 64, device=device).to(E4M3) for _ in "kv"]
    given = k, v
    if kind == "packed queries":
        seqs = dataclasses.replace(seqs, cu_seqlens_q=torch.tensor([0, 3, 6], device=device))
        given, slots = (k.flatten(0, 1), v.flatten(0, 1)), slots.flatten().int()
    attend(ca.append_kv, device)(*caches, *given, seqs, scales=scales, slot_mapping=slots)
    for cache, new, scale in zip(caches, (k, v), (scales.k[:, None], scales.v), strict=True):
        wanted = torch.zeros(32, 2, 64, device=device)
        wanted[[17, 0, 31, 9]] = (new.float() / scale).to(E4M3).float().flatten(0, 1)[[0, 2, 3, 5]]
        assert torch.equal(cache.float().flatten(0, 1), wanted) and cache._version > 0


@pytest.mark.parametrize(
    ("message", "slots"),
    [
        ("int32", torch.zeros(2, 3)),
        ("shape", torch.zeros(6, dtype=torch.int64)),
        ("got 32", torch.full((2, 3), 32)),
    ],
)
def test_a_bad_slot_mapping(message, slots, device):
    (_, k, v), (_, *caches) = small(device, s=3), small(device, s=16)
    seqs = ca.Padded(None, torch.tensor([3, 3], device=device))
    ca.append_kv(*caches, k, v, seqs)
    with reported(f"slot_mapping.*{message}", device):
        ca.append_kv(*caches, k, v, seqs, slot_mapping=slots.to(device))
