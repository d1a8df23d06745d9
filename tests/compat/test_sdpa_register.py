"""Our kernels behind aten's attention operators.

With no GPU, they are put behind the same operators' CPU key, in front of a stand-in for PyTorch's.
"""

import itertools

import pytest
import torch
from torch.nn import attention, functional
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.utils.flop_counter import FlopCounterMode

import cudnn_attn as ca
from cudnn_attn.compat import sdpa
from cudnn_attn.compat.sdpa import _operators, _passes, _register
from cudnn_attn.runtime.launches import table
from tests.compat.test_flash_attn_interface import ints, noise
from tests.compat.test_varlen import LSE, bounds_of, check, paged, spans_of
from tests.support import formula
from tests.support.graphs import capture, compiled

aten = torch.ops.aten
OPERATORS = [name for name in _operators.KERNELS if hasattr(aten, name)]
BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
families = pytest.mark.parametrize("family", BACKENDS)


class HandedBackError(Exception):
    """With the arguments that PyTorch's kernel got."""


def stand_in(*args, **named):
    raise HandedBackError(args, named)


@pytest.fixture
def on_cpu():
    library = torch.library.Library("aten", "IMPL", "CPU")
    for name in OPERATORS:
        library.impl(name, stand_in)
    activation = _register.Activation("CPU")
    yield activation
    activation.remove()
    library._destroy()


@pytest.fixture
def on_gpu():
    sdpa.register()
    attention.activate_flash_attention_impl("cudnn_attn")
    yield
    if attention.current_flash_attention_impl():
        attention.restore_flash_attention_impl()


@pytest.fixture
def active(device, request):
    request.getfixturevalue("on_cpu" if device == "cpu" else "on_gpu")
    return device


def calls():
    """How many have asked this library for a plan."""
    info = ca.cache_info(all_threads=True)
    return info.hits + info.misses


def dense(family, q, k, v, *, causal=False, bias=None, dropout=0.0, **named):
    """All of the operator's results, for `(b, h, s, d)` tensors."""
    sizes = None, None, q.shape[2], k.shape[2]
    if family == "cudnn":
        return aten._cudnn_attention_forward(q, k, v, bias, *sizes, True, dropout, causal, **named)
    operands = (x.transpose(1, 2) for x in (q, k, v))
    out, *rest = aten._flash_attention_forward(*operands, *sizes, dropout, causal, False, **named)
    return out.transpose(1, 2), *rest


def packed(family, q, k, v, cu_q, cu_k, causal=False, **named):
    sizes = cu_q, cu_k, len(q), 96
    if family == "cudnn":
        return aten._cudnn_attention_forward(q, k, v, None, *sizes, True, 0.0, causal, **named)
    return aten._flash_attention_forward(q, k, v, *sizes, 0.0, causal, False, **named)


def operands_in(order, device, s_q=40, s_kv=56, d_v=64):
    """`(b, h, s, d)` views of tensors whose axes are in `order`. Any "3" has them interleaved."""

    def make(**sizes):
        x = noise(device, *map(({"b": 2, "3": 3} | sizes).get, order))
        x = x.select(order.index("3"), 1) if "3" in order else x
        return x.permute([*map(order.replace("3", "").index, "bhsd")]).requires_grad_()

    return make(h=4, s=s_q, d=64), make(h=2, s=s_kv, d=64), make(h=2, s=s_kv, d=d_v)


def check_dense(out, lse, operands, bias=None, **options):
    """With the gradients, which it returns. Where `lse` is None, the formula's own stands in."""
    gradients = torch.autograd.grad(out, operands, dout := torch.randn_like(out))
    for i in range(len(out)):
        own = [x[i].transpose(0, 1) for x in (out, *gradients, *operands, dout)]
        options["bias"] = None if bias is None else bias.expand(len(out), -1, -1, -1)[i]
        found = formula.attend(*(x.double() for x in own[4:7]), **options)[1]
        found = found if lse is None else lse[i].view_as(found)
        check((own[0], found, *own[1:4]), own[4:7], [(slice(None),) * 2], own[7], **options)
    return gradients


def layouts(results):
    """The stride of an axis of one element means nothing."""
    return [
        (x.dtype, x.shape, [step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1])
        if isinstance(x, torch.Tensor)
        else x
        for x in results
    ]


def on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


