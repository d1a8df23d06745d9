"""Calls into NVRTC, which needs neither a GPU nor a driver."""

from collections.abc import Sequence
from pathlib import Path

from cuda.bindings import nvjitlink, nvrtc

from cudnn_attn.errors import AttentionError
from cudnn_attn.runtime.driver import checked


def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise AttentionError(f"NVRTC did not load ({error}); run `cudnn-attn doctor`") from None
    return major, minor


def compile_cubin(
    source: Path, code: str, arch: str, options: Sequence[str], ptx: str | None = None
) -> tuple[bytes, str]:
    """The machine code and the compiler's log. Headers are looked up beside `source`.

    `ptx`, such as "compute_80", is an older architecture whose PTX is assembled for `arch`.
    """
    options = [f"--gpu-architecture={ptx or arch}", f"--include-path={source.parent}", *options]
    program = checked(nvrtc.nvrtcCreateProgram(code.encode(), source.name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        text = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, text))
        log = text.rstrip(b"\0").decode(errors="replace")
        if int(status):
            raise AttentionError(f"{source.name} did not compile for {arch} ({status.name}): {log}")
        if ptx:
            text = bytearray(checked(nvrtc.nvrtcGetPTXSize(program)))
            checked(nvrtc.nvrtcGetPTX(program, text))
            return _assembled(bytes(text), arch), log
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _assembled(ptx: bytes, arch: str) -> bytes:
    link = nvjitlink.create(1, [f"-arch={arch}"])
    try:
        nvjitlink.add_data(link, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(link)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(link))
        nvjitlink.get_linked_cubin(link, cubin)
        return bytes(cubin)
    finally:
        nvjitlink.destroy(link)
