"""The GPU path's host code on a CPU, with only the launches left out. It checks no result."""

import contextlib
import ctypes
import struct
from unittest import mock

import cudnn
import pytest
import torch

from cudnn_attn.engines.cudnn import cache, handles, launch
from cudnn_attn.engines.cudnn.graph import sdpa
from cudnn_attn.engines.cudnn.remedies import dense_decode
from cudnn_attn.engines.native import operands
from cudnn_attn.engines.native.counters import Counters, counters_of
from cudnn_attn.engines.self_check import verdicts
from cudnn_attn.runtime import jit
from cudnn_attn.runtime.driver import DEFAULT_STREAM
from cudnn_attn.runtime.launches import forget_all
from cudnn_attn.runtime.params import c_type
from cudnn_attn.runtime.target import Target

SIZES = {kind: dtype.itemsize for dtype, kind in sdpa._TYPES.items()}


class UnbuiltGraph:
    """The real graph, which is handed its tensors but never compiled or executed."""

    def __init__(self, spec, target, launched):
        self.spec, self.launched = spec, launched
        graph = sdpa.make_graph(cache._as_built(spec), **handles.graph_arguments(target))
        self.tensors = {x.uid: x for x in graph.tensors.values() if not x.is_virtual}

    def get_workspace_size(self):
        return 0

    def execute(self, tensors, workspace, handle, tensor_uids):
        assert sorted(tensor_uids) == sorted(self.tensors)
        for x, wanted in zip(tensors, map(self.tensors.get, tensor_uids), strict=True):
            assert isinstance(x, torch.Tensor), wanted.name
            if self.spec.kv_dtype != self.spec.dtype and wanted.name in ("k", "v"):
                assert list(x.stride()) == list(wanted.stride)  # the frontend's kernel reads them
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
def stubbed_launches(target="h100", graph_type=UnbuiltGraph, sent=None):
    """Inside, a CPU stands for the target. Yields the names of what would have been launched.

    `sent` gets each kernel with its launch's config and its params, as bytes.
    """
    gpu, launched = Target.named(target), []

    def built_graph(spec, target):
        graph = graph_type(spec, target, launched)
        uids = {x.name: uid for uid, x in graph.tensors.items()}
        return launch.BuiltGraph(graph, cache.first_kernel(spec, target), uids, 0), False

    def launch_kernel(config, kernel, params, extra):
        config = ctypes.string_at(config, ctypes.sizeof(c_type(jit.LaunchConfig)))
        x, y = struct.unpack_from("ii", config)
        assert 0 < x < 2**31 and 0 < y < 2**16
        launched.append(kernel.entry)
        if sent is not None:
            size = ctypes.sizeof(c_type(kernel.params))
            sent.append((kernel, config, ctypes.string_at(params._obj, size)))
        return 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDNN_ATTN_ENGINES", "cudnn")
        patch.setattr(Target, "of", staticmethod(lambda device: gpu))
        patch.setattr(cache, "built_graph", built_graph)
        patch.setattr(handles.Handles, "get", lambda *_: None)
        patch.setattr(cudnn, "set_stream", lambda *_: None)
        patch.setattr(jit, "launch_kernel", lambda: launch_kernel)
        patch.setattr(jit.Kernel, "load", lambda kernel, index: kernel)
        patch.setattr(jit.Kernel, "is_loaded", lambda *_: True)
        patch.setattr(jit, "current_device", lambda: mock.ANY)  # a CPU tensor's index is None
        for module in (jit, launch):
            patch.setattr(module, "current_stream", lambda index: DEFAULT_STREAM)
        patch.setattr(dense_decode, "current_stream", lambda index: 1)
        patch.setattr(operands, "_tensor_map", lambda *_: (b"", 0))
        patch.setattr(Counters, "__init__", lambda *_: None)
        patch.setattr(Counters, "take", lambda *_: 0)
        patch.setattr(verdicts, "require", lambda *_: None)
        forget_all()
        yield launched
    forget_all()
    counters_of.cache_clear()