@families
@pytest.mark.parametrize(("s_q", "s_kv"), [(40, 56), (56, 40), (1, 56)])
@pytest.mark.parametrize("order", ["bhsd", "bshd", "sbhd", "bs3hd", "hbsd"])
def test_a_dense_batch(order, s_q, s_kv, family, active):
    """The two families have their diagonals in different corners."""
    operands = operands_in(order, active, s_q, s_kv)
    causal = s_q > 1 or family == "flash"
    out, lse, *_ = dense(family, *operands, causal=causal, scale=0.2)
    align = "top_left" if family == "cudnn" else "bottom_right"
    gradients = check_dense(out, lse, operands, causal=causal, scale=0.2, align=align)
    like = map(torch.empty_like, map(on_meta, (operands[0], *operands)))
    assert layouts((out, *gradients)) == layouts(like) and calls() == 2


@pytest.mark.parametrize("order", ["bhsd", "bshd", "sbhd", "bs3hd", "hbsd"])
def test_only_results_in_an_unusual_order_are_copied(order, on_cpu, monkeypatch):
    copies, copy = [], _passes._copy_in_order
    monkeypatch.setattr(_passes, "_copy_in_order", lambda *x: copies.append(x) or copy(*x))
    for family in BACKENDS:
        dense(family, *operands_in(order, "cpu"))[0].sum().backward()
    assert len(copies) == (8 if order == "hbsd" else 0)


@pytest.mark.parametrize("window", [(7, 0), (-1, 3), (5, None)], ids=str)
def test_a_window(window, active):
    operands = operands_in("bshd", active)
    out, lse, *_ = dense(
        "flash", *operands, window_size_left=window[0], window_size_right=window[1]
    )
    check_dense(out, lse, operands, window=[None if side == -1 else side for side in window])


@pytest.mark.parametrize("shape", [(40, 56), (1, 40, 56), (2, 4, 40, 56), (2, 1, 1, 56), (40, 1)])
@pytest.mark.parametrize("is_expanded", [False, True])
def test_a_bias(shape, is_expanded, active):
    operands, bias = operands_in("bshd", active, d_v=32), noise(active, *shape)
    whole = bias.expand(2, 4, 40, 56)
    out, lse, *_ = dense("cudnn", *operands, bias=whole if is_expanded else bias)
    check_dense(out, lse, operands, whole)


@families
def test_sizes_that_keep_changing_take_no_new_recording(family, active, monkeypatch):
    recorded, record = [], table._record
    monkeypatch.setattr(table, "_record", lambda *x: recorded.append(x[0]) or record(*x))
    for s in (*range(33, 42), 42):
        recorded.clear()
        operands = operands_in("bshd", active, s, s + 3)
        bias = noise(active, 2, 1, 1, s + 3) if family == "cudnn" else None
        out, lse, *_ = dense(family, *operands, bias=bias)
        check_dense(out, lse, operands, bias)
    assert not [x for x in recorded if x.__module__ == _passes.__name__]


@families
@pytest.mark.parametrize("lens_kv", [None, [40, 3, 70]], ids=["self", "cross"])
def test_a_packed_batch(lens_kv, family, active):
    cu_q = bounds_of([33, 20, 64], active)
    cu_k = bounds_of(lens_kv, active) if lens_kv else cu_q
    sizes = (int(cu_q[-1]), 4), *[(int(cu_k[-1]), 2)] * 2
    operands = [noise(active, *size, 64).requires_grad_() for size in sizes]
    out, lse, *_ = packed(family, *operands, cu_q, cu_k, causal=True)
    gradients = torch.autograd.grad(out, operands, dout := torch.randn_like(out))
    options = {"causal": True, "align": "top_left" if family == "cudnn" else "bottom_right"}
    check((out, lse, *gradients), operands, spans_of(cu_q, cu_k), dout, **options)


def needs(name, argument):
    known = getattr(aten, name).default._schema.arguments if name in OPERATORS else ()
    if argument not in [each.name for each in known]:
        pytest.skip(f"this PyTorch has no {name} with {argument}")


