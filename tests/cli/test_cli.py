"""The command, the examples and the import, as a user runs them."""

import json
import re
from unittest import mock

import cudnn
import pytest
import torch
from cuda.bindings import nvrtc

import cudnn_attn as ca
from cudnn_attn.cli import main
from cudnn_attn.runtime import store
from tests.runtime.test_store import ABOUT
from tests.support.programs import ROOT, python

LLAMA = str(ROOT / "graphs" / "llama3_8b.toml")
ENGINE = "cudnn" if torch.cuda.is_available() else "reference"


def as_json(capsys, *arguments, status=0):
    assert main([*arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_doctor(capsys):
    report = as_json(capsys, "doctor")
    assert report["ok"] and report["versions"]["torch"] == torch.__version__
    assert [test["engines"] for test in report["tests"]] == [[ENGINE]] * 2
    assert any("libcudnn" in library for library in report["cudnn_libraries"])


def test_doctor_names_an_nvrtc_that_does_not_load(capsys, monkeypatch):
    missing = RuntimeError("Failed to dlopen libnvrtc.so.12")
    monkeypatch.setattr(nvrtc, "nvrtcVersion", mock.Mock(side_effect=missing))
    problem = as_json(capsys, "doctor", status=1)["problems"][0]
    assert re.match(r"NVRTC did not load .*libnvrtc\.so\.12.*cuda-bindings", problem)


@pytest.mark.parametrize(
    ("failure", "of_the_driver"),
    [
        (ImportError("cuda.bindings is too old"), False),
        (ca.AttentionError("forward.cu did not compile"), False),
        (ca.AttentionError("CUDA_ERROR_UNSUPPORTED_PTX_VERSION"), True),
    ],
)
def test_doctor_blames_the_driver_only_for_its_errors(failure, of_the_driver, capsys, monkeypatch):
    monkeypatch.setattr(ca, "attention", mock.Mock(side_effect=failure))
    problem = as_json(capsys, "doctor", status=1)["problems"][0]
    assert str(failure) in problem and ("driver" in problem) == of_the_driver


def test_doctor_fails_on_an_old_cudnn(capsys, monkeypatch):
    monkeypatch.setattr(cudnn, "backend_version", lambda: 91002)
    monkeypatch.setattr(cudnn, "backend_version_string", lambda: "9.10.2")
    assert "9.10.2 is older than 9.19" in as_json(capsys, "doctor", status=1)["problems"][0]


def test_explain(capsys):
    (answer,) = as_json(capsys, "explain", LLAMA, "--target", "h100")
    assert answer["descriptor"]["hg"] == 8 and answer["backward"]["engine"] == "cudnn"
    assert main(["explain", LLAMA]) == 0 and "kernel" in capsys.readouterr().out


def test_warm_then_plans_then_clear(capsys, tmp_path):
    ca.FADescriptor(b=7, h=2, s_q=128, s_kv=128, d=64).to_file(file := str(tmp_path / "a.toml"))
    built = as_json(capsys, "warm", file)["plans"]
    assert [(p["direction"], p["engine"]) for p in built] == [
        ("forward", ENGINE),
        ("backward", ENGINE),
    ]
    assert main(["warm", file]) == 0 and "100%" in capsys.readouterr().err
    store.save("key", ABOUT, b"code")
    count = 3 if ENGINE == "cudnn" else 1
    assert len(as_json(capsys, "plans")["plans"]) == count
    assert as_json(capsys, "clear")["removed"] == count
    assert main(["plans"]) == 0 and "no stored plans" in capsys.readouterr().out


def test_a_bad_file_stops_the_command_before_any_build(capsys, tmp_path):
    (bad := tmp_path / "bad.toml").write_text("dd = 1")
    assert "unknown field 'dd'" in as_json(capsys, "warm", LLAMA, str(bad), status=2)["error"]
    assert "missing.toml" in as_json(capsys, "explain", "missing.toml", status=2)["error"]
    assert ca.cache_info().builds == 0


def test_module_entry_point():
    assert json.loads(python("-m", "cudnn_attn", "plans", "--json"))["plans"] == []


REACHES_INSIDE = {
    "_sparse_mla.py": ("kernels",),  # to convert a row format that only vLLM has
    "doctor.py": ("engines", "runtime"),  # to run the self-checks anew
    "_chunks.py": ("checks", "kernels", "sequences"),  # to report the lengths that it rewrites
}


@pytest.mark.parametrize("package", ["cli", "compat", "distributed"])
def test_the_thin_layers_use_only_the_public_interface(package):
    for file in (ROOT / "cudnn_attn" / package).rglob("*.py"):
        source, depth = file.read_text(), len(file.relative_to(ROOT / "cudnn_attn").parts)
        assert set(re.findall(r"\bca\.(\w+)", source)) <= {*ca.__all__, "__version__"}, file
        if package == "compat":  # for speed
            source = re.sub(
                r"runtime.launches import|api.attention import attention_by_head", "compat", source
            )
        beyond = re.findall(rf"from (?:\.{{{depth}}}|cudnn_attn\.)(\w+)", source)
        assert set(beyond) <= {"compat", *REACHES_INSIDE.get(file.name, ())}, file


def test_an_adapter_is_imported_on_first_use():
    script = """
import sys
from cudnn_attn import compat
compat.flash_attn.flash_attn_func, compat.sdpa.patch
print("torch._dynamo" in sys.modules, hasattr(compat, "other"), bool(compat.transformers.register))
"""
    assert python("-c", script).split() == ["False", "False", "True"]


def test_import_touches_no_gpu():
    script = """
import torch, cudnn_attn
from cuda.bindings import driver
try:
    started = driver.cuCtxGetCurrent()[0] == driver.CUresult.CUDA_SUCCESS
except RuntimeError:  # no driver at all
    started = False
print(torch.cuda.is_initialized(), started)
"""
    assert python("-c", script).split() == ["False", "False"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("build_graph.py", "lse"),
        ("combine_masks.py", "the same: True"),
        ("execute_graph.py", "relative error" if ENGINE == "cudnn" else "q k v"),
        ("execute_plan.py", "the same: True"),
        ("inspect_cache.py", "evictions"),
    ],
)
def test_example(name, expected):
    assert expected in python(ROOT / "examples" / name)


def test_training_follows_pytorchs_sdpa():
    output = python(ROOT / "examples" / "train_packed.py", "--steps", "10", "--compare")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[9] < losses[0] - 1 and losses[:10] == pytest.approx(losses[10:], rel=0.01)
    assert ENGINE in output


SIZES = "b = 1\nh = 2\ns_q = 8\ns_kv = 8\nd = 8\n"
EXTREME = {
    "batch": SIZES.replace("b = 1", "b = 9223372036854775808"),
    "heads": SIZES.replace("h = 2", "h = 2147483648"),
    "digits": SIZES.replace("b = 1", "b = " + "9" * 400),
    "more_digits": SIZES.replace("b = 1", "b = " + "9" * 9000),
    "scale": SIZES + "attn_scale = " + "9" * 400,
    "nested": SIZES + "q_strides = " + "[" * 500,
    "long_key": SIZES + "k" * 60000 + " = 1",
    "dotted_key": SIZES + "k." * 30000 + "k = 1",
}


@pytest.mark.parametrize("name", EXTREME)
def test_an_extreme_file_gets_one_line(name, tmp_path, capsys):
    (tmp_path / "a.toml").write_text(EXTREME[name])
    assert main(["explain", str(tmp_path / "a.toml")]) == 2
    out, (line,) = (stream.splitlines() for stream in capsys.readouterr())
    assert not out and "a.toml" in line and len(line) < 1000


@pytest.mark.parametrize("field", ["b", "h", "s_q", "s_kv", "d"])
def test_the_largest_sizes_are_explained(field, all_engines):
    sizes = {"b": 1, "h": 2, "s_q": 8, "s_kv": 8, "d": 8}
    desc = ca.FADescriptor(**sizes | {field: 2**24 if field in "hd" else 2**40})
    assert ca.explain(desc, target="h100").backward.engine in ("sm90", "cudnn", "torch")
