"""What each form of the backend serves. At start-up, vLLM refuses all else by name."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows

from ._caches import DEEPSEEK_ROWS, PER_TOKEN, SCALE_BYTES
from ._layer import Impl
from ._mla import MLABuilder, MLAImpl
from ._sparse_mla import SparseMLABuilder, SparseMLAImpl
from ._steps import Builder

_CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
_LARGEST_HEAD = 512


class _Common(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[Any]:
        """Any size would run, but the kernels load multiples of 16 faster."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        cache = kv_cache_dtype or "auto"
        if cache not in cls.supported_kv_cache_dtypes:
            return (
                f"kv_cache_dtype {cache} is not one of {', '.join(cls.supported_kv_cache_dtypes)}"
            )
        if cache.endswith("float16") and getattr(torch, cache) is not dtype:
            return f"kv_cache_dtype {cache} is not the model's dtype, {dtype}"
        if cache == DEEPSEEK_ROWS and (head_size, dtype) != (576, torch.bfloat16):
            return f"kv_cache_dtype {cache} needs head size 576 and bfloat16"
        unit = 16 if cache.startswith("fp8") else 8
        if head_size % unit or (head_size > _LARGEST_HEAD and not cls.is_mla()):
            return f"head size {head_size} is not a multiple of {unit} up to {_LARGEST_HEAD}"
        return None


class PlainBackend(_Common):
    """Multi-head and grouped-query attention."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = [*_CACHE_DTYPES, PER_TOKEN]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.state_content_bytes is not None or not spec.kv_quant_mode.is_per_token_head:
            return spec
        row = spec.head_size + spec.head_size_v + SCALE_BYTES
        return dataclasses.replace(spec, state_content_bytes=row)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v == head_size or (head_size_v % 16 == 0 and head_size_v <= _LARGEST_HEAD)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder")

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


class MLABackend(_Common, MLACommonBackend):
    """DeepSeek's multi-head latent attention, when it is dense."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = _CACHE_DTYPES

    @staticmethod
    def get_impl_cls() -> type[MLAImpl]:
        return MLAImpl

    @staticmethod
    def get_builder_cls() -> type[MLABuilder]:
        return MLABuilder


class SparseMLABackend(_Common, MLACommonBackend):
    """The same over the top-k keys that an indexer picks."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = [*_CACHE_DTYPES, DEEPSEEK_ROWS]

    @staticmethod
    def get_impl_cls() -> type[SparseMLAImpl]:
        return SparseMLAImpl

    @staticmethod
    def get_builder_cls() -> type[SparseMLABuilder]:
        return SparseMLABuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [512, 576]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        """vLLM may list a query's rows in any order."""
        return False
