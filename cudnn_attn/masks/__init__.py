"""Masks for `attention(mask=...)`. Only the names in `__all__` are public."""

from .bits import PackedMask, pack
from .builders import band, chunked, documents, global_window, prefix_lm, shared_question
from .conversions import from_dense, from_flashmask
from .mask import Mask, stack

__all__ = [
    "Mask",
    "PackedMask",
    "band",
    "chunked",
    "documents",
    "from_dense",
    "from_flashmask",
    "global_window",
    "pack",
    "prefix_lm",
    "shared_question",
    "stack",
]
