"""Sequences that are spread over ranks. It uses only the library's public interface."""

from ._attention import context_parallel_attention
from ._sharding import shard, unshard

__all__ = ["context_parallel_attention", "shard", "unshard"]
