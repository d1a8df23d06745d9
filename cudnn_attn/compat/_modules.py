"""Modules that stand in for another package's."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import cudnn_attn as ca


def is_installed(name: str, install: Callable[[], None]) -> bool:
    """Whether `install` has run. Once the real module is imported, it is too late for that."""
    imported = sys.modules.get(name)
    if getattr(imported, "install", None) is install:
        return True
    if hasattr(imported, "flash_attn_func"):
        raise ca.AttentionError(f"{name} has been imported already: call install() before that")
    return False


def stand_in(name: str, members: dict[str, Any], path: list[str] | None = None) -> ModuleType:
    spec = ModuleSpec(name, None, origin="cudnn_attn")
    spec.submodule_search_locations = path
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(members)
    return module
