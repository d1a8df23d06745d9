"""PyTorch's `scaled_dot_product_attention`. docs/sdpa.md lists every difference."""

from ._function import scaled_dot_product_attention
from ._patch import patch

__all__ = ["patch", "scaled_dot_product_attention"]
