"""`Spec`: one pass of attention as the cuDNN engine sees it, ready to be rewritten or built."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.enums import BiasType
from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.descriptor.resolved import Resolved

QUERY_SIDE = ("q", "out", "dout", "dq")
KEY_SIDE = ("k", "v", "dk", "dv")
PAGE_STRIDE = 8  # pages that overlap may start at any multiple of this many elements


class Stride(NamedTuple):
    batch: int
    head: int
    token: int
    element: int

    @staticmethod
    def of(order: str, strides: Shape) -> "Stride":
        by_axis = dict(zip(order.replace("t", "s"), strides, strict=True))
        return Stride(by_axis.get("b", 0), by_axis["h"], by_axis["s"], by_axis["d"])


class Bias(NamedTuple):
    b: int
    h: int
    one_row: bool
    dtype: torch.dtype
    pre_scale: bool


class Edges(NamedTuple):
    """A mask as `count` vectors. By row, they are the start and end of its one range of keys.

    By key, they are the rows at which it is hidden and shown again, in turn.
    """

    b: int
    h: int
    all_heads: int  # `h` may be only some of them
    count: int  # type: ignore[assignment]
    by_row: bool
    causal: bool

    @staticmethod
    def of(desc: Resolved, band: Band) -> "Edges":
        # A Hopper backward has room for two operands with a number for each row, or for each batch.
        crowded = band.origin is not None or (band.sinks and band.floating)
        by_row = desc.mask_row_ranges == 1 and not (crowded and desc.mask_key_edges)
        h, count = desc.h if desc.mask_h > 1 else 1, 2 if by_row else desc.mask_key_edges
        return Edges(desc.mask_b, h, h, count, by_row, desc.mask_causal)


class Pin(NamedTuple):
    """One of cuDNN's engines with the values of its knobs, by name."""

    engine: int
    knobs: tuple[tuple[str, int], ...]
    frontend: bool  # it is the frontend's own, and not the backend's


