"""`ca.masks.top_k`: on the CPU, on the emulated `sm80` kernels, and on each engine of a GPU."""

import contextlib
import ctypes
import dataclasses
import functools
import inspect
import logging
import math
import shutil

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.engines.cudnn import top_k as frontend
from cudnn_attn.kernels import latent_rows, structs
from cudnn_attn.kernels import top_k as kernels
from cudnn_attn.plans import executor
from cudnn_attn.runtime import faults
from tests.support import formula
from tests.support.cases import CAUSAL, Case, Inputs, packed, padded, reported, sample, small
from tests.support.emulator import emulated

WIDE = {"h": 16, "hg": 1, "top_k": 40}  # a forward gathers for so wide a group
NARROW = {"h": 4, "hg": 2, "top_k": 40}
BY_HEAD = {"pattern_axes": "g"}
MLA = {"h": 16, "hg": 1, "d": 576, "d_v": 512, "top_k": 40}
BAND = {"window": (60, 3), "sink_tokens": 9}
STEP = {"s_q": 2, "s_kv": 200, "inference": True}
QUERIES, KEYS = [19, 1, 0, 7], [150, 64, 9, 0]

GATHERED = {
    "packed": packed(QUERIES, KEYS, spare=3, mask=CAUSAL, sink_logits=True, **WIDE),
    "paged": packed([3, 1, 0, 2], [150, 64, 9, 5], page_size=16, mask=CAUSAL, **NARROW, **BY_HEAD),
    "dense": Case(s_q=11, s_kv=70, mask=CAUSAL, dlse=True, **WIDE),
    "left_padded": Case(
        s_q=12, s_kv=90, spans_q=[(5, 7), (1, 4)], spans_kv=[(20, 70), (3, 50)], mask=BAND, **WIDE
    ),
    "bhsd": Case(s_q=5, s_kv=70, layout="bhsd_bhsd_bhsd", max_scores=True, **NARROW, **BY_HEAD),
    "sbhd": Case(s_q=5, s_kv=70, layout="sbhd_sbhd_sbhd", softcap=3.0, **NARROW),
    "interleaved": Case(s_q=6, layout="bs3hd", h=2, hg=2, top_k=4, **BY_HEAD),
    "shared_keys": padded([3, 2, 3], [70, 9, 50], s_q=3, s_kv=70, kv_batch_index=[1, 0, 1], **WIDE),
    "fp16_and_a_negative_scale": Case(s_q=3, s_kv=70, dtype=torch.float16, scale=-0.3, **WIDE),
    "negative_logits": Case(s_q=9, s_kv=70, logit=-120, **WIDE),
    "many_indices": Case(b=1, s_q=2, s_kv=2500, h=2, hg=1, top_k=2100, inference=True),
    "many_sequences": packed(
        [1, 0, 2] * 25, [9, 3, 20] * 25, inference=True, h=2, hg=1, top_k=8, maxima=True
    ),
    "head_major_pages": padded(
        None, [200, 33], page_size=8, layout="bhsd_bhsd_bhsd", **STEP, **NARROW
    ),
    "fp8_cache": padded(None, [200, 33], fp8_cache=True, head_scales=True, **STEP, **NARROW),
    "token_scales": padded(
        None, [200, 33], page_size=4, fp8_cache=True, token_scales=True, **STEP, **NARROW
    ),
    "mla": padded(None, [200, 33], page_size=64, sink_logits=True, **STEP, **MLA),
    "batch_invariant": Case(b=1, s_q=20, s_kv=70, batch_invariant=True, **NARROW),
}
MASKED = {
    "narrow_packed": packed(
        [150, 1, 0, 65], [200, 64, 9, 65], spare=5, mask=CAUSAL, **NARROW, **BY_HEAD
    ),
    "narrow_dense": Case(s_q=130, s_kv=200, mask=BAND, sink_logits=True, **NARROW),
    "narrow_padded": padded([70, 9], [100, 30], s_q=70, s_kv=100, deterministic=True, **NARROW),
    "bias_and_alibi": packed([70, 9], [100, 30], bias="hq", alibi="h", **WIDE),
    "score_mod": Case(b=1, s_q=30, s_kv=100, score_mod="learned_periods", **WIDE),
    "dropout": Case(b=1, s_q=30, s_kv=100, dropout_p=0.2, **NARROW),
    "odd_head_size": Case(b=1, s_q=3, s_kv=100, d=36, **NARROW),
    "sinks_by_head": padded(
        None, [200, 33], page_size=16, sink_logits=True, **STEP, **NARROW, **BY_HEAD
    ),
}
CASES = GATHERED | MASKED
QUICK = ["packed", "paged", "narrow_packed", "mla"]
NAMES = [*QUICK, *(name for name in CASES if name not in QUICK)]
needs_gxx = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def inputs_of(case, device, **changes):
    """With sharp logits, and values whose mean is not 0."""
    inputs = Inputs(dataclasses.replace(case, **changes), device)
    if case.logit is None:
        inputs.q *= 4
    if not case.fp8_cache:
        inputs.v += 2
    return inputs


