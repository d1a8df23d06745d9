"""What a model holds in place of a dense mask."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ._patterns import Pattern


class Visibility:
    """Arguments of `attention`. To a model that computes with it, it is eager's additive mask."""

    ndim = 4
    takes_documents = False  # it is self-attention with no padding, which a layer may cut up
    by_positions = False  # also where its position ids restart
    has_documents = False  # a layer has done so
    begins: Tensor | None = None  # marks the tokens at which it is cut so far
    pattern: Pattern | None = None  # what it is within a document, if that is known
    cache: Any = None  # where the model keeps these keys

    def __init__(
        self, options: dict[str, Any], like: Tensor, visible: Callable[[], Tensor]
    ) -> None:
        """`like` has the dense mask's shape, dtype and device, and `visible` makes it as bools."""
        self.options = options
        self.shape, self.dtype, self.device = like.shape, like.dtype, like.device
        self._make_visible = visible
        self._visible: Tensor | None = None

    def visible(self) -> Tensor:
        if self._visible is None:
            self._visible = self._make_visible().to(self.device)
        return self._visible

    def become(self, options: dict[str, Any], visible: Callable[[], Tensor]) -> None:
        """Changes in place, since all of a model's layers hold this one mask."""
        self.options, self._make_visible, self._visible = options, visible, None

    def additive(self) -> Tensor:
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return zero.where(self.visible(), torch.finfo(self.dtype).min)

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Visibility":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Visibility | Tensor":
        """Layers that are spread over several devices have their arguments moved."""
        like = torch.empty((), dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if (like.dtype, like.device) == (self.dtype, self.device):
            return self
        if not like.is_floating_point():
            return self.additive().to(like)
        moved = copy.copy(self)
        moved.options = pytree.tree_map(lambda x: _moved(x, like.device), self.options)
        moved.dtype, moved.device, moved._visible = like.dtype, like.device, None
        return moved

    def __getattr__(self, name: str) -> Any:
        # A change in place would be lost, since each use gets a tensor of its own.
        if name.startswith("_") or name.endswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return func(*args, **kwargs)


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if hasattr(value, "to") else value


def _forward_operator(name: str) -> None:
    setattr(Visibility, name, lambda self, *args: getattr(self.additive(), name)(*args))


_ARITHMETIC = ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg")
for _name in ("getitem", *_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge"):
    _forward_operator(f"__{_name}__")
