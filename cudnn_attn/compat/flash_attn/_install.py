"""Makes `import flash_attn` give these functions."""

import importlib.util
import sys
from types import ModuleType
from typing import Any

from .._modules import is_installed, stand_in
from . import _kvcache, _padding, _training

_NAME = "flash_attn"
_VERSION = "2.8.3"  # of the interface


def install() -> None:
    """Lets unmodified code import `flash_attn`, its `flash_attn_interface` and its `bert_padding`.

    Call it before that code is imported. An installed flash-attn keeps its other submodules.
    """
    if is_installed(_NAME, install):
        return
    imported = sys.modules.get(_NAME)
    real = imported.__spec__ if imported else importlib.util.find_spec(_NAME)
    functions = _exported(_training, "flash_attn_") | _exported(_kvcache, "flash_attn_")
    padding = _exported(_padding, "pad_input", "unpad_input", "index_first_axis")
    children = {
        name: stand_in(f"{_NAME}.{name}", members)
        for name, members in (("flash_attn_interface", functions), ("bert_padding", padding))
    }
    members = functions | children | {"install": install, "__version__": _VERSION}
    stand_in(_NAME, members, list((real and real.submodule_search_locations) or ()))


def _exported(module: ModuleType, *prefixes: str) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name.startswith(prefixes)}
