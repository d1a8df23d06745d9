"""Our Hopper kernels with no GPU: that they compile well, and their wiring."""

import dataclasses
import itertools
import re

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.engines.native import fp8, heuristics, kernels
from cudnn_attn.engines.native.problem import Sizes
from cudnn_attn.engines.native.serving import caches
from cudnn_attn.engines.native.serving import kernels as serving
from cudnn_attn.engines.native.serving.layout import layout_of
from cudnn_attn.engines.native.sm90 import HEAD_CLASSES, SM90
from cudnn_attn.engines.spec import PassKind, Spec
from cudnn_attn.functions.tracing import trace_score_mod
from cudnn_attn.plans import routing
from cudnn_attn.runtime import jit
from cudnn_attn.runtime.compiler import compile_cubin
from tests.api import test_tangents
from tests.engines import test_native_masks, test_native_serving
from tests.engines.test_native import CASES
from tests.support.cases import Case, Inputs, small
from tests.support.stubs import stubbed_launches

OPTIONS = list(itertools.product([False, True], repeat=3))
TERMS = dict.fromkeys(("mask", "table", "max_scores"), True)
TERMS["score_mod"] = trace_score_mod(lambda s, b, h, i, j: s - 0.1 * i, torch.device("cpu")).text


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", OPTIONS, ids=lambda x: "".join(itertools.compress("cab", x)))
@pytest.mark.parametrize("heads", HEAD_CLASSES, ids=lambda heads: heads.d)
def test_no_wgmma_is_serialised(heads, options):
    """The two dtypes differ in one word of an instruction, so they take turns."""
    dtype = (torch.bfloat16, torch.float16)[sum(options) % 2]
    every = [kernels.SCHEDULE, kernels.find_keys(dtype)]
    for has_margin in (False, True):
        chosen = SM90.head_class(heads.d, heads.d_v, has_margin)
        variant = kernels.Variant(SM90, chosen, dtype, *options)
        every += [kernels.forward(variant, tiles) for tiles in chosen.forwards]
        every += [kernels.forward(variant, SM90.in_pairs(chosen).forward)]
        every += [*kernels.split_backward(variant).all, *kernels.splitting(variant)]
        every += kernels.fused(variant).all if heads.fused else []
        every += [kernels.fused(variant, True).dkv] if heads.orders_dq and not variant.bias else []
    for kernel in {(kernel.source, kernel.macros): kernel for kernel in every}.values():
        if kernel.arch or not any(options):
            assert "Performance Loss" not in (report := ptxas_report(kernel)), report
            assert "registers" in report


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("d", "d_v", "used"),
    [(24, 32, 32), (32, 40, None), (72, 80, 80), (64, 88, 96), (96, 104, None), (160, 128, None),
     (160, 136, 160), (64, 192, 192), (200, 64, None)],
)  # fmt: skip
def test_no_column_in_use_is_left_out(d, d_v, used):
    heads = SM90.head_class(d, d_v)
    assert heads.used_columns == used
    for kernel in (
        kernels.split_backward(kernels.Variant(SM90, heads, torch.bfloat16)).all if used else ()
    ):
        assert "Performance Loss" not in (report := ptxas_report(kernel)), report


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*test_native_masks.INSTANTIATIONS][:10])
def test_no_wgmma_is_serialised_by_a_mask_a_table_or_a_score_mod(name):
    inputs = Inputs(Case(**test_native_masks.INSTANTIATIONS[name]), "cpu")
    desc = ca.describe(**inputs.arguments(inputs.leaves()))
    variant = kernels.Variant.of(Spec.of(desc, PassKind(True, dbias=inputs.bias is not None)), SM90)
    every = [kernels.forward(variant, tiles) for tiles in variant.heads.forwards]
    every += kernels.split_backward(variant).all
    every += kernels.fused(variant).all if variant.heads.fused and not variant.table else []
    for kernel in (kernel for kernel in every if kernel.arch):
        assert "Performance Loss" not in (report := ptxas_report(kernel)), report


@pytest.mark.exhaustive
@pytest.mark.parametrize("heads", HEAD_CLASSES, ids=lambda heads: heads.d)
def test_no_wgmma_is_serialised_by_dropout_an_fp32_bias_or_a_tangent(heads):
    plain = kernels.Variant(SM90, SM90.head_class(heads.d, heads.d_v), torch.bfloat16)
    wide = SM90.head_class(heads.d, heads.d_v, False, True, True)
    every = [kernels.tangent(plain)] if heads.tangent else []
    for variant in (
        plain._replace(dropout=True, max_scores=True),
        plain._replace(heads=wide, table=True, wide_bias=True, dbias=True),
    ):
        every += [kernels.forward(variant, variant.heads.forward)]
        every += kernels.split_backward(variant).all
        every += [kernels.fused(variant).dkv] if heads.fused and variant.dropout else []
    for kernel in every:
        assert "Performance Loss" not in (report := ptxas_report(kernel)), report


