"""The FlexAttention adapter, with PyTorch's own `BlockMask`s."""

import inspect
import math

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

import cudnn_attn as ca
from cudnn_attn.compat.flex_attention import create_block_mask, flex_attention
from tests.support import patterns, score_mods
from tests.support.cases import Case, Inputs, check_forward, small
from tests.support.graphs import backend_for

BHSD = "bhsd_bhsd_bhsd"


def test_signatures():
    for ours, theirs in (
        (flex_attention, pytorch.flex_attention),
        (create_block_mask, pytorch.create_block_mask),
    ):
        own, wanted = (list(inspect.signature(f).parameters.values()) for f in (ours, theirs))
        for a, b in zip((p for p in own if p.kind is not p.VAR_KEYWORD), wanted, strict=False):
            assert (a.name, a.kind) == (b.name, b.kind)
            assert a.default == b.default or a.name == "device"


@pytest.mark.parametrize("size", [128, (64, 256), 32])
@pytest.mark.parametrize("name", patterns.FUNCTIONS)
def test_the_block_mask_is_pytorchs(name, size, device):
    shape = 2, 3, 450, 384
    function = patterns.FUNCTIONS[name](shape, device)
    ours, theirs = (
        f(function, *shape, device, size) for f in (create_block_mask, pytorch.create_block_mask)
    )
    assert ours.shape == theirs.shape and ours.BLOCK_SIZE == theirs.BLOCK_SIZE
    for field in (
        "kv_num_blocks",
        "kv_indices",
        "full_kv_num_blocks",
        "full_kv_indices",
        "q_indices",
    ):
        assert torch.equal(getattr(ours, field), getattr(theirs, field)), field


@pytest.mark.parametrize("create", [create_block_mask, pytorch.create_block_mask])
def test_both_passes(create, device):
    inputs = Inputs(
        Case(s_q=300, layout=BHSD, score_mod="learned_positions", scale=0.2, dlse=True), device
    )
    shape = 2, 4, 300, 300
    function = patterns.documents(shape, device)
    inputs.shown, leaves = pytorch.create_mask(function, *shape, device), inputs.leaves()
    given = (
        *map(leaves.get, "qkv"),
        inputs.score_mod(leaves),
        create(function, 2, None, 300, 300, device),
    )
    out, aux = flex_attention(*given, 0.2, True, return_aux=pytorch.AuxRequest(lse=True))
    inputs.compare(inputs.differentiate(leaves, out, aux.lse))


def attend(q, k, v, block_mask, function=flex_attention, **options):
    given = (x.transpose(1, 2) for x in (q, k, v))
    return function(*given, block_mask=block_mask, enable_gqa=True, **options).transpose(1, 2)


@pytest.mark.parametrize("with_function", [False, True])
def test_only_listed_blocks_count_and_full_ones_skip_the_function(with_function, device):
    def lists(*rows):
        counts = torch.tensor([[[len(row) for row in rows]]], dtype=torch.int32, device=device)
        return counts, counts.new_tensor([[[[*row, 0, 0][:2] for row in rows]]])

    def by_head(b, h, q, k):
        return k % 4 == h

    (q, k, v), function = small(device, s=256), by_head if with_function else None
    mask = pytorch.BlockMask.from_kv_blocks(*lists([1], [0]), *lists([], [1]), mask_mod=function)
    shown = pytorch.create_mask(function or pytorch.noop_mask, 1, 4, 256, 256, device)[0].clone()
    shown[:, :128, :128], shown[:, 128:, 128:] = False, True
    check_forward(attend(q, k, v, mask), q, k, v, shown=shown)


def test_the_function_is_read_again_when_what_it_captures_changes(device):
    (q, k, v), limit = small(device, s=100), torch.tensor(30, device=device)
    mask = create_block_mask(lambda b, h, q, k: k < limit, None, None, 100, 100, device)
    for keys in (30, 70):
        limit.fill_(keys) if keys != 30 else None
        check_forward(attend(q, k, v, mask), q, k[:, :keys], v[:, :keys])


