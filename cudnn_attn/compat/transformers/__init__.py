"""An attention implementation for transformers. docs/transformers.md lists every difference."""

from ._layer import attend
from ._masks import attention_mask, make_mask

__all__ = ["attention_mask", "register"]

# transformers takes a name with "flash" or "sdpa" in it for one of its own.
_NAME = "cudnn_attn"


def register() -> None:
    """After this, models take `attn_implementation="cudnn_attn"`."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError("this needs the `transformers` extra of cudnn-attn") from error
    AttentionInterface.register(_NAME, attend)
    AttentionMaskInterface.register(_NAME, make_mask)
