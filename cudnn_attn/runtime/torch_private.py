"""The private names of PyTorch that the library relies on, where it has no public or quick one."""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

is_profiling = torch._C._autograd._profiler_enabled
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_in_torch_func = torch._C._are_functorch_transforms_active


def current_stream(index: int) -> int:
    """The public way builds a Python object, which takes several microseconds."""
    return torch._C._cuda_getCurrentRawStream(index)


def current_device() -> int:
    return torch._C._cuda_getDevice()


def is_traced() -> bool:
    """Whether dynamo, a dispatch mode, `torch.jit.trace` or a transform sees each operator."""
    if torch.compiler.is_compiling():
        return True
    return is_in_torch_dispatch_mode() or torch._C._is_tracing() or is_transformed()


def is_in_forward_mode() -> bool:
    """Whether tensors may carry tangents, from `torch.autograd.forward_ad` or `torch.func`."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a tensor may be more than its memory, which is all that a kernel sees."""
    return is_in_torch_func() or is_in_forward_mode()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version_of(x: Tensor) -> int | None:
    """It changes when the tensor is written to."""
    return None if x.is_inference() else x._version
