"""Checks, messages and conveniences that are too small for a file of their own."""

import dataclasses
import re
import subprocess
import sys

import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.runtime import target
from tests.support.cases import small
from tests.support.programs import ROOT, code_blocks

DESC = ca.FADescriptor(b=1, h=2, s_q=1, s_kv=32, d=8, is_training=False)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"causal": True}, {"causal": 1}),
        ({"window": (5, 0)}, {"window": (5.0, False)}),
        ({"sink_tokens": 0}, {"sink_tokens": False}),
        ({"return_lse": True}, {"return_lse": 1}),
    ],
    ids=str,
)
def test_an_equal_valid_call_excuses_no_wrong_type(good, bad):
    tensors = small("cpu")
    ca.attention(*tensors, **good)
    with pytest.raises(ca.InvalidInputError, match=next(iter(bad))):
        ca.attention(*tensors, **bad)


def test_to(device):
    bounds = torch.tensor([0, 3, 5])
    packed = ca.Packed(bounds, bounds, max_len_q=3).to(device, non_blocking=True)
    assert packed.cu_seqlens_q is packed.cu_seqlens_kv and packed.max_len_q == 3
    assert packed.cu_seqlens_q.device.type == device
    assert ca.Padded(None, bounds).to("meta").lens_kv.is_meta
    assert ca.Paged(bounds[:, None], bounds).to("meta").page_table.is_meta
    assert ca.masks.chunked(8, 4).to(device, non_blocking=True).device.type == device


def test_warming_more_than_the_cache_holds_warns():
    ca.set_cache_capacity(2)
    with pytest.warns(RuntimeWarning, match=r"3 descriptors.*set_cache_capacity"):
        ca.warm([dataclasses.replace(DESC, b=b) for b in (1, 2, 3)], device="cpu")


def test_different_pools_print_differently():
    pools = [{"b_kv": 4}, {"b_kv": 5}, {"b_kv": 5, "k_strides": (512, 16, 8, 1)}]
    ca.warm([dataclasses.replace(DESC, page_size=16, **pool) for pool in pools], device="cpu")
    assert len(set(re.findall(r"b=1 .*inference", str(ca.cached_plans())))) == 3


def test_the_frontends_workspace_limit_keys_the_store(monkeypatch):
    before = target.Target.named("h100").setting
    monkeypatch.setenv("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT", "0")
    assert target.Target.named("h100").setting != before


@pytest.mark.gpu
@pytest.mark.thorough
def test_the_readme_prints_only_what_it_asks_for(monkeypatch):
    for name in ("ENABLED", "DIR"):
        monkeypatch.delenv(f"FLEX_ATTENTION_CUTE_DSL_CACHE_{name}")
    code = "".join(code_blocks("README.md"))
    command = [sys.executable, "-c", f"print = repr\n{code}"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_repeated_packed_call_is_told_from_its_neighbours():
    q, k, v = (x[0] for x in small("cpu", dtype=torch.float32))
    bounds, other = torch.tensor([0, 20, 64]), torch.tensor([0, 50, 64])
    batches = [
        ca.Packed(bounds),
        ca.Packed(bounds, bounds),
        ca.Packed(bounds, other),
        ca.Packed(other),
        ca.Packed(bounds, max_len_q=30),
        ca.Packed(torch.tensor([0, 9, 20, 64])),
    ]
    remembered = [ca.attention(q, k, v, causal=True, seqs=seqs) for seqs in batches * 2]
    for seqs, got in zip(batches * 2, remembered, strict=True):
        ca.clear_cache()
        assert torch.equal(got, ca.attention(q, k, v, causal=True, seqs=seqs))
    with pytest.raises(ca.InvalidInputError, match=r"seqs\.cu_seqlens_q"):
        ca.attention(q, k, v, causal=True, seqs=batches[-1].to("meta"))
