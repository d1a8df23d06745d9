"""Context parallelism in real processes, beside the dense formula."""

import dataclasses
import os
import time

import pytest
import torch
from torch import distributed as dist
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh

import cudnn_attn as ca
from cudnn_attn.distributed import context_parallel_attention, shard, unshard
from cudnn_attn.distributed._links import Link
from tests.support import ranks
from tests.support.cases import Case, Inputs, packed, padded, poison, sample, small
from tests.support.programs import ROOT, python

CAUSAL, WINDOW = {"causal": True}, {"window": (37, 0)}
DOCUMENTS = [150, 3, 0, 1, 77, 20, 130]
USUAL = {
    "causal": Case(s_q=301, mask=CAUSAL),
    "window": Case(b=1, s_q=301, mask=WINDOW, sink_logits=True),
    "packed": packed(DOCUMENTS, spare=5, mask=CAUSAL),
}
MORE = {
    "full": Case(s_q=90, h=6, hg=3, d_v=32, dlse=True, layout="bhsd_bhsd_bhsd"),
    "one_key_head": Case(b=1, s_q=130, h=3, hg=1, mask={"window": (50, 9)}, softcap=3.0),
    "sink_tokens": Case(s_q=200, mask=WINDOW | {"sink_tokens": 5}, layout="sbhd_sbhd_sbhd"),
    "alibi": Case(s_q=150, mask=CAUSAL, alibi="usual", deterministic=True),
    "longer_keys": Case(b=1, s_q=70, s_kv=190, mask=CAUSAL, sm_margin=8),
    "fewer_tokens_than_ranks": Case(s_q=3, mask=CAUSAL),
    "packed_window": packed(DOCUMENTS, mask=WINDOW, sink_logits=True, spare=3, dlse=True),
    "packed_gaps": dataclasses.replace(packed([99, 99]), spans_q=[(4, 60), (90, 100)]),
    "packed_cross": packed([60, 9, 40], [20, 100, 90], mask=CAUSAL),
}
ONLY_OVER_HEADS = {
    "bias": Case(s_q=90, bias="hq", mask=CAUSAL, alibi="bh"),
    "dense_mask": Case(s_q=90, h=6, hg=3, pattern="bool", pattern_axes="bg"),
    "mask": Case(s_q=90, pattern="eviction", pattern_axes="g", softcap=9.0),
    "padded": padded([90, 31], s_q=90, mask=CAUSAL),
}
CASES = USUAL | MORE | ONLY_OVER_HEADS


def check(name, device, strategy, group=None):
    torch.manual_seed(0)
    inputs = Inputs(CASES[name], device)
    leaves, seqs = inputs.leaves(), inputs.seqs
    axis = 0 if inputs.is_packed else inputs.order.index("s")
    crossed = inputs.is_packed and seqs.cu_seqlens_kv is not None
    keys = ca.Packed(seqs.cu_seqlens_kv) if crossed else seqs
    shards = {
        name: shard(leaves[name], group=group, dim=axis, seqs=side)
        for name, side in zip("qkv", (seqs, keys, keys), strict=True)
    }
    with poison():
        options = inputs.options | {"group": group, "strategy": strategy, "return_lse": True}
        out, lse = context_parallel_attention(**leaves | shards, **options)
        assert out.is_contiguous() and out.shape[:-1] == shards["q"].shape[:-1]
        whole = [unshard(x, group=group, dim=at, seqs=seqs) for x, at in ((out, axis), (lse, -1))]
        got = inputs.differentiate(leaves, *whole)
    for key in sorted(got.keys() - {"out", "lse"}):
        total = got[key].float().cpu().contiguous()
        dist.all_reduce(total, group=group if isinstance(group, dist.ProcessGroup) else None)
        got[key] = total.to(device)
    try:
        inputs.compare(got)
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None
    assert {r.engine for r in ca.cached_plans()} <= (
        {"cudnn", "sm90"} if device == "cuda" else {"reference"}
    )


def check_all(names, device, strategy, mesh=None):
    group = mesh and init_device_mesh("cpu", mesh)
    for name in names:
        check(name, device, strategy, group)


@pytest.mark.parametrize("strategy", ["ring", "all_to_all"])
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_match_one_process(size, strategy):
    ranks.run(size, check_all, list(USUAL | MORE if strategy == "ring" else CASES), "cpu", strategy)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("strategy", sample(["ring", "all_to_all"], 1))
def test_two_ranks_share_a_gpu(strategy):
    ranks.run(2, check_all, list(USUAL), "cuda", strategy)


@pytest.mark.gpu
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("size", "strategy", "names"),
    [
        (2, "ring", list(MORE)[:4]),
        (2, "ring", list(MORE)[4:]),
        (4, "ring", ["causal", "packed"]),
        (2, "all_to_all", ["full", "one_key_head", *ONLY_OVER_HEADS]),
    ],
    ids=str,
)
def test_more_on_a_gpu(size, strategy, names):
    ranks.run(size, check_all, names, "cuda", strategy)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("mesh", "strategy"), [((2, 2), None), ((2, 2), "all_to_all"), ((3,), None)]
)
def test_on_a_mesh(mesh, strategy):
    ranks.run(sum(mesh), check_all, list(CASES), "cpu", strategy, mesh)


