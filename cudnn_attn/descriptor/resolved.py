"""`Resolved`: what a descriptor's fields come to."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.enums import BiasType, MaskType, TensorType, with_padding
from cudnn_attn.descriptor.layouts import Layout, Shape
from cudnn_attn.errors import invalid

if TYPE_CHECKING:
    from cudnn_attn.descriptor import FADescriptor

FEW_RANGES = 64  # in a row of a mask
MOST_KEY_EDGES = 8  # that a graph compares a row with


class Table(enum.Enum):
    """Whether there is an entry for each score: a bias, a mask, or a tree, which may become one."""

    NONE = enum.auto()
    KEY_BIAS = enum.auto()  # costs next to nothing to pad, along the batch too
    FULL = enum.auto()

    @staticmethod
    def of(*, bias: bool, by_row: bool, trained: bool, mask_or_tree: bool) -> Table:
        if mask_or_tree or (bias and (by_row or trained)):
            return Table.FULL
        return Table.KEY_BIAS if bias else Table.NONE


class Resolved:
    """A descriptor's fields with nothing left to derive, checked against one another.

    A field that does not apply, such as `bias_b` with no bias, is 0.
    """

    def __init__(self, desc: FADescriptor) -> None:
        self.is_training = desc.is_training
        self.dropout_probability = desc.dropout_probability
        self.deterministic = desc.deterministic
        self.batch_invariant = desc.batch_invariant
        self.engine = desc.engine or ""
        self.attn_scale: float = desc.d**-0.5 if desc.attn_scale is None else desc.attn_scale
        self._resolve_types(desc)
        self._resolve_sizes(desc)
        self._resolve_mask(desc)
        self._resolve_bias(desc)
        self._resolve_scores(desc)
        self._resolve_ranges(desc)
        self._resolve_top_k(desc)
        self._resolve_strides(desc)

    def _resolve_types(self, desc: FADescriptor) -> None:
        self.fwd_tensor_type = given = TensorType(desc.fwd_tensor_type)  # type: ignore[arg-type]
        e4m3, e5m2 = TensorType.E4M3, TensorType.E5M2
        if given is e5m2:
            raise invalid("fwd_tensor_type", given, f"{e4m3} for FP8, as e5m2 is for gradients")
        self.fp8 = given is e4m3

        def one_of(name: str, *allowed: TensorType) -> TensorType:
            value = getattr(desc, name) or allowed[0]
            if value not in allowed:
                expected = " or ".join(dict.fromkeys(allowed)) + f", as fwd_tensor_type is {given}"
                raise invalid(name, value, expected)
            return TensorType(value)

        outputs = (
            (TensorType.BF16, TensorType.FP16, TensorType.FP32, e4m3) if self.fp8 else (given,)
        )
        self.bwd_tensor_type = one_of("bwd_tensor_type", e5m2 if self.fp8 else given)
        self.kv_tensor_type = one_of("kv_tensor_type", given, e4m3)
        self.out_tensor_type = one_of("out_tensor_type", *outputs)
        self.dtype, self.out_dtype = given.dtype, self.out_tensor_type.dtype
        self.has_scales = self.kv_tensor_type is e4m3
        if self.is_training and self.has_scales and not self.fp8:
            raise invalid("is_training", True, "False with an FP8 cache")
        self.has_token_scales = desc.has_token_scales
        if self.has_token_scales and (self.fp8 or not (self.has_scales and desc.page_size)):
            raise invalid("has_token_scales", True, "False unless only a paged cache is in FP8")

    def _resolve_sizes(self, desc: FADescriptor) -> None:
        self.b, self.h, self.s_q, self.s_kv, self.d = desc.b, desc.h, desc.s_q, desc.s_kv, desc.d
        self.hg = desc.hg or desc.h
        self.d_v = desc.d_v or desc.d
        self.b_kv, self.page_size = desc.b_kv or 0, desc.page_size or 0
        self.layout = Layout(desc.layout)
        self.order = layouts.order_of(self.layout)
        self.packed = self.order == "thd"
        if self.h % self.hg:
            raise invalid("hg", self.hg, f"a divisor of h = {self.h}")
        self.tokens_q = self.tokens_kv = 0
        self.flexible = desc.flexible
        if self.packed or self.flexible:
            self.tokens_q = self.b * self.s_q if desc.tokens_q is None else desc.tokens_q
            self.tokens_kv = self.b * self.s_kv if desc.tokens_kv is None else desc.tokens_kv
            if desc.tokens_kv is None and self.s_q == self.s_kv:
                self.tokens_kv = self.tokens_q
        else:
            self._refuse(desc, ["tokens_q", "tokens_kv"], "unless it is packed or flexible")
        self.key_order = layouts.key_order(self.order, self.page_size > 0)
        if self.page_size:
            self._resolve_pages()
        elif self.packed:
            self._refuse(desc, ["b_kv"], "in a packed layout")
        tied = [("d_v", "d")] if "2" in self.layout or "3" in self.layout else []
        if "3" in self.layout:
            tied += [("hg", "h"), ("tokens_kv", "tokens_q") if self.packed else ("s_kv", "s_q")]
        for name, other in tied:
            if getattr(self, name) != getattr(self, other):
                expected = f"the same as {other} = {getattr(self, other)} in layout {self.layout}"
                raise invalid(name, getattr(self, name), expected)

    def _resolve_pages(self) -> None:
        if self.is_training:
            raise invalid("is_training", True, "False with a page_size")
        if self.dropout_probability:
            raise invalid("dropout_probability", self.dropout_probability, "0 with a page_size")
        if self.s_kv % self.page_size:
            raise invalid("s_kv", self.s_kv, f"a multiple of page_size = {self.page_size}")
        if self.layout is not layouts.layouts_in(self.order)[0]:
            raise invalid("layout", self.layout, "one of three separate tensors, with a page_size")
        self.b_kv = self.b_kv or max(self.b * self.s_kv // self.page_size, 1)
        self.tokens_kv = self.b * self.s_kv if self.packed or self.flexible else 0

    def _resolve_mask(self, desc: FADescriptor) -> None:
        mask_type = MaskType(desc.mask_type)
        self.mask_type = with_padding(mask_type) if self.packed or self.page_size else mask_type
        self.has_lengths = "padding" in self.mask_type
        if not self.has_lengths:
            self._refuse(desc, ["b_kv"], "unless the mask type has padding")
        self.window_size_left = desc.window_size_left
        self.window_size_right = desc.window_size_right
        bottom_right = desc.align in (None, "bottom_right")
        if "causal" in mask_type:
            if desc.window_size_right > 0:
                raise invalid("window_size_right", desc.window_size_right, "0 or -1 when causal")
            if desc.align is not None and bottom_right != ("bottom_right" in mask_type):
                raise invalid("align", repr(desc.align), f"one that agrees with {mask_type!r}")
            self.window_size_right = 0
            bottom_right = "bottom_right" in mask_type
        # A corner and an offset from it, because a name and a number would not sort together.
        corner = "bottom_right" if bottom_right else "top_left"
        self.align = (corner, desc.align if isinstance(desc.align, int) else 0)

    def _resolve_bias(self, desc: FADescriptor) -> None:
        self.bias_type = BiasType(desc.bias_type)
        self.has_bias = self.bias_type not in (BiasType.NO_BIAS, BiasType.ALIBI)
        usual = TensorType.BF16 if self.fp8 else self.fwd_tensor_type
        self.bias_tensor_type = TensorType._parse("", desc.bias_tensor_type or usual)
        if self.bias_tensor_type.dtype.itemsize == 1:
            raise invalid("bias_tensor_type", self.bias_tensor_type, "a type of 16 bits or more")
        self.bias_b = self.bias_h = self.bias_s_q = 0
        self.bias_requires_grad, self.bias_never_learns = False, desc.bias_never_learns
        if not self.has_bias:
            names = ["bias_b", "bias_h", "bias_s_q", "bias_tensor_type", "bias_requires_grad"]
            self._refuse(desc, names, f"when bias_type is {self.bias_type!r}")
            return
        if not self.is_training:
            self._refuse(desc, ["bias_requires_grad"], "when is_training is False")
        self.bias_requires_grad = self.is_training and desc.bias_requires_grad is not False
        self.bias_b = 1 if desc.bias_b is None else desc.bias_b
        self.bias_h = self.h if desc.bias_h is None else desc.bias_h
        self.bias_s_q = self.s_q if desc.bias_s_q is None else desc.bias_s_q
        for axis in ("b", "h", "s_q"):
            size, whole = getattr(self, f"bias_{axis}"), getattr(self, axis)
            if size not in (1, whole):
                raise invalid(f"bias_{axis}", size, f"1 or {axis} = {whole}")

    def _resolve_scores(self, desc: FADescriptor) -> None:
        self.sink_tokens, self.has_sink_logits = desc.sink_tokens, desc.has_sink_logits
        self.softcap, self.sm_margin = desc.softcap or 0.0, desc.sm_margin
        self.score_mod, self.has_max_scores = desc.score_mod or "", desc.has_max_scores
        self.alibi_b = desc.alibi_b or int(self.bias_type is BiasType.ALIBI)
        if self.alibi_b not in (0, 1, self.b):
            raise invalid("alibi_b", self.alibi_b, f"1 or b = {self.b}")
        if self.alibi_b and not self.has_bias:
            self.bias_type = BiasType.ALIBI

    def _resolve_ranges(self, desc: FADescriptor) -> None:
        self.has_mask = desc.mask_b is not None
        self.tree_drafts = desc.tree_drafts
        if self.is_training or self.dropout_probability or self.has_mask:
            self._refuse(desc, ["tree_drafts"], "with training, dropout or mask_b")
        self.table = Table.of(
            bias=self.has_bias,
            by_row=self.bias_s_q != 1,
            trained=self.bias_requires_grad,
            mask_or_tree=self.has_mask or self.tree_drafts > 0,
        )
        self.has_table, self.fixes_batch = self.table is not Table.NONE, self.table is Table.FULL
        self.mask_b = self.mask_h = self.mask_row_ranges = self.mask_key_edges = 0
        self.mask_causal = desc.mask_causal
        if desc.mask_b is None:
            names = ["mask_h", "mask_row_ranges", "mask_key_edges", "mask_causal"]
            self._refuse(desc, names, "unless mask_b is given")
            return
        self.mask_b, self.mask_h = desc.mask_b, desc.mask_h or 1
        self.mask_row_ranges = FEW_RANGES if desc.mask_row_ranges is None else desc.mask_row_ranges
        self.mask_key_edges = desc.mask_key_edges or 0
        if self.mask_b not in (1, self.b):
            raise invalid("mask_b", self.mask_b, f"1 or b = {self.b}")
        if self.mask_h not in (1, self.hg, self.h):
            raise invalid("mask_h", self.mask_h, f"1, hg = {self.hg} or h = {self.h}")
        if self.mask_key_edges > MOST_KEY_EDGES:
            raise invalid("mask_key_edges", self.mask_key_edges, f"at most {MOST_KEY_EDGES}")

    def _resolve_top_k(self, desc: FADescriptor) -> None:
        if self.has_mask or self.tree_drafts:
            self._refuse(desc, ["top_k"], "with mask_b or tree_drafts")
        if not desc.top_k:
            self._refuse(desc, ["top_k_h"], "unless top_k is given")
        self.top_k, self.top_k_h = desc.top_k, desc.top_k and (desc.top_k_h or 1)
        if self.top_k_h not in (0, 1, self.hg):
            raise invalid("top_k_h", self.top_k_h, f"1 or hg = {self.hg}")

    def _resolve_strides(self, desc: FADescriptor) -> None:
        rows_q, rows_kv = (self.tokens_q, self.tokens_kv) if self.packed else (self.s_q, self.s_kv)
        b_kv = self.b_kv or self.b
        self.q_shape = layouts.shape_in(self.order, b=self.b, s=rows_q, h=self.h, d=self.d)
        self.k_shape = layouts.shape_in(
            self.key_order, b=b_kv, s=self.page_size or rows_kv, h=self.hg, d=self.d
        )
        self.v_shape = (*self.k_shape[:-1], self.d_v)
        q_axes, kv_axes = layouts.storage_axes(self.layout)
        kv_axes = self.key_order if self.page_size else kv_axes
        self.usual_strides = {  # those that the layout tells
            "q_strides": layouts.view_strides(q_axes, self.q_shape),
            "k_strides": layouts.view_strides(kv_axes, self.k_shape),
            "v_strides": layouts.view_strides(kv_axes, self.v_shape),
        }
        self.q_strides = self._strides_of("q_strides", desc.q_strides, self.q_shape)
        self.k_strides = self._strides_of("k_strides", desc.k_strides, self.k_shape)
        self.v_strides = self._strides_of("v_strides", desc.v_strides, self.v_shape)

    def _strides_of(self, name: str, given: Shape | None, shape: Shape) -> Shape:
        usual = self.usual_strides[name]
        if given is None:
            return usual
        if len(given) != len(shape):
            raise invalid(name, given, f"{len(shape)} strides, one for each axis")
        # The stride of an axis of size 1 addresses nothing, so it must not tell two keys apart.
        return tuple(u if size == 1 else g for size, u, g in zip(shape, usual, given, strict=True))

    @staticmethod
    def _refuse(desc: FADescriptor, names: list[str], when: str) -> None:
        for name in names:
            if getattr(desc, name):
                raise invalid(name, getattr(desc, name), f"None {when}")
