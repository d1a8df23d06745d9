import gc
import hashlib
import os
import re
import tempfile
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

import cudnn_attn as ca
from cudnn_attn.plans import routing
from cudnn_attn.runtime import jit
from cudnn_attn.runtime.target import has_driver

# Compiling takes most of the GPU tests' time. So with no --thorough, a test runs its first case on
# each of these engines or devices, and one in so many of the others.
ONE_IN = {"sm90": 8, "sm80": 12}
OUTSIDE_THE_CORE = ONE_IN | {"cudnn": 6, "cuda": 6}
CORE = re.compile(r"tests/(engines|plans|test_main_job|api/test_(attention|serving|fp8)\.py)")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every GPU case, and not a sample")
    parser.addoption("--without-sm90", action="store_true", help="choose engines as other GPUs do")


def pytest_configure(config):
    """Lets the workers share the kernels of cudnn.flex_attention, which take half a minute."""
    os.environ.setdefault("FLEX_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    folder = config.rootpath / ".pytest_cache" / "flex_attention"
    os.environ.setdefault("FLEX_ATTENTION_CUTE_DSL_CACHE_DIR", str(folder))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    sampled = set()
    for item in items:
        rates = ONE_IN if CORE.match(item.nodeid) else OUTSIDE_THE_CORE
        where = next((word for word in re.split(r"[][-]", item.name) if word in rates), None)
        if where and item.get_closest_marker("gpu"):
            if (item.function, where) in sampled and zlib.crc32(item.name.encode()) % rates[where]:
                item.add_marker(pytest.mark.thorough)
            sampled.add((item.function, where))
        if item.get_closest_marker("driver") and not has_driver():
            reason = "needs a libcuda.so.1, a driver's or the stub that docs/graphs.md describes"
            item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("gpu"):
            if not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
            elif item.get_closest_marker("thorough") and not config.getoption("--thorough"):
                item.add_marker(pytest.mark.skip(reason="runs with --thorough"))
    # Each worker starts on its own stretch of the list, so a long test goes at the start of one.
    long = [x for x in items if x.get_closest_marker("long") and not x.get_closest_marker("skip")]
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    rest = [item for item in items if item not in long]
    for worker in range(workers):
        start = worker * (len(items) // workers) + max(worker + len(items) % workers - workers, 0)
        rest[start:start] = long[worker::workers]
    items[:] = rest


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all the workers."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session", autouse=True)
def kernels_compiled_once(shared_folder):
    """Each test has a store of its own, but the workers share what NVRTC has compiled."""
    folder, compile_anew = shared_folder, jit._compile

    def compile_once(source, code, flags):
        given = code, flags, list(jit._included(source).values())
        path = folder / hashlib.sha256(repr(given).encode()).hexdigest()
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.write_bytes(compile_anew(source, code, flags))
            return path.read_bytes()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_compile", compile_once)
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param(("cpu", None), id="cpu"),
        *(
            pytest.param(("cuda", name), marks=pytest.mark.gpu, id=name)
            for name in ("sm90", "sm80", "cudnn", "torch", "reference")
        ),
    ]
)
def place(request):
    """A device and an engine."""
    needs_its_gpu(request.param[1], request)
    return request.param


ON_A_GPU = [
    pytest.param(name, marks=pytest.mark.gpu) for name in ("sm90", "sm80", "cudnn", "torch")
]


def permit_only(engine, request, monkeypatch):
    needs_its_gpu(engine, request)
    if engine == "torch":  # cuBLAS cannot start up during a capture, in either pass's thread
        x = torch.ones(8, 8, device="cuda", requires_grad=True)
        (x @ x).sum().backward()
    monkeypatch.setenv("CUDNN_ATTN_ENGINES", engine)
    monkeypatch.delenv("CUDNN_ATTN_STRICT")
    return SimpleNamespace(name=engine, device="cpu" if engine == "reference" else "cuda")


@pytest.fixture(params=["reference", *ON_A_GPU])
def each_engine(request, fresh_and_strict, monkeypatch):
    """The `name` of the only engine that may run, and its `device`."""
    return permit_only(request.param, request, monkeypatch)


@pytest.fixture(params=ON_A_GPU)
def each_gpu_engine(request, fresh_and_strict, monkeypatch):
    return permit_only(request.param, request, monkeypatch)


@pytest.fixture
def flexible_only(monkeypatch):
    """Sends the very first shape to a flexible plan."""
    monkeypatch.setattr(routing, "EXACT_SHAPES", 0)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["sm90", "sm80"])
def native(request):
    """The name of an engine that has our own kernels."""
    needs_its_gpu(request.param, request)
    return request.param


def needs_its_gpu(engine, request):
    if engine == "sm90":
        request.getfixturevalue("hopper")


@pytest.fixture
def lenient(fresh_and_strict, monkeypatch):
    """Permits the `torch` and `reference` engines on a GPU."""
    monkeypatch.delenv("CUDNN_ATTN_STRICT")


@pytest.fixture
def much_memory():
    """Lets one worker at a time take tens of gigabytes."""
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs about 45 GB of GPU memory")
    with FileLock(Path(tempfile.gettempdir(), f"cudnn_attn-tests-{os.getuid()}.lock")):
        yield
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def all_engines(fresh_and_strict, monkeypatch):
    """Lets the automatic choice take `sm90` and `sm80`, as it does for users."""
    monkeypatch.delenv("CUDNN_ATTN_ENGINES", raising=False)


@pytest.fixture(autouse=True)
def fresh_and_strict(request, monkeypatch, tmp_path):
    """Strict, so that on a GPU a fallback cannot pass for cuDNN. Nor can our own kernels.

    They run by name, under `all_engines`, and in the tests of what is built on the core.
    """
    monkeypatch.setenv("CUDNN_ATTN_STRICT", "1")
    monkeypatch.setenv("CUDNN_ATTN_CACHE_DIR", str(tmp_path / "store"))
    for name in ("CUDNN_ATTN_CHECK", "CUDNN_ATTN_ENGINES"):
        monkeypatch.delenv(name, raising=False)
    on_the_core = request.path.parent.name in ("compat", "contracts", "distributed")
    if not on_the_core or request.config.getoption("--without-sm90"):
        monkeypatch.setenv("CUDNN_ATTN_ENGINES", "cudnn,cudnn_intervals,torch,reference")
    ca.clear_cache(all_threads=True)
    ca.set_cache_capacity(256)
    torch.manual_seed(0)
    yield
    ca.synchronize()  # no kernel may have reported a value that the test took to be in range
