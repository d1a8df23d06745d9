"""Graphs and explanations with no libcuda.so.1, without which cuDNN's backend does not load."""

import dataclasses
import os
from pathlib import Path

import pytest

import cudnn_attn as ca
from cudnn_attn.plans.explain import explain_on
from cudnn_attn.runtime.profiles import PROFILES
from cudnn_attn.runtime.target import Target
from tests.engines.test_differential import draw
from tests.engines.test_graphs import FILES
from tests.support import score_mods
from tests.support.cases import Case, Inputs
from tests.support.programs import python
from tests.support.workaround_cases import CASES, FP8_CASES

SCRIPT = """
import ctypes, cudnn_attn as ca
desc = ca.FADescriptor(b=2, h=8, s_q=512, s_kv=512, d=64, mask_type="causal")
answer = ca.explain(desc, target="a100")
print(*sorted(ca.build_graph(desc, target="h100").tensors))
print(answer.forward.engine, answer.backward.engine)
try:
    ctypes.CDLL("libcuda.so.1")
    print(answer.forward.kernel.startswith("eng"))
except OSError:
    print("needs a libcuda.so.1" in answer.forward.kernel)
"""


def test_a_graph_is_built_and_explained_with_no_stub(monkeypatch):
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    others = (folder for folder in folders if not Path(folder, "libcuda.so.1").exists())
    monkeypatch.setenv("LD_LIBRARY_PATH", os.pathsep.join(others))
    assert python("-c", SCRIPT).splitlines() == ["k lse out q v", "cudnn cudnn", "True"]


def descriptors():
    yield from ((path.stem, ca.FADescriptor.from_file(path)) for path in FILES)
    for d, d_v in (136, 136), (192, 128), (256, 256), (264, 264), (512, 512), (576, 512):
        yield f"{d}/{d_v}", ca.FADescriptor(b=2, h=4, s_q=256, s_kv=256, d=d, d_v=d_v)
    cases = CASES | FP8_CASES | {f"seed {seed}": draw(seed) for seed in range(60)}
    cases |= {f"score_mod {name}": Case(score_mod=name) for name in score_mods.ALL}
    for name, case in cases.items():
        inputs = Inputs(case, "cpu")
        given = inputs.for_inference() if case.page_size else inputs.arguments(inputs.leaves())
        yield name, ca.describe(**given)


def engines(desc, target):
    answer = explain_on(desc, target)
    return [part.engine for part in (answer.forward, answer.backward) if part]


@pytest.mark.exhaustive
@pytest.mark.driver
@pytest.mark.parametrize("target", PROFILES)
def test_the_engines_are_those_that_the_backend_leads_to(target):
    gpu = Target.named(target)
    alone = dataclasses.replace(gpu, driverless=True)
    answers = {name: (engines(desc, alone), engines(desc, gpu)) for name, desc in descriptors()}
    assert not {name: both for name, both in answers.items() if both[0] != both[1]}
