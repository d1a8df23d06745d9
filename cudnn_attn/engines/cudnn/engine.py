"""The cudnn engine: applies the table of workarounds, and builds the graphs that come out."""

import contextlib
import functools
from collections.abc import Sequence

import cudnn
import torch

from cudnn_attn.descriptor.resolved import Resolved
from cudnn_attn.descriptor.summary import summary
from cudnn_attn.engines.base import Choice, Pass, Runner, Tensors, Variant, write_empty
from cudnn_attn.engines.cudnn.cache import first_kernel, get_launch
from cudnn_attn.engines.cudnn.graph import fp8
from cudnn_attn.engines.cudnn.graph.sdpa import make_graph
from cudnn_attn.engines.cudnn.quirks import AMPERE_STYLE, QUIRKS, Quirk
from cudnn_attn.engines.rewrites.base import Switch
from cudnn_attn.engines.rewrites.operands import aligned
from cudnn_attn.engines.spec import Spec
from cudnn_attn.errors import AttentionError, UnsupportedError
from cudnn_attn.kernels import dense_decode as decode
from cudnn_attn.kernels import pages, ragged
from cudnn_attn.kernels import split_kv as slots
from cudnn_attn.runtime.jit import setting_up
from cudnn_attn.runtime.target import Site

NAME = "cudnn"
PLAIN = Choice(NAME)


def build(
    desc: Resolved, variant: Variant, site: Site, choice: Choice = PLAIN, *, dry: bool = False
) -> Pass:
    """One pass on cuDNN. A `dry` build compiles nothing, and its result cannot run."""
    spec = _spec(desc, variant)
    lowering = _Lowering(site, choice, dry, summary(desc))
    with contextlib.nullcontext() if site.index is None else setting_up(site.index):
        inner = lowering.lower(spec, QUIRKS)

    only_gpu = site.index is not None and torch.cuda.device_count() == 1

    def run(tensors: Tensors) -> None:
        q, k, v = tensors["q"], tensors["k"], tensors["v"]
        if (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16:
            tensors = tensors | {"q": aligned(q), "k": aligned(k), "v": aligned(v)}
        if only_gpu or torch.cuda.current_device() == site.index:
            return inner(tensors)
        with torch.cuda.device(site.index):
            return inner(tensors)

    return Pass(
        NAME,
        " + ".join(lowering.kernels) or "none: no query sees a key",
        run,
        lowering.workspace_bytes,
        bool(lowering.shared) and all(lowering.shared),
        tuple(dict.fromkeys(lowering.applied)),
        graphs=tuple(lowering.graphs),
    )


def single_graph(desc: Resolved, variant: Variant, site: Site) -> cudnn.pygraph:
    """The descriptor as one graph, with those workarounds that live inside a graph."""
    spec = _spec(desc, variant)
    if spec.flexible:
        raise UnsupportedError({NAME: "one graph has fixed sizes, so it cannot be flexible"})
    if _is_empty(spec):
        raise UnsupportedError({NAME: "no query sees a key, so there is nothing to compute"})
    for quirk in QUIRKS:
        if isinstance(quirk.remedy, Switch) and quirk.holds(spec, site):
            spec = quirk.remedy.apply(spec)
    first_kernel(spec, site)  # the frontend's validation alone leaves out the backend's limits
    return make_graph(spec, **site.graph_arguments())


@functools.cache
def sizes_by_declared_lengths(index: int) -> bool:
    """Whether every packed backward on this GPU takes a workspace of `b * s_q` rows."""
    return torch.cuda.get_device_capability(index)[0] in AMPERE_STYLE


def _spec(desc: Resolved, variant: Variant) -> Spec:
    if desc.dtype not in (torch.bfloat16, torch.float16, torch.float8_e4m3fn):
        raise UnsupportedError({NAME: f"takes bfloat16 and float16, not {desc.fwd_tensor_type}"})
    spec = Spec.of(desc, **variant._asdict())
    if desc.has_scales and (reason := fp8.refusal(spec)):
        raise UnsupportedError({NAME: reason})
    return spec


def _is_empty(spec: Spec) -> bool:
    if not spec.b or (spec.by_tokens and not (spec.tokens_q and spec.tokens_kv)):
        return True
    if spec.band.floating:
        return not (spec.s_q and spec.s_kv)
    return not spec.band.live(spec.s_q, spec.s_kv)[0]


class _Lowering:
    """Takes a spec down the table. Each remedy sees only the rows below its own."""

    def __init__(self, site: Site, choice: Choice, dry: bool, label: str) -> None:
        self.site, self.choice, self.dry, self.label = site, choice, dry, label
        self.graphs: list[Spec] = []
        self.shared: list[bool] = []
        self.applied: list[str] = []
        self.kernels: list[str] = []
        self.workspace_bytes = 0

    def lower(self, spec: Spec, quirks: Sequence[Quirk]) -> Runner:
        if _is_empty(spec) and not spec.sink_logits:
            return lambda tensors: write_empty(tensors, spec.backward)
        for position, quirk in enumerate(quirks):
            if quirk.holds(spec, self.site):
                self.applied.append(str(quirk))
                below = quirks[position + 1 :]
                return quirk.remedy(spec, lambda inner: self.lower(inner, below))  # noqa: B023
        if self.choice.composite and spec.s_q > 1 and not spec.backward:
            spec = spec.but(composite=True)
        self.graphs.append(spec)
        if len(self.graphs) == self.choice.graph + 1:
            spec = spec.but(pin=self.choice.pin)
        if self.dry:
            self.kernels.append(first_kernel(spec, self.site))
            return _not_built
        launch, shared = get_launch(spec, self.site, self.label)
        self.shared.append(shared)
        if self.site.index is not None:
            helpers = [ragged] if spec.ragged else []
            if spec.page_size:
                helpers += [pages] if spec.ragged else [decode, slots]
            for module in helpers:
                module.load_kernels(self.site.index)
        self.kernels.append(launch.kernel)
        self.workspace_bytes = max(self.workspace_bytes, launch.workspace_bytes)
        return launch


def _not_built(tensors: Tensors) -> None:
    raise AttentionError("a pass that was only checked cannot run")
