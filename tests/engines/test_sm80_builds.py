"""The `sm80` kernels compile for each GPU, within its smem and with few spills. It needs no GPU."""

import copy
import functools
import itertools
import re

import pytest
import torch

from cudnn_attn.engines.native import kernels
from cudnn_attn.engines.native.serving import kernels as serving
from cudnn_attn.engines.native.sm80 import HEAD_CLASSES, SM80
from cudnn_attn.functions.tracing import trace_score_mod
from tests.engines.test_sm90_builds import TERMS, ptxas_report
from tests.support import score_mods

MOST_SMEM, SMEM_OF_AN_SM, RESERVED = 99 * 1024, 100 * 1024, 1024  # on sm_86, sm_89 and sm_120
MOST_SPILLED = 512  # bytes of a thread's stack
DTYPES = torch.bfloat16, torch.float16
HEAD_SIZES = 32, 64, 80, 96, 128, 160, 192, 256, 512
BIASES = {}, {"bias": True}, {"table": True}, {"table": True, "dbias": True}


def choices(*names):
    return [
        dict(zip(names, x, strict=True))
        for x in itertools.product([False, True], repeat=len(names))
    ]


def training_kernels(d, dtype, flags):
    flags = {name: on for name, on in flags.items() if on}
    if flags.get("score_mod"):
        function = score_mods.learned_buckets(torch.ones(4, 65, requires_grad=True))
        flags = flags | {"score_mod": trace_score_mod(function, torch.device("cpu")).text}
    variant = kernels.Variant(SM80, SM80.head_class(d, d), dtype, **flags)
    has_fused = variant.heads.fused and not variant.table
    every = [kernels.forward(variant, variant.heads.forward), *kernels.split_backward(variant).all]
    return every + (kernels.fused(variant).all if has_fused else [])


def serving_kernels(heads, dtype, flags, sm=80):
    flags = flags | {"depths": flags.get("tree") and flags.get("alibi")}
    flags = {name: bool(x) for name, x in flags.items()}
    return serving.Variant(
        SM80, heads, dtype, smem_kib={80: 164, 100: 228}.get(sm, 100), **flags
    ).kernels


TRAINING = [
    bias | rest for bias in BIASES for rest in choices("softcap", "alibi", "mask", "score_mod")
]
SERVING = choices("softcap", "alibi", "tree", "fp8", "invariant")


def test_every_instantiation_fits_an_rtx_card():
    """Each kernel asserts, as it compiles, that its `SharedStorage` fits its launch's smem."""
    every = [training_kernels(d, DTYPES[0], flags) for d in HEAD_SIZES for flags in BIASES]
    every += [serving_kernels(x, DTYPES[0], y, 86) for x in serving.CACHE_CLASSES for y in SERVING]
    every += [[kernels.tangent(kernels.Variant(SM80, x, DTYPES[0]))] for x in HEAD_CLASSES[:3]]
    for kernel in itertools.chain(*every):
        macros = dict(macro.split("=", 1) for macro in kernel.macros)
        assert kernel.shared_bytes <= MOST_SMEM
        assert (
            min(int(macros.get("CTAS_PER_SM", 1)), 2) * (kernel.shared_bytes + RESERVED)
            <= SMEM_OF_AN_SM
        )


def compile_each(every, sm):
    for kernel in every:
        if kernel.portable:
            compile_one(kernel, sm)


@functools.cache
def compile_one(kernel, sm):
    report = ptxas_report(kernel, f"sm_{sm}")
    static = max(map(int, re.findall(r"(\d+) bytes smem", report)), default=0)
    assert kernel.shared_bytes + static <= MOST_SMEM, report
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) <= MOST_SPILLED, report


def name_of(flags):
    return "-".join(name for name, on in flags.items() if on) or "plain"


@pytest.mark.exhaustive
@pytest.mark.parametrize("d", [x.d for x in HEAD_CLASSES])
def test_each_head_class_compiles_with_no_option_and_with_all(d):
    compile_each(training_kernels(d, DTYPES[0], TRAINING[0]), 80)
    compile_each(training_kernels(d, DTYPES[1], TRAINING[-1]), 80)


@pytest.mark.exhaustive
@pytest.mark.parametrize("heads", HEAD_CLASSES, ids=lambda heads: heads.d)
def test_dropout_an_fp32_bias_terms_over_pages_and_the_tangent_compile(heads):
    flags = dict.fromkeys(("dropout", "max_scores", "bias", "wide_bias", "dbias"), True)
    compile_each(training_kernels(heads.d, DTYPES[0], flags), 80)
    variant = kernels.Variant(SM80, heads, DTYPES[0])
    compile_each([kernels.tangent(variant)] if heads.tangent else [], 80)
    of_cache = serving.cache_class(heads.d, heads.d_v)
    compile_each(serving.Variant(SM80, of_cache, DTYPES[0], smem_kib=164, **TERMS).kernels, 80)
    compile_each(serving_kernels(of_cache, DTYPES[0], {"fp8": True, "token_scales": True}), 80)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", TRAINING, ids=name_of)
def test_each_combination_compiles_at_some_head_size(flags):
    number = TRAINING.index(flags)
    compile_each(training_kernels(HEAD_SIZES[number % 9], DTYPES[number // 9 % 2], flags), 80)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", SERVING, ids=name_of)
def test_serving_kernels_compile_for_an_a100(flags):
    number, classes = SERVING.index(flags), serving.CACHE_CLASSES
    is_main = not any(on for name, on in flags.items() if name != "fp8") or all(flags.values())
    for heads in classes if is_main else [classes[number % 5]]:
        compile_each(serving_kernels(heads, DTYPES[number // 5 % 2], flags), 80)


@pytest.mark.exhaustive
@pytest.mark.parametrize("sm", [86, 89, 100, 120])
def test_a_sample_compiles_for_the_other_gpus(sm):
    compile_each(training_kernels(128, DTYPES[0], {"mask": True, "score_mod": True}), sm)
    compile_each(training_kernels(256 if sm < 100 else 512, DTYPES[1], BIASES[-1]), sm)
    for heads in serving.CACHE_CLASSES[1::3]:
        compile_each(serving_kernels(heads, DTYPES[0], {"fp8": True, "tree": True}, sm), sm)


@pytest.mark.exhaustive
def test_hopper_gets_an_a100s_instructions():
    """An A100 takes several for what is one cvt on Hopper."""
    variant = serving.Variant(SM80, serving.CACHE_CLASSES[1], DTYPES[0], fp8=True)
    kernel = serving.decode(variant)
    own = copy.copy(kernel)
    own.portable = False
    assert len(kernel.cubin(90)) > len(own.cubin(90)) + 4096
