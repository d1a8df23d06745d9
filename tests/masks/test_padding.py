import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import poison
from tests.support.graphs import compiled

DTYPES = [
    torch.bool,
    torch.int16,
    torch.bfloat16,
    torch.float32,
    torch.complex128,
    torch.float8_e4m3fn,
]


def as_bytes(x):
    return x.contiguous().view(-1).view(torch.uint8)


def test_offsets(device):
    offset, cu_seqlens = ca.padding.offsets(torch.tensor([2, 1, 3], device=device), 4)
    assert offset.tolist() == [0, 0, 2, 5, 5, 5] and cu_seqlens.tolist() == [0, 2, 3, 6]
    assert offset.dtype == cu_seqlens.dtype == torch.int32 and offset.device.type == device


@pytest.mark.parametrize("trailing", [(), (3,), (4, 64), (0,)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_remove_and_rebuild(dtype, trailing, device):
    lens = torch.randint(0, 8, (300,), device=device)
    real = torch.arange(7, device=device) < lens[:, None]
    values = torch.randint(0, 9, (300, 7, *trailing), device=device).float()
    offset, cu_seqlens = ca.padding.offsets(lens, 7)
    assert torch.equal(cu_seqlens.diff(), lens.int())
    packed = ca.padding.remove(values.to(dtype), offset)
    assert packed.shape == values[real].shape and packed.dtype == dtype
    assert torch.equal(as_bytes(packed), as_bytes(values[real].to(dtype)))
    values[~real] = 0
    assert torch.equal(
        as_bytes(ca.padding.rebuild(packed, offset, 300, 7)), as_bytes(values.to(dtype))
    )


def test_strided_and_misaligned_inputs(device):
    offset = ca.padding.offsets(torch.tensor([2, 0, 3], device=device), 3)[0].long()
    flat = torch.randn(73, device=device)
    for padded in (flat[1:].view(3, 3, 8), flat[:72].view(8, 3, 3).permute(2, 1, 0)):
        with poison():
            assert torch.equal(
                ca.padding.remove(padded, offset), torch.cat([padded[0, :2], padded[2]])
            )


def test_spare_tokens_and_wild_offsets_touch_nothing(device):
    offset, _ = ca.padding.offsets(torch.tensor([2, 1], device=device), 3, total=5)
    wild = torch.tensor([0, 0, 1, -(2**63), 2**63 - 1], device=device)
    padded = torch.arange(1.0, 7, device=device).view(2, 3)
    for each in (offset, wild):
        with poison():
            assert ca.padding.remove(padded, each).tolist() == [1, 2, 4, 0, 0]
            assert ca.padding.rebuild(padded.new_ones(5), each, 2, 3).tolist() == [
                [1, 1, 0],
                [1, 0, 0],
            ]


def test_empty_batches(device):
    for lens in ([], [0, 0]):
        offset, _ = ca.padding.offsets(torch.tensor(lens, dtype=torch.int32, device=device), 3)
        packed = ca.padding.remove(torch.ones(len(lens), 3, 2, device=device), offset)
        assert packed.shape == (0, 2) and not ca.padding.rebuild(packed, offset, len(lens), 3).any()


def doubled(padded, lens, total):
    offset, _ = ca.padding.offsets(lens, padded.shape[1], total=total)
    return ca.padding.rebuild(2 * ca.padding.remove(padded, offset), offset, *padded.shape[:2])


def test_gradients_eager_and_compiled(device):
    layer = compiled(doubled, device, dynamic=True)
    for step, (lens, max_len) in enumerate([([2, 0, 4], 4), ([5, 1], 7)]):
        padded = torch.randn(
            len(lens), max_len, 5, dtype=torch.float64, device=device, requires_grad=True
        )
        arguments = padded, torch.tensor(lens, device=device), sum(lens) + step
        assert torch.autograd.gradcheck(doubled, arguments, fast_mode=True)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            (gradient,) = torch.autograd.grad(layer(*arguments).sum(), padded)
        assert gradient[..., 0].tolist() == [[2] * n + [0] * (max_len - n) for n in lens]


@pytest.mark.gpu
def test_a_captured_graph_follows_the_lengths():
    padded, lens = torch.ones(2, 3, device="cuda"), torch.tensor([3, 1], device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = doubled(padded, lens, 4)
        with pytest.raises(ca.InvalidInputError, match=r"lens.*capture"):
            ca.padding.offsets(lens, 3)
    lens.copy_(torch.tensor([1, 3]))
    graph.replay()
    assert result.tolist() == [[2, 0, 0], [2, 2, 2]]
    lens[1] = 99
    graph.replay()
    with pytest.raises(ca.InvalidInputError, match=r"^lens.*got 99 at index 1"):
        ca.synchronize()


@pytest.mark.gpu
@pytest.mark.thorough
def test_rows_past_2_to_the_32_bytes(much_memory):
    padded = torch.zeros(5, 1024, 2**20, dtype=torch.uint8, device="cuda")
    padded[4, 1] = 7
    offset, _ = ca.padding.offsets(torch.tensor([1, 0, 0, 0, 2], device="cuda"), 1024)
    packed = ca.padding.remove(padded, offset)
    assert packed[:, -1].tolist() == [0, 0, 7]
    assert torch.equal(ca.padding.rebuild(packed, offset, 5, 1024), padded)


OFFSET = torch.zeros(3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"lens\[1\].*at most 4", lambda p: p.offsets([1, 5], 4)),
        (r"lens\[0\]", lambda p: p.offsets(torch.tensor([-1]), 4, total=9)),
        ("lens.*int32", lambda p: p.offsets(torch.ones(2), 4)),
        ("total", lambda p: p.offsets([1, 3], 4, total=3)),
        ("max_len", lambda p: p.offsets([1, 3], 2**31)),
        ("padded", lambda p: p.remove(torch.ones(3), OFFSET)),
        ("padding_offset", lambda p: p.remove(torch.ones(3, 3), OFFSET[None])),
        ("padding_offset", lambda p: p.remove(torch.ones(3, 3), OFFSET.to("meta"))),
        ("packed.*3 tokens", lambda p: p.rebuild(torch.ones(4), OFFSET, 2, 2)),
        ("batch", lambda p: p.rebuild(torch.ones(3), OFFSET, -1, 2)),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises(ca.InvalidInputError, match=message):
        call(ca.padding)
