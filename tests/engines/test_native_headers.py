"""The device code outside the `sm90` folders is portable: it compiles for sm_80."""

import re

import pytest
import torch

from cudnn_attn.engines.native import kernels
from cudnn_attn.engines.native.architecture import CSRC
from cudnn_attn.engines.native.serving import kernels as serving
from cudnn_attn.engines.native.sm80 import HEAD_CLASSES, SM80
from cudnn_attn.runtime import jit
from cudnn_attn.runtime.compiler import compile_cubin

FILES = [path.relative_to(CSRC) for path in sorted(CSRC.rglob("*.cu*"))]
SHARED = [str(path) for path in FILES if "sm90" not in path.parts]
# ptxas never sees a function that no kernel calls, so these are looked for in the text.
HOPPER = r'"[^"\n]*\b(wgmma|mbarrier|async\.bulk|setmaxnreg|stmatrix|elect|cluster|fence\.proxy)'


def serving_variant(has_options):
    flags = dict.fromkeys(("softcap", "alibi", "tree", "fp8", "depths"), has_options)
    return serving.Variant(SM80, serving.CACHE_CLASSES[1], torch.bfloat16, **flags)


def macros_for(header):
    """Those of two kernels that could include it: with every option on, and with none."""
    for on in (False, True):
        if header.startswith(("kv/", "decode/", "score/tree_mask")):
            build = serving.decode if header.startswith("decode/") else serving.forward
            yield build(serving_variant(on)).macros
        else:
            variant = kernels.Variant(SM80, HEAD_CLASSES[1], torch.bfloat16, *[on] * 6)
            forward = kernels.forward(variant, variant.heads.forward)
            dq = kernels.split_backward(variant).first
            yield (forward if header == "common/softmax.cuh" else dq).macros


def compile_for_sm80(source, code, macros):
    options = [*jit.LANGUAGE, *(f"--define-macro={macro}" for macro in macros)]
    return compile_cubin(source, code, "sm_80", options)[0]


@pytest.mark.parametrize("name", SHARED)
def test_shared_code_uses_nothing_of_hoppers(name):
    assert not [path for path in jit._included(CSRC / name) if "sm90" in path.parts[-3:]]
    assert not re.search(HOPPER, (CSRC / name).read_text())


def test_the_search_finds_hoppers_instructions():
    files = list((CSRC / "ptx/sm90").iterdir())
    assert files and all(re.search(HOPPER, path.read_text()) for path in files)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "header", [name for name in SHARED if name.endswith(".cuh") and not name.startswith("sm80/")]
)
def test_a_shared_header_compiles_alone(header):
    code = f'#include "{header}"\nextern "C" __global__ void alone() {{}}'
    for macros in macros_for(header):
        assert b"alone" in compile_for_sm80(CSRC / "alone.cu", code, macros)


@pytest.mark.exhaustive
def test_the_shared_kernels_compile():
    dtype = torch.bfloat16
    every = [kernels.SCHEDULE, kernels.find_keys(dtype)]
    every += kernels.splitting(kernels.Variant(SM80, HEAD_CLASSES[0], dtype, mask=True))
    every += [
        *serving.SCHEDULE_SPLITS,
        serving.merge(dtype),
        serving.decode(serving_variant(False)),
    ]
    assert {x.source for x in every} == {
        CSRC / x for x in SHARED if x.endswith(".cu") and not x.startswith("sm80/")
    }
    for kernel in every:
        cubin = compile_for_sm80(kernel.source, kernel.source.read_text(), kernel.macros)
        assert kernel.entry.encode() in cubin
