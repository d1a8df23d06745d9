"""Writes what happens to the scores as a `score_mod`, when the built-in options cannot say it.

A graph with a `score_mod` takes no built-in mask, so its band and padding are written here too.
cuDNN skips tiles for them only in the very form that the frontend itself would give them.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import cudnn
import numpy as np

from cudnn_attn.engines.cudnn.graph.program import ProgramWriter
from cudnn_attn.engines.cudnn.graph.spec import GraphSpec

_INT, _BOOL = cudnn.data_type.INT32, cudnn.data_type.BOOLEAN


class ScoreMod:
    """The callbacks of one graph. Each operation's first operand must be a computed tensor."""

    def __init__(
        self,
        spec: GraphSpec,
        *,
        lens: Sequence[Any],
        shifts: Any,
        slopes: Any,
        edges: Sequence[Any],
        operands: Mapping[int, Any],
    ) -> None:
        """`operands` are those of the user's own score_mod."""
        self.spec, self.lens, self.shifts = spec, lens, shifts
        self.slopes, self.edges, self.operands = slopes, edges, operands

    def options(self) -> dict[str, Any]:
        cap = self.spec.softcap
        options = {"score_mod": self.forward, "attn_scale": self.spec.scale / (cap or 1)}
        if (cap or self.spec.score_mod) and self.spec.backward and not self.spec.only_dbias:
            options["score_mod_bprop"] = self.backward
        return options

    def forward(self, graph: Any, scores: Any) -> Any:
        spec = self.spec
        self.graph, self.scores, self.before_cap = graph, scores, scores
        if spec.softcap:
            self.scores = graph.mul(graph.tanh(scores), self.constant(spec.softcap))
        if spec.band.origin is not None:
            self.add_alibi(spec.band.origin)
        if spec.score_mod:
            self.program = ProgramWriter(spec.score_mod, graph, self.scores, self.operands)
            self.scores = self.program.result()
        if spec.edges:
            self.hide_by_rows() if spec.edges.by_row else self.hide_by_keys()
        if self.lens:
            rows = self.compare("cmp_lt", self.row(), self.lens[0])
            keys = self.compare("cmp_lt", self.key(), self.lens[1])
            self.keep(self.compare("logical_and", rows, keys))
        if spec.band.high is not None:
            self.hide_right(spec.band.high)
        if spec.band.low is not None:
            self.hide_left(spec.band.low)
        return self.scores

    def backward(self, graph: Any, gradient: Any) -> Any:
        self.graph = graph
        if self.spec.score_mod:
            gradient = self.program.gradient(graph, gradient)
        if not self.spec.softcap:
            return gradient
        return graph.mul(
            graph.tanh_backward(gradient, self.before_cap), self.constant(self.spec.softcap)
        )

    def add_alibi(self, origin: int) -> None:
        distance, high = self.distance, self.spec.band.high
        distance = self.integer("add", distance, -origin) if origin else distance
        if high is None or high > origin:  # some keys lie right of the diagonal
            distance = self.integer("mul", self.integer("abs", distance), -1)
        self.scores = self.graph.add(self.scores, self.graph.mul(distance, self.slopes))

    def hide_by_rows(self) -> None:
        start, end = self.edges
        self.keep(self.compare("cmp_ge", self.key(), start))
        self.keep(self.compare("cmp_lt", self.key(), end))

    def hide_by_keys(self) -> None:
        for first in range(0, len(self.edges), 2):
            start, *end = self.edges[first : first + 2]
            row = self.row()
            if end:  # there is no "or", so the rows after the hidden range count as before it
                row = self.choose(self.compare("cmp_lt", self.row(), *end), row, -1)
            self.keep(self.compare("cmp_lt", row, start))
        if self.spec.edges and self.spec.edges.causal and self.spec.band.per_sequence_offset:
            self.keep(self.compare("cmp_le", self.integer("sub", self.key(), self.row()), 0))

    def hide_right(self, high: int) -> None:
        if high < 0 or self.spec.shifts:
            self.keep(self.compare("cmp_le", self.distance, high))
        else:
            edge = self.row()
            if self.spec.band.per_sequence_offset:
                edge = self.integer("sub", self.integer("add", edge, self.lens[1]), self.lens[0])
            edge = self.integer("add", edge, high) if high else edge
            self.keep(self.compare("cmp_ge", edge, self.key()))

    def hide_left(self, low: int) -> None:
        band = self.spec.band
        if low > 0 or band.sinks:
            distance = self.distance
            if band.sinks:
                distance = self.choose(
                    self.compare("cmp_ge", self.key(), band.sinks), distance, low
                )
            return self.keep(self.compare("cmp_ge", distance, low))
        key = self.integer("add", self.key(), 1 - low)
        if band.per_sequence_offset:
            key = self.integer("add", self.integer("sub", key, self.lens[1]), self.lens[0])
        self.keep(self.compare("cmp_gt", key, self.row()))

    @functools.cached_property
    def distance(self) -> Any:
        """How far to the right of its row's diagonal each key is."""
        diagonal = self.row()
        if self.spec.band.per_sequence_offset:
            diagonal = self.integer("add", diagonal, self.shifts)
        return self.integer("sub", self.key(), diagonal)

    def row(self) -> Any:
        return self.integer("gen_index", self.scores, axis=2)

    def key(self) -> Any:
        return self.integer("gen_index", self.scores, axis=3)

    def keep(self, visible: Any) -> None:
        self.scores = self.graph.binary_select(self.scores, self.constant(-math.inf), visible)

    def choose(self, condition: Any, value: Any, otherwise: int) -> Any:
        return self.integer("binary_select", value, otherwise, condition)

    def integer(self, operation: str, *operands: Any, **options: Any) -> Any:
        return self.apply(operation, operands, _INT, options)

    def compare(self, operation: str, *operands: Any) -> Any:
        return self.apply(operation, operands, _BOOL, {})

    def apply(
        self, operation: str, operands: Sequence[Any], kind: Any, options: dict[str, Any]
    ) -> Any:
        tensors = [self.constant(x) if isinstance(x, int) else x for x in operands]
        result = getattr(self.graph, operation)(*tensors, compute_data_type=kind, **options)
        return result.set_data_type(kind)

    def constant(self, value: float) -> Any:
        # A float that fp32 cannot hold exactly becomes a double, which the kernel misreads.
        value = value if isinstance(value, int) else float(np.float32(value))
        scalar = self.graph.tensor_scalar(value, cudnn.scalar_type.RUNTIME_PARAM)
        return scalar.set_dim([1, 1, 1, 1]).set_stride([1, 1, 1, 1])
