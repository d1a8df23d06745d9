"""flash-attn 2.8's functions. docs/flash-attn.md lists every difference."""

from ._install import install
from ._kvcache import flash_attn_with_kvcache
from ._padding import index_first_axis, pad_input, unpad_input
from ._training import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "index_first_axis",
    "install",
    "pad_input",
    "unpad_input",
]
