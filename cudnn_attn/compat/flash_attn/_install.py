"""Makes `import flash_attn` give these functions."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import cudnn_attn as ca

from . import _kvcache, _padding, _training

_NAME = "flash_attn"
_VERSION = "2.8.3"  # of the interface


def install() -> None:
    """Lets unmodified code import `flash_attn`, its `flash_attn_interface` and its `bert_padding`.

    Call it before that code is imported. An installed flash-attn keeps its other submodules.
    """
    imported = sys.modules.get(_NAME)
    if getattr(imported, "install", None) is install:
        return
    if hasattr(imported, "flash_attn_func"):
        raise ca.AttentionError("flash_attn has been imported already: call install() before that")
    real = imported.__spec__ if imported else importlib.util.find_spec(_NAME)
    functions = _exported(_training, "flash_attn_") | _exported(_kvcache, "flash_attn_")
    padding = _exported(_padding, "pad_input", "unpad_input", "index_first_axis")
    children = {
        name: _module(f"{_NAME}.{name}", members)
        for name, members in (("flash_attn_interface", functions), ("bert_padding", padding))
    }
    members = functions | children | {"install": install, "__version__": _VERSION}
    _module(_NAME, members, list((real and real.submodule_search_locations) or ()))


def _exported(module: ModuleType, *prefixes: str) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name.startswith(prefixes)}


def _module(name: str, members: dict[str, Any], path: list[str] | None = None) -> ModuleType:
    spec = ModuleSpec(name, None, origin="cudnn_attn")
    spec.submodule_search_locations = path
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(members)
    return module
