"""The library's one fast path. docs/development.md follows a call through it.

A `recorded` function runs once on placeholders of its arguments. That gives a *launch*: a generated
function that tests what the Python code looked at, allocates, writes addresses and sizes into the
kernels' params, and launches them. The same code also runs on real tensors, with no recording.

While it is recorded, such code may branch on shapes, strides, dtypes and addresses. Anything else
that can change between calls must come from `assumed`, and any other side effect must be a `step`.
It must not create a tensor with PyTorch's own factories, or enter a context manager.
"""

from cudnn_attn.runtime.launches.placeholders import empty, memory_of
from cudnn_attn.runtime.launches.primitives import (
    actual,
    assumed,
    derived,
    fixed,
    is_recording,
    on_hit,
    recordable,
    step,
    step_if,
    stop_recording,
    unrecorded,
)
from cudnn_attn.runtime.launches.structs import as_bytes, in_memory
from cudnn_attn.runtime.launches.table import entry_point, forget, forget_all, recorded

__all__ = [
    "actual",
    "as_bytes",
    "assumed",
    "derived",
    "empty",
    "entry_point",
    "fixed",
    "forget",
    "forget_all",
    "in_memory",
    "is_recording",
    "memory_of",
    "on_hit",
    "recordable",
    "recorded",
    "step",
    "step_if",
    "stop_recording",
    "unrecorded",
]
