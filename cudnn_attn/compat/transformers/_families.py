"""Adapts each family of models that needs more than an attention function and a mask function."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from . import _as_flash, _sparse
from ._names import NAME


@functools.cache
def adapt_all() -> None:
    """Those that are imported now, and any other when its first layer is made."""

    def notice(parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
        if not torch.compiler.is_compiling():
            _adapt(type(parent).__module__)
            _adapt(type(child).__module__)

    for name in list(sys.modules):
        _adapt(name)
    register_module_module_registration_hook(notice)


@functools.cache
def _adapt(name: str) -> None:
    if not (name.startswith("transformers.models.") and ".modeling_" in name):
        return
    family = sys.modules[name]
    kinds: list[Any] = []
    for key, value in list(vars(family).items()):
        if key.endswith("_ATTENTION_CLASSES") and "eager" in value:
            value[NAME] = value["eager"]  # such a layer has a class for each implementation
        elif inspect.isclass(value) and value.__module__ == name and "forward" in vars(value):
            kinds.append(value)
    layers = [kind for kind in kinds if kind.__name__.endswith("Attention")]
    if any("cu_seqlens" in inspect.signature(kind.forward).parameters for kind in layers):
        _as_flash.in_tower(family)
    _sparse.adapt(family, kinds)