@pytest.mark.parametrize("name", test_native_masks.CASES)
def test_a_masked_case_reaches_its_kernels(name):
    inputs = Inputs(dataclasses.replace(test_native_masks.CASES[name], engine="sm90"), "cpu")
    with stubbed_launches() as launched:
        inputs.run()
    has_ranges = isinstance(inputs.mask, ca.masks.Mask)
    assert (launched.count("map_mask"), launched.count("map_bias")) == (
        (1, 0) if has_ranges else (0, 2)
    )
    assert {"forward", "backward_dkv"} <= set(launched)


@pytest.mark.exhaustive
@pytest.mark.parametrize("letters", ["", "f", "cat", "catf", "m", "fs", "w"])
@pytest.mark.parametrize("heads", serving.CACHE_CLASSES, ids=lambda heads: heads.d)
def test_no_wgmma_of_a_serving_step_is_serialised(heads, letters):
    dtype = torch.float16 if "c" in letters else torch.bfloat16
    flags = {"depths": "t" in letters, "invariant": letters == "cat"}
    flags |= {"may_narrow": heads.d != 256, "token_scales": "s" in letters}
    flags |= {"short_band": "w" in letters and heads.d == 64}
    flags |= TERMS if "m" in letters else {}
    for kernel in serving.Variant(
        SM90, heads, dtype, *(x in letters for x in "catf"), **flags
    ).kernels:
        if kernel.arch or kernel.entry == "decode" or not letters:
            assert "Performance Loss" not in (report := ptxas_report(kernel)), report
            assert "registers" in report


@pytest.mark.exhaustive
@pytest.mark.parametrize("heads", serving.CACHE_CLASSES, ids=lambda heads: heads.d)
def test_no_wgmma_in_eight_bits_is_serialised(heads):
    sizes = {"b": 2, "h": 4, "s_q": 512, "s_kv": 512, "d": heads.d, "d_v": heads.d_v}
    every = []
    for terms in ({}, {"softcap": 3.0, "mask_b": 1}):
        spec = Spec.of(ca.FADescriptor(**sizes, **terms, fwd_tensor_type="e4m3"), PassKind(False))
        every += serving.Variant.of(spec, SM90, 90).kernels[3:]
        if heads.d <= 256:
            variant = kernels.Variant.of(spec, SM90)
            tiles = variant.heads.forward
            every += [kernels.forward(variant._replace(int8=x), tiles) for x in (False, True)]
            every += [] if terms else fp8.quantizers(heads.d, tiles.block)[:1]
    for kernel in every:
        assert "Performance Loss" not in (report := ptxas_report(kernel)), report


@pytest.mark.parametrize(
    ("dtype", "scales", "wanted"),
    [
        (torch.bfloat16, {}, ["quantize_queries", "quantize_keys", "forward"]),
        (torch.bfloat16, {"q": 1.0, "k": 1.0, "v": 1.0}, ["forward"]),
        (torch.float8_e4m3fn, {}, ["forward"]),
    ],
)
def test_only_wide_inputs_with_no_scale_become_int8(dtype, scales, wanted):
    q, k, v = (x.to(dtype) for x in small("cpu", s=300))
    with stubbed_launches() as launched:
        ca.attention(q, k, v, scales=ca.Scales(**scales), engine="sm90")
    assert [name for name in launched if name != "recast"] == wanted


def ptxas_report(kernel, arch="sm_90"):
    """ptxas reports nothing for a kernel that comes from NVRTC's cache."""
    macros = (f"--define-macro={macro}" for macro in kernel.macros)
    options = [*jit.LANGUAGE, *macros, "--ptxas-options=--verbose", "--no-cache"]
    code = f"{kernel.source.read_text()}\n{kernel._assertions()}"
    return compile_cubin(kernel.source, code, kernel.arch or arch, options)[1]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_case_reaches_its_kernels(name, fused, monkeypatch):
    monkeypatch.setattr(heuristics, "prefers_fused", lambda *_: fused)
    case = dataclasses.replace(CASES[name], engine="sm90")
    with stubbed_launches() as launched:
        Inputs(case, "cpu").run()
    assert {record.engine for record in ca.cached_plans()} == {"sm90"}
    assert launched.count("schedule") == 2 * bool(case.spans_q or case.spans_kv)
    assert "sum_splits" in launched or not name.startswith("split_rows")
    assert launched.count("find_keys") == 2 * (case.bias == "b")
    may_fuse = max(case.d, case.d_v or 0) <= 128 and not (case.bias and case.bias_grad)
    assert {"forward", "init_fused" if fused and may_fuse else "backward_dq"} <= set(launched)


