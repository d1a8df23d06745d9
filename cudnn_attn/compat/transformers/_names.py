"""What transformers knows this implementation as."""

from typing import Any

NAME = "cudnn_attn"
PAGED_NAME = f"paged|{NAME}"  # in continuous batching, on older versions


def is_ours(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in (NAME, PAGED_NAME)
