"""One built cuDNN graph, and its launch."""

import operator
from collections.abc import Mapping

import cudnn
import torch

from cudnn_attn.engines.cudnn import handles
from cudnn_attn.engines.cudnn.remedies import GraphArgs
from cudnn_attn.errors import AttentionError
from cudnn_attn.runtime.driver import DEFAULT_STREAM
from cudnn_attn.runtime.torch_private import current_stream

CUDNN_ERRORS = (RuntimeError, ValueError, cudnn.cudnnGraphNotSupportedError)


class BuiltGraph:
    """Any thread may run it, on that thread's own handle and current stream.

    A captured CUDA graph holds its own reference to the kernels, so it may outlive this.
    """

    def __init__(self, graph: cudnn.pygraph, kernel: str, uids: dict[str, int], index: int) -> None:
        self.kernel = kernel
        self.workspace_bytes: int = graph.get_workspace_size()
        self._graph, self._index, self._device = graph, index, torch.device("cuda", index)
        self._pick, self._uids = operator.itemgetter(*uids), tuple(uids.values())

    def __call__(self, args: GraphArgs) -> None:
        self.launch(args.by_name())

    def launch(self, by_name: Mapping[str, object]) -> None:
        index, size = self._index, self.workspace_bytes
        mine, stream = handles.of_this_thread(), current_stream(index)
        if size > handles.SCRATCH_BYTES or stream != DEFAULT_STREAM:
            workspace = torch.empty(max(size, 16), dtype=torch.uint8, device=self._device)
        else:
            workspace = mine.scratch(index)
        tensors, handle = self._pick(by_name), mine.on_stream(index, stream)
        try:
            self._graph.execute(tensors, workspace, handle, tensor_uids=self._uids)
        except CUDNN_ERRORS as error:
            raise AttentionError(f"cuDNN could not launch {self.kernel}: {error}") from error

    def release(self) -> None:
        del self._graph
