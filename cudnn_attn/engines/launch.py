"""One cuDNN graph: asks which kernels serve it, builds the first, and launches it."""

import re
import weakref
from typing import Any

import cudnn
import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..graph import handles
from ..graph.sdpa import make_graph
from ..graph.site import Site
from ..graph.spec import Spec
from ..kernels.runtime import current_stream
from .base import Tensors

UNKNOWN_KERNEL = "unknown: the graph is valid, but cuDNN needs a libcuda.so.1 to choose a kernel"


def candidates(spec: Spec, site: Site) -> tuple[cudnn.pygraph, dict[int, str]]:
    """A graph and its backend plans by index, best first. Nothing is compiled.

    There are none, rather than an error, only when a machine with no driver cannot tell.
    """
    graph = make_graph(spec, **site.graph_arguments())
    try:
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError as error:
        if site.target and "libcuda" in _reason(error):
            return graph, {}
        raise UnsupportedError({"cudnn": _reason(error)}) from None
    names = map(graph.get_plan_name_at_index, range(graph.get_execution_plan_count()))
    # The frontend's own kernels share this list. They compile for seconds, some for each length.
    plans = {index: name for index, name in enumerate(names) if name.startswith("eng")}
    if not plans:
        raise UnsupportedError({"cudnn": "no kernel of the cuDNN backend takes this graph"})
    return graph, plans


def _reason(error: Exception) -> str:
    """The backend's first reason, out of a message that lists every kernel's."""
    for pattern in (r"Reason: (.+?)(?: at: |\n|$)", r"backend declined: (.+?)(?:; python|\n|$)"):
        if found := re.search(pattern, str(error)):
            return found[1]
    return str(error)


class Launch:
    """A built graph. Any thread may run it, on that thread's own handle and current stream."""

    def __init__(self, spec: Spec, site: Site) -> None:
        assert site.index is not None
        self._index = site.index
        self._device = torch.device("cuda", site.index)
        self._graph, plans = candidates(spec, site)
        self.kernel = self._build_first(plans)
        self.workspace_bytes: int = self._graph.get_workspace_size()
        bound = [tensor for tensor in self._graph.tensors.values() if not tensor.is_virtual]
        self._names = tuple(tensor.name for tensor in bound)
        self._uids = tuple(tensor.uid for tensor in bound)
        self._dropout = bool(spec.dropout)
        self._full_lengths = (spec.b, spec.s_q, spec.s_kv) if spec.full_lengths else None

    def _build_first(self, plans: dict[int, str]) -> str:
        failures = []
        for index, name in plans.items():
            try:
                self._graph.build_plan_at_index(index)
            except cudnn.cudnnGraphNotSupportedError as error:
                failures.append(f"{name} did not build: {str(error)[:200]}")
            else:
                return name
        raise UnsupportedError({"cudnn": "; ".join(failures)})

    def __call__(self, tensors: Tensors) -> None:
        if self._dropout:
            rng = tensors["rng"]
            tensors = tensors | {"seed": rng[:1], "offset": rng[1:]}
        if self._full_lengths:
            b, s_q, s_kv = self._full_lengths
            tensors = tensors | {"lens_q": self._filled(b, s_q), "lens_kv": self._filled(b, s_kv)}
        workspace: Any = 0
        if self.workspace_bytes:
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self._device)
        handle = handles.of_this_thread().get(self._index)
        cudnn.set_stream(handle, current_stream(self._index))
        buffers = [tensors[name] for name in self._names]
        self._graph.execute(buffers, workspace, handle, tensor_uids=self._uids)

    def _filled(self, size: int, value: int) -> Tensor:
        # Made afresh: a kept tensor would tie the plan to one stream, and to captured graphs.
        return torch.full((size,), value, dtype=torch.int32, device=self._device)


# Plans that come down to the same graph share it, across threads, for as long as one holds it.
_built: weakref.WeakValueDictionary[tuple[Spec, Site], Launch] = weakref.WeakValueDictionary()


def shared_launch(spec: Spec, site: Site) -> Launch:
    launch = _built.get((spec, site))
    if launch is None:
        launch = _built[spec, site] = Launch(spec, site)
    return launch
