"""Puts our kernels behind aten's fused attention operators, through PyTorch's registry."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import register_flash_attention_impl

import cudnn_attn as ca

from ._operators import KERNELS, takes
from ._passes import Arguments


class _Thread(threading.local):
    is_inside = False  # one of our kernels. The `torch` engine calls aten's, and must get those


_thread = _Thread()


def register() -> None:
    """Lets `torch.nn.attention.activate_flash_attention_impl("cudnn_attn")` find this library.

    Once that is called, PyTorch's flash and cuDNN attention run here, in compiled code too, until
    `restore_flash_attention_impl()`. A call that we refuse goes to PyTorch's own kernel.
    """
    register_flash_attention_impl("cudnn_attn", register_fn=Activation)


class Activation:
    """Our kernels are the dispatcher's for as long as this holds its library."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library: Any = torch.library.Library("aten", "IMPL", dispatch_key)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, ours in KERNELS.items():
                if hasattr(torch.ops.aten, name):
                    kernel = _in_front_of(getattr(torch.ops.aten, name).default, dispatch_key, ours)
                    self._library.impl(name, kernel, with_keyset=True, allow_override=True)

    def remove(self) -> None:
        self._library = None


def _in_front_of(operator: Any, dispatch_key: str, ours: Callable[[Arguments], Any]) -> Any:
    original: Any = torch.library.get_kernel(operator, dispatch_key)
    names = [argument.name for argument in operator._schema.arguments]

    def kernel(keys: Any, *args: Any, **named: Any) -> Any:
        given = dict(zip(names, args, strict=False), **named)
        if not _thread.is_inside and takes(given):
            _thread.is_inside = True
            try:
                return _without_autocast(ours, given)
            except ca.UnsupportedError:
                pass
            finally:
                _thread.is_inside = False
        return original.call_boxed(keys, *args, **named)

    return torch.compiler.disable(kernel)  # dynamo must not trace what the dispatcher calls


def _without_autocast(ours: Callable[[Arguments], Any], given: Arguments) -> Any:
    """These operators keep their inputs' dtype."""
    device = given["query"].device.type
    if not torch.is_autocast_enabled(device):
        return ours(given)
    with torch.autocast(device, enabled=False):
        return ours(given)
