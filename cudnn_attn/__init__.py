"""Attention for PyTorch on NVIDIA's cuDNN. Only the names in `__all__` are public."""

import sys

from cudnn_attn import masks, padding
from cudnn_attn.api.append_kv import append_kv
from cudnn_attn.api.attention import attention, describe, plan_for
from cudnn_attn.api.merge import merge, merge_
from cudnn_attn.api.rope import rotate
from cudnn_attn.descriptor import FADescriptor
from cudnn_attn.descriptor.enums import BiasType, MaskType, TensorType
from cudnn_attn.descriptor.layouts import Layout
from cudnn_attn.engines.tunings import Timing
from cudnn_attn.errors import (
    AttentionError,
    FallbackWarning,
    InvalidInputError,
    StoreWarning,
    UnsupportedError,
)
from cudnn_attn.plans.alibi import usual_slopes
from cudnn_attn.plans.explain import Explanation, PassExplanation, build_graph, explain
from cudnn_attn.plans.inspection import CacheInfo, PlanRecord, cache_info, cached_plans
from cudnn_attn.plans.manager import PlanManager, clear_cache, plan_manager, set_cache_capacity
from cudnn_attn.plans.plan import Plan
from cudnn_attn.plans.stored import StoredPlan, clear_store, store_path, stored_plans
from cudnn_attn.plans.warming import load_descriptors, save_descriptors, warm
from cudnn_attn.runtime.faults import synchronize
from cudnn_attn.scales import Scales, quantize
from cudnn_attn.sequences import Packed, Padded, Paged
from cudnn_attn.tuning.tune import tune

__version__ = "0.3.0"

# A pickle names the module that defined each class and function. These have moved since 0.1.
for _name in [
    "alibi",
    "appending",
    "attention",
    "kinds",
    "layouts",
    "merging",
    "plans.tuning",
    "rotary",
]:
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]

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
    "synchronize",
    "tune",
    "usual_slopes",
    "warm",
]
