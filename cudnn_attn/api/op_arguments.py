"""A call of `attention` as the arguments of the `attend` operator, and back.

The call becomes flat values by name. Its tensors go in one list, and its integers, which a tracer
may hold as symbols, in another. A string has the names of those, and all other values, as a Python
dict. Exported programs store that string, so a name must keep its meaning.
"""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api.call import Call, checked_call
from cudnn_attn.api.seqs_schema import SEQS_NAMES, flatten_seqs, unflatten_seqs
from cudnn_attn.api.views import AS_GIVEN, Operands, Views
from cudnn_attn.errors import invalid
from cudnn_attn.functions.program import MOST_NUMBERS, MOST_TENSORS, Traced
from cudnn_attn.masks import TopKMask, TreeMask, forms
from cudnn_attn.masks.tiled import Tiled
from cudnn_attn.plans.options import DEFAULTS
from cudnn_attn.scales import SCALED, Scales
from cudnn_attn.sequences import Paged, Seqs

Named = dict[str, Any]
CAPTURED = tuple(f"captured_{i}" for i in range(MOST_TENSORS))  # by a score_mod
_INTEGERS = tuple(f"integer_{i}" for i in range(MOST_NUMBERS))  # its symbolic ones
_MASK = "mask", "mask_size", "mask_by_row", "mask_causal", "mask_patterns", "mask_rows"
_TENSORS = "bias", "rng", "alibi_slopes", "sink_logits", "tree", "indices"


def flatten(call: Call, training: bool, views: Views = AS_GIVEN) -> Named:
    q, k, _, inputs, options = call
    named = {name: getattr(options, name) for name in DEFAULTS if name not in ("window", "align")}
    named = {name: x for name, x in named.items() if x != DEFAULTS[name]}
    named |= {"left": options.window[0], "right": options.window[1], "training": training}
    named |= views._asdict()
    if options.align != "bottom_right":
        named["offset"] = 0 if isinstance(options.align, str) else options.align
    if options.order not in ("bshd", "thd"):
        named["layout"] = options.order
    named |= {name: getattr(inputs, name) for name in _TENSORS}
    named["bias_grad"] = training and inputs.bias is not None and inputs.bias.requires_grad
    if (seqs := inputs.seqs) is not None:
        named |= dict(zip(SEQS_NAMES, flatten_seqs(q, k, seqs, options.order), strict=True))
        named["page_table"] = seqs.page_table if isinstance(seqs, Paged) else None
    if inputs.mask is not None:
        named |= dict(zip(_MASK, forms.flatten(inputs.mask), strict=True))
        named["mask_transient"] = forms.is_transient(inputs.mask)
    if (scales := inputs.scales) is not None:
        if scales.amax is not None:
            expected = "None in traced code, where no input is written"
            raise invalid("scales.amax", "a tensor", expected)
        named |= {"fp8": True} | {f"scale_{name}": getattr(scales, name) for name in SCALED}
    if isinstance(inputs.score_mod, Traced):
        named |= of_score_mod(inputs.score_mod)
    return named


def of_score_mod(traced: Traced) -> Named:
    numbers, integers = traced.encoded_numbers()
    named: Named = dict(zip(CAPTURED, traced.tensors, strict=False))
    named |= dict(zip(_INTEGERS, integers, strict=False))
    return named | {"score_mod": traced.text, "numbers": numbers}


def unflatten(operands: Operands, named: Named) -> Call:
    """The call, checked again, since the operator can be called directly."""
    q, k, v = views_of(named).of_inputs(operands)
    given = named | {"seqs": sequences(named), "window": (named.get("left"), named.get("right"))}
    given["align"] = named.get("offset", "bottom_right")
    if named.get("dropout_p") and "rng" not in named:
        raise invalid("rng", None, "a tensor, since there is dropout")
    if len(kinds := [name for name in ("mask", "tree", "indices") if name in named]) > 1:
        raise invalid(kinds[1], "a tensor", "None, since there is a mask")
    if "indices" in named:
        given["mask"] = TopKMask(named["indices"])
    elif "tree" in named:
        given["mask"] = TreeMask(named["tree"])
    elif "mask" in named:
        mask = forms.unflatten(*map(named.get, _MASK, (None, 0, False, False, None, 0)))
        if "mask_transient" in named and isinstance(mask, Tiled):
            mask = mask._replace(transient=True)
        given["mask"] = mask
    if "score_mod" in named:
        captured, integers = ([named[n] for n in x if n in named] for x in (CAPTURED, _INTEGERS))
        program = named["score_mod"], named.get("numbers", "()"), captured
        given["score_mod"] = Traced.checked("score_mod", *program, q.device, integers)
    if named.get("fp8"):
        given["scales"] = Scales(**{name: named.get(f"scale_{name}") for name in SCALED})
    call = checked_call(q, k, v, given)
    # The bias goes on as it came, since its gradient must have its shape.
    return call._replace(inputs=call.inputs._replace(bias=named.get("bias")))


def sequences(named: Named) -> Seqs | None:
    return unflatten_seqs(*map(named.get, (*SEQS_NAMES, "page_table")))


def views_of(named: Named) -> Views:
    return Views._make(name in named for name in Views._fields)


def order_of(q: Tensor, named: Named) -> str:
    return "thd" if q.dim() == 3 else str(named.get("layout", "bshd"))


def encode(named: Named) -> tuple[list[Tensor], list[int], str]:
    """The operator's `tensors`, `integers` and `options`. None and False are left out."""
    tensors, integers, items = {}, {}, []
    for name, x in named.items():
        if isinstance(x, Tensor):
            tensors[name] = x
        elif isinstance(x, int | torch.SymInt) and not isinstance(x, bool):
            integers[name] = x
        elif x is not None and x is not False:
            items.append(f"'{name}': {_literal(x)}")
    for kind, names in (("tensors", tensors), ("integers", integers)):
        items += [f"'{kind}': '{' '.join(names.keys())}'"] if names else []
    return [*tensors.values()], [*integers.values()], "{" + ", ".join(items) + "}"  # type: ignore[list-item]


def _literal(x: Any) -> str:
    if isinstance(x, float) and torch.compiler.is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # it is slow to import

        x = guard_scalar(x)
    return repr(x) if isinstance(x, bool | float) else repr(str(x))


def decode(tensors: Sequence[Any], integers: Sequence[int], options: str) -> Named:
    named = dict(_parsed(options))
    for kind, given in (("tensors", tensors), ("integers", integers)):
        if len(names := named.pop(kind, "").split()) != len(given):
            raise invalid(kind, len(given), f"the {len(names)} that the options name")
        named |= dict(zip(names, given, strict=True))
    return named


def tensor_names(options: str) -> list[str]:
    return str(_parsed(options).get("tensors", "")).split()


@functools.lru_cache(maxsize=256)
def _parsed(options: str) -> Named:
    try:
        named = dict(ast.literal_eval(options))
    except (SyntaxError, TypeError, ValueError):
        raise invalid("options", repr(options)[:80], "those that a traced call has made") from None
    if "out_dtype" in named:
        named["out_dtype"] = getattr(torch, named["out_dtype"].removeprefix("torch."), "unknown")
    return named
