"""The plans that a graph could have, besides the first that cuDNN offers."""

import contextlib

from ..graph.site import Site
from ..graph.spec import Pin, Spec
from .building import CUDNN_ERRORS, PLAN_PREFIX, add_plan, planned_graph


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
    """The pins that differ from one of the backend's in a single knob, and that cuDNN takes."""
    graph, knobs, pins = planned_graph(spec, site), dict(pin.knobs), []
    for knob in graph.get_knobs_for_engine(pin.engine):
        # KERNEL_CFG's other values pass the checks, and then do not compile.
        name = knob.type.name
        for value in range(knob.min_value, knob.max_value + 1, knob.stride or 1):
            if name != "KERNEL_CFG" and value != knobs.get(name, value):
                turned = pin._replace(knobs=tuple((knobs | {name: value}).items()))
                with contextlib.suppress(*CUDNN_ERRORS):
                    add_plan(graph, turned)
                    pins.append(turned)
    return pins
