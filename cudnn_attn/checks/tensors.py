"""Checks of one tensor argument."""

import torch
from torch import Tensor

from cudnn_attn.errors import invalid

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def plain_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise invalid(name, type(value).__name__, "a tensor")
    if value.layout is not torch.strided or value.is_nested:
        raise invalid(name, "a sparse or nested tensor", "an ordinary strided tensor")
    return value


def tensor(
    name: str,
    value: object,
    shape: tuple[int, ...] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    value = plain_tensor(name, value)
    if value.dtype != dtype:
        raise invalid(name, value.dtype, f"dtype {dtype}")
    on_device(name, value, device)
    if shape is not None and value.shape != shape:
        raise invalid(name, tuple(value.shape), f"shape {tuple(shape)}")
    return value


def on_device(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise invalid(name, f"one on {value.device}", f"a tensor on {device}")


def floats(name: str, value: object) -> Tensor:
    value = plain_tensor(name, value)
    if value.dtype not in FLOATS:
        raise invalid(name, value.dtype, "dtype bfloat16, float16, float32 or float64")
    return value


def integers(name: str, value: object) -> Tensor:
    value = plain_tensor(name, value)
    if value.dtype not in (torch.int32, torch.int64):
        raise invalid(name, value.dtype, "torch.int32 or torch.int64")
    return value


def column(name: str, value: object) -> Tensor:
    value = integers(name, value)
    if value.dim() != 1:
        raise invalid(name, f"shape {tuple(value.shape)}", "one axis")
    return value


def has_memory(x: Tensor) -> bool:
    """Meta tensors and subclasses that handle their own operators must go by the dispatcher."""
    return not x.is_meta and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that stands in for FP8 where that is too narrow."""
    return torch.bfloat16 if dtype is E4M3 else dtype
