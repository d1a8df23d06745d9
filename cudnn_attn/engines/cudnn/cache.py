"""Gets a spec's graph from memory, from the disk store, or from cuDNN's compiler."""

import atexit
import functools
import hashlib
import logging
import re
import weakref
from importlib import resources

import cudnn
import torch

from cudnn_attn.engines.cudnn import handles
from cudnn_attn.engines.cudnn.graph.sdpa import make_graph
from cudnn_attn.engines.cudnn.launch import Launch
from cudnn_attn.engines.spec import Pin, Spec
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.runtime import store
from cudnn_attn.runtime.target import Site

UNKNOWN_KERNEL = "unknown: the graph is valid, but cuDNN needs a libcuda.so.1 to choose a kernel"

# The prefix of the plans that a default takes. The frontend's own, "sdpa_…", share a list with the
# backend's, but compile for seconds, and some of them again for each length.
PLAN_PREFIX = "eng"
_FP8_CACHE_PLAN = "sdpa_fwd_sm90_bi"  # the backend has none, so there is no choice

CUDNN_ERRORS = (RuntimeError, ValueError, cudnn.cudnnGraphNotSupportedError)

_log = logging.getLogger("cudnn_attn")

# Plans that come down to the same graph share it, across threads, for as long as one holds it.
_built: weakref.WeakValueDictionary[tuple[Spec, Site], Launch] = weakref.WeakValueDictionary()


def get_launch(spec: Spec, site: Site, label: str) -> tuple[Launch, bool]:
    """The built graph, and whether it was already in memory. `label` names it in the store."""
    spec = _as_built(spec)
    launch = _built.get((spec, site))
    if launch is not None:
        return launch, True
    launch = _load(spec, site) or _compile(spec, site, label)
    return _built.setdefault((spec, site), launch), False


def first_kernel(spec: Spec, site: Site) -> str:
    """The kernel that `get_launch` would try first. Nothing is compiled."""
    return _first_kernel(_as_built(spec), site)


@functools.lru_cache(maxsize=1024)
def _first_kernel(spec: Spec, site: Site) -> str:
    if site.target and spec.kv_dtype != spec.dtype:  # the frontend's plans need a real GPU
        return _FP8_CACHE_PLAN
    if site.index is not None and (entry := store.load(_key(spec, site))):
        return str(entry.about["kernel"])
    return next(iter(_candidates(spec, site)[1].values()), UNKNOWN_KERNEL)


def _as_built(spec: Spec) -> Spec:
    """Less what the graph does not depend on."""
    tokens = {} if spec.backward else {"tokens_q": 0, "tokens_kv": 0}
    return spec.viewed(b_kv=0, **tokens)


def _candidates(spec: Spec, site: Site) -> tuple[cudnn.pygraph, dict[int, str]]:
    """A graph and its plans by index, best first.

    There are none, rather than an error, only when a machine with no driver cannot tell.
    """
    graph = make_graph(spec, **site.graph_arguments())
    modes = [cudnn.heur_mode.A] if site.target else [cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK]
    try:
        graph.build_operation_graph()
        if spec.pin:
            add_plan(graph, spec.pin)
            return graph, {0: graph.get_plan_name_at_index(0)}
        graph.create_execution_plans(modes)
    except _refusals(spec) as error:
        if site.target and "libcuda" in _reason(error):
            return graph, {}
        raise UnsupportedError({"cudnn": _reason(error)}) from None
    names = map(graph.get_plan_name_at_index, range(graph.get_execution_plan_count()))
    prefix = PLAN_PREFIX if spec.kv_dtype == spec.dtype else _FP8_CACHE_PLAN
    plans = {index: name for index, name in enumerate(names) if name.startswith(prefix)}
    if not plans:
        raise UnsupportedError({"cudnn": "no kernel of the cuDNN backend takes this graph"})
    return graph, plans


def _refusals(spec: Spec) -> tuple[type[Exception], ...]:
    """An engine that cuDNN did not itself offer declines in more ways."""
    return CUDNN_ERRORS if spec.pin else (cudnn.cudnnGraphNotSupportedError,)


def planned_graph(spec: Spec, site: Site) -> cudnn.pygraph:
    """With cuDNN's list of plans, none of them built."""
    return _candidates(_as_built(spec), site)[0]


def add_plan(graph: cudnn.pygraph, pin: Pin) -> None:
    knobs = {getattr(cudnn.knob_type, name): value for name, value in pin.knobs}
    graph.create_execution_plan(pin.engine, knobs)


def _reason(error: Exception) -> str:
    """The backend's first reason, out of a message that lists every kernel's."""
    for pattern in (r"Reason: (.+?)(?: at: |\n|$)", r"backend declined: (.+?)(?:; python|\n|$)"):
        if found := re.search(pattern, str(error)):
            return found[1]
    return str(error)


def _compile(spec: Spec, site: Site, label: str) -> Launch:
    assert site.index is not None
    graph, plans = _candidates(spec, site)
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
    about = {"problem": label, "direction": direction, "kernel": kernel, "site": str(site)}
    try:
        entry = store.Entry(about | {"uids": uids}, graph.serialize(as_bytes=True))
        launch = _deserialize(spec, site, entry)  # it launches 3 microseconds sooner than `graph`
    except CUDNN_ERRORS as error:
        _log.info("cuDNN cannot serialize %s, so it is not stored: %s", kernel, str(error))
        return Launch(spec, site.index, graph, kernel, uids)
    store.save(_key(spec, site), *entry)
    return launch


def _load(spec: Spec, site: Site) -> Launch | None:
    entry = store.load(_key(spec, site))
    if entry is None:
        return None
    try:
        launch = _deserialize(spec, site, entry)
    except CUDNN_ERRORS as error:
        _log.info("cuDNN refuses a stored plan, so it is rebuilt: %s", str(error))
        return None
    _log.info("loaded %s from the disk store", launch.kernel)
    return launch


def _deserialize(spec: Spec, site: Site, entry: store.Entry) -> Launch:
    assert site.index is not None
    handle = handles.of_this_thread().get(site.index)
    graph = cudnn.pygraph(handle=handle)
    graph.deserialize(handle, entry.payload, run_warmup=False)
    return Launch(spec, site.index, graph, entry.about["kernel"], entry.about["uids"])


@atexit.register
def _release_all() -> None:
    """Autograd's thread can hold a plan past the end, which the frontend would report as a leak."""
    while _built:
        _built.popitem()[1].release()


def _key(spec: Spec, site: Site) -> str:
    return f"{setting(site)}; {spec}"


def setting(site: Site) -> str:
    """The hardware and software that whatever is stored holds for."""
    gpu = torch.cuda.get_device_properties(site.index)
    return f"{site} sm_{site.sm} x{gpu.multi_processor_count}; {_software()}"


@functools.cache
def _software() -> str:
    """The versions that a plan depends on, with the code that writes our graphs as ours."""
    files = resources.files("cudnn_attn.engines.cudnn.graph")
    code = b"".join(
        files.joinpath(name).read_bytes() for name in ("fp8.py", "score_mod.py", "sdpa.py")
    )
    ours = hashlib.sha256(code).hexdigest()[:16]
    return f"frontend {cudnn.__version__}, CUDA {torch.version.cuda}, graphs {ours}"
