"""Routes a model's own calls here."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ._function import scaled_dot_product_attention

_PYTORCHS = torch._C._nn.scaled_dot_product_attention
_lock = threading.Lock()
_replaced: list[Any] = []  # what each open block found; only the first matters


class _Redirect(TorchFunctionMode):
    """Catches code that took its reference to PyTorch's function before the block."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (scaled_dot_product_attention if func is _PYTORCHS else func)(*args, **kwargs or {})


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """While it is open, `torch.nn.functional.scaled_dot_product_attention` is this adapter.

    That holds on every thread, so for layers that a checkpoint recomputes too. It nests, and
    serves as a decorator.
    """
    with _lock:
        _replaced.append(functional.scaled_dot_product_attention)
        functional.scaled_dot_product_attention = scaled_dot_product_attention
    try:
        with _Redirect():
            yield
    finally:
        with _lock:
            functional.scaled_dot_product_attention = _replaced.pop()
