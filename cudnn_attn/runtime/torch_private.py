"""The private names of PyTorch that the library relies on, where it has no public or quick one."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

is_profiling = torch._C._autograd._profiler_enabled


def current_stream(index: int) -> int:
    """The public way builds a Python object, which takes several microseconds."""
    return torch._C._cuda_getCurrentRawStream(index)


def current_device() -> int:
    return torch._C._cuda_getDevice()


def is_intercepted() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` must see each operator."""
    return is_in_torch_dispatch_mode() or torch._C._is_tracing()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version_of(x: Tensor) -> int | None:
    """It changes when the tensor is written to."""
    return None if x.is_inference() else x._version
