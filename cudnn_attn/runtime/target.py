"""`Target`: the device that a pass is built for. It may be a named GPU that is not here."""

import ctypes
import functools
import os
from dataclasses import dataclass

import cudnn
import torch

from cudnn_attn.errors import invalid
from cudnn_attn.runtime.profiles import PROFILES


@dataclass(frozen=True)
class Target:
    name: str
    sm: int = 0  # the compute capability, as in 90; 0 unless it is an NVIDIA GPU
    multiprocessors: int = 0
    cudnn_version: int = 0  # as in 92400; 0 if the library does not load
    index: int | None = None  # of a GPU of this machine
    profile: str | None = None  # its key in `PROFILES`, for a GPU that need not be here
    driverless: bool = False  # this machine has no libcuda.so.1, not even a stub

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
        return Target(*facts, _cudnn_version(), profile=name.lower(), driverless=not has_driver())

    @property
    def cudnn_release(self) -> str:
        major, rest = divmod(self.cudnn_version, 10000)
        return f"{major}.{rest // 100}.{rest % 100}"

    @property
    def frontend_version(self) -> str:
        return str(cudnn.__version__)

    @property
    def setting(self) -> str:
        """The hardware and the software that a stored plan or tuning holds for."""
        software = f"frontend {self.frontend_version}, CUDA {torch.version.cuda}"
        if limit := os.environ.get("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT"):  # it changes graphs
            software += f", dP workspace {limit}"
        return f"{self} sm_{self.sm} x{self.multiprocessors}; {software}"

    def __str__(self) -> str:
        return f"{self.name}, cuDNN {self.cudnn_release}" if self.sm else self.name


@functools.cache
def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _cudnn_version() -> int:
    try:
        return int(cudnn.backend_version())
    except RuntimeError:
        return 0
