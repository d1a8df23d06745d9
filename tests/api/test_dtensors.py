"""`attention` on `DTensor`s, in real processes."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import cudnn_attn as ca
from tests.support import ranks
from tests.support.cases import CAUSAL, Case, Inputs, packed, padded, small

CASES = [
    Case(b=3, s_q=40, mask=CAUSAL, sink_logits=True, alibi="usual", dlse=True),
    Case(s_q=40, hg=1, bias="hq", alibi="bh", layout="bhsd_bhsd_bhsd"),
    Case(b=4, s_q=40, pattern="three_ranges", pattern_axes="bg", bias="q"),
    Case(s_q=40, pattern="bool", pattern_axes="bg"),
    padded([40, 7], s_q=40, mask=CAUSAL),
    packed([30, 11], mask=CAUSAL),
    Case(s_q=40, top_k=9, pattern_axes="g"),
    packed([30, 11], top_k=9),
]


def spread(x, mesh, order, axes):
    """Sharded along `axes`, but for key heads that are too few."""
    whole = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    too_few = x.shape[order.index("h")] % 2 ** axes.count("h")
    kept = [axis if axis in order and not (axis == "h" and too_few) else "" for axis in axes]
    return whole.redistribute(
        placements=[Shard(order.index(a)) if a else Replicate() for a in kept]
    )


def check(axes):
    mesh = init_device_mesh("cpu", (2,) * len(axes))
    for case in CASES:
        torch.manual_seed(0)
        inputs = Inputs(case, "cpu")
        leaves = inputs.leaves()
        given = {name: spread(leaves[name], mesh, inputs.order, axes) for name in "qkv"}
        if case.sink_logits:
            given["sink_logits"] = spread(leaves["sink_logits"], mesh, "h", axes)
        out, lse = ca.attention(**leaves | given, **inputs.options, return_lse=True)
        assert out.placements == given["q"].placements
        inputs.compare(inputs.differentiate(leaves, out.full_tensor(), lse.full_tensor()))


@pytest.mark.parametrize("axes", ["b", "h", "bh", "hh", "-h"])
def test_shards_of_the_batch_and_the_heads(axes):
    ranks.run(2 ** len(axes), check, axes)


def on_a_gpu():
    torch.manual_seed(0)
    mesh, inputs = init_device_mesh("cuda", (1,)), Inputs(CASES[0], "cuda")
    leaves = inputs.leaves()
    given = {name: DTensor.from_local(leaves[name], mesh, [Shard(2)]) for name in "qkv"}
    out, lse = ca.attention(**leaves | given, **inputs.options, return_lse=True)
    inputs.compare(inputs.differentiate(leaves, out.to_local(), lse.to_local()))


@pytest.mark.gpu
@pytest.mark.thorough
def test_one_rank_on_a_gpu():
    ranks.run(1, on_a_gpu, backend="nccl")


def compiled_and_refused():
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole = small("cpu")
    q, k, v = (spread(x, mesh, "bshd", "h") for x in whole)
    compiled = torch.compile(ca.attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(
        compiled(q, k, v, causal=True).full_tensor(), ca.attention(*whole, causal=True)
    )
    ones = spread(torch.ones(2, 64, 2, 64), mesh, "bshd", "h")
    dropped = ca.attention(ones, ones, ones, dropout_p=0.5).full_tensor()
    assert not torch.equal(dropped[:, :, 0], dropped[:, :, 1])
    for message, given in [
        ("q: .*context_parallel_attention", (q.redistribute(placements=[Shard(1)]), k, v)),
        ("q: ", (DTensor.from_local(whole[0], mesh, [Partial()]), k, v)),
        ("k: .*like q's", (q, k.redistribute(placements=[Shard(0)]), v)),
        ("v: .*DTensor", (q, k, whole[2])),
    ]:
        with pytest.raises(ca.InvalidInputError, match=f"^{message}"):
            ca.attention(*given)


def test_compiling_dropout_and_bad_placements():
    ranks.run(2, compiled_and_refused)
