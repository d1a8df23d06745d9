"""The `cudnn` engine: applies the table of workarounds, and builds the graphs that come out."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import cudnn
import torch

from cudnn_attn.descriptor import buckets, resolve
from cudnn_attn.descriptor.layouts import aligned
from cudnn_attn.engines.args import Args
from cudnn_attn.engines.base import DEFAULT, Config, Pass
from cudnn_attn.engines.cudnn import cache, handles, top_k
from cudnn_attn.engines.cudnn.graph import fp8_support
from cudnn_attn.engines.cudnn.graph.sdpa import make_graph
from cudnn_attn.engines.cudnn.graph.spec import EngineConfig, GraphSpec
from cudnn_attn.engines.cudnn.knobs import offered_configs
from cudnn_attn.engines.cudnn.launch import BuiltGraph
from cudnn_attn.engines.cudnn.quirks import AMPERE_STYLE, COMPOSITE_FORWARD, QUIRKS
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Switch
from cudnn_attn.engines.cudnn.remedies.dense import with_full_lengths
from cudnn_attn.engines.rewrites.base import Launch, Lowering, Quirk
from cudnn_attn.engines.rewrites.fp8 import WIDEN_FP8
from cudnn_attn.engines.rewrites.operands import overflows
from cudnn_attn.engines.spec import Feature, PassKind, Spec
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.runtime.driver import setting_up
from cudnn_attn.runtime.launches import assumed, recordable, step, stop_recording
from cudnn_attn.runtime.target import Target
from cudnn_attn.runtime.torch_private import current_device

_OLDEST_CUDNN = 91900  # the table of workarounds starts here
_UNIFIED, _COMPOSITE = Config("unified"), Config("composite")


class CudnnEngine:
    """Besides the two forms of a graph, a config can pin one graph of a pass to an `EngineConfig`.

    Its knobs are then "graph", that graph's number, "engine", and cuDNN's own.
    """

    name = "cudnn"
    version = cache.VERSION
    ignores_declared_sizes = False
    needs_mask_ranges = True
    features = frozenset(Feature) - {
        Feature.FP32,
        Feature.FP64,
        Feature.ODD_PAGES,
        Feature.TOKEN_SCALES,
        Feature.BATCH_INVARIANT,
        Feature.MAX_SCORES,
        Feature.TANGENT,
    }
    rewrites = QUIRKS

    def refusals(self, spec: Spec, target: Target) -> list[str]:
        if not target.sm:
            return [f"needs a CUDA device, not {target.name}"]
        if not target.cudnn_version:
            return ["the cuDNN library did not load; install a CUDA build of torch"]
        if target.cudnn_version < _OLDEST_CUDNN:
            fix = "upgrade torch, or take the older libcudnn off LD_LIBRARY_PATH"
            return [f"needs cuDNN 9.19 or later, not {target.cudnn_release}; {fix}"]
        return overflows(spec) + (top_k.refusals(spec, target) if spec.top_k else [])

    def needs_maxima(self, target: Target) -> bool:
        return target.sm // 10 in AMPERE_STYLE

    def configs(self, spec: Spec, target: Target) -> Sequence[Config]:
        configs = [DEFAULT, _UNIFIED, _COMPOSITE]
        graphs = () if spec.has_scales else self.build(spec, target, _UNIFIED, dry=True).launched
        for i, graph in enumerate(graphs):
            assert isinstance(graph, GraphSpec)
            for engine, knobs in offered_configs(graph, target):
                family = f"graph {i} on engine {engine}"
                configs.append(Config(family, (("graph", i), ("engine", engine), *knobs)))
        return configs

    def build(self, spec: Spec, target: Target, config: Config, *, dry: bool) -> Pass:
        if spec.top_k:
            return top_k.build(self.name, spec, target, dry)
        with contextlib.nullcontext() if target.index is None else setting_up(target.index):
            spec = self._for_dropout(spec, target) if spec.dropout else spec
            return self._build(spec, target, config, dry)

    def single_graph(self, spec: Spec, target: Target) -> cudnn.pygraph:
        """A pass as one graph, with those workarounds that live inside a graph.

        A flexible one is ragged, and declares its bounds as its sizes.
        """
        graph = GraphSpec.from_spec(
            spec.replace(ragged=spec.ragged or spec.flexible), target.multiprocessors
        )
        if graph.is_empty:
            raise UnsupportedError({self.name: "no query sees a key, so there is no graph"})
        if graph.tree_drafts:
            raise UnsupportedError({self.name: "no graph takes a tree of drafts, but as a bias"})
        if graph.top_k:
            raise UnsupportedError({self.name: "no graph takes top-k keys"})
        if graph.has_scales and (reason := fp8_support.refusal(graph)):
            raise UnsupportedError({self.name: reason})
        for quirk in self.rewrites:
            if isinstance(quirk.remedy, Switch) and quirk.holds(graph, target):
                graph = quirk.remedy.apply(graph)
        cache.first_kernel(graph, target)  # validation alone leaves out the backend's limits
        return make_graph(graph, **handles.graph_arguments(target))

    def _for_dropout(self, spec: Spec, target: Target) -> Spec:
        """On its bucket's graphs, if cuDNN takes those in both passes."""
        bucket = buckets.for_dropout(spec.descriptor, sm=target.sm)
        try:
            for backward in (False, True):
                kind = PassKind.usual(resolve(bucket), backward)
                self._build(Spec.of(bucket, kind), target, DEFAULT, dry=True)
        except UnsupportedError:
            return spec
        return Spec.of(bucket, spec.kind)

    def _build(self, spec: Spec, target: Target, config: Config, dry: bool) -> Pass:
        try:
            return _lower(spec, self.rewrites, target, config, dry)
        except UnsupportedError as error:
            if not spec.has_scales:
                raise
            widen = dataclasses.replace(WIDEN_FP8, reason=error.reasons[self.name])
        return _lower(spec, (widen, *self.rewrites), target, config, dry)