@families
@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("page", [0, 16])
def test_a_cache(page, into, family, active):
    name = f"_{family}_attention_forward" + "_no_dropout_inplace" * into
    needs(name, "block_table" if page else "seqused_k")
    cu_q, cu_k = bounds_of([1, 5], active), bounds_of([48, 48], active)
    q, k, v = noise(active, 6, 4, 64), noise(active, 96, 2, 64), noise(active, 96, 2, 64)
    cache, named = (k, v), {"seqused_k": ints([30, 41], active)}
    if page:
        (k_pool, pages), (v_pool, _) = paged(k, page), paged(v, page)
        cache, named["block_table"] = (k_pool, v_pool), pages.view(2, -1)
    causal = family == "flash" or _operators._ALIGNS_CACHES
    if into:
        out = noise(active, 6, 2, 4, 64)[:, 0]
        flags = (0.0, causal, False) if family == "flash" else (causal,)
        lse = getattr(aten, name)(out, q, *cache, cu_q, cu_k, 5, 48, *flags, **named)
    else:
        out, lse, *_ = packed(family, q, *cache, cu_q, cu_k, causal, **named)
    spans = [(slice(0, 1), slice(0, 30)), (slice(1, 6), slice(48, 89))]
    check((out, lse), (q, k, v), spans, causal=causal)


def test_one_split_is_batch_invariant(active):
    needs("_flash_attention_forward", "num_splits")
    operands = operands_in("bshd", active)
    if active == "cpu":  # which has no such engine
        with pytest.raises(HandedBackError):
            dense("flash", *operands, num_splits=1)
    else:
        dense("flash", *operands, num_splits=1)
        assert [x.descriptor.batch_invariant for x in ca.cached_plans()] == [True]


def test_a_gradient_of_the_lse(active):
    needs("_flash_attention_backward", "grad_logsumexp")
    operands = [x.transpose(1, 2) for x in operands_in("bshd", active)]
    out, lse = ca.attention(*operands, return_lse=True)
    dout, dlse = torch.randn_like(out), torch.randn_like(lse)
    rest = None, None, 40, 56, 0.0, False, lse, lse
    with torch.no_grad():
        got = aten._flash_attention_backward(dout, *operands, out, lse, *rest, grad_logsumexp=dlse)
    torch.testing.assert_close(got, torch.autograd.grad((out, lse), operands, (dout, dlse)))


@pytest.mark.parametrize("order", ["bhsd", "bshd", "sbhd", "bs3hd"])
@pytest.mark.parametrize(("family", "d_v"), [("flash", 64), ("cudnn", 64), ("cudnn", 32)])
def test_sdpas_own_operators_lead_here_and_match_their_meta_kernels(family, d_v, order, on_cpu):
    """Their CUDA kernels only pass the tensors on, so they run on a CPU's too."""
    name = f"_scaled_dot_product_{family}_attention"
    operands = [x.detach() for x in operands_in(order, "cpu", d_v=d_v)]

    def run(name, *args):
        operator, keys = getattr(aten, name).default, torch.DispatchKeySet(torch.DispatchKey.CUDA)
        found = torch.library.get_kernel(operator, "CUDA").call_boxed(keys, *args)
        meta = operator(*(on_meta(x) if isinstance(x, torch.Tensor) else x for x in args))
        assert layouts(found) == layouts(meta)
        return found

    out, lse, *rest = run(name, *operands, *(None, True) * (family == "cudnn"))
    sizes, rng = rest[:4], rest[4:6]
    saved = (*rng, None, *sizes, 0.0, False) if family == "cudnn" else (*sizes, 0.0, False, *rng)
    dout = torch.randn_like(out)
    gradients = run(f"{name}_backward", dout, *operands, out, lse, *saved)
    assert calls() == 2
    for i in range(2):
        own = [x[i].transpose(0, 1) for x in (out, *gradients, *operands, dout)]
        check((own[0], lse[i].view(4, -1), *own[1:4]), own[4:7], [(slice(None),) * 2], own[7])


