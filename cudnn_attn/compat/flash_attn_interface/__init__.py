"""FlashAttention-3's functions. docs/flash-attn.md lists every difference."""

from .._modules import is_installed as _is_installed
from .._modules import stand_in as _stand_in
from ._combine import flash_attn_combine
from ._kvcache import flash_attn_with_kvcache, get_scheduler_metadata
from ._training import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "install",
]


def install() -> None:
    """Lets unmodified code import `flash_attn_interface`. Call it before that code is imported."""
    if not _is_installed("flash_attn_interface", install):
        _stand_in("flash_attn_interface", {name: globals()[name] for name in __all__})
