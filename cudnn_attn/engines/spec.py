"""`Spec`: one pass of attention as an engine sees it, ready to be rewritten or built."""

import dataclasses
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

import torch

from cudnn_attn.descriptor import FADescriptor, layouts, resolve
from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.enums import BiasType
from cudnn_attn.descriptor.layouts import Shape
from cudnn_attn.descriptor.resolved import Resolved
from cudnn_attn.engines.args import GRADIENTS, KEY_SIDE, QUERY_SIDE, Name, Names
from cudnn_attn.masks.ranges import MaskKey

GRID_LIMIT = 65535  # CUDA's, on the axes along which kernels lay out batch entries and heads


class PassKind(NamedTuple):
    """Which pass of a descriptor is wanted. A call decides these, not the descriptor."""

    backward: bool
    lse: bool = True
    dbias: bool = False
    dlse: bool = False
    same_lengths: bool = False  # each sequence has as many keys as queries
    tangent: bool = False  # a forward-mode derivative, which comes after a forward
    v_in_k: bool = False  # v is k's first columns, so a backward may put dv in dk and zeros in dv

    @staticmethod
    def usual(desc: Resolved, backward: bool) -> "PassKind":
        """The pass that a descriptor stands for, when no call says more."""
        if backward:
            is_mla = desc.top_k > 0 and desc.hg == 1 and desc.d >= desc.d_v == 512
            return PassKind(True, dbias=desc.bias_requires_grad, v_in_k=is_mla)
        return PassKind(False, lse=desc.is_training)

    @property
    def direction(self) -> str:
        return "backward" if self.backward else "tangent" if self.tangent else "forward"


class Feature(StrEnum):
    """What a pass may need beyond dense attention in a band. The values appear in refusals."""

    BF16 = "bfloat16"
    FP16 = "float16"
    FP32 = "float32"
    FP64 = "float64"
    FP8 = "FP8"
    VARLEN = "padded or packed batch"
    SHARED_KEYS = "kv_batch_index"
    PAGED = "paged KV cache"
    ODD_PAGES = "page size that is no power of 2"
    TOKEN_SCALES = "scale for each token"
    SINK_TOKENS = "sink tokens"
    SINK_LOGITS = "sink logits"
    MASK = "Mask"
    TREE = "tree of drafts"
    TOP_K = "top-k keys"
    BIAS = "bias"
    ALIBI = "ALiBi"
    SOFTCAP = "softcap"
    SCORE_MOD = "score_mod"
    DROPOUT = "dropout"
    DETERMINISTIC = "deterministic backward"
    BATCH_INVARIANT = "batch_invariant"
    MAX_SCORES = "max_scores"
    TANGENT = "forward-mode derivative"
    LSE_GRADIENT = "gradient for the LSE"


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


