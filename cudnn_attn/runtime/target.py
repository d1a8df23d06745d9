"""Where a graph is meant to run: a GPU of this machine, or a named GPU that need not be here."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import cudnn
import torch

from cudnn_attn.engines.cudnn import handles
from cudnn_attn.errors import UnsupportedError, invalid

# What cuDNN's heuristics ask about a device. These are an H100 80GB HBM3's.
_TARGETS: dict[str, dict[str, Any]] = {
    "h100": {
        "deviceName": "NVIDIA H100 80GB HBM3",
        "deviceVer": 900,
        "driverVer": 13000,
        "cudaDeviceId": 0,
        "pciDeviceId": 0,
        "isTccDriver": 0,
        "supportCoopLaunch": 1,
        "multiProcessorCount": 132,
        "warpSize": 32,
        "maxGridSize": [2147483647, 65535, 65535],
        "maxBlockSize": [1024, 1024, 64],
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": 2048,
        "maxCtasPerSM": 32,
        "regsPerBlock": 65536,
        "maxRegistersPerSM": 65536,
        "maxSharedMemoryPerBlock": 49152,
        "maxSharedMemoryPerBlockOptin": 232448,
        "oversizedSharedMemoryPerBlock": 0,
        "reservedSharedMemoryPerBlock": 1024,
        "totalGlobalMem": 85017493504,
        "l2CacheSize": 52428800,
        "memoryBusWidth": 5120,
        "smClockRateKHz": 1980000,
        "memClockRateKHz": 2619000,
    }
}


@dataclass(frozen=True)
class Site:
    """Exactly one of `index` and `target` is set."""

    name: str
    sm: int  # the compute capability, as in 90
    version: int  # cuDNN's, as in 92400
    index: int | None = None
    target: str | None = None

    @staticmethod
    @functools.cache
    def of_gpu(index: int) -> "Site":
        gpu = torch.cuda.get_device_properties(index)
        return Site(gpu.name, 10 * gpu.major + gpu.minor, _version(), index=index)

    @staticmethod
    def of_target(target: object) -> "Site":
        if not isinstance(target, str) or target.lower() not in _TARGETS:
            raise invalid("target", repr(target), "None or one of " + ", ".join(_TARGETS))
        gpu = _TARGETS[target.lower()]
        return Site(gpu["deviceName"], gpu["deviceVer"] // 10, _version(), target=target.lower())

    def graph_arguments(self) -> dict[str, Any]:
        if self.target is not None:
            properties = cudnn.create_device_properties(json.dumps(_TARGETS[self.target]))
            return {"device_property": properties, "sm_version": self.sm}
        assert self.index is not None
        return {"handle": handles.of_this_thread().get(self.index)}

    def __str__(self) -> str:
        major, minor, patch = self.version // 10000, self.version // 100 % 100, self.version % 100
        return f"{self.name}, cuDNN {major}.{minor}.{patch}"


def _version() -> int:
    try:
        return int(cudnn.backend_version())
    except RuntimeError as error:
        reason = f"the cuDNN library did not load ({error}); install a CUDA build of torch"
        raise UnsupportedError({"cudnn": reason}) from None
