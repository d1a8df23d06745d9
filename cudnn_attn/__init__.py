"""Attention for PyTorch on NVIDIA's cuDNN. Only the names in `__all__` are public."""

from . import masks, padding
from .alibi import usual_slopes
from .appending import append_kv
from .attention import attention, describe, plan_for
from .descriptor import FADescriptor
from .engines.tunings import Timing
from .errors import (
    AttentionError,
    FallbackWarning,
    InvalidInputError,
    StoreWarning,
    UnsupportedError,
)
from .kinds import BiasType, MaskType, TensorType
from .layouts import Layout
from .merging import merge, merge_
from .plans.explain import Explanation, PassExplanation, build_graph, explain
from .plans.inspection import CacheInfo, PlanRecord, cache_info, cached_plans
from .plans.manager import PlanManager, clear_cache, plan_manager, set_cache_capacity
from .plans.plan import Plan
from .plans.stored import StoredPlan, clear_store, store_path, stored_plans
from .plans.tuning import tune
from .plans.warming import load_descriptors, save_descriptors, warm
from .rotary import rotate
from .scales import Scales, quantize
from .sequences import Packed, Padded, Paged

__version__ = "0.1.0"

__all__ = [
    "AttentionError",
    "BiasType",
    "CacheInfo",
    "Explanation",
    "FADescriptor",
    "FallbackWarning",
    "InvalidInputError",
    "Layout",
    "MaskType",
    "Packed",
    "Padded",
    "Paged",
    "PassExplanation",
    "Plan",
    "PlanManager",
    "PlanRecord",
    "Scales",
    "StoreWarning",
    "StoredPlan",
    "TensorType",
    "Timing",
    "UnsupportedError",
    "append_kv",
    "attention",
    "build_graph",
    "cache_info",
    "cached_plans",
    "clear_cache",
    "clear_store",
    "describe",
    "explain",
    "load_descriptors",
    "masks",
    "merge",
    "merge_",
    "padding",
    "plan_for",
    "plan_manager",
    "quantize",
    "rotate",
    "save_descriptors",
    "set_cache_capacity",
    "store_path",
    "stored_plans",
    "tune",
    "usual_slopes",
    "warm",
]
