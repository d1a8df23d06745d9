"""Gets a spec's graph from memory, from the disk store, or from cuDNN's compiler."""

import atexit
import functools
import logging
import re
import weakref
from collections.abc import Callable
from typing import TypeVar

import cudnn
import torch

from cudnn_attn.descriptor import resolve
from cudnn_attn.descriptor.summary import summary
from cudnn_attn.engines.cudnn import driverless, handles
from cudnn_attn.engines.cudnn.graph.sdpa import make_graph
from cudnn_attn.engines.cudnn.graph.spec import EngineConfig, GraphSpec
from cudnn_attn.engines.cudnn.launch import CUDNN_ERRORS, PLAN_PREFIX, BuiltGraph
from cudnn_attn.errors import AttentionError, UnsupportedError
from cudnn_attn.runtime import store
from cudnn_attn.runtime.cute import hide_cute_warnings
from cudnn_attn.runtime.driver import SET_UP_THREAD, apart
from cudnn_attn.runtime.target import Target

VERSION = 1  # of the graphs that a `GraphSpec` stands for. A test notices when they change

_FP8_CACHE_PLAN = "sdpa_fwd_sm90_bi"  # the backend has none, so there is no choice
_STREAM_K = re.compile(r"_k38=1|_k24=35")  # in a plan's name: its own knob, and 9.19's config

T = TypeVar("T")

_log = logging.getLogger("cudnn_attn")
# The frontend warns of each graph that it declines. For ours, the refusal carries that reason.
logging.getLogger("cudnn.pygraph").addFilter(lambda r: SET_UP_THREAD not in (r.threadName or ""))

# Plans that come down to the same graph share it, across threads, for as long as one holds it.
_built: weakref.WeakValueDictionary[tuple[GraphSpec, Target], BuiltGraph] = (
    weakref.WeakValueDictionary()
)


def built_graph(spec: GraphSpec, target: Target) -> tuple[BuiltGraph, bool]:
    """The built graph, and whether it was already in memory."""
    spec = _as_built(spec)
    built = _built.get((spec, target))
    if built is not None:
        return built, True
    built = _in_frontend(target, lambda: _load(spec, target) or _compile(spec, target))
    return _built.setdefault((spec, target), built), False


def first_kernel(spec: GraphSpec, target: Target) -> str:
    """The kernel that `built_graph` would try first. Nothing is compiled."""
    return _first_kernel(_as_built(spec), target)


@functools.lru_cache(maxsize=1024)
def _first_kernel(spec: GraphSpec, target: Target) -> str:
    if target.profile and spec.kv_dtype != spec.dtype:  # the frontend's plans need a real GPU
        if target.sm != 90:
            raise UnsupportedError({"cudnn": "only its kernel for Hopper reads an FP8 cache"})
        return _FP8_CACHE_PLAN
    if target.driverless:
        _in_frontend(target, lambda: driverless.check(spec, target))
        return driverless.UNKNOWN_KERNEL
    if target.index is not None and (entry := store.load(_key(spec, target))):
        return str(entry.about["kernel"])
    plans = _in_frontend(target, lambda: _candidates(spec, target)[1])
    return next(iter(plans.values()))


def _in_frontend(target: Target, work: Callable[[], T]) -> T:
    """However the frontend fails, that is a refusal, so the next engine is asked."""

    def caught() -> T | str:
        try:
            return work()
        except UnsupportedError as error:
            return error.reasons["cudnn"]
        except (AttentionError, torch.OutOfMemoryError):
            raise
        except (*CUDNN_ERRORS, TypeError, OverflowError) as error:
            return f"the frontend failed: {_reason(error)[:300]}"

    result = apart(target.index, caught)
    if isinstance(result, str):  # raised anew, with no link to the frontend's exceptions
        raise UnsupportedError({"cudnn": result})
    return result


def _as_built(spec: GraphSpec) -> GraphSpec:
    """Less what the graph does not depend on."""
    tokens = {} if spec.backward else {"tokens_q": 0, "tokens_kv": 0}
    return spec.viewed(b_kv=0, skip_up_to=0, **tokens)


