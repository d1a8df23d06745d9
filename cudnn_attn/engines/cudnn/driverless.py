"""What can be said of a graph on a machine with no `libcuda.so.1`, where the backend does not load.

The frontend's checks still run. The backend's own refusals are listed here, and a test holds that
list to the backend's answers.
"""

import cudnn

from cudnn_attn.engines.cudnn import handles
from cudnn_attn.engines.cudnn.graph.sdpa import make_graph
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.quirks import AMPERE_STYLE, BLACKWELL
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.runtime.profiles import PROFILES
from cudnn_attn.runtime.target import Target

UNKNOWN_KERNEL = "unknown: the graph is valid, but cuDNN needs a libcuda.so.1 to choose a kernel"


def check(spec: GraphSpec, target: Target) -> None:
    assert target.profile is not None
    graph = make_graph(spec, **handles.graph_arguments(target))
    # Without a limit, the frontend would ask the driver for the size of the GPU's memory.
    graph.deselect_workspace_greater_than(PROFILES[target.profile]["totalGlobalMem"])
    try:
        graph.serialize()  # the only call that checks the GPU's limits and leaves the backend alone
    except cudnn.cudnnGraphNotSupportedError as error:
        if "no built execution plan" not in str(error):
            raise UnsupportedError({"cudnn": str(error)}) from None
    if spec.backward and (lack := _lack_of_backward(spec, graph, target)):
        raise UnsupportedError({"cudnn": f"its backward for sm_{target.sm} takes no {lack}"})


def _lack_of_backward(spec: GraphSpec, graph: cudnn.pygraph, target: Target) -> str | None:
    operands = (x for x in graph.tensors.values() if not x.is_virtual and x.name != "lse")
    by_row = spec.needs_score_mod and any(x.dim[2] > 1 and x.dim[3] == 1 for x in operands)
    lacks: dict[str, object] = {"head size over 256": max(spec.d, spec.d_v) > 256}
    if target.sm // 10 in AMPERE_STYLE:
        lacks |= {
            "FP8": spec.dtype.itemsize == 1,
            "softcap": spec.softcap and not spec.only_dbias,
            "bias's gradient in a ragged graph": spec.dbias and spec.ragged,
            "two head sizes in a ragged graph": spec.d != spec.d_v and spec.ragged,
            "operand with a number for each row": by_row,
        }
    if target.sm == 120:
        lacks["interleaved sequences"] = spec.ragged and spec.order == "sbhd" and spec.b > 1
    if target.sm // 10 in BLACKWELL:
        lacks["operand with a number for each row beside a bias's gradient"] = by_row and spec.dbias
    return next((name for name, present in lacks.items() if present), None)
