"""`Placeholder`: a tensor while a call is recorded. It has a layout and an address, but no data."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from cudnn_attn.descriptor.layouts import Shape, contiguous_strides, same_strides
from cudnn_attn.runtime.launches.primitives import assumed, current, derived, step
from cudnn_attn.runtime.launches.symbols import (
    UNKNOWN,
    FreshAddress,
    Stage,
    StandIn,
    Symbol,
    refuse,
)
from cudnn_attn.runtime.torch_private import current_device, empty_on_current_gpu

View = tuple[Shape, Shape]  # a shape and its strides


class Memory:
    """A real tensor of the launch: an argument, or an allocation."""

    def __init__(self, tensor: Symbol, kind: type, view: View) -> None:
        self.tensor, self.kind, self.view = tensor, kind, view
        self.requires_grad = False
        # Until a step has got an allocation, this can give it another layout, in place of a view.
        self.allocate_as: Callable[[View], None] | None = None


class Placeholder(StandIn):
    """It has the methods of `Tensor` that recorded code needs. A view costs a launch nothing."""

    __slots__ = ("_is_neg", "_is_whole", "_memory", "_view", "device", "dtype", "requires_grad")
    __torch_dispatch__ = Tensor.__torch_dispatch__
    layout, is_nested, is_meta = torch.strided, False, False

    def __init__(
        self, memory: Memory, dtype: torch.dtype, device: torch.device, is_neg: bool = False
    ) -> None:
        self._memory, self._view, self._is_neg, self._is_whole = memory, memory.view, is_neg, True
        self.dtype, self.device, self.requires_grad = dtype, device, memory.requires_grad

    def symbol(self) -> Symbol:
        """For a step, which needs the real tensor."""
        memory, recording = self._memory, self._memory.tensor.recording
        if memory.allocate_as is not None and self._is_whole and self._view is not memory.view:
            memory.allocate_as(self._view)
            memory.view = self._view
        memory.allocate_as, is_view = None, self._view is not memory.view
        # An output of an `autograd.Function` that counts as a view may not be written in place.
        detaches = not self.requires_grad and (is_view or memory.requires_grad)
        if not (is_view or detaches):
            return memory.tensor
        form = "{}" + ".as_strided({}, {})" * is_view + ".detach()" * detaches
        operands = memory.tensor, *self._view * is_view
        return cast(Symbol, recording.express(form, operands, None, Stage.STEPS))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return self._memory.kind

    @property
    def shape(self) -> Shape:
        return self._view[0]

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def stride(self, axis: int | None = None) -> Any:
        return self._view[1] if axis is None else self._view[1][axis]

    def dim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_neg(self) -> bool:
        return self._is_neg

    def is_contiguous(self) -> bool:
        return derived(_is_contiguous, *self._view)

    def data_ptr(self) -> Any:
        tensor = self._memory.tensor
        kind = FreshAddress if tensor.stage is Stage.STEPS else Symbol
        return tensor.recording.express("{}.data_ptr()", (tensor,), Tensor.data_ptr, kind=kind)

    def _viewed(self, view: View, is_whole: bool = True) -> "Placeholder":
        made = Placeholder(self._memory, self.dtype, self.device, self._is_neg)
        made._view, made._is_whole = view, is_whole and self._is_whole
        made.requires_grad = self.requires_grad
        return made

    def detach(self) -> "Placeholder":
        made = self._viewed(self._view)
        made.requires_grad = False
        return made

    def as_strided(self, shape: Shape, strides: Shape) -> "Placeholder":
        return self._viewed((shape, strides), is_whole=False)

    def permute(self, axes: Sequence[int]) -> "Placeholder":
        shape, strides = (tuple(each[axis] for axis in axes) for each in self._view)
        return self._viewed((shape, strides))

    def transpose(self, first: int, second: int) -> "Placeholder":
        axes = list(range(self.dim()))
        axes[first], axes[second] = axes[second], axes[first]
        return self.permute(axes)

    def narrow(self, axis: int, start: int, length: int) -> "Placeholder":
        shape = *self.shape[:axis], length, *self.shape[axis + 1 :]
        return refuse() if start else self.as_strided(shape, self.stride())

    def unsqueeze(self, axis: int) -> "Placeholder":
        """Ahead of the first axis, and outside autograd."""
        shape, strides = refuse() if axis or self.requires_grad else self._view
        return self._viewed(((1, *shape), (0, *strides)))

    def squeeze(self) -> "Placeholder":
        return self.permute([axis for axis, size in enumerate(self.shape) if size != 1])

    def flatten(self, first: int, last: int) -> Any:
        """Of the first two axes."""
        if (first, last) != (0, 1):
            refuse()
        (outer, inner, *sizes), (far, near, *strides) = self._view
        if outer != 1 and inner != 1 and far != inner * near:
            return self.clone().flatten(0, 1)
        near = near if outer == 1 or inner != 1 else far
        return self._viewed(((outer * inner, *sizes), (near, *strides)))

    def unflatten(self, axis: int, sizes: tuple[int, int]) -> "Placeholder":
        """Of the first axis."""
        shape, strides = refuse() if axis else self._view
        return self._viewed(((*sizes, *shape[1:]), (sizes[1] * strides[0], *strides)))

    def new_empty(self, size: Shape, dtype: torch.dtype | None = None) -> Any:
        memory, dtype = self._memory, dtype or self.dtype
        if memory.kind in (Tensor, torch.nn.Parameter):
            return empty(size, dtype, self.device)
        return _allocated(size, dtype, self.device, memory.kind, _like, memory.tensor)

    def new_zeros(self, size: Shape, dtype: torch.dtype | None = None) -> Any:
        step(Tensor.zero_, made := self.new_empty(size, dtype))
        return made

    def new_full(self, size: Shape, value: float, dtype: torch.dtype | None = None) -> Any:
        step(Tensor.fill_, made := self.new_empty(size, dtype), value)
        return made

    def copy_(self, source: Any) -> "Placeholder":
        if torch.is_grad_enabled() and (self.requires_grad or source.requires_grad):
            refuse()
        step(Tensor.copy_, cast(Tensor, self), source)
        return self

    def clone(self, memory_format: object = torch.contiguous_format) -> Any:
        """Always contiguous."""
        return self.new_empty(self.shape).copy_(self)

    def contiguous(self) -> Any:
        return self if self.is_contiguous() else self.clone()

    def resolve_neg(self) -> Any:
        return self.clone() if self._is_neg else self

    def float(self) -> Any:
        is_float = self.dtype is torch.float32
        return self if is_float else self.new_empty(self.shape, torch.float32).copy_(self)


def empty(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, for code that may be recorded."""
    if current() is None:
        return torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cuda" and assumed(current_device) == device.index:
        return _allocated(shape, dtype, device, Tensor, empty_on_current_gpu)
    return _allocated(shape, dtype, device, Tensor, functools.partial(_on, device))


