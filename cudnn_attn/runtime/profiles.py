"""What cuDNN's heuristics ask about a device, for the GPUs that can be named as a `target`."""

from typing import Any

_H100 = {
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

_DIFFERING = (
    *("deviceName", "deviceVer", "multiProcessorCount", "maxSharedMemoryPerBlockOptin"),
    *("maxThreadsPerSM", "maxCtasPerSM", "l2CacheSize", "totalGlobalMem"),
)
# These are from NVIDIA's data sheets. Only the H100's were read off a GPU.
_OTHERS = {
    "a100": ("NVIDIA A100-SXM4-80GB", 800, 108, 166912, 2048, 32, 40 << 20, 80 << 30),
    "h200": ("NVIDIA H200", 900, 132, 232448, 2048, 32, 50 << 20, 140 << 30),
    "b200": ("NVIDIA B200", 1000, 148, 232448, 2048, 32, 132644864, 178 << 30),
    "rtx4090": ("NVIDIA GeForce RTX 4090", 890, 128, 101376, 1536, 24, 72 << 20, 24 << 30),
    "rtx5090": ("NVIDIA GeForce RTX 5090", 1200, 170, 101376, 1536, 24, 96 << 20, 32 << 30),
}

PROFILES: dict[str, dict[str, Any]] = {"h100": _H100} | {
    name: _H100 | dict(zip(_DIFFERING, facts, strict=True)) for name, facts in _OTHERS.items()
}
