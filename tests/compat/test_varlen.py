"""The adapter for PyTorch's `varlen_attn`, beside the dense formula."""

import inspect
import itertools

import pytest
import torch
from torch.nn.attention import varlen as pytorchs

import cudnn_attn as ca
from cudnn_attn.compat.varlen import varlen_attn
from tests.compat.test_flash_attn_interface import ints, noise
from tests.support import formula
from tests.support.graphs import compiled

LSE = pytorchs.AuxRequest(lse=True)


def bounds_of(lengths, device):
    return ints([0, *itertools.accumulate(lengths)], device)


def check(got, operands, spans, dout=None, **options):
    """`got` is the output, the LSE and any gradients. A span is a sequence's rows and its keys."""
    for rows, keys in spans:
        found, own = [], (rows, keys, keys)
        for dtype in (torch.float64, operands[0].dtype):
            leaves = [x[at].detach().to(dtype) for x, at in zip(operands, own, strict=True)]
            out, lse = formula.attend(*(x.requires_grad_() for x in leaves), **options)
            wanted = () if dout is None else torch.autograd.grad(out, leaves, dout[rows].to(dtype))
            found.append((out, lse, *wanted))
        parts = got[0][rows], got[1][:, rows], *(x[i] for x, i in zip(got[2:], own, strict=False))
        names = ["out", "lse", "dq", "dk", "dv"][: len(found[0])]
        for name, *results in zip(names, parts, *found, strict=True):
            formula.assert_close(name, *results, operands[0].dtype)


def spans_of(*bounds):
    sides = ([slice(*pair) for pair in itertools.pairwise(x.tolist())] for x in bounds)
    return list(zip(*sides, strict=True))


def paged(x, page):
    """A pool with the tokens' pages in reverse, and where each went."""
    pool = x.unflatten(0, (-1, page)).flip(0)
    return pool, torch.arange(len(pool), dtype=torch.int32, device=x.device).flip(0)


def test_it_takes_every_call_that_pytorchs_does():
    ours, theirs = (
        [each.replace(annotation=each.empty) for each in inspect.signature(x).parameters.values()]
        for x in (varlen_attn, pytorchs.varlen_attn)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (9, 0), [5, 7]], ids=str)
@pytest.mark.parametrize("lens_kv", [None, [40, 3, 17, 70]], ids=["self", "cross"])
def test_training(lens_kv, window, device):
    cu_q = bounds_of([33, 20, 0, 64], device)
    cu_k = bounds_of(lens_kv, device) if lens_kv else cu_q
    sizes = (int(cu_q[-1]), 4), *[(int(cu_k[-1]), 2)] * 2
    operands = [noise(device, *size, 64).requires_grad_() for size in sizes]
    options = {"scale": 0.2, "window_size": window, "enable_gqa": True}
    out, lse = varlen_attn(*operands, cu_q, cu_k, 64, 70, return_aux=LSE, **options)
    gradients = torch.autograd.grad(out, operands, dout := torch.randn_like(out))
    sides = [None if side < 0 else side for side in window]
    spans = [span for span in spans_of(cu_q, cu_k) if span[0].start < span[0].stop]
    check((out, lse, *gradients), operands, spans, dout, scale=0.2, window=sides)
    for request in (None, pytorchs.AuxRequest()):
        alone = varlen_attn(*operands, cu_q, cu_k, 64, 70, return_aux=request, **options)
        torch.testing.assert_close(alone, out)


@pytest.mark.parametrize("num_splits", [None, 4])
@pytest.mark.parametrize("page", [0, 16, 24])
def test_a_cache(page, num_splits, device):
    cu_q, cu_k, used = bounds_of([1, 5], device), bounds_of([48, 48], device), [30, 41]
    q, k, v = noise(device, 6, 2, 64), noise(device, 96, 2, 64), noise(device, 96, 2, 64)
    k[30:48] = v[89:] = torch.nan
    options = {"seqused_k": ints(used, device), "num_splits": num_splits, "window_size": (-1, 0)}
    cache = k, v, cu_q, cu_k
    if page:
        (k_pool, table), (v_pool, _) = paged(k, page), paged(v, page)
        cache, options["block_table"] = (k_pool, v_pool, cu_q, None), table.view(2, -1)
    got = varlen_attn(q, *cache, 5, 48, return_aux=LSE, **options)
    check(got, (q, k, v), [(slice(0, 1), slice(0, 30)), (slice(1, 6), slice(48, 89))], causal=True)


def test_one_split_is_batch_invariant(device):
    x, cu = noise(device, 64, 2, 64), bounds_of([20, 44], device)
    if device == "cpu":
        with pytest.raises(ca.UnsupportedError, match="batch_invariant"):
            varlen_attn(x, x, x, cu, cu, 44, 44, num_splits=1)
    else:
        alone = varlen_attn(*[x[:20]] * 3, cu[:2], cu[:2], 20, 20, num_splits=1)
        assert torch.equal(varlen_attn(x, x, x, cu, cu, 44, 44, num_splits=1)[:20], alone)
        assert all(each.descriptor.batch_invariant for each in ca.cached_plans())


CU = ints([0, 20, 64], "cpu")
POOL = torch.zeros(4, 16, 4, 64, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("query", {"query": POOL}),
        ("key", {"key": POOL}),
        ("key", {"key": POOL[0, :, :2], "value": POOL[0, :, :2]}),
        ("key", {"block_table": CU[:2, None], "seqused_k": CU[:2]}),
        ("value", {"value": None}),
        ("cu_seq_q", {"cu_seq_q": CU.float()}),
        ("cu_seq_k", {"cu_seq_k": None}),
        ("cu_seq_k", {"cu_seq_k": CU + 1}),
        ("max_q", {"max_q": -1}),
        ("max_k", {"max_k": 1.5}),
        ("return_aux", {"return_aux": True}),
        ("scale", {"scale": float("nan")}),
        ("window_size", {"window_size": (1, 2, 3)}),
        ("enable_gqa", {"enable_gqa": "yes"}),
        ("seqused_k", {"seqused_k": CU[1:]}),
        ("seqused_k", {"key": POOL, "value": POOL, "block_table": CU[:2, None]}),
        ("block_table", {"key": POOL, "value": POOL, "block_table": CU, "seqused_k": CU[:2]}),
        ("num_splits", {"num_splits": -1}),
    ],
)
def test_a_bad_argument_is_named(name, options):
    given = dict.fromkeys(("query", "key", "value"), POOL.flatten(0, 1))
    given |= {"cu_seq_q": CU, "cu_seq_k": CU, "max_q": 44, "max_k": 44}
    with pytest.raises(ca.InvalidInputError, match=rf"^{name}\b"):
        varlen_attn(**given | options)


def test_it_compiles_whole(device):
    def layer(x, cu):
        return varlen_attn(x, x, x, cu, cu, 44, 44, return_aux=LSE, window_size=(-1, 0))

    inputs = noise(device, 64, 2, 64), CU.to(device)
    assert all(map(torch.equal, compiled(layer, device)(*inputs), layer(*inputs)))
