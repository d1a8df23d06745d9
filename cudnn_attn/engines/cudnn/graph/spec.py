"""`GraphSpec`: a `Spec`, with the ways in which cuDNN's workarounds can have its graph written."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.spec import Spec

PAGE_STRIDE = 8  # pages that overlap may start at any multiple of this many elements


class Edges(NamedTuple):
    """A mask as `count` vectors. By row, they are the start and end of its one range of keys.

    By key, they are the rows at which it is hidden and shown again, in turn.
    """

    b: int
    h: int
    count: int  # type: ignore[assignment]
    by_row: bool
    causal: bool


class EngineConfig(NamedTuple):
    """One of cuDNN's own engines, which are its kernels, with the values of its knobs by name."""

    engine: int
    knobs: tuple[tuple[str, int], ...]


@dataclass(frozen=True, kw_only=True)
class GraphSpec(Spec):
    multiprocessors: int = field(compare=False, repr=False)  # of the GPU that it is for
    edges: Edges | None = None
    skip_up_to: int = 0  # sequences with no more queries than this are left to another launch
    config: EngineConfig | None = None  # in place of the backend's first choice

    # Ways to write the same graph, which workarounds choose between.
    composite: bool = False  # separate operations, where cuDNN would pick its unified node
    full_lengths: bool = False  # a dense graph that takes lengths all the same
    shifts: bool = False  # a floating band's offsets come in a tensor, and not from the lengths
    only_dbias: bool = False  # a backward leaves out softcap's derivative, so dq and dk are no use
    bias_all_rows: bool = False  # a one-row bias is declared with every row, at stride 0
    edges_all_rows: bool = False  # so are a mask's edges by key
    scalars_all_rows: bool = False  # and a score_mod's numbers for each sequence
    dense_lse: bool = False  # a ragged backward reads its LSE from a (b, h, s_q) tensor
    spare_pages: bool = False  # pages that hold unseen keys are read from clean copies
    longest_first: bool = False  # the offsets and lengths list the sequences in that order
    two_queries: bool = False  # a ragged graph declares room for a second query
    no_stream_k: bool = False  # plans that share one row of keys among blocks come last

    @staticmethod
    def from_spec(spec: Spec, multiprocessors: int) -> "GraphSpec":
        edges, band = None, spec.band
        if mask := spec.mask:
            # A Hopper backward takes only two operands with a number for each row or sequence.
            crowded = band.origin is not None or (band.sinks and band.per_sequence_offset)
            by_row = mask.row_ranges == 1 and not (crowded and mask.key_edges)
            h, count = spec.h if mask.h > 1 else 1, 2 if by_row else mask.key_edges
            edges = Edges(mask.b, h, count, by_row, mask.causal)
        return GraphSpec(**vars(spec), multiprocessors=multiprocessors, edges=edges)

    @property
    def has_lengths(self) -> bool:
        return self.ragged or self.full_lengths or self.page_size > 0

    @property
    def needs_score_mod(self) -> bool:
        band = self.band
        # Other graphs with such a band get their queries moved, but a paged one cannot.
        refused = not band.holds_diagonal or (
            band.per_sequence_offset and (self.bias or self.dropout)
        )
        scores = self.softcap or self.slopes_b or self.mask or self.score_mod
        return bool(scores or band.sinks or self.shifts or (self.page_size and refused))

    @property
    def reads_shifts(self) -> bool:
        """Whether a `score_mod` needs each sequence's offset for more than plain bounds."""
        band = self.band
        return band.per_sequence_offset and bool(
            self.shifts or band.sinks or band.origin is not None
        )

    @property
    def movable(self) -> bool:
        """Whether the queries may shift with their band. Over pages that takes too much memory."""
        return not (self.mask or self.score_mod or self.shifts or self.page_size)

    @property
    def can_cut_front(self) -> bool:
        """Whether the keys behind a window can be left out: nothing counts from the first key."""
        band = self.band
        counted = self.bias or band.sinks or not self.movable
        return band.per_sequence_offset and band.low is not None and not counted

    @property
    def reads_unseen_front(self) -> bool:
        """Whether a graph may read keys behind a window that no query sees."""
        band = self.band
        if band.low is None or self.page_size or self.can_cut_front:
            return False
        return band.per_sequence_offset or band.low > band.sinks

    @property
    def reach(self) -> Band:
        """A band that holds every visible pair, and follows from the lengths alone."""
        return Band() if self.shifts else self.band.hull

    @property
    def declared_rows(self) -> int:
        return max(self.s_q, 2) if self.two_queries else self.s_q