@pytest.mark.parametrize("way", ["data", "inference_mode"])
def test_a_write_that_no_version_counter_sees(way, device):
    with torch.inference_mode(way == "inference_mode"):
        (q, k, v), limit = small(device, s=256), torch.tensor(200, device=device)
        counts = torch.ones((1, 1, 2), dtype=torch.int32, device=device)
        blocks = counts.new_tensor([[[[0, 1], [0, 1]]]])
        plain, limited = (
            pytorch.BlockMask.from_kv_blocks(counts, blocks, mask_mod=function)
            for function in (None, lambda b, h, q, k: k < limit)
        )

        def check(mask, keys):
            check_forward(attend(q, k, v, mask), q, k[:, :keys], v[:, :keys])

        check(plain, 128), check(limited, 128)
        counts.data.fill_(2)
        check(plain, 256), check(limited, 200)
        limit.data.fill_(150)
        check(limited, 150)


@pytest.mark.gpu
def test_a_write_by_a_cuda_graph():
    (q, k, v), limit = small("cuda", s=100), torch.tensor(30, device="cuda")
    mask = create_block_mask(lambda b, h, q, k: k < limit, None, None, 100, 100, "cuda")
    limit.add_(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        limit.add_(20)
    for keys in (30, 50, 70):
        check_forward(attend(q, k, v, mask), q, k[:, :keys], v[:, :keys])
        graph.replay()


def test_the_output_has_the_order_of_the_query_in_memory(device):
    given = small(device, hg=4)
    by_token = [x.transpose(1, 2) for x in given]
    out, lse = flex_attention(*by_token, return_lse=True)
    check_forward(out.transpose(1, 2), *given)
    by_head = flex_attention(*(x.contiguous() for x in by_token), return_lse=True)
    assert out.transpose(1, 2).is_contiguous() and by_head[0].is_contiguous()
    torch.testing.assert_close((out, lse), by_head)


def test_an_unchanged_block_mask_is_converted_once(device):
    with torch.inference_mode():
        limit = torch.full((1,), math.nan, device=device).expand(2**40)
        mask = create_block_mask(lambda b, h, q, k: limit[k] != q, 1, 1, 100, 100, device)
        assert ca.masks.from_block_mask(mask, 2, 4) is ca.masks.from_block_mask(mask, 2, 4)


@pytest.mark.thorough
def test_a_function_may_capture_16_tensors(device):
    q, k, v = small(device, s=200)
    tables = [torch.randint(9, (200,), device=device) for _ in range(16)]

    def function(b, h, q, k):
        return (sum(table[k] for table in tables) > 64) | (q == k)

    out = attend(q, k, v, create_block_mask(function, None, None, 200, 200, device))
    check_forward(out, q, k, v, shown=pytorch.create_mask(function, 1, 1, 200, 200, device)[0])


@pytest.mark.thorough
def test_compiled_and_with_one_batch_of_keys(device):
    q, k, v = small(device, s=100)
    mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, 100, 100, device)
    compiled = torch.compile(flex_attention, backend=backend_for(device), fullgraph=True)
    cap = score_mods.softcap(None)
    out = attend(q, k[:1], v[:1], mask, compiled, score_mod=cap)
    check_forward(out, q, k[[0, 0]], v[[0, 0]], causal=True, softcap=1.7)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("enable_gqa", {"enable_gqa": False}),
        ("block_mask.*BlockMask", {"block_mask": "causal"}),
        (
            "block_mask.*s_kv = 64",
            {"block_mask": create_block_mask(pytorch.noop_mask, 1, 1, 64, 65, "cpu")},
        ),
        (
            "block_mask.*1 or 2",
            {"block_mask": create_block_mask(pytorch.noop_mask, 3, 1, 64, 64, "cpu")},
        ),
        ("kernel_options", {"kernel_options": 5}),
        ("return_aux", {"return_aux": pytorch.AuxRequest(lse=True), "return_lse": True}),
    ],
)
def test_bad_arguments(message, options):
    with pytest.raises(ca.AttentionError, match=message):
        flex_attention(*(x.transpose(1, 2) for x in small("cpu")), **{"enable_gqa": True} | options)