def _candidates(spec: GraphSpec, target: Target) -> tuple[cudnn.pygraph, dict[int, str]]:
    """A graph and its plans by index, best first."""
    graph = make_graph(spec, **handles.graph_arguments(target))
    modes = [cudnn.heur_mode.A] if target.profile else [cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK]
    try:
        graph.build_operation_graph()
        if spec.config:
            add_plan(graph, spec.config)
            return graph, {0: graph.get_plan_name_at_index(0)}
        graph.create_execution_plans(modes)
    except _refusals(spec) as error:
        raise UnsupportedError({"cudnn": _reason(error)}) from None
    names = map(graph.get_plan_name_at_index, range(graph.get_execution_plan_count()))
    prefix = PLAN_PREFIX if spec.kv_dtype == spec.dtype else _FP8_CACHE_PLAN
    plans = {index: name for index, name in enumerate(names) if name.startswith(prefix)}
    if not plans:
        raise UnsupportedError({"cudnn": "no kernel of the cuDNN backend takes this graph"})
    if spec.no_stream_k:
        plans = dict(sorted(plans.items(), key=lambda plan: bool(_STREAM_K.search(plan[1]))))
    return graph, plans


def _refusals(spec: GraphSpec) -> tuple[type[Exception], ...]:
    """An engine that cuDNN did not itself offer declines in more ways."""
    return CUDNN_ERRORS if spec.config else (cudnn.cudnnGraphNotSupportedError,)


def planned_graph(spec: GraphSpec, target: Target) -> cudnn.pygraph:
    """With cuDNN's list of plans, none of them built."""
    return _in_frontend(target, lambda: _candidates(_as_built(spec), target)[0])


def add_plan(graph: cudnn.pygraph, config: EngineConfig) -> None:
    knobs = {getattr(cudnn.knob_type, name): value for name, value in config.knobs}
    graph.create_execution_plan(config.engine, knobs)


def _reason(error: Exception) -> str:
    """The backend's first reason, out of a message that lists every kernel's."""
    for pattern in (r"Reason: (.+?)(?: at: |\n|$)", r"backend declined: (.+?)(?:; python|\n|$)"):
        if found := re.search(pattern, str(error)):
            return found[1]
    return str(error)


def _compile(spec: GraphSpec, target: Target) -> BuiltGraph:
    assert target.index is not None
    if spec.config or spec.kv_dtype != spec.dtype:  # it may be a kernel of the frontend
        hide_cute_warnings()
    graph, plans = _candidates(spec, target)
    failures = []
    for index, kernel in plans.items():
        try:
            graph.build_plan_at_index(index)
            break
        except _refusals(spec) as error:
            failures.append(f"{kernel} did not build: {str(error)[:200]}")
    else:
        raise UnsupportedError({"cudnn": "; ".join(failures)})
    uids = {t.name: t.uid for t in graph.tensors.values() if not t.is_virtual}
    direction = "backward" if spec.backward else "forward"
    about = {
        "problem": summary(resolve(spec.descriptor)),
        "direction": direction,
        "kernel": kernel,
        "site": str(target),
    }
    try:
        entry = store.Entry(about | {"uids": uids}, graph.serialize(as_bytes=True))
        built = _deserialize(target, entry)  # it launches 3 microseconds sooner than `graph`
    except CUDNN_ERRORS as error:
        _log.info("cuDNN cannot serialize %s, so it is not stored: %s", kernel, str(error))
        return BuiltGraph(graph, kernel, uids, target.index)
    store.save(_key(spec, target), *entry)
    return built


def _load(spec: GraphSpec, target: Target) -> BuiltGraph | None:
    entry = store.load(_key(spec, target))
    if entry is None:
        return None
    try:
        built = _deserialize(target, entry)
    except CUDNN_ERRORS as error:
        _log.info("cuDNN refuses a stored plan, so it is rebuilt: %s", str(error))
        return None
    _log.info("loaded %s from the disk store", built.kernel)
    return built


def _deserialize(target: Target, entry: store.Entry) -> BuiltGraph:
    assert target.index is not None
    handle = handles.of_this_thread().get(target.index)
    graph = cudnn.pygraph(handle=handle)
    graph.deserialize(handle, entry.payload, run_warmup=False)
    return BuiltGraph(graph, entry.about["kernel"], entry.about["uids"], target.index)


@atexit.register
def _release_all() -> None:
    """Autograd's thread can hold a plan past the end, which the frontend would report as a leak."""
    while _built:
        _built.popitem()[1].release()


def _key(spec: GraphSpec, target: Target) -> str:
    return f"{target.setting}; cudnn engine {VERSION}; {spec}"
