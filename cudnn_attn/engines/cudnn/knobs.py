"""The plans that a graph could have, besides the first that cuDNN offers."""

import contextlib

import cudnn

from cudnn_attn.engines.cudnn.cache import CUDNN_ERRORS, PLAN_PREFIX, add_plan, planned_graph
from cudnn_attn.engines.spec import Pin, Spec
from cudnn_attn.runtime.target import Site

# The frontend lists no ranges. Each of its kernels has one tile size, but several orders of tiles.
_FRONTEND_KNOBS = {"SCHED_POLICY": range(3)}


def offered_pins(spec: Spec, site: Site) -> list[Pin]:
    """Every plan that cuDNN offers for the graph, in its order."""
    graph, pins = planned_graph(spec, site), []
    for index in range(graph.get_execution_plan_count()):
        with contextlib.suppress(NotImplementedError):  # an entry that stands for a choice
            engine, knobs = graph.get_engine_and_knobs_at_index(index)
            frontend = not graph.get_plan_name_at_index(index).startswith(PLAN_PREFIX)
            named = sorted((knob.name, int(value)) for knob, value in knobs.items())
            pins.append(Pin(int(engine), tuple(named), frontend))
    return list(dict.fromkeys(pins))


def turned_pins(spec: Spec, site: Site, pin: Pin) -> list[Pin]:
    """The pins that differ from this one in a single knob, and that cuDNN takes."""
    graph, knobs, pins = planned_graph(spec, site), dict(pin.knobs), []
    domains = _FRONTEND_KNOBS if pin.frontend else _backend_knobs(graph, pin.engine)
    for name in sorted(domains.keys() & knobs.keys()):
        for value in (value for value in domains[name] if value != knobs[name]):
            turned = pin._replace(knobs=tuple((knobs | {name: value}).items()))
            with contextlib.suppress(*CUDNN_ERRORS):
                add_plan(graph, turned)
                pins.append(turned)
    return pins


def _backend_knobs(graph: cudnn.pygraph, engine: int) -> dict[str, range]:
    """KERNEL_CFG's other values pass the checks, and then do not compile."""
    return {
        knob.type.name: range(knob.min_value, knob.max_value + 1, knob.stride or 1)
        for knob in graph.get_knobs_for_engine(engine)
        if knob.type.name != "KERNEL_CFG"
    }
