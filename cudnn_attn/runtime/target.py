"""`Target`: the device that a pass is built for. It may be a named GPU that is not here."""

import functools
import os
import warnings
from dataclasses import dataclass

import cudnn
import torch

from cudnn_attn.errors import invalid
from cudnn_attn.runtime.profiles import PROFILES

OLDEST_CUDNN = 91900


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
        target = Target(gpu.name, sm, gpu.multi_processor_count, _cudnn_version(), device.index)
        if 0 < target.cudnn_version < OLDEST_CUDNN:
            message = (
                f"{target} is older than cuDNN 9.19, so its faults have no workarounds here;"
                " look for an old libcudnn on LD_LIBRARY_PATH, or upgrade torch"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return target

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
        if limit := os.environ.get("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT"):  # it changes graphs
            software += f", dP workspace {limit}"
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
