"""`Target`: the device that a pass is built for. It may be a named GPU that is not here."""

import functools
from dataclasses import dataclass
from typing import Any

import cudnn
import torch

from cudnn_attn.errors import invalid

# What cuDNN's heuristics ask about a device. These are an H100 80GB HBM3's.
PROFILES: dict[str, dict[str, Any]] = {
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
class Target:
    name: str
    sm: int = 0  # the compute capability, as in 90; 0 unless it is an NVIDIA GPU
    multiprocessors: int = 0
    cudnn_version: int = 0  # as in 92400; 0 if the library does not load
    index: int | None = None  # of a GPU of this machine
    profile: str | None = None  # its key in `PROFILES`, for a GPU that need not be here

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> "Target":
        if device.type != "cuda":
            return Target(str(device))
        gpu = torch.cuda.get_device_properties(device)
        sm = 10 * gpu.major + gpu.minor
        return Target(gpu.name, sm, gpu.multi_processor_count, _cudnn_version(), device.index)

    @staticmethod
    def named(name: object) -> "Target":
        if not isinstance(name, str) or name.lower() not in PROFILES:
            raise invalid("target", repr(name), "None or one of " + ", ".join(PROFILES))
        gpu = PROFILES[name.lower()]
        facts = gpu["deviceName"], gpu["deviceVer"] // 10, gpu["multiProcessorCount"]
        return Target(*facts, _cudnn_version(), profile=name.lower())

    @property
    def frontend_version(self) -> str:
        return str(cudnn.__version__)

    @property
    def setting(self) -> str:
        """The hardware and the software that a stored plan or tuning holds for."""
        software = f"frontend {self.frontend_version}, CUDA {torch.version.cuda}"
        return f"{self} sm_{self.sm} x{self.multiprocessors}; {software}"

    def __str__(self) -> str:
        if not self.sm:
            return self.name
        major, rest = divmod(self.cudnn_version, 10000)
        return f"{self.name}, cuDNN {major}.{rest // 100}.{rest % 100}"


def _cudnn_version() -> int:
    try:
        return int(cudnn.backend_version())
    except RuntimeError:
        return 0