@dataclass(frozen=True, kw_only=True)
class Spec:
    backward: bool
    tangent: bool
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
    token_scales: bool  # an FP8 pool may have a scale for each token and head
    scale: float
    band: Band
    bias: Bias | None
    mask: MaskKey | None
    tree_drafts: int  # 0 with no tree
    top_k: int  # the most indices that a query has, or 0
    top_k_h: int  # their heads
    softcap: float  # 0 is none
    slopes_b: int  # the batch of ALiBi's slopes, or 0. Distances count from `band.origin`
    score_mod: str  # its program, or nothing
    sink_logits: bool
    dropout: float
    deterministic: bool
    batch_invariant: bool
    ragged: bool  # each sequence has its own length and offset
    flexible: bool  # the sizes are upper bounds, and the batch strides come with each call
    tokens_q: int
    tokens_kv: int
    b_kv: int  # the batch of k and v when an index picks from it, else 0
    page_size: int  # 0 unless k and v are pools of `b_kv` pages, or of any number if that is 0
    lse: bool  # a forward writes the LSE
    max_scores: bool  # a forward raises each row's entry from -inf to its largest score
    dbias: bool  # a backward writes the bias's gradient
    dlse: bool  # a backward receives the LSE's gradient
    strided: tuple[tuple[Name, Stride], ...] = ()  # the tensors that are not contiguous

    # What it was derived from, before any rewrite.
    descriptor: FADescriptor = field(compare=False, repr=False)
    kind: PassKind = field(compare=False, repr=False)

    @staticmethod
    def of(descriptor: FADescriptor, kind: PassKind) -> "Spec":
        desc, bias, mask = resolve(descriptor), None, None
        if desc.has_bias:
            pre_scale = desc.bias_type is BiasType.PRE_SCALE_BIAS and desc.attn_scale != 1
            dtype = desc.bias_tensor_type.dtype
            bias = Bias(desc.bias_b, desc.bias_h, desc.bias_s_q == 1, dtype, pre_scale)
        if desc.has_mask:
            counts = desc.mask_row_ranges, desc.mask_key_edges
            mask = MaskKey(desc.mask_b, desc.mask_h, *counts, desc.mask_causal)
        band = Band.of(desc, kind.same_lengths)
        if desc.mask_causal and not band.per_sequence_offset:
            band = dataclasses.replace(band, high=min(band.high or 0, 0))
        spec = Spec(
            backward=kind.backward,
            tangent=kind.tangent,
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
            token_scales=desc.has_token_scales,
            scale=desc.attn_scale,
            band=band.within(desc.s_q, desc.s_kv),
            bias=bias,
            mask=mask,
            tree_drafts=desc.tree_drafts,
            top_k=desc.top_k,
            top_k_h=desc.top_k_h,
            softcap=desc.softcap,
            slopes_b=desc.alibi_b,
            score_mod=desc.score_mod,
            sink_logits=desc.has_sink_logits,
            dropout=desc.dropout_probability,
            deterministic=desc.deterministic and kind.backward,
            batch_invariant=desc.batch_invariant,
            ragged=desc.has_lengths,
            flexible=desc.flexible,
            tokens_q=desc.tokens_q,
            tokens_kv=desc.tokens_kv,
            b_kv=desc.b_kv,
            page_size=desc.page_size,
            lse=kind.lse,
            max_scores=desc.has_max_scores and kind.direction == "forward",
            dbias=kind.dbias,
            dlse=kind.dlse,
            descriptor=descriptor,
            kind=kind,
        )
        given: dict[Name, Shape] = {"q": desc.q_strides, "k": desc.k_strides, "v": desc.v_strides}
        return spec._with_strides({n: Stride.of(spec.order_of(n), s) for n, s in given.items()})

    @property
    def features(self) -> list[Feature]:
        needs = {
            Feature.FP8: self.has_scales,
            Feature.VARLEN: self.ragged,
            Feature.SHARED_KEYS: self.b_kv and not self.page_size,
            Feature.PAGED: self.page_size,
            Feature.ODD_PAGES: self.page_size & self.page_size - 1,
            Feature.TOKEN_SCALES: self.token_scales,
            Feature.SINK_TOKENS: self.band.sinks,
            Feature.SINK_LOGITS: self.sink_logits,
            Feature.MASK: self.mask,
            Feature.TREE: self.tree_drafts,
            Feature.TOP_K: self.top_k,
            Feature.BIAS: self.bias,
            Feature.ALIBI: self.slopes_b,
            Feature.SOFTCAP: self.softcap,
            Feature.SCORE_MOD: self.score_mod,
            Feature.DROPOUT: self.dropout,
            Feature.DETERMINISTIC: self.deterministic,
            Feature.BATCH_INVARIANT: self.batch_invariant,
            Feature.MAX_SCORES: self.max_scores,
            Feature.TANGENT: self.tangent,
            Feature.LSE_GRADIENT: self.dlse,
        }
        arithmetic = [] if self.fp8 else [Feature(str(self.dtype).removeprefix("torch."))]
        return arithmetic + [feature for feature, needed in needs.items() if needed]

    @property
    def has_scales(self) -> bool:
        """Whether k and v are in FP8, with q or without it."""
        return self.kv_dtype.itemsize == 1

    @property
    def fp8(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def is_empty(self) -> bool:
        """Whether no query can see a key."""
        if not self.b or (self.by_tokens and not (self.tokens_q and self.tokens_kv)):
            return True
        if self.band.per_sequence_offset:
            return not (self.s_q and self.s_kv)
        return not self.band.live(self.s_q, self.s_kv)[0]

    @property
    def scores(self) -> int:
        return self.b * self.h * self.s_q * self.s_kv

    @property
    def most_elements(self) -> int:
        """Of a backward's largest buffer, if key gradients have a row for each query head."""
        tokens = self.b * max(self.s_q, self.s_kv)
        tokens = max(self.tokens_q, self.tokens_kv) if self.by_tokens else tokens
        return tokens * self.h * max(self.d, self.d_v)

    @property
    def packed(self) -> bool:
        return self.order == "thd"

    @property
    def key_order(self) -> str:
        return layouts.key_order(self.order, self.page_size > 0)

    def order_of(self, name: Name) -> str:
        return self.key_order if name in KEY_SIDE else self.order

    @property
    def by_tokens(self) -> bool:
        """Whether a backward's workspace grows with the token counts, and not with `b * s`."""
        return self.packed or self.flexible

    @property
    def operands(self) -> Names:
        """The names of the tensors that have a token axis and a head axis."""
        return QUERY_SIDE + KEY_SIDE if self.backward or self.tangent else ("q", "out", "k", "v")

    @property
    def results(self) -> Names:
        return GRADIENTS if self.backward else ("dout",) if self.tangent else ("out",)

    def dims(self, name: Name) -> tuple[int, int, int, int]:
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

    def stride(self, name: Name) -> Stride:
        return dict(self.strided).get(name) or self._contiguous(name)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def viewed(self, **changes: Any) -> Self:
        """With changed sizes, when the operands become views that keep their strides."""
        return self.replace(**changes)._with_strides({n: self.stride(n) for n in self.operands})

    def copied(self, *names: Name) -> Self:
        """With these operands contiguous."""
        return self.replace(strided=tuple(item for item in self.strided if item[0] not in names))

    def _contiguous(self, name: Name) -> Stride:
        b, h, s, d = self.dims(name)
        shape = layouts.shape_in(self.order_of(name), b=b, s=s, h=h, d=d)
        return Stride.of(self.order_of(name), layouts.contiguous_strides(shape))

    def _with_strides(self, strides: dict[Name, Stride]) -> Self:
        unusual = sorted(item for item in strides.items() if item[1] != self._contiguous(item[0]))
        return self.replace(strided=tuple(unusual))
