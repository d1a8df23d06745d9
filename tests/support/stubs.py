"""The GPU path's host code on a CPU, with only the launches left out. It checks no result."""

import contextlib

import pytest
import torch

from cudnn_attn.engines.cudnn import cache, handles
from cudnn_attn.engines.cudnn.graph import sdpa
from cudnn_attn.engines.cudnn.remedies import dense_decode
from cudnn_attn.engines.sm90 import operands
from cudnn_attn.engines.sm90.counters import Counters, counters_of
from cudnn_attn.runtime.jit import Kernel
from cudnn_attn.runtime.params import packed
from cudnn_attn.runtime.target import Target

SIZES = {kind: dtype.itemsize for dtype, kind in sdpa._TYPES.items()}


class UnbuiltGraph:
    """The real graph, which is handed its tensors but never compiled or executed."""

    workspace_bytes = 0

    def __init__(self, spec, target, launched):
        self.spec, self.kernel, self.launched = spec, cache.first_kernel(spec, target), launched
        graph = sdpa.make_graph(cache._as_built(spec), **handles.graph_arguments(target))
        self.tensors = [x for x in graph.tensors.values() if not x.is_virtual]

    def __call__(self, args):
        given = args.by_name()
        for wanted in self.tensors:
            x = given[wanted.name]
            assert isinstance(x, torch.Tensor), wanted.name
            # Offsets and page numbers, which only the kernels compute, place all other tensors.
            placed = wanted.ragged_offset is not None or self.spec.page_size
            if not (placed and wanted.name in (*self.spec.operands, "lse")):
                last = sum(
                    (n - 1) * step for n, step in zip(wanted.dim, wanted.stride, strict=True)
                )
                held = x.untyped_storage().nbytes() - x.storage_offset() * x.element_size()
                assert held >= (last + 1) * SIZES[wanted.data_type], f"{wanted.name} is too small"
        self.launched.append("graph")


@contextlib.contextmanager
def stubbed_launches(target="h100"):
    """Inside, a CPU stands for the target. Yields the names of what would have been launched."""
    gpu, launched = Target.named(target), []

    def launch(kernel, device, params, blocks, blocks_y=1):
        assert packed(params)
        assert 0 <= blocks < 2**31 and 0 < blocks_y < 2**16
        launched.append(kernel.entry)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDNN_ATTN_ENGINES", "cudnn")
        patch.setattr(Target, "of", staticmethod(lambda device: gpu))
        patch.setattr(cache, "built_graph", lambda *x: (UnbuiltGraph(*x, launched), False))
        patch.setattr(Kernel, "launch", launch)
        patch.setattr(dense_decode, "current_stream", lambda index: 1)
        patch.setattr(Kernel, "is_loaded", lambda *_: True)
        patch.setattr(operands, "_tensor_map", lambda *_: b"")
        patch.setattr(Counters, "__init__", lambda *_: None)
        patch.setattr(Counters, "take", lambda *_: 0)
        yield launched
    counters_of.cache_clear()
