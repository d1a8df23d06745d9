"""One built cuDNN graph, and its launch."""

import cudnn
import torch
from torch import Tensor

from ..graph import handles
from ..graph.spec import Spec
from ..kernels.runtime import current_stream
from .base import Tensors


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
        self._names, self._uids = tuple(uids), tuple(uids.values())

    def __call__(self, tensors: Tensors) -> None:
        spec = self._spec
        if spec.dropout:
            rng = tensors["rng"]
            tensors = tensors | {"seed": rng[:1], "offset": rng[1:]}
        if spec.full_lengths:
            lengths = {"lens_q": self._filled(spec.s_q), "lens_kv": self._filled(spec.s_kv)}
            tensors = tensors | lengths
        handle = handles.of_this_thread().get(self._index)
        cudnn.set_stream(handle, current_stream(self._index))
        buffers = [tensors[name] for name in self._names]
        workspace = None
        if self.workspace_bytes:
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self._device)
        self._graph.execute(buffers, workspace, handle, tensor_uids=self._uids)

    def _filled(self, length: int) -> Tensor:
        # Made afresh: a kept tensor would tie the plan to one stream, and to captured graphs.
        return torch.full((self._spec.b,), length, dtype=torch.int32, device=self._device)