def check(case, device, engine, around=contextlib.nullcontext()):  # noqa: B008
    inputs = inputs_of(case, device, engine=engine)
    with around as launched:
        got = inputs.run()
    assert {record.engine for record in ca.cached_plans()} == {engine}
    if device == "cpu" and engine == "sm80":  # it draws the same dropout mask
        inputs.case = dataclasses.replace(case, engine="reference")
    inputs.compare(got)
    return launched


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_engine(name):
    check(dataclasses.replace(CASES[name], batch_invariant=False), "cpu", "reference")


@pytest.mark.parametrize("name", sample(["packed", "paged", "left_padded", "narrow_packed"], 2))
def test_the_torch_engine(name, device, lenient):
    check(CASES[name], device, "torch")


@needs_gxx
@pytest.mark.parametrize("name", sample(NAMES, 3))
def test_emulated_kernels(name, shared_folder):
    launched = check(CASES[name], "cpu", "sm80", emulated(shared_folder))
    assert launched[0] == ("list_rows" if name in GATHERED else "mark_tiles")


@pytest.mark.gpu
@pytest.mark.parametrize("name", sample(NAMES, len(QUICK)))
def test_our_kernels(name, native):
    check(CASES[name], "cuda", native)


def distinct(*shape, keys, device="cpu"):
    return torch.rand(*shape[:-1], keys).argsort()[..., : shape[-1]].to(device, torch.int32)


def expected(q, kv, indices, dout, dtype, sinks=None, **band):
    """The output and the gradients of q and kv, where v is the first columns of k."""
    q, kv = (x.detach().to(dtype).requires_grad_() for x in (q, kv))
    shown = (indices[..., None] == torch.arange(kv.shape[1], device=q.device)).any(3)
    out = torch.stack(
        [
            formula.attend(x, k, k[..., : dout.shape[-1]], shown=seen, sinks=sinks, **band)[0]
            for x, k, seen in zip(q, kv, shown, strict=True)
        ]
    )
    return out, *torch.autograd.grad(out, (q, kv), dout.to(dtype))


def check_latent(attend, device, h=16, d=576, d_v=512, s=24, sinks=None, layout="bshd"):
    q, kv, _ = small(device, s=s, s_kv=s + 50, h=h, hg=1, d=d)
    q, kv, dout = 4 * q, kv + 0.5, torch.randn_like(q[..., :d_v])
    indices = distinct(2, 1, s, 40, keys=s + 50, device=device)
    indices[:, :, 4::9] = indices[..., 5::7] = -1
    axes = ["bshd".index(axis) for axis in layout]  # each of these undoes itself
    x, k = (x.permute(axes).contiguous().requires_grad_() for x in (q, kv))
    out = attend(x, k, ca.masks.top_k(indices), causal=True, sink_logits=sinks, layout=layout)
    got = out, *torch.autograd.grad(out, (x, k), dout.permute(axes))
    exact, rough = (
        expected(q, kv, indices, dout, dtype, sinks, causal=True)
        for dtype in (torch.float64, q.dtype)
    )
    for name, x, *wanted in zip(("out", "dq", "dk"), got, exact, rough, strict=True):
        formula.assert_close(name, x.permute(axes), *wanted, q.dtype)


def latent(q, k, mask, **options):
    return ca.attention(q, k, k[..., :512], mask=mask, **options)


def backward_engines():
    return {record.engine for record in ca.cached_plans() if record.direction == "backward"}


