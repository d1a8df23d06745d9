"""The enums among a descriptor's fields."""

from enum import auto
from typing import Self

import torch

from cudnn_attn.checks import values


class MaskType(values.NamedEnum):
    """Which keys a query sees. The two plain causal types are aligned top-left."""

    NO_MASK = auto()
    PADDING = auto()
    CAUSAL = auto()
    PADDING_CAUSAL = auto()
    CAUSAL_BOTTOM_RIGHT = auto()
    PADDING_CAUSAL_BOTTOM_RIGHT = auto()


class BiasType(values.NamedEnum):
    """Whether a bias is added to the scores before or after they are scaled, or is ALiBi's."""

    NO_BIAS = auto()
    PRE_SCALE_BIAS = auto()
    POST_SCALE_BIAS = auto()
    ALIBI = auto()


class TensorType(values.NamedEnum):
    """An element type, by PyTorch's name for it or a usual short one."""

    BFLOAT16 = BF16 = "bfloat16"
    FLOAT16 = FP16 = HALF = "float16"
    FLOAT32 = FP32 = FLOAT = "float32"
    FLOAT64 = FP64 = DOUBLE = "float64"
    FLOAT8_E4M3FN = FLOAT8_E4M3 = FP8_E4M3 = E4M3 = "float8_e4m3fn"
    FLOAT8_E5M2 = FP8_E5M2 = E5M2 = "float8_e5m2"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return super()._missing_(str(value).lower().removeprefix("torch."))

    @property
    def dtype(self) -> torch.dtype:
        """PyTorch's dtype of the same name."""
        dtype: torch.dtype = getattr(torch, self.value)
        return dtype


class EngineName(values.NamedEnum):
    """What `engine=` takes. Each is the `name` of one of `engines.registry.ENGINES`."""

    CUDNN = auto()
    SM90 = auto()
    SM80 = auto()
    CUDNN_INTERVALS = auto()
    TORCH = auto()
    REFERENCE = auto()


_ENGINE_NAMES = {each.value: each.value for each in EngineName}


def engine_name(name: str, value: object) -> str:
    if isinstance(value, str) and value in _ENGINE_NAMES:  # torch 2.11 cannot trace the rest
        return _ENGINE_NAMES[value]
    return EngineName._parse(name, value).value


def with_padding(mask_type: MaskType) -> MaskType:
    if mask_type is MaskType.NO_MASK:
        return MaskType.PADDING
    return mask_type if "padding" in mask_type else MaskType(f"padding_{mask_type}")