def memory_of(x: Tensor) -> Tensor:
    """For a step that reads only the address, and so needs no view to be made."""
    return cast(Tensor, cast(Any, x)._memory.tensor) if type(x) is Placeholder else x  # type: ignore[comparison-overlap]


def _allocated(
    shape: Shape, dtype: torch.dtype, device: torch.device, kind: type, *call: Any
) -> Tensor:
    """`call` is a function with its first arguments. Its last are a shape, strides and a dtype."""
    recording = current()
    assert recording is not None
    steps, view = recording.lines[Stage.STEPS], (tuple(shape), contiguous_strides(shape))
    memory, place = (
        Memory(tensor := Symbol(recording, Stage.STEPS, UNKNOWN), kind, view),
        len(steps),
    )
    form = f"{tensor.name} = {{}}({'{}, ' * (len(call) + 2)})"

    def allocate_as(view: View) -> None:
        operands = *call, *map(recording.lift, view), dtype
        steps[place : place + 1] = [recording.line(Stage.STEPS, form, operands)]

    allocate_as(view)
    memory.allocate_as = allocate_as
    return cast(Tensor, Placeholder(memory, dtype, device))


def _on(device: torch.device, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _like(x: Tensor, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """A subclass of `Tensor` passes its type on to the results."""
    return x.new_empty_strided(shape, strides, dtype=dtype)


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    return same_strides(shape, strides, contiguous_strides(shape))
