"""`sm_margin`. The kernels take no count of multiprocessors, so they run in a green context."""

import functools
from typing import Any

import torch
from cuda.bindings import driver

from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import Runner
from cudnn_attn.errors import AttentionError, UnsupportedError, invalid
from cudnn_attn.runtime.driver import checked, setting_up


def confined(inner: Runner[Args], index: int, margin: int) -> Runner[Args]:
    """Runs on a stream that may use only some multiprocessors, in order with the current one."""
    _context(index, margin)

    def run(args: Args) -> None:
        outer = torch.cuda.current_stream(index)
        stream = _stream(index, margin, outer.cuda_stream)
        stream.wait_stream(outer)
        try:
            with torch.cuda.stream(stream):
                inner(args)
        finally:
            outer.wait_stream(stream)

    return run


@functools.cache
def _stream(index: int, margin: int, outer: int) -> Any:
    """One for each calling stream, since it joins that stream's graph captures."""
    flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    with setting_up(index):
        stream = checked(driver.cuGreenCtxStreamCreate(_context(index, margin), flags, 0))
    return torch.cuda.ExternalStream(int(stream), device=index)


@functools.cache
def _context(index: int, margin: int) -> Any:
    with setting_up(index):
        try:
            device = checked(driver.cuDeviceGet(index))
            kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            whole = checked(driver.cuDeviceGetDevResource(device, kind))
            if part := _largest_part(whole, whole.sm.smCount - margin):
                description = checked(driver.cuDevResourceGenerateDesc([part], 1))
                flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
                return checked(driver.cuGreenCtxCreate(description, device, flags))
        except (AttentionError, RuntimeError) as error:
            raise UnsupportedError({"cudnn": f"sm_margin needs a green context: {error}"}) from None
    expected = f"a margin that leaves a group of this GPU's {whole.sm.smCount} multiprocessors"
    raise invalid("sm_margin", margin, expected)


def _largest_part(whole: Any, most: int) -> Any:
    """The driver rounds a request up, to a multiple of 8 on Hopper."""
    for count in range(most, 0, -1):
        status, parts, made, _ = driver.cuDevSmResourceSplitByCount(1, whole, 0, count)
        if not int(status) and made and parts[0].sm.smCount <= most:
            return parts[0]
    return None
