import dataclasses
import random

import pytest
import torch
from torch.utils import _pytree as pytree

import cudnn_attn as ca
from tests.support.cases import Case, Inputs, packed, padded, reported, small


def test_they_are_immutable_pytrees():
    cu = torch.tensor([0, 5, 14])
    for seqs in (ca.Packed(cu, used_kv=cu[1:], max_len_q=9), ca.Padded(None, cu, starts_kv=cu)):
        leaves, tree = pytree.tree_flatten(seqs)
        assert len(leaves) == 2 and leaves[0] is cu
        assert vars(pytree.tree_unflatten(leaves, tree)).keys() == vars(seqs).keys()
        assert pytree.treespec_loads(pytree.treespec_dumps(tree)) == tree
        assert pytree.tree_leaves(pytree.tree_map(len, seqs))[0] == 3
        with pytest.raises(dataclasses.FrozenInstanceError):
            seqs.lens_q = None
    made = ca.Packed.from_lengths([5, 9])
    assert made.cu_seqlens_q.tolist() == [0, 5, 14] and made.max_len_q == 9


def test_values_are_read_at_each_call_from_any_integer_view(device):
    first, second = (Inputs(packed(lens), device) for lens in ([100, 28], [1, 127]))
    table = torch.zeros(3, 2, dtype=torch.int64, device=device)
    first.seqs = second.seqs = ca.Packed(table[:, 1])
    for inputs, middle in ((first, 100), (second, 1)):
        table[:, 1] = torch.tensor([0, middle, 128])
        inputs.compare(inputs.run())
    assert ca.cache_info().size == 1


def test_starts_alone_mean_every_row_from_there(device):
    inputs = Inputs(Case(spans_q=[(28, 100), (0, 128)], mask={"causal": True}), device)
    inputs.seqs = ca.Padded(starts_q=torch.tensor([28, 0], device=device))
    inputs.compare(inputs.run())


def test_changing_the_lengths_before_the_backward_is_noticed():
    lens = torch.tensor([64, 9])
    out = ca.attention(*small("cpu", grad=True), seqs=ca.Padded(lens))
    lens += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def check_clamped(inputs):
    with reported("expected", "cuda"):
        got = inputs.run()
    inputs.compare(got)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cu_seqlens", "clamped"),
    [
        ([0, 90, 40, 128], [(0, 90), (90, 0), (90, 38)]),
        ([-7, 30, 500, 2**40], [(0, 30), (30, 98), (128, 0)]),
        ([100, 50, 0, 120], [(100, 0), (100, 0), (100, 20)]),
    ],
)
def test_bad_offsets_are_clamped(cu_seqlens, clamped):
    inputs = Inputs(Case(b=3, layout="thd_thd_thd", spans_q=clamped, mask={"causal": True}), "cuda")
    inputs.seqs = ca.Packed(torch.tensor(cu_seqlens, device="cuda"))
    check_clamped(inputs)


@pytest.mark.gpu
def test_a_long_run_of_wild_offsets_is_clamped():
    draw = random.Random(0)
    wild = [draw.randint(-50, 2 * i) for i in range(601)]
    bounds = [max(0, *wild[: i + 1]) for i in range(601)]
    spans = [(bounds[i], bounds[i + 1] - bounds[i]) for i in range(600)]
    inputs = Inputs(Case(b=600, s_q=1200, layout="thd_thd_thd", spans_q=spans), "cuda")
    inputs.seqs = ca.Packed(torch.tensor(wild, device="cuda"))
    check_clamped(inputs)


@pytest.mark.gpu
def test_bad_padded_values_are_clamped():
    case = Case(b=3, spans_q=[(0, 128), (100, 28), (128, 0)], kv_batch_index=[0, 2, 1])
    inputs = Inputs(case, "cuda")
    lens, starts, index = torch.tensor([[999, 99, -3], [-5, 100, 999], [-1, 77, 1]], device="cuda")
    inputs.seqs = ca.Padded(lens, starts_q=starts, kv_batch_index=index)
    check_clamped(inputs)


def test_check_mode_passes_good_values(device, monkeypatch):
    monkeypatch.setenv("CUDNN_ATTN_CHECK", "1")
    inputs = Inputs(packed([70, 0, 9], [5, 60, 0], spare=2, maxima=True), device)
    inputs.compare(inputs.run())


@pytest.mark.gpu
@pytest.mark.parametrize("case", [packed([70, 130], dropout_p=0.1), padded([128, 9])])
def test_no_call_waits_for_the_gpu(case):
    inputs = Inputs(case, "cuda")
    expected = inputs.run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = inputs.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got["out"], expected["out"])
