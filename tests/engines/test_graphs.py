"""What the real cuDNN says about graphs, with or without a GPU."""

import dataclasses
import hashlib

import cudnn
import pytest
import torch

import cudnn_attn as ca
from cudnn_attn.engines.registry import CUDNN
from cudnn_attn.runtime.target import has_driver
from tests.support.cases import check_forward, small
from tests.support.programs import ROOT, python

FILES = sorted(ROOT.glob("graphs/*.toml"))
DESC = ca.FADescriptor(b=2, h=4, hg=2, s_q=128, s_kv=128, d=64, mask_type="causal")


def names(graph):
    return {name for name, tensor in graph.tensors.items() if not tensor.is_virtual}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_cudnn_takes_each_model(path):
    desc = ca.FADescriptor.from_file(path)
    answer = ca.explain(desc, target="h100")
    for part in [answer.forward] + [answer.backward] * desc.is_training:
        assert part.engine == "cudnn"
        assert part.kernel.startswith("eng" if has_driver() else "unknown")
    for backward in {False, desc.is_training}:
        assert isinstance(ca.build_graph(desc, backward=backward, target="h100"), cudnn.pygraph)


@pytest.mark.parametrize("layout", list(ca.Layout))
@pytest.mark.parametrize("mask_type", list(ca.MaskType))
def test_every_layout_and_mask_type_makes_a_graph(layout, mask_type):
    desc = dataclasses.replace(DESC, hg=4, layout=layout, mask_type=mask_type)
    graph = ca.build_graph(desc, backward=True, target="H100")
    ragged = layout.startswith("t") or "padding" in mask_type
    assert ("q_offsets" in names(graph)) == ragged
    per_token = 4 * 64 * (2 if "2" in layout else 3 if "3" in layout else 1)
    token_stride = 64 if layout.startswith("bhsd") else per_token * (2 if layout[0] == "s" else 1)
    assert graph.tensors["k"].stride[2] == token_stride


def test_tensors_are_named():
    assert names(ca.build_graph(DESC, target="h100")) == {"q", "k", "v", "out", "lse"}
    inference = dataclasses.replace(DESC, is_training=False)
    assert names(ca.build_graph(inference, target="h100")) == {"q", "k", "v", "out"}
    rich = dataclasses.replace(DESC, bias_type="post_scale_bias", dropout_probability=0.1)
    assert names(ca.build_graph(rich, backward=True, target="h100")) == {
        *("q", "k", "v", "out", "lse", "dout", "dq", "dk", "dv", "bias", "dbias", "seed", "offset")
    }


def test_score_options_are_named():
    fields = {
        "softcap": 30.0,
        "bias_type": "alibi",
        "has_sink_logits": True,
        "mask_b": 1,
        "mask_key_edges": 2,
    }
    graph = ca.build_graph(dataclasses.replace(DESC, **fields), backward=True, target="h100")
    plain = names(ca.build_graph(DESC, backward=True, target="h100"))
    assert names(graph) - plain == {"alibi_slopes", "sink_logits", "dsink", "mask_0", "mask_1"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"d": 60}, "multiple of 8"),
        ({"d": 512}, "256"),
        ({"fwd_tensor_type": "fp32"}, "takes no float32"),
        ({"bias_type": "pre_scale_bias"}, "post-scale"),
        ({"align": -5}, "diagonal"),
        ({"softcap": 5.0, "bias_type": "post_scale_bias"}, "gradient"),
        ({"mask_b": 1}, "one range"),
    ],
)
def test_what_one_graph_cannot_express(changes, reason):
    with pytest.raises(ca.UnsupportedError, match=reason) as caught:
        ca.build_graph(dataclasses.replace(DESC, **changes), backward=True, target="h100")
    assert list(caught.value.reasons) == ["cudnn"]


def test_explain_shows_workarounds_and_refusals():
    answer = ca.explain(dataclasses.replace(DESC, d=500), target="h100")
    assert (answer.forward.engine, answer.backward.engine) == ("cudnn", "torch")
    assert "padded with zeros" in answer.forward.workarounds[0]
    assert "256" in answer.backward.refusals["cudnn"]
    assert "refused" in str(answer) and "H100" in str(answer)
    assert ca.cache_info().builds == 0


def test_dropout_keeps_both_passes_on_one_engine():
    desc = dataclasses.replace(DESC, d=512, dropout_probability=0.1, is_training=False)
    assert ca.explain(desc, target="h100").forward.engine == "torch"


def test_bad_arguments():
    with pytest.raises(ca.InvalidInputError, match=r"target.*h100"):
        ca.build_graph(DESC, target="z80")
    with pytest.raises(ca.InvalidInputError, match="desc"):
        ca.explain({"b": 1})


def test_a_flexible_descriptor_gives_the_ragged_graph_at_its_bounds():
    graph = ca.build_graph(dataclasses.replace(DESC, flexible=True), backward=True, target="h100")
    assert {"lens_q", "lens_kv", "q_offsets", "dk_offsets"} <= names(graph)
    assert list(graph.tensors["q"].dim) == [2, 4, 128, 64]


def test_stored_plans_are_of_todays_graphs():
    """If a change to these files alters what a graph computes, raise the version as well."""
    folder = ROOT / "cudnn_attn" / "engines" / "cudnn" / "graph"
    code = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    assert (CUDNN.version, hashlib.sha256(code).hexdigest()[:12]) == (1, "f1a05b49b2e4")


@pytest.mark.gpu
def test_the_example_builds_and_runs_a_graph():
    assert "relative error" in python(ROOT / "examples" / "execute_graph.py")


@pytest.mark.gpu
def test_a_user_can_build_and_run_the_graph():
    q, k, v = small("cuda", s=128)
    graph = ca.build_graph(dataclasses.replace(DESC, is_training=False))
    graph.build([cudnn.heur_mode.A])
    out = torch.empty_like(q)
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")
    graph.execute({"q": q, "k": k, "v": v, "out": out}, workspace, ca.plan_manager().handle())
    torch.cuda.synchronize()
    check_forward(out, q, k, v, causal=True)
