"""What was written against a release, or stored with it, keeps working. See record.py."""

import dataclasses
import json
import pickle
import re
from pathlib import Path

import pytest
import torch

import cudnn_attn as ca

from . import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def interface(release):
    return json.loads((release / "interface.json").read_text())


def test_every_name_takes_the_calls_that_it_took(release):
    names = record.names()
    for name, then in interface(release)["names"].items():
        now = names[name]
        assert then.get("values", {}).items() <= now.get("values", {}).items(), name
        public_bases = set(then.get("bases", ())) - {"Choice"}
        assert public_bases <= set(now.get("bases", ())), name
        old, new = then.get("parameters", []), now.get("parameters", [])
        by_position = [each for each in old if each[1].startswith("POSITIONAL")]
        assert new[: len(by_position)] == by_position, name
        assert all(each in new for each in old), name
        assert all(each in old or each[2] is not None for each in new), name


def test_operators_only_gain_last_arguments_with_defaults(release):
    now = {schema.partition("(")[0]: schema for schema in record.operators()}
    for old in interface(release)["operators"]:
        arguments, results = old.split(") -> ")
        added = r"(, [^,=]+=[^,]+)*"
        pattern = re.escape(arguments) + added + re.escape(f") -> {results}")
        assert re.fullmatch(pattern, now[old.partition("(")[0]])


def test_the_command_keeps_its_flags(release):
    assert set(interface(release)["flags"]) <= set(record.flags())


def test_descriptor_files(release):
    assert ca.FADescriptor.from_file(release / "one.toml") == record.descriptors()[0]
    assert ca.load_descriptors(release / "many.toml") == sorted(record.descriptors())


def test_a_key_only_grows_at_its_end(release):
    for desc, old in zip(record.descriptors(), interface(release)["keys"], strict=True):
        assert repr(desc.key()).startswith(old.removesuffix(")"))


def test_pickles(release):
    old, new = pickle.loads((release / "objects.pickle").read_bytes()), record.objects()
    for name in ("descriptors", "enums", "timing", "info", "stored"):
        assert old[name] == new[name] and repr(old[name]) == repr(new[name])
    assert old["functions"].items() <= new["functions"].items()
    assert dataclasses.replace(old["descriptors"][0], b=3).b == 3
    for name in ("seqs", "scales", "errors"):
        assert repr(old[name]) == repr(new[name])
    assert old["explanation"].descriptor == old["records"][0].descriptor == new["descriptors"][0]
    engine = "cudnn" if release.name == "0.1.0" else "sm90"  # that release's choice for an H100
    assert engine in repr(old["explanation"]) and "reference" in repr(old["records"])
    assert torch.equal(old["packed_mask"].to_dense(), new["packed_mask"].to_dense())
    q = torch.randn(1, 8, 2, 8)
    assert torch.equal(*(ca.attention(q, q, q, mask=x["mask"].select(0, [0])) for x in (old, new)))
    for masks in zip(old.get("other_masks", ()), new["other_masks"], strict="other_masks" in old):
        one = q[:, :3] if isinstance(masks[0], ca.masks.TreeMask) else q
        found = (ca.attention(one, q, q, mask=mask, causal=True) for mask in masks)
        assert torch.equal(*found)


def test_an_exported_program(release):
    if torch.__version__ < interface(release)["torch"].partition("+")[0]:
        pytest.skip("PyTorch does not load the programs of a later version")
    for suffix in [""] if release.name in ("0.1.0", "0.2.0") else record.MODELS:
        program = torch.export.load(release / f"model{suffix}.pt2").module()
        q, *rest = record.model_inputs()
        results = program(q.requires_grad_(), *rest)
        torch.testing.assert_close(results, torch.load(release / f"results{suffix}.pt"))
        gradients = [
            torch.autograd.grad(sum(x.sum() for x in each[:5]), q)
            for each in (results, record.MODELS[suffix]()(q, *rest))
        ]
        torch.testing.assert_close(*gradients)
