"""One built cuDNN graph, and its launch."""

import operator

import cudnn
import torch
from torch import Tensor

from cudnn_attn.engines.base import Tensors
from cudnn_attn.engines.cudnn import handles
from cudnn_attn.engines.spec import Spec
from cudnn_attn.runtime.jit import DEFAULT_STREAM, current_stream


class Launch:
    """Any thread may run it, on that thread's own handle and current stream.

    A captured CUDA graph holds its own reference to the kernels, so it may outlive this.
    """

    def __init__(
        self, spec: Spec, index: int, graph: cudnn.pygraph, kernel: str, uids: dict[str, int]
    ) -> None:
        self.kernel = kernel
        self.workspace_bytes: int = graph.get_workspace_size()
        self._spec, self._graph = spec, graph
        self._index, self._device = index, torch.device("cuda", index)
        self._pick, self._uids = operator.itemgetter(*uids), tuple(uids.values())

    def __call__(self, tensors: Tensors) -> None:
        spec, index, size = self._spec, self._index, self.workspace_bytes
        if spec.full_lengths:
            rows = self._filled(spec.s_q)
            keys = rows if spec.s_kv == spec.s_q else self._filled(spec.s_kv)
            tensors = tensors | {"lens_q": rows, "lens_kv": keys}
        mine, stream = handles.of_this_thread(), current_stream(index)
        handle = mine.get(index)
        cudnn.set_stream(handle, stream)
        if size > handles.SCRATCH_BYTES or stream != DEFAULT_STREAM:
            workspace = torch.empty(max(size, 16), dtype=torch.uint8, device=self._device)
        else:
            workspace = mine.scratch(index)
        self._graph.execute(self._pick(tensors), workspace, handle, tensor_uids=self._uids)

    def release(self) -> None:
        del self._graph

    def _filled(self, length: int) -> Tensor:
        # Made afresh: a kept tensor would tie the plan to one stream, and to captured graphs.
        return torch.full((self._spec.b,), length, dtype=torch.int32, device=self._device)