@dataclass(frozen=True, kw_only=True)
class Spec:
    backward: bool
    order: str
    b: int
    h: int
    hg: int
    s_q: int
    s_kv: int
    d: int
    d_v: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    scale: float
    band: Band
    bias: Bias | None
    mask: Edges | None
    softcap: float  # 0 is none
    slopes_b: int  # the batch of ALiBi's slopes; the band holds its diagonal
    sink_logits: bool
    dropout: float
    deterministic: bool
    ragged: bool  # each sequence has its own length and offset
    flexible: bool  # the sizes are upper bounds, and the batch strides come with each call
    tokens_q: int
    tokens_kv: int
    b_kv: int  # the batch of k and v when an index picks from it, else 0
    page_size: int  # 0 unless k and v are pools of `b_kv` pages, or of any number if that is 0
    lse: bool  # a forward writes the LSE
    dbias: bool  # a backward writes the bias's gradient
    dlse: bool  # a backward receives the LSE's gradient
    strided: tuple[tuple[str, Stride], ...] = ()  # the tensors that are not contiguous

    # Ways to write the same graph, which workarounds choose between.
    composite: bool = False  # separate operations, where cuDNN would pick its unified node
    full_lengths: bool = False  # a dense graph that takes lengths all the same
    shifts: bool = False  # a floating band's offsets come in a tensor, and not from the lengths
    only_dbias: bool = False  # a backward leaves out softcap's derivative, so dq and dk are no use
    bias_all_rows: bool = False  # a one-row bias is declared with every row, at stride 0
    edges_all_rows: bool = False  # so are a mask's edges by key
    scalars_all_rows: bool = False  # and a score_mod's numbers for each sequence
    dense_lse: bool = False  # a ragged backward reads its LSE from a (b, h, s_q) tensor
    spare_pages: bool = False  # each sequence's last page is read from a clean copy
    longest_first: bool = False  # the offsets and lengths list the sequences in that order
    two_queries: bool = False  # a ragged graph declares room for a second query

    pin: Pin | None = None  # in place of the backend's first choice

    @staticmethod
    def of(
        desc: Resolved, *, backward: bool, lse: bool, dbias: bool, dlse: bool, same_lengths: bool
    ) -> "Spec":
        bias = None
        if desc.has_bias:
            pre_scale = desc.bias_type is BiasType.PRE_SCALE_BIAS and desc.attn_scale != 1
            dtype = desc.bias_tensor_type.dtype
            bias = Bias(desc.bias_b, desc.bias_h, desc.bias_s_q == 1, dtype, pre_scale)
        band = Band.of(desc, same_lengths)
        if desc.mask_causal and not band.floating:
            band = replace(band, high=min(band.high or 0, 0)).within(desc.s_q, desc.s_kv)
        spec = Spec(
            backward=backward,
            order=desc.order,
            b=desc.b,
            h=desc.h,
            hg=desc.hg,
            s_q=desc.s_q,
            s_kv=desc.s_kv,
            d=desc.d,
            d_v=desc.d_v,
            dtype=desc.dtype,
            kv_dtype=desc.kv_tensor_type.dtype,
            scale=desc.attn_scale,
            band=band,
            bias=bias,
            mask=Edges.of(desc, band) if desc.has_mask else None,
            softcap=desc.softcap,
            slopes_b=desc.alibi_b,
            sink_logits=desc.has_sink_logits,
            dropout=desc.dropout_probability,
            deterministic=desc.deterministic and backward,
            ragged=desc.has_lengths,
            flexible=desc.flexible,
            tokens_q=desc.tokens_q,
            tokens_kv=desc.tokens_kv,
            b_kv=desc.b_kv,
            page_size=desc.page_size,
            lse=lse,
            dbias=dbias,
            dlse=dlse,
        )
        given = {"q": desc.q_strides, "k": desc.k_strides, "v": desc.v_strides}
        return spec._with_strides({n: Stride.of(spec.order_of(n), s) for n, s in given.items()})

    @property
    def packed(self) -> bool:
        return self.order == "thd"

    @property
    def key_order(self) -> str:
        return layouts.key_order(self.order, self.page_size > 0)

    def order_of(self, name: str) -> str:
        return self.key_order if name in KEY_SIDE else self.order

    @property
    def has_lengths(self) -> bool:
        return self.ragged or self.full_lengths or self.page_size > 0

    @property
    def written(self) -> bool:
        """Whether the graph needs a `score_mod`."""
        band = self.band
        # Where a built-in band is refused, other graphs have their queries moved.
        refused = not band.holds_diagonal or (band.floating and (self.bias or self.dropout))
        scores = self.softcap or self.slopes_b or self.mask
        return bool(scores or band.sinks or self.shifts or (self.page_size and refused))

    @property
    def reads_shifts(self) -> bool:
        """Whether a `score_mod` needs each sequence's offset for more than plain bounds."""
        band = self.band
        return band.floating and bool(self.shifts or band.sinks or band.origin is not None)

    @property
    def movable(self) -> bool:
        """Whether queries can move with their band. Over pages, they would take too much room."""
        return not (self.mask or self.shifts or self.page_size)

    @property
    def reach(self) -> Band:
        """A band that holds every visible pair, and follows from the lengths alone."""
        return Band() if self.shifts else self.band.hull

    @property
    def declared_rows(self) -> int:
        return max(self.s_q, 2) if self.two_queries else self.s_q

    @property
    def by_tokens(self) -> bool:
        """Whether a backward's workspace grows with the token counts, and not with `b * s`."""
        return self.packed or self.flexible

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of the tensors that have a token axis and a head axis."""
        return QUERY_SIDE + KEY_SIDE if self.backward else ("q", "out", "k", "v")

    @property
    def results(self) -> tuple[str, ...]:
        return ("dq", "dk", "dv") if self.backward else ("out",)

    def dims(self, name: str) -> tuple[int, int, int, int]:
        """An operand's sizes, in cuDNN's order: batch, heads, tokens, head size."""
        d = self.d if name in ("q", "k", "dq", "dk") else self.d_v
        if name in QUERY_SIDE:
            return self.b, self.h, self.s_q, d
        return (
            self.b_kv if self.b_kv and name in ("k", "v") else self.b,
            self.hg,
            self.page_size or self.s_kv,
            d,
        )

    def stride(self, name: str) -> Stride:
        return dict(self.strided).get(name) or self._contiguous(name)

    def but(self, **changes: Any) -> "Spec":
        return replace(self, **changes)

    def viewed(self, **changes: Any) -> "Spec":
        """With changed sizes, when the operands become views that keep their strides."""
        return self.but(**changes)._with_strides({n: self.stride(n) for n in self.operands})

    def copied(self, *names: str) -> "Spec":
        """With these operands contiguous."""
        return self.but(strided=tuple(item for item in self.strided if item[0] not in names))

    def _contiguous(self, name: str) -> Stride:
        b, h, s, d = self.dims(name)
        shape = layouts.shape_in(self.order_of(name), b=b, s=s, h=h, d=d)
        return Stride.of(self.order_of(name), layouts.contiguous_strides(shape))

    def _with_strides(self, strides: dict[str, Stride]) -> "Spec":
        unusual = sorted(item for item in strides.items() if item[1] != self._contiguous(item[0]))
        return self.but(strided=tuple(unusual))
