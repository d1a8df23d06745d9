import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import cudnn_attn as ca
from cudnn_attn.plans import routing

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def flexible_only(monkeypatch):
    """Sends the very first shape to a flexible plan."""
    monkeypatch.setattr(routing, "EXACT_SHAPES", 0)


@pytest.fixture
def much_memory():
    """Lets one worker at a time take tens of gigabytes."""
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs about 45 GB of GPU memory")
    with FileLock(Path(tempfile.gettempdir(), f"cudnn_attn-tests-{os.getuid()}.lock")):
        yield
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def fresh_and_strict(monkeypatch, tmp_path):
    """Strict, so that on a GPU a fallback cannot pass for cuDNN."""
    monkeypatch.setenv("CUDNN_ATTN_STRICT", "1")
    monkeypatch.setenv("CUDNN_ATTN_CACHE_DIR", str(tmp_path / "store"))
    monkeypatch.delenv("CUDNN_ATTN_CHECK", raising=False)
    ca.clear_cache(all_threads=True)
    ca.set_cache_capacity(256)
    torch.manual_seed(0)
