"""Checks the arguments of `attention`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.api.dropout import draw_rng
from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.tensors import E4M3, FLOATS, plain_tensor, widened
from cudnn_attn.descriptor import layouts
from cudnn_attn.engines.dispatch import takes_any_mask
from cudnn_attn.errors import invalid
from cudnn_attn.functions.program import Pending, Traced
from cudnn_attn.functions.tracing import trace_score_mod
from cudnn_attn.kernels.mask_tiles import TILE
from cudnn_attn.masks import Mask, TopKMask, TreeMask
from cudnn_attn.masks.dense import as_dense, has_ranges, hide, of_keys, unexpanded
from cudnn_attn.masks.forms import Form
from cudnn_attn.masks.functions import of_scores
from cudnn_attn.masks.tiled import Tiled
from cudnn_attn.masks.toggles import Toggles
from cudnn_attn.plans import call_checks
from cudnn_attn.plans.alibi import default_slopes
from cudnn_attn.plans.inputs import ARGUMENTS, Inputs
from cudnn_attn.plans.options import Options, checked_options
from cudnn_attn.runtime.launches import assumed, stop_recording
from cudnn_attn.runtime.torch_private import is_in_torch_func
from cudnn_attn.scales import Scales, check_scales
from cudnn_attn.sequences import Packed, Paged, Seqs, query_bounds


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    inputs: Inputs
    options: Options

    @property
    def h(self) -> int:
        return self.q.shape[self.options.order.index("h")]


def order_of(layout: object, seqs: object) -> str:
    """The order of q's axes."""
    if seqs is not None and not isinstance(seqs, Seqs):
        raise invalid("seqs", type(seqs).__name__, "a Padded, a Packed, a Paged or None")
    order = parse_order(layout)
    if isinstance(seqs, Packed) and order != "bshd":
        raise invalid("layout", repr(layout), "the default, as packed tensors are (tokens, h, d)")
    return order if query_bounds(seqs) is None else "thd"


def in_key_order(x: Any, layout: str, seqs: Seqs | None) -> Any:
    """Under packed queries, a pool in any layout goes on as a view in "bshd"."""
    if (
        isinstance(seqs, Paged)
        and seqs.cu_seqlens_q is not None
        and layout.lower() != "bshd"
        and isinstance(x, Tensor)
        and x.dim() == 4
    ):
        return layouts.by_token(x, layout.lower())
    return x


def parse_order(layout: object) -> str:
    if not isinstance(layout, str) or layout.lower() not in ("bshd", "bhsd", "sbhd"):
        raise invalid("layout", repr(layout), "'bshd', 'bhsd' or 'sbhd'")
    return layout.lower()


def needs_autocast(operands: tuple[Any, ...]) -> bool:
    return _autocast_dtype(operands) is not None


def autocast(operands: tuple[Any, ...]) -> Any:
    dtype = _autocast_dtype(operands)
    return tuple(x if dtype is None or x.dtype not in FLOATS[:3] else x.to(dtype) for x in operands)


def _autocast_dtype(operands: tuple[Any, ...]) -> torch.dtype | None:
    """None if autocast would change none of q, k and v."""
    q, k, v = map(plain_tensor, "qkv", operands)
    if q.device.type == "meta" or not torch.is_autocast_enabled(q.device.type):
        return None
    dtype = assumed(torch.get_autocast_dtype, q.device.type)
    return dtype if any(x.dtype in FLOATS[:3] and x.dtype != dtype for x in (q, k, v)) else None


