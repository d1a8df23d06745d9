"""Other libraries' interfaces on cudnn_attn. They use only its public interface."""

from . import flash_attn, sdpa, transformers

__all__ = ["flash_attn", "sdpa", "transformers"]