REFUSED = {
    "dropout": lambda q, k, v: dense("flash", q, k, v, dropout=0.1),
    "cudnn's dropout": lambda q, k, v: dense("cudnn", q, k, v, dropout=0.1),
    "a debug mask": lambda q, k, v: dense("cudnn", q, k, v, return_debug_mask=True),
    "alibi": lambda q, k, v: dense("flash", q, k, v, alibi_slopes=torch.ones(4)),
    "dense seqused_k": lambda q, k, v: dense("flash", q, k, v, seqused_k=ints([3, 4], "cpu")),
    "fp32": lambda *x: dense("flash", *(each.float() for each in x)),
    "no keys": lambda q, k, v: dense("cudnn", q, k[:, :, :0], v[:, :, :0]),
    "heads of v": lambda q, k, v: dense("cudnn", q, k, v[:, :1]),
    "a bad batch": lambda q, k, v: dense("flash", q, k[:1], v[:1]),
    "a bad bias": lambda q, k, v: dense("cudnn", q, k, v, bias=q[0, 0].detach()),
    "three axes": lambda q, k, v: dense("cudnn", q[0], k[0], v[0]),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_we_refuse_is_handed_back(case, on_cpu):
    for _ in range(2):
        with pytest.raises(HandedBackError):
            REFUSED[case](*operands_in("bshd", "cpu"))


@families
def test_a_backward_with_dropout_is_handed_back_with_its_arguments(family, on_cpu):
    q, k, v = (x.detach() for x in operands_in("bshd", "cpu"))
    sizes, rng = (None, None, 40, 56, 0.1, True), (torch.ones(()), torch.ones(()))
    args = (
        q,
        q,
        k,
        v,
        q,
        q[..., 0],
        *((*sizes, *rng) if family == "flash" else (*rng, None, *sizes)),
    )
    with pytest.raises(HandedBackError) as caught:
        getattr(aten, f"_{family}_attention_backward")(*args, scale=0.5)
    got, named = caught.value.args
    assert all(x is y or x == y for x, y in zip(got, args, strict=True))
    assert named == {"scale": 0.5}


def test_a_call_that_no_engine_takes_is_handed_back(on_cpu, monkeypatch):
    monkeypatch.setenv("CUDNN_ATTN_ENGINES", "sm90")
    with pytest.raises(HandedBackError):
        dense("flash", *operands_in("bshd", "cpu"))


def test_an_engine_that_calls_aten_gets_pytorchs_kernel(on_cpu, monkeypatch):
    operands = operands_in("bshd", "cpu")
    with monkeypatch.context() as patch, pytest.raises(HandedBackError):
        patch.setattr(ca, "attention", lambda *_, **__: dense("flash", *operands))
        dense("cudnn", *operands)
    check_dense(*dense("cudnn", *operands)[:2], operands)


def test_a_bad_length_is_not_swallowed(on_cpu):
    x, cu = noise("cpu", 64, 2, 64), ints([0, 30, 70], "cpu")
    with pytest.raises(ca.InvalidInputError, match=r"^cu_seqlens_q"):
        packed("flash", x, x, x, cu, cu)


@families
def test_the_modes_around_a_call_change_nothing(family, active):
    operands = [x.detach().half() for x in operands_in("bshd", active, 40, 40)]
    operands[1:] = [x.repeat_interleave(2, 1) for x in operands[1:]]
    wanted = dense(family, *operands)[0]
    modes = torch.inference_mode(), FlopCounterMode(display=False)
    for mode in (*modes, torch.autocast(active, torch.bfloat16)):
        with mode:
            assert torch.equal(dense(family, *operands)[0], wanted)


@families
def test_expanded_operands_get_results_like_the_meta_kernels(family, active):
    operands = [x[:1].detach().expand_as(x).requires_grad_() for x in operands_in("bshd", active)]
    out, lse, *_ = dense(family, *operands)
    found = out, *check_dense(out, lse, operands)
    like = [on_meta(x) for x in (operands[0], *operands)]
    if family == "flash":
        found, like = ([x.transpose(1, 2) for x in each] for each in (found, like))
    assert layouts(found) == layouts(map(torch.empty_like, like))


def test_it_runs_under_torch_func(active):
    q, k, v = operands_in("bshd", active)
    wanted = torch.autograd.grad(dense("flash", q, k, v)[0].sum(), q)[0]
    got = torch.func.grad(lambda x: dense("flash", x, k, v)[0].sum())(q.detach())
    torch.testing.assert_close(got, wanted)


def test_removing_it_brings_pytorchs_kernels_back(on_cpu):
    operands = operands_in("bshd", "cpu")
    out = dense("flash", *operands)[0]
    on_cpu.remove()
    for call in (lambda: dense("cudnn", *operands), out.sum().backward):
        with pytest.raises(HandedBackError):
            call()


@pytest.mark.filterwarnings("error")
def test_pytorchs_registry_activates_and_restores_it():
    def kernels():
        return [repr(torch.library.get_kernel(f"aten::{name}", "CUDA")) for name in OPERATORS]

    before = kernels()
    sdpa.register(), sdpa.register()
    assert "cudnn_attn" in attention.list_flash_attention_impls() and kernels() == before
    try:
        for _ in range(2):
            attention.activate_flash_attention_impl("cudnn_attn")
            assert attention.current_flash_attention_impl() == "cudnn_attn"
            assert not set(kernels()) & set(before)
    finally:
        attention.restore_flash_attention_impl()
    assert kernels() == before


def test_every_argument_of_this_pytorch_is_taken_or_known_to_be_refused():
    schemas = (getattr(aten, name).default._schema for name in OPERATORS)
    names = {argument.name for argument in itertools.chain(*(x.arguments for x in schemas))}
    assert names - _operators._TAKEN == {"dropout_p", "return_debug_mask", "alibi_slopes"}


def causal_sdpa(q, k, v, **options):
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True, **options
    )