def joined(operands: tuple[Any, ...], given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With any `q_rope` at the end of a copy of q."""
    if given.get("q_rope") is None:
        return operands, given
    stop_recording()
    q = torch.cat(
        [plain_tensor("q", operands[0]), call_checks.rope_of(given["q_rope"], operands[0])], -1
    )
    return (q, *operands[1:]), given | {"q_rope": None}


def checked_call(q: Any, k: Any, v: Any, given: Mapping[str, Any]) -> Call:
    """From the other arguments by name. It computes nothing, so its inputs may be incomplete."""
    named: list[Any] = [given.get(name) for name in ARGUMENTS]
    seqs, bias, rng, mask, slopes, sinks, scales, score_mod, max_scores = named
    layout = given.get("layout", "bshd")
    options = checked_options(given, order := order_of(layout, seqs))
    values.flag("return_lse", given.get("return_lse", False))
    k, v, device = in_key_order(k, layout, seqs), in_key_order(v, layout, seqs), q.device
    if q.dtype is not E4M3:
        tensor_checks.floats("q", q)
    if (q_rope := given.get("q_rope")) is not None:
        call_checks.rope_of(q_rope, q)
    call_checks.agree(q, k, v, seqs, order, rope=0 if q_rope is None else q_rope.shape[-1])
    if scales is not None or k.dtype is E4M3:
        scales = check_scales(scales, q, k, seqs, order)
    if scales is not None or options.out_dtype is not None:
        options = options._replace(out_dtype=_out_dtype(options.out_dtype, q, k, scales))
    if rng is not None:
        tensor_checks.tensor("rng", rng, (2,), torch.int64, device)
    if max_scores is not None:
        call_checks.max_scores(max_scores, q, order)
        options = options._replace(has_max_scores=True)
    if sinks is not None:
        call_checks.per_head("sink_logits", sinks, q, order)
    if bias is not None:
        tensor_checks.on_device("bias", tensor_checks.floats("bias", bias), device)
        call_checks.table_agrees("bias", bias.shape, q, k, seqs, order)
        bias = bias if bias.requires_grad else unexpanded(bias)
    tree = indices = None
    if isinstance(mask, TopKMask):
        indices, mask = call_checks.indices_of(mask, q, k, order), None
    if isinstance(mask, TreeMask):
        tree, mask = call_checks.tree_of(mask, q, seqs, order), None
    if mask is not None:
        if not isinstance(mask, Toggles | Tiled):
            # As a bias, one row of a `Mask` would be rounded unlike the others.
            stays = has_ranges(mask) or (options.batch_invariant and isinstance(mask, Mask))
            mask = _form_of(mask, q, options) if stays else as_dense(mask)
        call_checks.mask_agrees(mask, bias, q, k, seqs, order)
        if options.dropout_p and bias is None and isinstance(mask, Tensor):
            options = options._replace(bias_never_learns=True)
    if slopes is not None:
        slopes = _parse_slopes(slopes, q, seqs, order)
    rng = rng if options.dropout_p else None
    inputs = Inputs(
        seqs, bias, rng, mask, slopes, sinks, scales, score_mod, max_scores, tree, indices, q_rope
    )
    return Call(q, k, v, inputs, options)


def _form_of(mask: Mask, q: Tensor, options: Options) -> Form:
    """A transient one only where an engine may take it with no ranges, which are slow to find."""
    return mask._compiled_form if q.element_size() <= 2 and not options.engine else mask._form


def is_incomplete(inputs: Inputs, draws: bool) -> bool:
    """Whether there is a dense mask, a function that is not yet traced, or an `rng` to draw."""
    return isinstance(inputs.mask, Tensor) or has_function(inputs) or (draws and inputs.rng is None)


def has_function(inputs: Inputs) -> bool:
    return inputs.score_mod is not None and not isinstance(inputs.score_mod, (Traced, Pending))


def completed(inputs: Inputs, q: Tensor, h: int, options: Options, draws: bool) -> Inputs:
    mask, bias = inputs.mask, inputs.bias
    if isinstance(mask, Tensor) and bias is not None and _stays_apart(mask, bias, q, options):
        inputs = inputs._replace(mask=of_keys(mask, bias.shape[2]))
    elif isinstance(mask, Tensor) and _becomes_tiles(mask, inputs.seqs, q, options):
        bounds = query_bounds(inputs.seqs)
        queries = None if bounds is None else bounds.diff()
        inputs = inputs._replace(mask=of_scores(unexpanded(mask), queries))
    elif isinstance(inputs.mask, Tensor):
        inputs = inputs._replace(
            bias=hide(inputs.mask, inputs.bias, h, widened(q.dtype)), mask=None
        )
    if has_function(inputs):
        inputs = inputs._replace(score_mod=trace_score_mod(inputs.score_mod, q.device))
    return inputs._replace(rng=draw_rng(q.device)) if draws and inputs.rng is None else inputs


def _stays_apart(mask: Tensor, bias: Tensor, q: Tensor, options: Options) -> bool:
    """Whether it is a key mask that would make a bias larger, and our kernels take both."""
    sizes = zip(unexpanded(mask).shape[:2], bias.shape[:2], strict=True)
    grows = mask.shape[2] == 1 and min(bias.shape[2:]) > 1 and any(m > n for m, n in sizes)
    return grows and _takes_any_mask(q, options)


def _becomes_tiles(mask: Tensor, seqs: Seqs | None, q: Tensor, options: Options) -> bool:
    """Whether it is a prefill's over pages. With `batch_invariant` it is a bias, as in a decode."""
    is_prefill = isinstance(seqs, Paged) and mask.shape[2] >= TILE and mask.numel() > 0
    return is_prefill and not options.batch_invariant and _takes_any_mask(q, options)


def _takes_any_mask(q: Tensor, options: Options) -> bool:
    return q.element_size() == 2 and takes_any_mask(options.engine) and not is_in_torch_func()


def check_out(out: Any, call: Call) -> None:
    if out is not None:
        q, _, v, _, options = call
        is_tracked = torch.is_grad_enabled() and getattr(out, "requires_grad", False)
        if is_tracked or needs_gradients(call)[0]:
            raise invalid("out", "a buffer", "None, or a call under torch.no_grad()")
        shape = *q.shape[:-1], v.shape[-1]
        tensor_checks.tensor("out", out, shape, options.out_dtype or q.dtype, q.device)


def _out_dtype(
    asked: torch.dtype | None, q: Tensor, k: Tensor, scales: Scales | None
) -> torch.dtype | None:
    """The output's dtype where the arithmetic is in FP8, and else None."""
    if scales is None or k.dtype != q.dtype:
        if asked not in (None, q.dtype):
            raise invalid("out_dtype", asked, f"None or q's {q.dtype}, unless q is computed in FP8")
        return None
    if asked not in (None, *FLOATS[:3], E4M3):
        raise invalid("out_dtype", asked, "bfloat16, float16, float32 or float8_e4m3fn")
    if asked is E4M3 and q.dtype is not E4M3 and scales.out is None and scales.v is None:
        raise invalid("scales.out", None, "a scale, without which an FP8 output cannot be read")
    if asked is E4M3 and scales.out is None and isinstance(scales.v, Tensor) and scales.v.dim():
        raise invalid("scales.out", None, "a scale, since v has one for each key head")
    return asked or widened(q.dtype)


def _parse_slopes(slopes: object, q: Tensor, seqs: Seqs | None, order: str) -> Tensor | None:
    if isinstance(slopes, bool):
        return default_slopes(q.shape[order.index("h")], q.dtype, q.device) if slopes else None
    slopes = call_checks.per_head(
        "alibi_slopes", slopes, q, order, call_checks.batch_of(q, seqs, order)
    )
    if slopes.requires_grad and torch.is_grad_enabled():
        expected = "a detached tensor, as slopes get no gradient"
        raise invalid("alibi_slopes", "one that requires a gradient", expected)
    return slopes


def needs_gradients(call: Call) -> tuple[bool, bool]:
    """Whether a backward will follow, and whether it must give the bias's gradient."""
    if not torch.is_grad_enabled():
        return False, False
    (q, k, v), bias, sinks = call[:3], call.inputs.bias, call.inputs.sink_logits
    for_bias = bias is not None and bias.requires_grad
    for_sinks = sinks is not None and sinks.requires_grad
    if call.inputs.score_mod is not None and call.inputs.score_mod.learns:
        return True, for_bias
    return for_bias or for_sinks or q.requires_grad or k.requires_grad or v.requires_grad, for_bias
