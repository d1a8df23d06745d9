"""`cudnn-attn doctor`: what is installed, whether it works, and what to fix."""

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import cudnn
import torch
from cuda.bindings import nvrtc

import cudnn_attn as ca
from cudnn_attn.engines.dispatch import self_checks
from cudnn_attn.engines.registry import FALLBACKS
from cudnn_attn.runtime.target import Target

from .outcome import Outcome

_OLDEST_CUDNN = 91900
_TOLERANCE = 0.02  # relative, in norm; bf16 lands near 0.003


def examine() -> Outcome:
    problems: list[str] = []
    advice: list[str] = []
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    versions = {
        "cudnn_attn": ca.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "cudnn": _cudnn_version(problems),
        "cudnn frontend": cudnn.__version__,
        "cuda-bindings": metadata.version("cuda-bindings"),
        "nvrtc": _nvrtc_version(problems),
    }
    if not gpus:
        fix = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        fix = fix if torch.version.cuda else "install a CUDA build of torch"
        advice.append(f"torch sees no GPU, so only the slow reference engine runs: {fix}")
    elif gpus[0].major != 9:
        advice.append(f"only Hopper GPUs were tested; on {gpus[0].name}, run the test suite")
    runs = [_try(kind, "cuda" if gpus else "cpu", problems) for kind in ("dense", "packed")]
    checks = _self_checks(problems) if gpus else {}
    libraries = _loaded_cudnn()
    if len({Path(library).parent for library in libraries}) > 1:
        problems.append("cuDNN is loaded from several folders: take one out of LD_LIBRARY_PATH")
    store = ca.store_path()
    if store is None:
        advice.append("the disk store is off, so each process compiles anew: unset its variable")
    elif not os.access(next(p for p in (store, *store.absolute().parents) if p.exists()), os.W_OK):
        advice.append(f"{store} is not writable: set CUDNN_ATTN_CACHE_DIR to another folder")

    names = [f"{gpu.name} (sm_{gpu.major}{gpu.minor})" for gpu in gpus]
    rows = [*versions.items(), ("GPUs", ", ".join(names) or "none"), ("disk store", store or "off")]
    rows += [("cuDNN library", library) for library in libraries]
    rows += [(f"{run['batch']} test", run["result"]) for run in runs]
    rows += [("self-check", f"{case}: {fault or 'passed'}") for case, fault in checks.items()]
    rows += [("to fix", problem) for problem in problems] + [("note", note) for note in advice]
    data = {"ok": not problems, "versions": versions, "gpus": names, "cudnn_libraries": libraries}
    data |= {"store": store, "tests": runs, "problems": problems, "advice": advice}
    data["self_checks"] = checks
    return Outcome(data, "\n".join(f"{name:16}{value}" for name, value in rows), ok=not problems)


def _cudnn_version(problems: list[str]) -> str | None:
    try:
        version: str = cudnn.backend_version_string()
    except RuntimeError as error:
        problems.append(f"cuDNN did not load ({error}): install a CUDA build of torch")
        return None
    if cudnn.backend_version() < _OLDEST_CUDNN:
        fix = "upgrade torch, or take the older libcudnn off LD_LIBRARY_PATH"
        problems.append(f"cuDNN {version} is older than 9.19, so `cudnn` refuses every call: {fix}")
    return version


def _nvrtc_version(problems: list[str]) -> str | None:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        fix = "install a CUDA build of torch, and cuda-bindings of the same major version of CUDA"
        problems.append(f"NVRTC did not load ({error}): {fix}")
        return None
    return f"{major}.{minor}"


def _loaded_cudnn() -> list[str]:
    maps = Path("/proc/self/maps")
    lines = maps.read_text().splitlines() if maps.exists() else []
    paths = {line.split(maxsplit=5)[-1] for line in lines}
    return sorted(p for p in paths if Path(p).name.startswith(("libcudnn.so", "libcudnn_graph.so")))


def _self_checks(problems: list[str]) -> dict[str, str]:
    """What is wrong with each case, as our own kernels compute it on a GPU other than Hopper."""
    try:
        faults = self_checks(Target.of(torch.device("cuda", torch.cuda.current_device())))
    except ca.AttentionError as error:
        problems.append(f"the self-check did not run ({error})")
        return {}
    if failed := sum(map(bool, faults.values())):
        problems.append(f"{failed} self-checks failed, so slower engines run: please report this")
    return faults


def _try(batch: str, device: str, problems: list[str]) -> dict[str, Any]:
    """A real forward and backward, compared with PyTorch's own in fp64."""
    try:
        error, engines = _compare(batch, device)
    except Exception as failure:  # whatever it is, reporting it is this command's job
        problem = f"the {batch} test failed ({type(failure).__name__}: {failure})"
        if "CUDA_ERROR" in problem or "CUDA error" in problem:
            problem += ": check that the driver supports torch's CUDA, and run `cudnn-attn clear`"
        problems.append(problem)
        return {"batch": batch, "ok": False, "result": "failed"}
    if not error < _TOLERANCE:
        problems.append(f"the {batch} test is off by {error:.1%}: try another cuDNN version")
    if device == "cuda" and not set(FALLBACKS).isdisjoint(engines):
        problems.append(f"cuDNN refused the {batch} test: `cudnn-attn explain` tells why")
    result = f"forward and backward on {' and '.join(engines)}, relative error {error:.1e}"
    return {"batch": batch, "ok": error < _TOLERANCE, "engines": engines, "result": result}


def _compare(batch: str, device: str) -> tuple[float, list[str]]:
    ca.clear_cache()
    q, k, v, dout = torch.randn(4, 2, 256, 4, 64, device=device, dtype=torch.bfloat16)
    inputs = [x.requires_grad_() for x in (q, k, v)]
    if batch == "packed":
        seqs = ca.Packed.from_lengths([256, 256], device=device)
        out = ca.attention(*(x.flatten(0, 1) for x in inputs), causal=True, seqs=seqs).view_as(q)
    else:  # on cuDNN, even where our own kernels are the default
        out = ca.attention(q, k, v, causal=True, engine="cudnn" if device == "cuda" else None)
    by_head = [x.double().transpose(1, 2) for x in inputs]
    exact = torch.nn.functional.scaled_dot_product_attention(
        by_head[0], by_head[1], by_head[2], is_causal=True
    ).transpose(1, 2)
    got, wanted = (
        torch.stack([x.detach(), *torch.autograd.grad(x, inputs, dout.to(x.dtype))]).double()
        for x in (out, exact)
    )
    error = (got - wanted).norm() / wanted.norm()
    return float(error), sorted({record.engine for record in ca.cached_plans()})