def alone():
    tensors = small("cuda")
    got = unshard(context_parallel_attention(*map(shard, tensors), causal=True))
    assert torch.equal(got, ca.attention(*tensors, causal=True))


@pytest.mark.gpu
@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_nccl_with_the_one_rank_that_a_gpu_can_have(backend):
    ranks.run(1, alone, backend=backend)


def in_two_groups():
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    mine = dist.get_rank() % 2
    check(["causal", "packed"][mine], "cpu", ["ring", None][mine], groups[mine])
    with pytest.raises(ca.InvalidInputError, match=r"^group: "):
        shard(torch.zeros(1, 8), group=groups[1 - mine])


def test_groups_work_side_by_side():
    ranks.run(4, in_two_groups)


def positions():
    seqs, rank = ca.Packed.from_lengths(DOCUMENTS), dist.get_rank()
    ids = torch.cat([torch.arange(n) for n in DOCUMENTS])[None]
    assert torch.equal(unshard(shard(ids, seqs=seqs), seqs=seqs), ids)
    mirrored = [2 * rank, 2 * rank + 1, 14 - 2 * rank, 15 - 2 * rank]
    assert shard(torch.arange(16), dim=0).tolist() == mirrored
    assert unshard(shard(torch.zeros(2, 0))).shape == (2, 0)
    empty = torch.zeros(2, 0, 4, 8)
    for strategy in ("ring", "all_to_all"):
        assert (
            context_parallel_attention(empty, empty, empty, strategy=strategy).shape == empty.shape
        )


def test_shards_of_positions():
    ranks.run(4, positions)


def bytes_sent(*tensors, **options):
    """By this rank in a forward, besides the four numbers that it tells each rank."""
    sent, send = [], dist.all_to_all_single

    def counting(output, data, sizes_in, sizes_out, **more):
        sent.append(sum(sizes_out) - sizes_out[dist.get_rank()])
        return send(output, data, sizes_in, sizes_out, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", counting)
        context_parallel_attention(*map(shard, tensors), **options)
    return sum(sent[1:])


def traffic():
    row, rank = 2 * 64, dist.get_rank()
    grouped, ungrouped = small("cpu", 1, 512, hg=2), small("cpu", 1, 512, hg=4)
    # A window reaches 9 keys back from the start of each chunk that follows another rank's.
    for tensors, hg in ((grouped, 2), (ungrouped, 4)):
        assert bytes_sent(*tensors, window=(9, 0)) == [1, 2, 2, 1][rank] * 9 * 2 * hg * row
    # Ranks further in see the first chunk, and those further out see both.
    assert bytes_sent(*grouped, causal=True) == (3 + rank) * 64 * 2 * 2 * row
    assert bytes_sent(*ungrouped, causal=True) == 3 * 128 * 4 * row


def test_only_what_is_seen_is_sent_and_the_default_follows_heads_and_mask():
    ranks.run(4, traffic)


def dropout(device):
    """One-hot values show the weights, and the gradient of the values must show the same."""
    for strategy in ("ring", "all_to_all"):
        torch.manual_seed(0)
        q = shard(torch.zeros(1, 64, 2, 64, device=device, dtype=torch.bfloat16))
        v = shard(torch.eye(64).to(q)[None, :, None].expand(1, 64, 2, 64)).requires_grad_()
        out = context_parallel_attention(q, q, v, dropout_p=0.5, strategy=strategy)
        weights, dv = unshard(out)[0], unshard(torch.autograd.grad(out, v, v.detach())[0])[0]
        torch.testing.assert_close(dv, weights.transpose(0, 2))
        assert (
            weights.unique().tolist() == [0, 2 / 64] and 0.45 < (weights > 0).float().mean() < 0.55
        )
        blocks = weights.view(4, 16, 2, 4, 16).permute(0, 2, 3, 1, 4).flatten(0, 2)
        assert len(blocks.unique(dim=0)) == 32


@pytest.mark.thorough
def test_dropout_masks_differ_between_ranks_and_agree_between_passes(device):
    ranks.run(2, dropout, device)


def other_modes():
    torch.manual_seed(0)
    tensors = small("cpu", s=50, dtype=torch.float32)
    shards = [shard(x) for x in tensors]
    for strategy in ("ring", "all_to_all"):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            got = unshard(context_parallel_attention(*shards, causal=True, strategy=strategy))
            torch.testing.assert_close(got, ca.attention(*tensors, causal=True), atol=0.02, rtol=0)
    scales = ca.Scales(0.01, 0.01, 0.01)
    got = unshard(context_parallel_attention(*shards, scales=scales))
    torch.testing.assert_close(got, ca.attention(*tensors, scales=scales))
    # Only the queries are trained, over keys and values in FP8.
    q, scales = tensors[0].requires_grad_(), ca.Scales(k=1.0, v=1.0)
    cache = [x.to(torch.float8_e4m3fn) for x in tensors[1:]]
    own = [x.to(torch.float8_e4m3fn) for x in shards[1:]]
    out = context_parallel_attention(shards[0].requires_grad_(), *own, scales=scales)
    (wanted,) = torch.autograd.grad(ca.attention(q, *cache, scales=scales).sum(), q)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), shards[0])[0], shard(wanted))


