"""From a descriptor to a graph, a cached plan, both passes and the table of plans."""

import re

import cudnn
import pytest
import torch

import cudnn_attn as ca
from tests.support.cases import CAUSAL, Case, Inputs, check_forward, poison
from tests.support.programs import code_blocks
from tests.support.stubs import stubbed_launches

FIRST_EXAMPLE, ONE_CALL = code_blocks("README.md")


def rows_of(table):
    header, _, *rows = (re.split(r" {2,}", line) for line in table.strip().splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def check_the_readmes_table(printed):
    shown = rows_of(code_blocks("README.md", "text")[0])
    for row, wanted in zip(rows_of(printed), shown, strict=True):
        assert list(row) == list(wanted)
        for column in ("problem", "direction", "engine", "hits"):
            assert row[column] == wanted[column]
    assert [row["engine"] for row in shown] == ["cudnn", "cudnn"]


def test_the_main_job(device, all_engines):
    on_gpu = device == "cuda"
    fields = {"b": 2, "h": 4, "hg": 2, "s_q": 192, "s_kv": 192, "d": 64, "mask_type": "causal"}
    desc = ca.FADescriptor(**fields, engine="cudnn" if on_gpu else None)
    for backward, name in ((False, "out"), (True, "dq")):
        graph = ca.build_graph(desc, backward=backward, target=None if on_gpu else "h100")
        assert isinstance(graph, cudnn.pygraph)
        assert list(graph.tensors[name].dim) == [2, 4, 192, 64]

    inputs = Inputs(Case(s_q=192, mask=CAUSAL), device)
    operands, plan = (inputs.q, inputs.k, inputs.v), ca.plan_manager().get(desc, device)
    for _ in range(2):
        with poison():
            out, lse = plan.forward(*operands)
            dq, dk, dv = plan.backward(inputs.dout, *operands, out, lse)
        inputs.compare({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv})
    assert ca.plan_manager().get(desc, device) is plan

    engine = "cudnn" if on_gpu else "reference"
    rows = rows_of(str(ca.cached_plans()))
    assert [(row["direction"], row["engine"], row["hits"]) for row in rows] == [
        ("forward", engine, "1"),
        ("backward", engine, "1"),
    ]
    assert all(record.descriptor == desc for record in ca.cached_plans())
    assert ca.cache_info()[:3] == (1, 1, 2)


def test_the_readmes_first_example_launches_its_graphs(capsys, monkeypatch):
    names = {}
    with stubbed_launches() as launched:
        monkeypatch.delenv("CUDNN_ATTN_ENGINES")
        exec(FIRST_EXAMPLE.replace('"cuda"', '"cpu"'), names)
        assert launched == ["graph", "graph"]
        exec(ONE_CALL.replace('"cuda"', '"cpu"'), names)
    assert isinstance(names["graph"], cudnn.pygraph) and names["q"].grad is not None
    check_the_readmes_table(capsys.readouterr().out)


@pytest.mark.gpu
def test_the_readmes_examples_run(capsys, all_engines, lenient):
    names = {}
    exec(FIRST_EXAMPLE, names)
    check_the_readmes_table(capsys.readouterr().out)
    check_forward(*(names[x][:, :256] for x in ("out", "q", "k", "v")), causal=True)
    exec(ONE_CALL, names)
    assert torch.isfinite(names["out"]).all() and torch.isfinite(names["q"].grad).all()