@pytest.mark.gpu
@families
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("order", ["bhsd", "bshd"])
def test_sdpa_runs_here(order, compiles, family, on_gpu, fresh_compiler):
    operands = operands_in(order, "cuda", 128, 128)
    with sdpa_kernel(BACKENDS[family]):
        out = (compiled(causal_sdpa, "cuda") if compiles else causal_sdpa)(*operands)
        check_dense(out, None, operands, causal=True)
    assert calls() == 2


@pytest.mark.gpu
def test_sdpa_with_a_mask_runs_here(on_gpu):
    operands, bias = operands_in("bshd", "cuda", 128, 128), noise("cuda", 2, 1, 128, 128)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = functional.scaled_dot_product_attention(*operands, bias, enable_gqa=True)
    check_dense(out, None, operands, bias)
    assert calls() == 2


@pytest.mark.parametrize("compiles", [False, True])
def test_pytorchs_varlen_attn_runs_here(compiles, active, fresh_compiler):
    def layer(*operands):
        out, lse = varlen.varlen_attn(
            *operands, cu, cu, 64, 64, return_aux=LSE, window_size=(-1, 0)
        )
        return out, lse.detach()

    cu = bounds_of([33, 20, 64], active)
    operands = [noise(active, 117, 2, 64).requires_grad_() for _ in "qkv"]
    out, lse = (compiled(layer, active) if compiles else layer)(*operands)
    gradients = torch.autograd.grad(out, operands, dout := torch.randn_like(out))
    check((out, lse, *gradients), operands, spans_of(cu, cu), dout, causal=True)
    assert calls() == 2


@pytest.mark.gpu
@families
def test_dropout_stays_pytorchs_in_both_passes(family, on_gpu):
    operands, found = operands_in("bshd", "cuda", 128, 128), []
    for restores in (False, True):
        if restores:
            attention.restore_flash_attention_impl()
        torch.manual_seed(1)
        with sdpa_kernel(BACKENDS[family]):
            out = causal_sdpa(*operands, dropout_p=0.3)
        found.append((out, *torch.autograd.grad(out, operands, torch.ones_like(out))))
    torch.testing.assert_close(*found)
    assert torch.equal(found[0][0], found[1][0]) and calls() == 0


@pytest.mark.gpu
@families
@pytest.mark.parametrize("ours", ["forward", "backward"])
def test_a_backward_may_run_on_the_other_side(ours, family, on_gpu):
    operands = operands_in("bshd", "cuda", 128, 128)
    if ours == "backward":
        attention.restore_flash_attention_impl()
    with sdpa_kernel(BACKENDS[family]):
        out = causal_sdpa(*operands)
    if ours == "backward":
        attention.activate_flash_attention_impl("cudnn_attn")
    else:
        attention.restore_flash_attention_impl()
    check_dense(out, None, operands, causal=True)
    assert calls() == 1


@pytest.mark.gpu
def test_the_torch_engine_does_not_come_back_here(on_gpu, lenient, monkeypatch):
    monkeypatch.setenv("CUDNN_ATTN_ENGINES", "torch")
    operands = operands_in("bshd", "cuda", 128, 128)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        check_dense(causal_sdpa(*operands), None, operands, causal=True)
    assert calls() == 2


@pytest.mark.gpu
@families
def test_a_captured_call_follows_its_inputs(family, on_gpu):
    operands = [x.detach() for x in operands_in("bshd", "cuda", 128, 128)]
    with sdpa_kernel(BACKENDS[family]):
        graph, out = capture(lambda: causal_sdpa(*operands))
        operands[0].normal_()
        graph.replay()
        torch.testing.assert_close(out, causal_sdpa(*operands))
    assert calls() == 3
