"""Calls into NVRTC, which needs neither a GPU nor a driver."""

from collections.abc import Sequence
from pathlib import Path

from cuda.bindings import nvrtc

from cudnn_attn.errors import AttentionError
from cudnn_attn.runtime.driver import checked


def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise AttentionError(f"NVRTC did not load ({error}); run `cudnn-attn doctor`") from None
    return major, minor


def compile_cubin(source: Path, code: str, arch: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The machine code and the compiler's log. Headers are looked up beside `source`."""
    options = [f"--gpu-architecture={arch}", f"--include-path={source.parent}", *options]
    program = checked(nvrtc.nvrtcCreateProgram(code.encode(), source.name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        text = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, text))
        log = text.rstrip(b"\0").decode(errors="replace")
        if int(status):
            raise AttentionError(f"{source.name} did not compile for {arch} ({status.name}): {log}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