def _lower(
    spec: Spec, rows: Sequence[Quirk[Any, Any]], target: Target, config: Config, dry: bool
) -> Pass:
    knobs = dict(config.knobs)
    pinned, engine = knobs.pop("graph", None), knobs.pop("engine", 0)

    def bottom(graph: GraphSpec, number: int) -> Launch[GraphArgs]:
        by_default = config == DEFAULT and COMPOSITE_FORWARD.holds(graph, target)
        if (by_default or config == _COMPOSITE) and graph.s_q > 1 and not graph.backward:
            graph = graph.replace(composite=True)
        if number == pinned:
            graph = graph.replace(config=EngineConfig(engine, tuple(knobs.items())))
        plain = graph.replace(config=None)
        if dry:
            return Launch(plain, cache.first_kernel(graph, target))
        built, shared = cache.built_graph(graph, target)
        run = with_full_lengths(graph, built) if graph.full_lengths else built
        return Launch(plain, built.kernel, run, built.workspace_bytes, shared)

    lowering = Lowering(target, bottom, dry=dry)
    inner = lowering.lower(GraphSpec.from_spec(spec, target.multiprocessors), rows)

    @recordable
    def run(args: Args) -> None:
        q, k, v = args.q, args.k, args.v
        if q.data_ptr() % 16 or k.data_ptr() % 16 or v.data_ptr() % 16:
            args = args | {"q": aligned(q), "k": aligned(k), "v": aligned(v)}
        if type(inner) is BuiltGraph:
            return inner.launch(vars(args))
        return step(inner, GraphArgs.of(args))

    @recordable
    def run_on_its_gpu(args: Args) -> None:
        if target.index == assumed(current_device):
            return run(args)
        stop_recording()
        with torch.cuda.device(target.index):
            return run(args)

    among_several = target.index is not None and torch.cuda.device_count() > 1
    runner = run_on_its_gpu if among_several else run
    return lowering.finish(CudnnEngine.name, runner, checks_lengths=True)