def test_inference_autocast_and_fp8():
    ranks.run(2, other_modes)


def disagreements():
    odd, (q, k, v) = dist.get_rank() == 2, small("cpu", s=8)
    bounds = torch.tensor([0, 9 + odd, 24])
    for message, changes in [
        ("causal: .* False on rank 0 and True on rank 2", {"causal": odd}),
        ("strategy: .*'ring' on rank 2", {"strategy": "ring" if odd else None}),
        ("window: .* on rank 2", {"window": (-5 if odd else 5, 0)}),
        (r"k: .*\(2, n, 2, 64\).*\(2, n, 1, 64\)", {"k": k[:, :, : 2 - odd]}),
        ("v: .*float32", {"v": v.float() if odd else v}),
        ("v: .*other tokens", {"v": v[:, odd:]}),
        ("q: .*None on rank 2", {"q": None if odd else q}),
        ("q: .*requires a gradient", {"q": q.clone().requires_grad_(odd)}),
        (r"q: expected \[7, 7, 6\] tokens .* got \[8, 8, 4\]", {"q": q[:, 4 * odd :]}),
        (r"seqs: .*\(0, 10, 24\)", {"q": q[0], "k": k[0], "v": v[0], "seqs": ca.Packed(bounds)}),
        # They agree, but on something wrong.
        (
            r"seqs.cu_seqlens_q\[1\]",
            {"q": q[0], "k": k[0], "v": v[0], "seqs": ca.Packed(torch.tensor([0, 30]))},
        ),
        (r"window\[0\]: ", {"window": (-5, 0)}),
        ("strategy: ", {"strategy": "star"}),
        ("bias: .*all_to_all", {"strategy": "ring", "bias": torch.zeros(1, 1, 24, 24)}),
    ]:
        with pytest.raises(ca.InvalidInputError, match=f"^{message}") as caught:
            context_parallel_attention(**{"q": q, "k": k, "v": v} | changes)
        said = [None] * 3
        dist.all_gather_object(said, str(caught.value))
        assert len(set(said)) == 1
    with pytest.raises(ca.InvalidInputError, match=r"^dim: .*rank 2"):
        unshard(q, dim=7 if odd else 1)


def test_ranks_that_disagree_all_raise_the_same_error(monkeypatch):
    monkeypatch.setenv("CUDNN_ATTN_CHECK", "1")
    ranks.run(3, disagreements)


def loses_a_rank(strategy, fate):
    tensors = [shard(x) for x in small("cpu", hg=4, grad=True)]
    out = context_parallel_attention(*tensors, strategy=strategy)
    if dist.get_rank() == 1:
        os._exit(9) if fate == "dies" else time.sleep(600)
    with pytest.raises(RuntimeError):
        out.sum().backward()
    os._exit(0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strategy", "fate"), [("ring", "dies"), ("all_to_all", "dies"), ("ring", "stalls")]
)
def test_the_others_raise_when_a_rank_is_lost(strategy, fate):
    processes = ranks.start(3, loses_a_rank, strategy, fate, timeout=15).processes
    try:
        for process in processes[::2]:
            process.join(120)
        assert [process.exitcode for process in processes[::2]] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_with_no_process_group():
    with pytest.raises(ca.InvalidInputError, match=r"^group: .*init_process_group"):
        context_parallel_attention(*small("cpu"))


@pytest.mark.exhaustive
def test_the_example_under_torchrun(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    output = python(*launcher, ROOT / "examples" / "context_parallel.py", "--tokens", "600")
    assert output.count("matches one process") == 2


def differentiates_twice(strategy):
    x = small("cpu", b=1, s=16, h=2, grad=True)[0]
    out = x * x + context_parallel_attention(x, x, x, strategy=strategy)
    (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(ca.UnsupportedError, match="second derivative"):
        torch.autograd.grad(gradient.square().sum(), x)
    with forward_ad.dual_level(), pytest.raises(ca.UnsupportedError, match="forward-mode"):
        dual = forward_ad.make_dual(x.detach(), torch.ones_like(x))
        context_parallel_attention(dual, dual, dual, strategy=strategy)


@pytest.mark.parametrize("strategy", ["ring", "all_to_all"])
def test_other_derivatives_raise(strategy):
    ranks.run(2, differentiates_twice, strategy)


def test_the_ranks_agree_on_the_gpu_of_q():
    with FakeTensorMode():
        q = torch.empty(1, device="cuda:0")
    assert Link(None, 0, 2, {"cuda": "nccl"}).nearest_device(q) == torch.device("cuda", 0)
