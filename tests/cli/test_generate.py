"""examples/generate.py, as a user runs it."""

import re

import pytest

from tests.support.programs import ROOT, python

SCRIPT = ROOT / "examples" / "generate.py"


def agreement(output):
    assert "builds after warm-up: 0" in output
    same, count, shortfall = re.search(r"(\d+) of (\d+) tokens.* is ([\d.]+)", output).groups()
    return int(same) / int(count), float(shortfall)


@pytest.mark.exhaustive
def test_a_real_model_gives_the_tokens_of_transformers(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = python(SCRIPT, "--requests", "4", "--new-tokens", "6", "--compare")
    if "not at hand" in output:
        pytest.skip("the model cannot be downloaded")
    assert agreement(output)[0] == 1 and "surprising fact" in output


@pytest.mark.exhaustive
def test_with_no_model_it_says_so_and_takes_random_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = python(SCRIPT, "--model", tmp_path / "missing", "--requests", "5", "--compare")
    assert "not at hand" in output and "random weights" in output
    assert agreement(output)[0] == 1


@pytest.mark.exhaustive
def test_drafts_give_the_same_tokens_in_fewer_steps(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    common = SCRIPT, "--model", "random", "--requests", "1", "--new-tokens", "200", "--compare"
    output = python(*common, "--drafts", "3")
    made, steps = map(int, re.search(r"(\d+) new tokens, (\d+) steps", output).groups())
    assert agreement(output)[0] == 1 and steps < made


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.thorough
@pytest.mark.parametrize("options", [[], ["--drafts", "3", "--batch-invariant"]], ids=len)
def test_on_a_gpu(options, request):
    for fixture in ("hopper", "all_engines") if options else ():
        request.getfixturevalue(fixture)
    output = python(SCRIPT, "--model", "random", "--requests", "40", "--compare", *options)
    # Logits here are below 4, so two roundings of one to fp16 come to 2**-8.
    assert "on cuda" in output and agreement(output)[1] <= 2**-8
