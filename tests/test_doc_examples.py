"""The examples in docs/ run on a CPU. Those of the adapters for models have tests of their own."""

import contextlib
import re

import pytest
import torch

import cudnn_attn as ca
from tests.support.programs import ROOT, code_blocks


def noise(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def operands(*leading, h=2, hg=1, d=8):
    return {"q": noise(*leading, h, d), "k": noise(*leading, hg, d), "v": noise(*leading, hg, d)}


def cache(name, dtype=torch.bfloat16):
    pools = {f"{x}_{name}": noise(4, 16, 1, 16).to(dtype) for x in "kv"}
    given = {"page_table": torch.arange(4).view(2, 2), "lens_kv": torch.tensor([20, 5])}
    return pools | given


def of_attention():
    parts = {f"{x}_{age}": noise(2, 9, 1, 8) for x in "kv" for age in ("new", "old")}
    return operands(2, 9) | parts


def of_batches():
    lens = dict.fromkeys(("lens", "pads", "cache_lens"), torch.tensor([2, 1, 3]))
    sizes = {"batch": 3, "max_len": 4, "cu_seqlens": torch.tensor([0, 5, 14])}
    return lens | sizes | {"padded": noise(3, 4, 8)}


def of_serving():
    given = {"cu_seqlens_q": torch.tensor([0, 1, 6]), "cos": noise(32, 8), "sin": noise(32, 8)}
    return operands(6, d=16) | cache("pool") | given


def of_fp8():
    given = cache("pool", torch.float8_e4m3fn) | {"k_scale": 0.5, "v_scale": 0.25}
    return operands(2, 3, d=16) | given | {"seqs": ca.Paged(given["page_table"], given["lens_kv"])}


def of_masks():
    lens = {"lens_q": torch.tensor([3]), "lens_kv": torch.tensor([9])}
    caches = {"k_cache": noise(1, 9, 1, 8), "v_cache": noise(1, 9, 1, 8)}
    return operands(1, 8192) | lens | caches | {"shown": torch.ones(1, 8192, 9, dtype=torch.bool)}


def of_functions():
    sizes = {"batch": 2, "length": 9, "document": torch.arange(18).view(2, 9) // 4}
    return operands(2, 9, h=32) | sizes


def of_top_k():
    indices = torch.arange(3, dtype=torch.int32).expand(1, 1, 9, 3)
    return operands(1, 9, d=576) | {"indices": indices, "sinks": torch.zeros(2)}


def of_plans():
    given = operands(2, 9)
    desc = ca.describe(*(x.clone().requires_grad_() for x in given.values()))
    return given | {"desc": desc, "dout": noise(2, 9, 2, 8)}


def of_sdpa():
    def model(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    return operands(2, 2, h=9, hg=9) | {"model": model, "batch": noise(2, 2, 9, 8).requires_grad_()}


# For each page, what its examples take for granted, and how many of them run.
PAGES = {
    "attention": (of_attention, 2),
    "batches": (of_batches, 3),
    "serving": (of_serving, 1),  # the other is a signature
    "fp8": (of_fp8, 2),
    "masks": (of_masks, 2),
    "functions": (of_functions, 2),
    "top-k": (of_top_k, 1),
    "plans": (of_plans, 1),
    "sdpa": (of_sdpa, 1),  # the others change the process
    "descriptors": (lambda: operands(2, 9), 1),
    "tuning": (lambda: operands(2, 9), 1),
    "store": (dict, 2),
    "graphs": (dict, 2),
}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, all_engines):
    given, count = PAGES[page]
    names, examples = {"ca": ca, "torch": torch} | given(), code_blocks(f"docs/{page}.md")
    assert len(examples) >= count
    (tmp_path / "graphs").symlink_to(ROOT / "graphs")
    ca.attention(*operands(1, 3).values())  # so that there is a descriptor to save
    with contextlib.chdir(tmp_path):
        for code in examples[:count]:
            exec(code.replace('"cuda"', '"cpu"'), names)
    assert "out" not in names or names["out"].isfinite().all()


def test_explain_prints_what_the_page_shows(capsys, all_engines):
    exec(code_blocks("docs/graphs.md")[0], {"ca": ca})
    printed, shown = capsys.readouterr().out, code_blocks("docs/graphs.md", "text")[0]
    assert re.sub(r"cuDNN .*", "", printed) == re.sub(r"cuDNN .*", "", shown)
