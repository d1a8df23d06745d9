"""Values out of range raise, on every engine, and bounds are only hints."""

import functools

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.compat.flash_attn import flash_attn_varlen_func
from tests.support.cases import CAUSAL, Inputs, check_forward, packed, reported, small

pytestmark = pytest.mark.usefixtures("lenient")


def columns(values, device):
    return {n: torch.tensor(x, device=device) if type(x) is list else x for n, x in values.items()}


BAD_BATCHES = [
    (ca.Packed, {"cu_seqlens_q": [0, 50, 40]}, "cu_seqlens_q.*got 40 at index 2"),
    (ca.Packed, {"cu_seqlens_q": [30, 34, 0]}, "cu_seqlens_q.*got 0 at index 2"),
    (ca.Packed, {"cu_seqlens_q": [0, 9], "cu_seqlens_kv": [0, 65]}, "cu_seqlens_kv.*65 at index 1"),
    (ca.Packed, {"cu_seqlens_q": [0, 9, 64], "used_q": [10, 5]}, "used_q.*got 10 at index 0"),
    (ca.Padded, {"lens_q": [99, 8]}, "lens_q.*got 99 at index 0"),
    (ca.Padded, {"lens_q": [64, -1]}, "lens_q.*got -1 at index 1"),
    (ca.Padded, {"lens_kv": [64, 9], "starts_kv": [1, 0]}, "lens_kv.*got 64 at index 0"),
    (ca.Padded, {"starts_q": [0, 65]}, "starts_q.*got 65 at index 1"),
    (ca.Padded, {"kv_batch_index": [2, 0]}, "kv_batch_index.*got 2 at index 0"),
]


@pytest.mark.parametrize("training", [False, True])
def test_a_bad_length_is_named(training, place):
    device, engine = place
    tensors = small(device, grad=training)
    for kind, values, message in BAD_BATCHES:
        given = [x[0] if kind is ca.Packed else x for x in tensors]
        with reported(f"^{message}", device):
            ca.attention(*given, seqs=kind(**columns(values, device)), engine=engine)


@pytest.mark.parametrize("s_q", [1, 3, 150])
def test_a_page_must_be_in_the_pool_only_if_it_is_seen(s_q, place):
    device, engine = place
    q, pool = small(device, s=s_q)[0], small(device, b=40, s_kv=16)[1:]
    table = torch.arange(40, dtype=torch.int32, device=device).view(2, 20)
    lens = torch.tensor([300, 0], device=device)
    attend = functools.partial(ca.attention, q, *pool, window=(40, 0), engine=engine)
    table[0, 0] = table[0, 19] = table[1] = -1  # behind the window, past the length, and idle
    out = attend(seqs=ca.Paged(table, lens))
    ca.synchronize()
    check_forward(out[:1], q[:1], *(x.flatten(0, 1)[None, :300] for x in pool), window=(40, 0))
    for entry, page in ((17, -1), (18, 40)):
        bad = table.clone()
        bad[0, entry] = page
        with reported(f"^page_table.*got {page}", device):
            attend(seqs=ca.Paged(bad, lens))
    with reported("^lens_kv.*got 321 at index 1", device):
        attend(seqs=ca.Paged(table.clamp(min=0), lens + torch.tensor([0, 321], device=device)))


@pytest.mark.parametrize("shape", [(1, 1, 30, 40), (1, 1, 40, 30), (2, 1, 1, 30)])
def test_a_packed_bias_that_is_too_small(shape, place):
    device, engine = place
    q, k, v = (x[0] for x in small(device))
    seqs = ca.Packed(torch.tensor([0, 24, 64], device=device))
    with reported("^bias.*got 40 in sequence 1", device):
        ca.attention(q, k, v, seqs=seqs, bias=q.new_zeros(shape), engine=engine)


