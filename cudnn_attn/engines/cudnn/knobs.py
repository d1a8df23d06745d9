"""The plans that a graph could have, besides the first that cuDNN offers."""

import contextlib

import cudnn

from cudnn_attn.engines.cudnn.cache import add_plan, planned_graph
from cudnn_attn.engines.cudnn.graph.spec import EngineConfig, GraphSpec
from cudnn_attn.engines.cudnn.launch import CUDNN_ERRORS, PLAN_PREFIX
from cudnn_attn.runtime.target import Target

# The frontend lists no ranges. Each of its kernels has one tile size, but several orders of tiles.
_FRONTEND_KNOBS = {"SCHED_POLICY": range(3)}


def offered_configs(spec: GraphSpec, target: Target) -> list[EngineConfig]:
    """Each plan that cuDNN offers for a graph, and then those that differ from one in one knob."""
    graph, offered = planned_graph(spec, target), {}
    # The workarounds are for the backend, so the frontend's own kernels get only plain graphs.
    plain = not (spec.has_lengths or spec.needs_score_mod or spec.bias or spec.dropout)
    for index in range(graph.get_execution_plan_count()):
        with contextlib.suppress(NotImplementedError):  # an entry that stands for a choice
            engine, knobs = graph.get_engine_and_knobs_at_index(index)
            backend = graph.get_plan_name_at_index(index).startswith(PLAN_PREFIX)
            named = sorted((knob.name, int(value)) for knob, value in knobs.items())
            if backend or plain:
                domains = _backend_knobs(graph, int(engine)) if backend else _FRONTEND_KNOBS
                offered[EngineConfig(int(engine), tuple(named))] = domains
    configs = list(offered)
    for config, domains in offered.items():
        knobs = dict(config.knobs)
        for name in sorted(domains.keys() & knobs.keys()):
            for value in domains[name]:
                other = config._replace(knobs=tuple((knobs | {name: value}).items()))
                if other not in configs:
                    with contextlib.suppress(*CUDNN_ERRORS):
                        add_plan(graph, other)
                        configs.append(other)
    return configs


def _backend_knobs(graph: cudnn.pygraph, engine: int) -> dict[str, range]:
    """KERNEL_CFG's other values pass the checks, and then do not compile."""
    return {
        knob.type.name: range(knob.min_value, knob.max_value + 1, knob.stride or 1)
        for knob in graph.get_knobs_for_engine(engine)
        if knob.type.name != "KERNEL_CFG"
    }