def frontend_formula(
    q, kv, out, dout, lse, attn_sink, topk_idxs, softmax_scale, topk_length, dq, dkv
):
    """What the frontend documents of its backward, and requires of the arguments."""
    sinks, rows = attn_sink, topk_idxs
    assert all(
        x.is_contiguous() for x in (q, kv, out, dout, lse, sinks, rows, topk_length, dq, dkv)
    )
    assert (lse.shape, dq.shape, dkv.shape) == (q.shape[:2], q.shape, kv.shape)
    assert rows.dtype == topk_length.dtype == torch.int32 and rows.shape[1] % 128 == 0
    assert lse.dtype == sinks.dtype == torch.float32 and lse.isfinite().all()
    total = torch.zeros_like(kv, dtype=torch.float32)
    for i, length in enumerate(topk_length.tolist()):
        own = rows[i, :length].long()
        assert (own >= 0).all() and (rows[i, length:] == -1).all()
        k, x, dy = kv[own].float(), q[i].float(), dout[i].float()
        weights = (x @ k.T * softmax_scale - lse[i].logaddexp(sinks)[:, None]).exp()
        dscores = weights * (dy @ k[:, :512].T - (dy * out[i]).sum(1, True)) * softmax_scale
        dq[i] = dscores @ k
        total[own] += dscores.T @ x
        total[own, :512] += weights.T @ dy
    dkv.copy_(total)