@pytest.mark.parametrize("maxima", [(100, 100), (99, 700), (1, 1)])
@pytest.mark.parametrize("mask", [CAUSAL, {"window": (50, 0)}], ids=["causal", "window"])
def test_a_bound_never_cuts(maxima, mask, place):
    """The result is whole, unless the engine needs the bound or it has ruled out the mask."""
    device, engine = place
    inputs = Inputs(packed([100, 60], [700, 300], mask=mask, engine=engine), device)
    bounds = inputs.seqs.cu_seqlens_q, inputs.seqs.cu_seqlens_kv
    inputs.seqs = ca.Packed(*bounds, max_len_q=maxima[0], max_len_kv=maxima[1])
    if engine in ("cudnn", "torch") or maxima == (1, 1):
        with reported("^max_len_", device):
            inputs.run()
    else:
        inputs.compare(inputs.run())


def test_flash_attns_bounds_are_hints(device, all_engines):
    inputs = Inputs(packed([100, 60], [700, 300], mask=CAUSAL), device)
    bounds = inputs.seqs.cu_seqlens_q, inputs.seqs.cu_seqlens_kv
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm90 needs no bounds")
    for maxima in ((100, 100), (99, 700)):
        out = flash_attn_varlen_func(inputs.q, inputs.k, inputs.v, *bounds, *maxima, causal=True)
        inputs.compare({"out": out})


@pytest.mark.parametrize("compiles", [False, True])
def test_the_helpers_name_their_values(compiles, device):
    x, table = torch.ones(2, 1, 4, device=device), torch.ones(9, 2, device=device)
    lens = torch.tensor([3, 9], device=device)
    rows = lens.view(1, 1, 2, 1)
    calls = {
        "rotary_cos.*position 9": lambda: ca.rotate(x, lens, table, table),
        "lens.*9": lambda: ca.padding.offsets(lens, 8, total=12),
        "total": lambda: ca.padding.offsets(lens, 9, total=11),
        "length": lambda: ca.masks.documents(lens, length=11).to_dense(),
        "startend_row_indices.*9": lambda: ca.masks.from_flashmask(rows, True, 8).to_dense(),
    }
    for message, call in calls.items():
        with reported(f"^{message}", device):
            (torch.compile(call, backend="aot_eager", fullgraph=True) if compiles else call)()


@pytest.mark.gpu
def test_the_next_call_raises_once_and_a_replay_reports(all_engines):
    q, k, v = small("cuda")
    lens = torch.tensor([64, 8], device="cuda")
    attend = functools.partial(ca.attention, q, k, v, seqs=ca.Padded(lens))
    wanted = attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        attend()
    for launch in (attend, graph.replay):
        lens[1] = 99
        launch()
        lens[1] = 8
        torch.cuda.synchronize()
        with pytest.raises(ca.InvalidInputError, match=r"^lens_q.*99 at index 1.*earlier call"):
            ca.attention(q, k, v)
        assert torch.equal(attend(), wanted)


def test_check_mode_raises_in_the_call(device, monkeypatch):
    monkeypatch.setenv("CUDNN_ATTN_CHECK", "1")
    with pytest.raises(ca.InvalidInputError, match=r"^lens_q.*got 99 at index 1$"):
        ca.attention(*small(device), seqs=ca.Padded(torch.tensor([3, 99], device=device)))


def test_synchronize_names_a_bad_device():
    ca.synchronize("cpu")
    with pytest.raises(ca.InvalidInputError, match=r"^device"):
        ca.synchronize("gpu")


@pytest.mark.gpu
def test_a_batch_with_no_keys_can_be_captured(all_engines):
    q, k, v = (x[0] for x in small("cuda"))
    seqs = ca.Packed(*torch.tensor([[0, 24, 64], [0, 0, 0]], device="cuda"))

    def step():
        leaves = [x.detach().requires_grad_() for x in (q, k[:0], v[:0])]
        out = ca.attention(*leaves, seqs=seqs, causal=True, deterministic=True)
        return out, *torch.autograd.grad(out, leaves, q)

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    graph.replay()
    assert not any(x.any() for x in results)
