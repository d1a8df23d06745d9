"""A call of `attention` as the arguments of an operator, and back.

Exported programs store this schema, so it may only gain arguments with defaults, at the end.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.api import call as calls
from cudnn_attn.api.call import Call
from cudnn_attn.api.seqs_schema import SEQS, flatten_seqs, unflatten_seqs
from cudnn_attn.errors import invalid
from cudnn_attn.functions.program import MOST_TENSORS, Traced
from cudnn_attn.masks import TreeMask, forms
from cudnn_attn.scales import SCALED, Scales
from cudnn_attn.sequences import Paged, Seqs

CAPTURED = tuple(f"captured_{i}" for i in range(MOST_TENSORS))  # by a score_mod
SCHEMA = (
    f"Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? rng, {SEQS},"
    " bool causal, SymInt? left, SymInt? right, SymInt? offset,"
    " float? scale, float dropout_p, bool deterministic, str layout, bool training, bool bias_grad,"
    " Tensor? alibi_slopes=None, Tensor? sink_logits=None, SymInt sink_tokens=0,"
    " float? softcap=None, int sm_margin=0, Tensor? mask=None, SymInt mask_size=0,"
    " bool mask_by_row=True, bool mask_causal=False, Tensor? page_table=None, bool fp8=False,"
    " ScalarType? out_dtype=None, "
    + ", ".join(f"Tensor? scale_{name}=None" for name in SCALED)
    + ", str? engine=None, bool batch_invariant=False, Tensor? tree=None"
    + ", Tensor? mask_patterns=None, SymInt mask_rows=0, str? score_mod=None, str? numbers=None, "
    + ", ".join(f"Tensor? {name}=None" for name in CAPTURED)
)


class Arguments(NamedTuple):
    """The schema's arguments. The dispatcher leaves off those at the end that have defaults."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Any
    rng: Tensor | None
    starts_q: Any
    lens_q: Tensor | None
    starts_kv: Tensor | None
    lens_kv: Tensor | None
    kv_batch_index: Tensor | None
    max_len_q: int | None
    max_len_kv: int | None
    seqs: str
    causal: bool
    left: int | None
    right: int | None
    offset: int | None
    scale: float | None
    dropout_p: float
    deterministic: bool
    layout: str
    training: bool
    bias_grad: bool
    alibi_slopes: Tensor | None = None
    sink_logits: Tensor | None = None
    sink_tokens: int = 0
    softcap: float | None = None
    sm_margin: int = 0
    mask: Tensor | None = None
    mask_size: int = 0
    mask_by_row: bool = True
    mask_causal: bool = False
    page_table: Tensor | None = None
    fp8: bool = False
    out_dtype: torch.dtype | None = None
    scale_q: Tensor | None = None
    scale_k: Tensor | None = None
    scale_v: Tensor | None = None
    scale_out: Tensor | None = None
    scale_dout: Tensor | None = None
    scale_dp: Tensor | None = None
    scale_dq: Tensor | None = None
    scale_dk: Tensor | None = None
    scale_dv: Tensor | None = None
    engine: str | None = None
    batch_invariant: bool = False
    tree: Tensor | None = None
    mask_patterns: Tensor | None = None
    mask_rows: int = 0
    score_mod: str | None = None
    numbers: str | None = None
    captured_0: Tensor | None = None
    captured_1: Tensor | None = None
    captured_2: Tensor | None = None
    captured_3: Tensor | None = None
    captured_4: Tensor | None = None
    captured_5: Tensor | None = None
    captured_6: Tensor | None = None
    captured_7: Tensor | None = None

    @property
    def order(self) -> str:
        return "thd" if self.q.dim() == 3 else self.layout

    @property
    def captured(self) -> list[Tensor]:
        return [x for x in self[-len(CAPTURED) :] if isinstance(x, Tensor)]

    def sequences(self) -> Seqs | None:
        return unflatten_seqs(*self[5:13], self.page_table)


def flatten(call: Call, training: bool, bias_grad: bool) -> Arguments:
    q, k, v, inputs, options = call
    left, right = (None if side < 0 else side for side in (options.left, options.right))
    offset = options.align
    if isinstance(offset, str):
        offset = 0 if offset == "top_left" else None  # type: ignore[assignment]
    scales = inputs.scales
    if scales is not None and scales.amax is not None:
        raise invalid("scales.amax", "a tensor", "None in traced code, where no input is written")
    mask = (None, 0, True, False, None, 0) if inputs.mask is None else forms.flatten(inputs.mask)
    traced = inputs.score_mod
    flat: tuple[Any, ...] = (
        *(q, k, v, inputs.bias, inputs.rng),
        *flatten_seqs(q, k, inputs.seqs, options.order),
        *(options.causal, left, right, offset, options.scale, options.dropout_p),
        *(options.deterministic, "bshd" if options.order == "thd" else options.order),
        *(training, bias_grad, inputs.alibi_slopes, inputs.sink_logits),
        *(options.sink_tokens, options.softcap, options.sm_margin),
        *mask[:4],
        inputs.seqs.page_table if isinstance(inputs.seqs, Paged) else None,
        *(scales is not None, options.out_dtype),
        *[None if scales is None else getattr(scales, name) for name in SCALED],
        *(options.engine, options.batch_invariant, inputs.tree, *mask[4:]),
        *(() if traced is None else (traced.text, repr(traced.numbers), *traced.tensors)),
    )
    return Arguments(*flat)


def unflatten(a: Arguments) -> Call:
    """The call, checked again, since the operators can be called directly."""
    seqs = a.sequences()
    options = calls.parse_options(
        *(a.layout, a.causal, (a.left, a.right), a.sink_tokens),
        "bottom_right" if a.offset is None else a.offset,
        *(a.softcap, a.scale, a.dropout_p, a.deterministic, a.sm_margin, a.out_dtype, a.engine),
        a.batch_invariant,
        seqs=seqs,
    )
    if a.dropout_p and a.rng is None:
        raise invalid("rng", None, "a tensor, since there is dropout")
    mask: forms.Form | TreeMask | None = None if a.tree is None else TreeMask(a.tree)
    if a.mask is not None:
        if a.tree is not None:
            raise invalid("tree", "a tensor", "None, since there is a mask")
        toggles = a.mask, a.mask_size, a.mask_by_row, a.mask_causal
        mask = forms.unflatten(*toggles, a.mask_patterns, a.mask_rows)
    traced = None
    if a.score_mod is not None:
        traced = Traced.checked("score_mod", a.score_mod, a.numbers or "()", a.captured, a.q.device)
    scales = Scales(**{name: getattr(a, f"scale_{name}") for name in SCALED}) if a.fp8 else None
    with torch.autocast(a.q.device.type, enabled=False), torch.no_grad():
        given = (seqs, a.bias, a.rng, mask, a.alibi_slopes, a.sink_logits, scales, traced)
        call = calls.parse_call(a.q, a.k, a.v, given, options)
    # The bias goes on as it came, since its gradient must have its shape.
    return call._replace(inputs=call.inputs._replace(bias=a.bias))
