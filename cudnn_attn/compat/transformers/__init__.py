"""An attention implementation for transformers. docs/transformers.md lists every difference."""

from . import _as_flash, _caches, _families
from ._layer import attend, attend_in_batching
from ._masks import attention_mask, make_mask
from ._names import NAME, PAGED_NAME

__all__ = ["attention_mask", "register"]


def register() -> None:
    """After this, models take `attn_implementation="cudnn_attn"`."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError("this needs the `transformers` extra of cudnn-attn") from error
    AttentionInterface.register(NAME, attend)
    AttentionInterface.register(PAGED_NAME, attend_in_batching)
    AttentionMaskInterface.register(NAME, make_mask)
    _as_flash.in_continuous_batching()
    _caches.watch()
    _families.adapt_all()
