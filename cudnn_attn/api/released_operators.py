"""The operators that exported programs of 0.1 and 0.2 hold. Each hands its call on to `attend`."""

import re
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api import operators
from cudnn_attn.api.call import parse_order
from cudnn_attn.api.op_arguments import Named, encode
from cudnn_attn.api.seqs_schema import SEQS
from cudnn_attn.checks.tensors import tensor
from cudnn_attn.descriptor import layouts
from cudnn_attn.functions.program import learned
from cudnn_attn.kernels.merge import sink_gradient
from cudnn_attn.plans.call_checks import per_head
from cudnn_attn.scales import SCALED

_CAPTURED = [f"captured_{i}" for i in range(8)]
_CALL = (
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
    + ", ".join(f"Tensor? {name}=None" for name in _CAPTURED)
)
_NAMES = re.findall(r" (\w+)(?:=\w+)?(?:,|$)", _CALL)[3:]


def _named(arguments: tuple[Any, ...]) -> Named:
    """The dispatcher leaves off those at the end that have their defaults."""
    return {"mask_by_row": True} | dict(zip(_NAMES, arguments, strict=False))


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    return operators.attend(q, k, v, _named(rest))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    """A result that is no gradient is empty."""
    named = _named(arguments[7:])
    program = named.get("score_mod")
    wanted = ["bias"] * named["bias_grad"]
    wanted += [_CAPTURED[i] for i in learned(program)] if program else []
    operator = operators.overload("attend_backward", named)
    found = operator(*arguments[:7], *encode(named), " ".join(wanted))
    others, names = dict(zip(wanted, found[3:], strict=True)), ["bias", *_CAPTURED * bool(program)]
    return *found[:3], *(others.get(name, arguments[0].new_empty(0)) for name in names)


for _name, _count in (("attention", 4), ("masked_attention", 4), ("modified_attention", 12)):
    _given = f"Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_CALL}"
    operators.library.define(f"{_name}({_CALL}) -> (Tensor, Tensor)")
    operators.library.define(f"{_name}_backward({_given}) -> ({', '.join(['Tensor'] * _count)})")
    operators.library.impl(_name, _forward, "CompositeImplicitAutograd")
    operators.library.impl(f"{_name}_backward", _backward, "CompositeImplicitAutograd")


@torch.library.custom_op("cudnn_attn::sink_gradient", mutates_args=())
def _sink_gradient(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, sink_logits: Tensor, layout: str
) -> Tensor:
    order = "thd" if out.dim() == 3 else parse_order(layout)
    tensor("dout", dout, out.shape, out.dtype, out.device)
    for name, x in (("lse", lse), ("dlse", lse if dlse is None else dlse)):
        tensor(name, x, layouts.lse_shape(order, out.shape), torch.float32, out.device)
    per_head("sink_logits", sink_logits, out, order)
    return sink_gradient(dout, dlse, out, lse, sink_logits, order)


_sink_gradient.register_fake(lambda dout, dlse, out, lse, sinks, _: sinks.new_empty(sinks.shape))
