"""PyTorch's `flex_attention` and `create_block_mask`, with no need for `torch.compile`."""

from ._block_masks import create_block_mask
from ._function import flex_attention

__all__ = ["create_block_mask", "flex_attention"]
