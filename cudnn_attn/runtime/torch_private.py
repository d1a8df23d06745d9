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


def activation_memory_budget() -> float:
    """The share of its activations that the code which dynamo is now tracing may save."""
    region = _budget_of_region()
    return torch._functorch.config.activation_memory_budget if region is None else region


def _budget_of_region() -> float | None:
    """That of `torch.autograd.graph.region_activation_memory_budget`, where PyTorch has it."""
    notes: dict[str, float] = torch.fx.traceback.get_current_meta().get("custom", {})
    return notes.get("_region_activation_memory_budget")


# As `torch.compiler.assume_constant_result` does, which would import the compiler.
_budget_of_region._dynamo_marked_constant = True  # type: ignore[attr-defined]
