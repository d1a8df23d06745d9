"""Lengths that are arguments of a helper: a list or a tensor, read back only when they must be."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.errors import invalid

Lengths = Sequence[int] | Tensor
INT32_MAX = 2**31 - 1


def on_host(name: str, lengths: object, most: int | None = None) -> list[int]:
    """The checked values. A tensor on a GPU is read back."""
    if isinstance(lengths, Tensor):
        refuse_capture(name, lengths.device, "lengths that need not be read back")
        lengths = lengths.tolist()
    if not isinstance(lengths, Iterable) or isinstance(lengths, str):
        raise invalid(name, repr(lengths), "a sequence of integers")
    sizes = []
    for i, size in enumerate(lengths):
        sizes.append(values.integer(f"{name}[{i}]", size, 0))
        if most is not None and size > most:
            raise invalid(f"{name}[{i}]", size, f"a length of at most {most}")
    return sizes


def as_column(name: str, lengths: object, device: torch.device | None) -> Tensor:
    """A checked tensor. With no `device`, a tensor may be anywhere, and a list goes to the CPU."""
    if not isinstance(lengths, Tensor):
        return torch.tensor(on_host(name, lengths, INT32_MAX), dtype=torch.int32, device=device)
    tensor_checks.on_device(name, lengths, device or lengths.device)
    return tensor_checks.column(name, lengths)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(name: str, device: torch.device, expected: str) -> None:
    """Raises ahead of a read-back, which would break the capture of a CUDA graph."""
    if is_capturing(device):
        raise invalid(name, "a call during a CUDA graph capture", expected)
