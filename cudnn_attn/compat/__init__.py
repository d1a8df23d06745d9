"""Other libraries' interfaces on cudnn_attn.

Beyond its public interface, they use `attention_by_head`, the table of launches, and its checks.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import (
        diffusers,
        flash_attn,
        flash_attn_interface,
        flex_attention,
        sdpa,
        transformers,
        varlen,
        vllm,
    )

__all__ = [
    "diffusers",
    "flash_attn",
    "flash_attn_interface",
    "flex_attention",
    "sdpa",
    "transformers",
    "varlen",
    "vllm",
]


def __getattr__(name: str) -> ModuleType:
    """Each is imported on first use, since the one for transformers brings in dynamo."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