@pytest.fixture
def emulated_frontend(shared_folder, monkeypatch):
    """Our kernels' source, and a formula in place of the frontend's kernel."""
    signature = inspect.signature(frontend.frontend_backward())

    def stand_in(*args, **named):
        frontend_formula(**signature.bind(*args, **named).arguments)

    monkeypatch.setattr(frontend, "frontend_backward", lambda: stand_in)
    monkeypatch.setattr(frontend, "_GPUS", (80,))
    with emulated(shared_folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDNN_ATTN_ENGINES", "sm80,cudnn")
        yield


@needs_gxx
@pytest.mark.driver
@pytest.mark.parametrize("layout", sample(["bshd", "bhsd", "sbhd"], 1))
def test_what_the_frontend_is_given(layout, emulated_frontend):
    check_latent(latent, "cpu", s=6, sinks=torch.randn(16) + 6, layout=layout)
    assert backward_engines() == {"cudnn"}


def check_a_ragged_latent_batch(name, device):
    case = dataclasses.replace(CASES[name], **MLA)
    inputs = inputs_of(case, device)
    inputs.v = inputs.k[..., :512]
    leaves = inputs.leaves()
    del leaves["v"]
    given = inputs.arguments(leaves) | {"v": leaves["k"][..., :512]}
    got = inputs.differentiate(leaves, *ca.attention(**given, return_lse=True))
    exact, rough = map(inputs.expected, (torch.float64, case.dtype))
    for each in (exact, rough):
        each["dk"][..., :512] += each["dv"]
    for name, x in got.items():
        formula.assert_close(name, x, exact[name], rough[name], case.dtype)
    assert backward_engines() == {"cudnn"}


@needs_gxx
@pytest.mark.driver
@pytest.mark.parametrize("name", sample(["packed", "left_padded", "shared_keys"], 1))
def test_a_ragged_batch_for_the_frontend(name, emulated_frontend):
    check_a_ragged_latent_batch(name, "cpu")


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("sizes", sample([(16, 576), (64, 512), (128, 576)], 1), ids=str)
def test_the_frontends_backward(sizes, all_engines):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs a Hopper GPU or a B200")
    check_latent(latent, "cuda", *sizes, sinks=torch.randn(sizes[0], device="cuda") + 6)
    assert backward_engines() == {"cudnn"}
    if sizes == (16, 576):  # its kernel is compiled by now
        check_a_ragged_latent_batch("packed", "cuda")


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@pytest.mark.parametrize(("d", "d_v"), [(48, 32), (32, 32)])
def test_k_gets_the_gradient_of_a_v_that_is_its_first_columns(
    backend, d, d_v, fresh_compiler, monkeypatch
):
    kinds, build = [], executor.Executor.build
    monkeypatch.setattr(executor.Executor, "build", lambda *x: kinds.append(x[1]) or build(*x))

    def attend(q, k, mask, **options):
        return ca.attention(q, k, k[..., :d_v], mask=mask, **options)

    attend = torch.compile(attend, fullgraph=True, backend=backend) if backend else attend
    check_latent(attend, "cpu", h=2, d=d, d_v=d_v)
    assert {kind.v_in_k for kind in kinds if kind.backward} == {True}


@pytest.mark.parametrize(
    "values_of",
    [
        lambda k: k.detach()[..., :32].requires_grad_(),
        lambda k: k[..., 32:],
        lambda k: k[..., ::2],
        lambda k: k.flip(1)[..., :32],
    ],
)
def test_any_other_v_has_its_own_gradient(values_of):
    q, k, _ = small("cpu", h=2, hg=1, dtype=torch.float64, grad=True)
    v, indices = values_of(k), distinct(2, 1, 64, 9, keys=64)
    shown = (indices[..., None] == torch.arange(64)).any(3)
    got, wanted = (
        torch.autograd.grad(ca.attention(q, k, v, mask=mask).square().sum(), (k, v))
        for mask in (ca.masks.top_k(indices), shown)
    )
    torch.testing.assert_close(got, wanted)


@pytest.mark.thorough
def test_compiled_with_lengths_that_change(device, fresh_compiler, all_engines):
    sizes = {"h": 16, "d": 64, "d_v": 64}

    @torch.compile(fullgraph=True, dynamic=True)
    def attend(q, k, indices, **options):
        return ca.attention(q, k, k.clone(), mask=ca.masks.top_k(indices), **options)

    for s in (24, 31):
        check_latent(lambda q, k, mask, **x: attend(q, k, mask.indices, **x), device, s=s, **sizes)


@needs_gxx
@pytest.mark.parametrize("name", sample(["paged", "packed", "narrow_packed", "bhsd"], 1))
def test_a_recorded_launch_serves_new_sizes(name, shared_folder, flexible_only, caplog):
    caplog.set_level(logging.DEBUG, "cudnn_attn.launches")
    with emulated(shared_folder):
        for more in (0, 3, 5, 6):
            case = dataclasses.replace(CASES[name], engine="sm80")
            case = dataclasses.replace(case, s_q=case.s_q + more, top_k=case.top_k + more)
            inputs = inputs_of(case, "cpu")
            inputs.compare(inputs.run())
    assert "runs on real tensors" not in caplog.text


def out_of_range(device, rows):
    """Calls with one bad index, and what they must raise."""
    q, k, v = small(device, s=rows, s_kv=200, h=4, hg=2)
    seqs = ca.Padded(None, torch.tensor([200, 90], device=device))
    for bad, message in ((90, "own sequence.*got 90"), (2**31 - 1, "own sequence"), (7, "7 twice")):
        indices = torch.arange(20, dtype=torch.int32, device=device).repeat(2, 1, rows, 1)
        indices[1, 0, rows - 1, 13] = bad
        yield (q, k, v), {"mask": ca.masks.top_k(indices), "seqs": seqs}, f"^indices: .*{message}"


@pytest.mark.parametrize("rows", [2, 70])
def test_a_bad_index_raises(rows, place, lenient):
    device, engine = place
    if engine == "cudnn":
        pytest.skip("it has no forward for top-k keys")
    for tensors, options, message in out_of_range(device, rows):
        with reported(message, device):
            ca.attention(*tensors, **options, engine=engine)


@pytest.fixture
def reported_by_the_emulator(shared_folder, monkeypatch):
    """A function that raises what the kernels have reported."""
    memory = ctypes.create_string_buffer(512)
    word = ctypes.c_int64.from_address(-(-ctypes.addressof(memory) // 256) * 256)

    def reporter(device, fault):
        return 0 if fault is None else ctypes.addressof(word) + 1 + list(Fault).index(fault)

    for module in (kernels, structs):
        monkeypatch.setattr(module, "reporter", reporter)
    monkeypatch.setitem(faults._words, -1, word)
    with emulated(shared_folder):
        yield lambda: faults._raise_reported(-1)
    del memory


@needs_gxx
@pytest.mark.parametrize("rows", [2, 70])
def test_the_kernels_report_a_bad_index(rows, reported_by_the_emulator):
    for tensors, options, message in out_of_range("cpu", rows):
        assert ca.attention(*tensors, **options).isfinite().all()
        with pytest.raises(ca.InvalidInputError, match=message):
            reported_by_the_emulator()


@needs_gxx
def test_the_kernels_report_only_what_is_used(reported_by_the_emulator):
    inputs = inputs_of(CASES["paged"], "cpu")
    given = inputs.for_inference()
    ca.attention(**given)
    reported_by_the_emulator()
    for name, value in (("page_table", -1), ("cu_seqlens_q", 5), ("lens_kv", 161)):
        column = getattr(given["seqs"], name).clone()
        column[int(name == "cu_seqlens_q")] = value
        ca.attention(**given | {"seqs": dataclasses.replace(given["seqs"], **{name: column})})
        with pytest.raises(ca.InvalidInputError, match=f"^{name}: "):
            reported_by_the_emulator()


@needs_gxx
def test_a_repeat_is_found_in_a_long_sequence(reported_by_the_emulator):
    q, k, v = small("cpu", b=1, s=1, s_kv=16, h=2, hg=1)
    seqs = ca.Paged(torch.zeros(1, 20000, dtype=torch.int32), torch.tensor([320000]))
    indices = torch.tensor([[[[5, 5 + 2**17, 5 + 2**18, 319999]]]], dtype=torch.int32)
    ca.attention(q, k, v, mask=ca.masks.top_k(indices), seqs=seqs)
    reported_by_the_emulator()
    indices[..., 0] = 319999
    ca.attention(q, k, v, mask=ca.masks.top_k(indices), seqs=seqs)
    with pytest.raises(ca.InvalidInputError, match="319999 twice"):
        reported_by_the_emulator()


@needs_gxx
def test_a_gather_reads_no_other_key(shared_folder):
    inputs = inputs_of(CASES["dense"], "cpu", inference=True, dlse=False, top_k=3)
    is_named = inputs.shown.any(2).mT[..., None]
    given = inputs.for_inference()
    given |= {name: given[name].where(is_named, math.nan) for name in "kv"}
    with emulated(shared_folder):
        out = ca.attention(**given)
    inputs.compare({"out": out})


@needs_gxx
@pytest.mark.exhaustive
@pytest.mark.parametrize("fp8", [False, True])
def test_a_latent_cache_with_a_query_in_two_parts(fp8, shared_folder):
    inputs = inputs_of(CASES["mla"], "cpu", fp8_cache=fp8)
    given = inputs.for_latent_inference()
    q, q_rope = (x.contiguous() for x in given["q"].split(512, -1))
    with emulated(shared_folder):
        out = ca.attention(**given | {"q": q}, q_rope=q_rope)
    inputs.compare({"out": out})


@needs_gxx
@pytest.mark.exhaustive
def test_k_and_v_in_unlike_layouts(shared_folder):
    inputs = inputs_of(CASES["bhsd"], "cpu", inference=True, max_scores=False)
    inputs.v = inputs.v.transpose(1, 2).contiguous().transpose(1, 2)
    with emulated(shared_folder):
        got = inputs.run()
    inputs.compare(got)


def test_gradients_over_pages():
    inputs = inputs_of(CASES["paged"], "cpu")
    leaves = {"q": inputs.leaves()["q"]}
    results = ca.attention(**inputs.for_inference() | leaves, return_lse=True)
    inputs.compare(inputs.differentiate(leaves, *results))


def test_a_forward_mode_derivative_and_vmap():
    q, k, v = small("cpu", s=9, dtype=torch.float64)
    indices = distinct(3, 2, 2, 9, 4, keys=9)

    def tangent(as_mask):
        def one(indices):
            attend = functools.partial(ca.attention, mask=as_mask(indices))
            return torch.func.jvp(attend, (q, k, v), (q.flip(0), v, k))

        return torch.vmap(one)(indices)

    wanted = tangent(lambda x: (x[..., None] == torch.arange(9)).any(3))
    torch.testing.assert_close(tangent(ca.masks.top_k), wanted)


def test_indices_must_last_until_the_backward():
    q, k, v = small("cpu", grad=True)
    indices = distinct(2, 1, 64, 9, keys=64)
    out = ca.attention(q, k, v, mask=ca.masks.top_k(indices))
    indices.fill_(-1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([[0]], "a tensor"),
        (torch.zeros(2, 1, 64, 1, dtype=torch.int64), "int32"),
        (torch.zeros(64, 1, dtype=torch.int32), r"\(b, 1 or hg, s_q, k\)"),
        (torch.zeros(2, 1, 64, 0, dtype=torch.int32), "k of 1 or more"),
        (torch.zeros(2, 4, 64, 1, dtype=torch.int32), "1 or hg = 2"),
        (torch.zeros(1, 1, 64, 1, dtype=torch.int32), "b = 2"),
        (torch.zeros(2, 1, 63, 1, dtype=torch.int32), "s_q = 64"),
        (torch.zeros(128, 1, 1, dtype=torch.int32), "b = 2"),
        (torch.zeros(2, 1, 64, 1, dtype=torch.int32, device="meta"), "meta"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_indices(indices, message):
    with pytest.raises(ca.InvalidInputError, match=f"^indices: .*{message}"):
        ca.attention(*small("cpu"), mask=ca.masks.top_k(indices))


def test_any_key_is_past_an_empty_cache():
    q, k, v = small("cpu", s=1)
    indices = torch.full((2, 1, 1, 3), -1, dtype=torch.int32)
    assert not ca.attention(q, k[:, :0], v[:, :0], mask=ca.masks.top_k(indices)).any()
    with pytest.raises(ca.InvalidInputError, match=r"^indices: .*own sequence"):
        ca.attention(q, k[:, :0], v[:, :0], mask=ca.masks.top_k(indices + 1))


def test_a_plan(tmp_path):
    q, k, v = small("cpu")
    mask = ca.masks.top_k(distinct(2, 2, 64, 9, keys=64))
    desc = ca.describe(q, k, v, mask=mask)
    assert (desc.top_k, desc.top_k_h) == (128, 2)
    desc.to_file(tmp_path / "top_k.toml")
    assert ca.FADescriptor.from_file(tmp_path / "top_k.toml") == desc
    plan = ca.plan_for(q, k, v, mask=mask)
    assert torch.equal(plan.forward(q, k, v, mask=mask)[0], ca.attention(q, k, v, mask=mask))
    for other in (None, torch.ones(1, 1, 64, 64).bool(), ca.masks.top_k(mask.indices[:, :1])):
        with pytest.raises(ca.InvalidInputError, match=r"^(mask|indices): .*top_k"):
            plan.forward(q, k, v, mask=other)
    with pytest.raises(ca.InvalidInputError, match=r"^mask: .*top_k"):
        ca.plan_for(q, k, v).forward(q, k, v, mask=mask)
    for fields in ({"top_k_h": 4}, {"top_k": 0}, {"mask_b": 1}, {"tree_drafts": 2}):
        with pytest.raises(ca.InvalidInputError, match=r"^top_k"):
            dataclasses.replace(desc, **fields)


@pytest.mark.parametrize(
    ("target", "fields", "forward", "backward"),
    [
        ("h100", {}, "sm90 serving", "cudnn the frontend's"),
        ("b200", {"d": 512, "has_sink_logits": True}, "sm80 serving", "cudnn the frontend's"),
        ("h100", {"d": 512, "deterministic": True}, "sm90 serving", "sm90 backward"),
        ("a100", {"d": 512}, "sm80 serving", "sm80 backward"),
        ("a100", {}, "sm80 serving", "torch"),
        ("h100", {"hg": 64, "d": 192, "d_v": 128}, "sm90 forward", "sm90 backward"),
    ],
)
def test_who_runs_it(target, fields, forward, backward, all_engines):
    sizes = {"b": 1, "h": 64, "hg": 1, "s_q": 16384, "s_kv": 16384, "d": 576, "d_v": 512}
    answer = ca.explain(ca.FADescriptor(**sizes | fields, top_k=640), target=target)
    for found, wanted in ((answer.forward, forward), (answer.backward, backward)):
        assert f"{found.engine} {found.kernel}".startswith(wanted)


@pytest.mark.parametrize("sm", [80, 90, 100])
def test_the_kernels_compile(sm):
    assert kernels.LIST_ROWS.cubin(sm) and latent_rows.WIDEN.cubin(sm)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["paged", "narrow_packed"])
def test_a_replay_reads_new_indices(name, native):
    first, second = (
        inputs_of(CASES[name], "cuda", engine=native, inference=True) for _ in range(2)
    )
    given = first.for_inference()
    ca.attention(**given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ca.attention(**given)
    first.mask.indices.copy_(second.mask.indices)
    first.shown = second.shown
    graph.replay()
    first.compare({"out": out})