@pytest.mark.parametrize("name", test_tangents.FUSED)
def test_a_tangent_reaches_its_kernel(name):
    inputs = Inputs(dataclasses.replace(test_tangents.FUSED[name], engine="sm90"), "cpu")
    given = inputs.for_inference()
    with stubbed_launches() as launched:
        torch.func.jvp(lambda q: ca.attention(**given | {"q": q}), (inputs.q,), (inputs.q,))
    assert launched.count("tangent") == 1


@pytest.mark.parametrize("name", test_native_serving.CASES)
def test_a_serving_step_reaches_its_kernels(name):
    with stubbed_launches() as launched:
        Inputs(dataclasses.replace(test_native_serving.CASES[name], engine="sm90"), "cpu").run()
    launched = [entry for entry in launched if entry not in ("map_mask", "find_keys")]
    assert re.fullmatch("decode|(schedule_splits )?serving( merge_splits)?", " ".join(launched))
    assert ("schedule_splits" in launched) == bool(
        re.match("(too_)?many_seq|more_heads|mixed", name)
    )
    assert launched == ["decode"] or not re.match("dense|many_splits|one_long_among_d|teams", name)


def test_a_step_that_fills_the_gpu_reserves_nothing_for_splits():
    spec = Spec.of(ca.FADescriptor(b=1, h=32, hg=8, s_q=8192, s_kv=8192, d=128), PassKind(False))
    layouts = [
        layout_of(spec, serving.Variant.of(spec, SM90, 90), Sizes(1, rows, 8192, False), rows, 132)
        for rows in (64, 1024)
    ]
    assert layouts[0].starts[-1] > 2**20 and layouts[1].starts[-1] < 2**12


def test_queries_beyond_the_reach_of_31_bits_are_refused():
    q = torch.empty(0, dtype=torch.bfloat16, device="meta")
    caches.queries("sm90", q.new_empty_strided((2, 4, 64), (2**33, 64, 1)), "thd")
    with pytest.raises(ca.UnsupportedError, match="over 32 GiB"):
        caches.queries("sm90", q.new_empty_strided((2, 4, 64), (2**34, 64, 1)), "thd")


def test_a_kernel_that_does_not_compile_leaves_the_pass_to_cudnn(monkeypatch):
    def fail(*_):
        raise ca.AttentionError("forward.cu did not compile")

    monkeypatch.setattr(kernels, "load", fail)
    with stubbed_launches():
        monkeypatch.setenv("CUDNN_ATTN_ENGINES", "sm90,cudnn")
        ca.attention(*small("cpu"))
    assert [record.engine for record in ca.cached_plans()] == ["cudnn"]


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (3000, {"window": (5000, 0)}),
        (3000, {"causal": True, "align": -500}),
        (3000, {"window": (5000, 5000), "sink_tokens": 4}),
        (700, {"causal": True, "seqs": [100] * 7}),
        (9000, {"window": (400, 0), "seqs": [300] * 30}),
    ],
    ids=str,
)
@pytest.mark.parametrize("engine", ["sm90", "sm80"])
def test_a_deterministic_backward_is_the_same_on_any_plan(engine, length, options, monkeypatch):
    """An exact plan knows that a window hides nothing, and how long a sequence can be."""
    tensors = small("cpu", b=1, s=length, h=8, hg=1, grad=True)
    if "seqs" in options:
        tensors = [x[0] for x in tensors]
        options = options | {"seqs": ca.Packed.from_lengths(options["seqs"], device="cpu")}
    found = []
    for exact_shapes in (3, 0):
        ca.clear_cache()
        monkeypatch.setattr(routing, "EXACT_SHAPES", exact_shapes)
        with stubbed_launches(sent=(sent := [])):
            out = ca.attention(*tensors, **options, deterministic=True, engine=engine)
            sent.clear()
            out.backward(out.detach())
        assert all(x.descriptor.flexible != bool(exact_shapes) for x in ca.cached_plans())
        found.append([(kernel.entry, kernel.macros, config[:4]) for kernel, config, _ in sent])
    assert found[0] == found[1]
