"""Masks for `attention(mask=...)`. Only the names in `__all__` are public."""

from cudnn_attn.masks.bits import PackedMask, pack
from cudnn_attn.masks.block_masks import from_block_mask
from cudnn_attn.masks.builders import (
    band,
    chunked,
    documents,
    global_window,
    prefix_lm,
    shared_question,
)
from cudnn_attn.masks.conversions import from_dense, from_flashmask
from cudnn_attn.masks.functions import from_blocks, from_function, neighborhood
from cudnn_attn.masks.indices import TopKMask, top_k
from cudnn_attn.masks.mask import Mask, stack
from cudnn_attn.masks.trees import TreeMask, tree

__all__ = [
    "Mask",
    "PackedMask",
    "TopKMask",
    "TreeMask",
    "band",
    "chunked",
    "documents",
    "from_block_mask",
    "from_blocks",
    "from_dense",
    "from_flashmask",
    "from_function",
    "global_window",
    "neighborhood",
    "pack",
    "prefix_lm",
    "shared_question",
    "stack",
    "top_k",
    "tree",
]
