"""One built cuDNN graph, and its launch."""

import operator
from collections.abc import Mapping
from typing import Any

import cudnn
import torch
from torch import Tensor

from cudnn_attn.engines.cudnn import handles
from cudnn_attn.engines.cudnn.remedies import GraphArgs
from cudnn_attn.errors import AttentionError
from cudnn_attn.runtime.launches import assumed, memory_of, step
from cudnn_attn.runtime.torch_private import current_stream

CUDNN_ERRORS = (RuntimeError, ValueError, cudnn.cudnnGraphNotSupportedError)
# The prefix of the plans that a default takes. The frontend's own, "sdpa_…", share a list with the
# backend's, but compile for seconds, and some of them again for each length.
PLAN_PREFIX = "eng"


class BuiltGraph:
    """Any thread may run it, on that thread's own handle and current stream.

    A captured CUDA graph holds its own reference to the kernels, so it may outlive this.
    """

    def __init__(self, graph: cudnn.pygraph, kernel: str, uids: dict[str, int], index: int) -> None:
        self.kernel = kernel
        self.workspace_bytes: int = graph.get_workspace_size()
        self._graph, self._index = graph, index
        self._pick, self._uids = operator.itemgetter(*uids), tuple(uids.values())

    def __call__(self, args: GraphArgs) -> None:
        self.launch(args.by_name())

    def launch(self, by_name: Mapping[str, Any]) -> None:
        """It can be recorded."""
        tensors, q = self._pick(by_name), by_name["q"]
        if self.kernel.startswith(PLAN_PREFIX):  # the backend reads only their addresses
            tensors = tuple(map(memory_of, tensors))
        workspace = q.new_empty((max(self.workspace_bytes, 16),), dtype=torch.uint8)
        handle = handles.of_this_thread().get(self._index)  # a launch is for one thread
        step(cudnn.set_stream, handle, assumed(current_stream, self._index))
        step(self._execute, tensors, workspace, handle)

    def _execute(
        self, tensors: tuple[Tensor, ...], workspace: Tensor, handle: cudnn.Handle
    ) -> None:
        try:
            self._graph.execute(tensors, workspace, handle, tensor_uids=self._uids)
        except CUDNN_ERRORS as error:
            raise AttentionError(f"cuDNN could not launch {self.kernel}: {error}") from error

    def release(self) -> None:
        del self._graph
