"""PyTorch's `scaled_dot_product_attention`. docs/sdpa.md lists every difference."""

from ._function import scaled_dot_product_attention
from ._patch import patch
from ._register import register

__all__ = ["patch", "register", "scaled_dot_product_attention"]
