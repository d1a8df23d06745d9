"""Functions in the kernels, with no GPU: they compile, and their source gives the right results."""

import ctypes
import shutil

import pytest
import torch
from torch.nn import functional

import cudnn_attn as ca
from cudnn_attn.checks.ranges import Fault
from cudnn_attn.compat.flex_attention import flex_attention
from cudnn_attn.engines.native import kernels
from cudnn_attn.engines.registry import SM80, SM90
from cudnn_attn.functions.tracing import trace_mask_mod, trace_score_mod
from cudnn_attn.kernels.mask_tiles import find_patterns
from cudnn_attn.kernels.programs import ProgramParams
from cudnn_attn.masks import info
from cudnn_attn.masks.tiled import Tiled
from cudnn_attn.runtime.params import c_type
from tests.compat.test_flex_attention_compiled import batch, layer, step
from tests.functions.test_score_mods import in_16_parts
from tests.support.cases import Case, Inputs
from tests.support.emulator import emulated
from tests.support.graphs import compiled
from tests.support.stubs import stubbed_launches

CPU = torch.device("cpu")
needs_gxx = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("engine", "sm"), [(SM80, 80), (SM90, 90)])
def test_16_captured_tensors_fit_a_kernels_params(engine, sm):
    tables = [torch.ones(4, requires_grad=True) for _ in range(16)]

    def score_mod(x, b, h, q, k):
        return functional.elu(x) * x.detach() + sum(table[h] for table in tables)

    traced = trace_score_mod(score_mod, CPU)
    heads = engine.arch.head_class(64, 64)
    variant = kernels.Variant(engine.arch, heads, torch.bfloat16, score_mod=traced.text)
    for kernel in (kernels.forward(variant, heads.forward), *kernels.split_backward(variant).all):
        assert ctypes.sizeof(c_type(kernel.params)) <= 4096 and kernel.cubin(sm)


@needs_gxx
@pytest.mark.exhaustive
def test_16_captured_tensors_on_the_emulator(shared_folder):
    inputs = Inputs(Case(b=1, s_q=70, score_mod="learned_periods"), "cpu")
    q, k, v, table = (leaves := inputs.leaves()).values()
    with emulated(shared_folder):
        results = ca.attention(q, k, v, score_mod=in_16_parts(table), return_lse=True)
        found = inputs.differentiate(leaves, *results)
    inputs.compare(found)


@needs_gxx
def test_a_tile_that_is_known_is_not_looked_at(shared_folder):
    traced = trace_mask_mod(lambda b, h, q, k: (q + k) % 3 == 0, CPU)
    known = torch.tensor([[[[0, 2], [2, 1]]]], dtype=torch.int8)
    program = traced.text, ProgramParams.of(traced, Fault.MASK_MOD, [])
    with emulated(shared_folder):
        found = find_patterns((1, 1, 128, 128), CPU, False, program=program, known=known)
    wanted = (torch.arange(128)[:, None] + torch.arange(128)) % 3 == 0
    wanted[:64, :64], wanted[64:, 64:] = False, True
    assert torch.equal(Tiled(*found, 128, 128).dense()[0, 0], wanted)


@needs_gxx
@pytest.mark.exhaustive
def test_each_steps_block_mask_on_the_emulator(shared_folder, fresh_compiler):
    model, batches = compiled(layer, "cpu"), [batch("cpu") for _ in range(3)]
    with emulated(shared_folder):
        found = [step(model, *each) for each in batches]
    for (inputs, _), results in zip(batches, found, strict=True):
        inputs.compare(results)


@pytest.mark.parametrize(("target", "engine"), [("h100", "sm90"), ("b200", "sm80")])
def test_a_compiled_block_mask_is_not_read_back_or_kept(
    target, engine, monkeypatch, fresh_compiler
):
    inputs, block_mask = batch("cpu")
    model, prepared = compiled(flex_attention, "cpu"), len(info._known)
    monkeypatch.delattr(Tiled, "toggles")
    with stubbed_launches(target) as launched, monkeypatch.context() as patch:
        patch.delenv("CUDNN_ATTN_ENGINES")
        for _ in range(2):
            out = model(*inputs.leaves().values(), block_mask=block_mask, enable_gqa=True)
            assert len(info._known) <= prepared
            out.backward(inputs.dout)
    assert {record.engine for record in ca.cached_plans()} == {engine}
    assert launched.count("map_mask") == 4
