"""Lets a call that repeats an earlier one go straight to its plan, with no checks.

A call's fingerprint holds all that the checks and the choice of plan look at.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.descriptor.enums import EngineName
from cudnn_attn.masks import Mask, TreeMask
from cudnn_attn.plans import call_checks
from cudnn_attn.plans.cache import thread_cache
from cudnn_attn.plans.inputs import NO_INPUTS, Inputs
from cudnn_attn.plans.plan import Plan, executor_of
from cudnn_attn.runtime.torch_private import is_any_autocast_enabled
from cudnn_attn.scales import Scales
from cudnn_attn.sequences import VALUES

Fingerprint = tuple[Any, ...]

UNUSUAL: Fingerprint = ("unusual",)  # inputs that always take the checks

_PLAIN = {type(None), Tensor, torch.nn.Parameter}
_TOKEN_AXES = {"bshd": 1, "bhsd": 2}


def recall(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqs: object,
    plain: tuple[Any, ...],
    return_lse: object,
    others: Fingerprint | None,
) -> tuple[Plan | None, Fingerprint | None]:
    """The plan of an equal call, if any, and this one's fingerprint.

    `plain` has the options in the order of `call.parse_options`.
    """
    cache = thread_cache()
    router = cache.router
    layout, causal, window, sinks, align, softcap, scale, dropout_p, repeats, margin = plain[:10]
    try:
        training = q.requires_grad or k.requires_grad or v.requires_grad
        training = training and torch.is_grad_enabled()
        axis = _TOKEN_AXES.get(layout, 0)
        growing = axis and seqs is others is None and not training and q.shape[axis] == 1
        growing = growing and k.shape[axis] not in router.exact_key_counts
        fingerprint = (
            growing,
            _less_key_count(q, k, v, axis) if growing else call_checks.fingerprint(q, k, v),
            None if seqs is None else _of_sequences(seqs),
            plain,
            others,
            return_lse,
            training,
            is_any_autocast_enabled() and _autocast_dtype(q),
            torch.are_deterministic_algorithms_enabled(),
            # 1 equals True and 5.0 equals 5, but the checks take only one of each.
            type(q), type(k), type(v), type(causal), type(sinks), type(align), type(softcap),
            type(scale), type(dropout_p), type(repeats), type(margin), type(return_lse),
            type(plain[-1]),
            None if window is None else (type(window), *map(type, window)),
        )  # fmt: skip
        return cache.hit(router.recalled.get(fingerprint)), fingerprint
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        return None, None  # the checks will say what is wrong, if anything is


def of_others(
    seqs: Any, bias: Any, mask: Any, slopes: Any, sinks: Any, scales: Any
) -> tuple[Inputs, Fingerprint]:
    """These inputs as a plan takes them if the checks change nothing, and their fingerprint."""
    tree = mask.visible if type(mask) is TreeMask else None
    form = mask._form if type(mask) is Mask else None
    tensors = [bias, slopes, sinks, tree]
    if type(scales) is Scales:
        tensors += vars(scales).values()
    elif scales is not None:
        return NO_INPUTS, UNUSUAL
    if (mask is not None and tree is None and form is None) or not set(
        map(type, tensors)
    ) <= _PLAIN:
        return NO_INPUTS, UNUSUAL
    try:
        facts = [
            x
            if x is None
            else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg())
            for x in tensors
        ]
    except RuntimeError:
        return NO_INPUTS, UNUSUAL
    of_mask = form and (form.shape, form.causal, form.device)
    inputs = Inputs(seqs, bias, None, form, slopes, sinks, scales, None, tree)
    return inputs, (torch.is_grad_enabled(), of_mask, *facts)


def are_same(checked: Inputs, given: Inputs) -> bool:
    if checked.scales is not None and given.scales is not None:
        pairs = zip(vars(checked.scales).values(), vars(given.scales).values(), strict=True)
        given = given._replace(scales=checked.scales) if all(a is b for a, b in pairs) else given
    return all(map(operator.is_, checked, given))


def _autocast_dtype(q: Tensor) -> torch.dtype | bool:
    kind = "cuda" if q.is_cuda else "cpu"
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)


def _of_sequences(seqs: object) -> Fingerprint:
    """Also whether the two sides have the very same tensors, since that marks self-attention."""
    fields = VALUES[type(seqs)](seqs)
    facts = [x if x is None or type(x) is int else (x.shape, x.device) for x in fields]
    return fields[0] is fields[1], fields[2] is fields[3], *facts


def _less_key_count(q: Tensor, k: Tensor, v: Tensor, axis: int) -> Fingerprint:
    """A decode step is like the last one but for its keys, of which only the bucket matters."""
    if axis == 1:
        (k_b, count, k_h, k_d), (v_b, values, v_h, v_d) = k.shape, v.shape
    else:
        (k_b, k_h, count, k_d), (v_b, v_h, values, v_d) = k.shape, v.shape
    return (
        q.shape, q.dtype, q.device, (count - 1).bit_length(), count == values,
        k_b, k_h, k_d, k.stride()[axis], k.dtype, k.device,
        v_b, v_h, v_d, v.stride()[axis], v.dtype, v.device,
    )  # fmt: skip


def remember(fingerprint: Fingerprint, plan: Plan) -> None:
    executor = executor_of(plan)
    # On any other engine, the plan depends on a mask's ranges, which its shape does not tell.
    engines = {each.engine for each in executor.passes.values()}
    has_bounds = executor.desc.mask_row_ranges or executor.desc.mask_key_edges
    if executor.desc.has_mask and (engines != {EngineName.SM90} or has_bounds):
        return
    if plan.descriptor.flexible or not fingerprint[0]:
        thread_cache().router.recalled.keep(fingerprint, executor)
