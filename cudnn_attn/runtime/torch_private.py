"""The private names of PyTorch that the library relies on, where it has no public or quick one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

_guards: Any = torch._C._dynamo.guards  # it does not import dynamo
is_profiling = torch._C._autograd._profiler_enabled
is_in_torch_func = torch._C._are_functorch_transforms_active
below_autograd = torch._C._AutoDispatchBelowAutograd
empty_on_current_gpu = _guards._empty_strided_cuda  # Inductor's own, which skips the dispatcher
decomposition_of = decomposition_table.get  # the public table leaves out the core operators
forward_mode_level = functools.partial(getattr, forward_ad, "_current_level")
# The public ways build Python objects, which takes microseconds. A build with no CUDA lacks these.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)

F = TypeVar("F", bound=Callable[..., Any])
Sizes = list[list[int | None]]


class DispatchMode(TorchDispatchMode):
    """For code that Dynamo never sees. PyTorch's own would import that, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def tensor_guard(tensors: Sequence[Tensor], sizes: Sizes, strides: Sizes) -> Callable[..., bool]:
    """Tests in one call whether other tensors are like these, and distinct from one another.

    It compares types, dtypes, devices, `requires_grad`, negation, and the sizes and strides that
    are not None. Also the dispatcher's state: autocast, dispatch modes, tracing and transforms.
    """
    guard = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guard.check  # type: ignore[no-any-return]


def bare_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, less the Python around it that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def is_traced() -> bool:
    """Whether dynamo, a dispatch mode, `torch.jit.trace` or a transform sees each operator."""
    if torch.compiler.is_compiling():
        return True
    return is_in_torch_dispatch_mode() or torch._C._is_tracing() or is_transformed()


def is_in_forward_mode() -> bool:
    """Whether tensors may carry tangents, from `torch.autograd.forward_ad` or `torch.func`."""
    return forward_ad._current_level >= 0


def needs_tangents() -> bool:
    """The same, but not inside an `autograd.Function`, whose `jvp` sees to them."""
    return is_in_forward_mode() and torch._C._is_fwd_grad_enabled()


def constant_when_compiled(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_transformed() -> bool:
    """Whether a tensor may be more than its memory, which is all that a kernel sees."""
    return is_in_torch_func() or is_in_forward_mode()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version_of(x: Tensor) -> int | None:
    """It changes when the tensor is written to."""
    return None if x.is_inference() else x._version


def node_in_dynamo() -> Any:
    """The node whose example value Dynamo is now computing, or None."""
    from torch._dynamo.utils import get_current_node

    return get_current_node()


def leading_slice_of(node: Any, axes: int) -> object:
    """If this autograd node made `x[..., :n]` of a tensor with so many axes, the edge of `x`."""
    if node.name() == "SliceBackward0":
        is_last = node._saved_dim % 2**64 in (axes - 1, 2**64 - 1)  # it may be -1, with no sign
        is_leading = is_last and node._saved_start in (None, 0) and node._saved_step == 1
    else:
        is_leading = node.name() == "AliasBackward0"
    return node.next_functions[0] if is_leading else None


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """For Dynamo, which otherwise lets no checkpointed code enter a `TorchFunctionMode`."""
    utils = torch._dynamo.utils
    return utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def activation_memory_budget() -> float:
    """The share of its activations that the code which dynamo is now tracing may save."""
    region = _budget_of_region()
    return torch._functorch.config.activation_memory_budget if region is None else region


@constant_when_compiled
def _budget_of_region() -> float | None:
    """That of `torch.autograd.graph.region_activation_memory_budget`, where PyTorch has it."""
    notes: dict[str, float] = torch.fx.traceback.get_current_meta().get("custom", {})
    return notes.get("_region_activation_memory_budget")
