"""Kernels on a GPU that they were never tested on must first get a small known case right.

The expected results are the `reference` engine's, on the CPU. The disk store keeps each verdict.
"""

import functools
import hashlib
import math
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from cudnn_attn.engines.args import GRADIENTS, Args, Names
from cudnn_attn.engines.base import DEFAULT, Engine, Pass
from cudnn_attn.engines.registry import ENGINES, REFERENCE
from cudnn_attn.engines.self_check.cases import CPU, Batch, Case, arguments, specs
from cudnn_attn.engines.spec import Spec
from cudnn_attn.errors import AttentionError, FallbackWarning, UnsupportedError
from cudnn_attn.runtime import store
from cudnn_attn.runtime.driver import apart, checked
from cudnn_attn.runtime.target import Target

_TOLERANCE = 0.02  # relative, in norm; bf16 lands near 0.004


def require(engine: Engine, built: Pass, target: Target) -> None:
    """Warns and raises if the pass has untested kernels that fail their case."""
    for spec in built.launched if built.untested else ():
        if fault := _known_fault(engine.name, Case.of(spec), target):
            raise UnsupportedError({engine.name: fault})


@functools.cache
def _known_fault(engine: str, case: Case, target: Target) -> str:
    if not (found := fault_of(ENGINES[engine], case, target)):
        return ""
    fault = f"failed its self-check on this GPU ({case}): {found}"
    advice = "the next engine runs instead, and `cudnn-attn clear` has it checked again"
    warnings.warn(f"{engine} {fault}; {advice}", FallbackWarning, stacklevel=2)
    return fault


def fault_of(engine: Engine, case: Case, target: Target, *, again: bool = False) -> str:
    """What is wrong with the case's results, or nothing. `again` ignores a stored verdict."""

    def find() -> str:
        passes = [
            (batch, spec, engine.build(spec, target, config, dry=False))
            for batch, spec in specs(engine.name, case)
            for config in engine.configs(spec, target)[1:] or [DEFAULT]
        ]
        code = b"".join(x.cubin(target.sm) for *_, built in passes for x in built.untested)
        key = f"self-check {case}; {hashlib.sha256(code).hexdigest()}; {target.name}"
        if not again and (entry := store.load(key)):
            return entry.payload.decode()
        with nullcontext() if target.index is None else torch.cuda.stream(_stream(target.index)):
            faults = (_run(case, *each, target) for each in passes)
            fault = next(filter(None, faults), "")
        about = {"problem": str(case), "direction": "backward" if case.backward else "forward"}
        about |= {"kernel": f"self-check: {fault or 'passed'}", "site": target.name}
        store.save(key, about, fault.encode())
        return fault

    return apart(target.index, find)


@functools.cache
def _stream(index: int) -> Any:
    """One of PyTorch's pool might be capturing a graph."""
    made = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(int(made), device=index)


def _run(case: Case, batch: Batch, spec: Spec, built: Pass, target: Target) -> str:
    device = CPU if target.index is None else torch.device("cuda", target.index)
    may_share = case.serving and case.d >= max(case.d_v, 257)  # as in MLA
    for v_in_k in {False, may_share}:
        wanted, got = (arguments(case, batch, spec, on, v_in_k) for on in (CPU, device))
        forward = spec.replace(backward=False, tangent=False, dbias=False)
        follows = case.backward or case.tangent
        for each in (forward, spec)[: 1 + follows]:
            REFERENCE.build(each, Target("cpu"), DEFAULT, dry=False).run(wanted)
        for name in ("out", "lse") * follows:
            got[name].copy_(wanted[name])
        try:
            built.run(got)
            found = {name: x.cpu() for name, x in _results(got, case).items()}
        except (AttentionError, torch.AcceleratorError) as error:
            return str(error).partition("\n")[0]
        for name, exact in _results(wanted, case).items():
            x, y = (z.float().nan_to_num(math.nan, math.inf, 0) for z in (found[name], exact))
            if not (off := float((x - y).norm() / y.norm())) < _TOLERANCE:
                return f"its {name} is off by {off:.1%}"
    return ""


def _results(args: Args, case: Case) -> dict[str, Tensor]:
    results: Names = ("dout", "dlse") if case.tangent else ("out", "lse", "max_scores")
    names: Names = (*GRADIENTS, "dbias") if case.backward else results
    found: dict[str, Tensor] = {name: args[name] for name in args.present(names)}
    return found | {f"gradient of captured tensor {i}": x for i, x in args.dcaptured.items()}
