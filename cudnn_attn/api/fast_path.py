"""Lets a call that repeats an earlier one go straight to its plan, with no checks.

A call's fingerprint holds all that the checks and the choice of plan look at.
"""

from typing import Any

import torch
from torch import Tensor

from cudnn_attn.plans import call_checks
from cudnn_attn.plans.cache import thread_cache
from cudnn_attn.plans.plan import Plan, executor_of
from cudnn_attn.sequences import Packed, Padded

Fingerprint = tuple[Any, ...]

_TOKEN_AXES = {"bshd": 1, "bhsd": 2}


def recall(
    q: Tensor, k: Tensor, v: Tensor, seqs: object, given: tuple[Any, ...]
) -> tuple[Plan | None, Fingerprint | None]:
    """The plan of an equal call, if any, and this one's fingerprint.

    `given` starts with layout, causal and window.
    """
    cache = thread_cache()
    router = cache.router
    try:
        training = torch.is_grad_enabled() and (
            q.requires_grad or k.requires_grad or v.requires_grad
        )
        axis = _TOKEN_AXES.get(given[0], 0)
        growing = axis and seqs is None and not training and q.shape[axis] == 1
        growing = growing and k.shape[axis] not in router.exact_key_counts
        kind = "cuda" if q.is_cuda else "cpu"
        fingerprint = (
            growing,
            _less_key_count(q, k, v, axis) if growing else call_checks.fingerprint(q, k, v),
            given,
            None if seqs is None else _of_sequences(seqs),
            _types(given),
            (type(q), type(k), type(v)),
            training,
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            torch.are_deterministic_algorithms_enabled(),
        )
        return cache.hit(router.recalled.get(fingerprint)), fingerprint
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return None, None  # the checks will say what is wrong, if anything is


def _of_sequences(seqs: Any) -> Fingerprint:
    """Also which of its tensors are the very same, since that marks self-attention."""
    if type(seqs) is not Packed and type(seqs) is not Padded:
        raise TypeError
    fields = vars(seqs)
    facts: list[Any] = list(fields)
    ids = list(map(id, fields.values()))
    for x in fields.values():
        facts.append(x if x is None or type(x) is int else (x.shape, x.device, ids.index(id(x))))
    return tuple(facts)


def _types(given: tuple[Any, ...]) -> tuple[type, ...]:
    """1 equals True and 5.0 equals 5, but the checks take only one of each."""
    window = given[2]
    return tuple(map(type, given if window is None else (*given, *window)))


def _less_key_count(q: Tensor, k: Tensor, v: Tensor, axis: int) -> Fingerprint:
    """A decode step is like the last one but for its keys, of which only the bucket matters."""
    keys, values = list(k.shape), list(v.shape)
    count = keys.pop(axis)
    return (
        (q.shape, q.dtype, q.device, (count - 1).bit_length(), count == values.pop(axis)),
        (*keys, k.stride(axis), k.dtype, k.device),
        (*values, v.stride(axis), v.dtype, v.device),
    )


def remember(fingerprint: Fingerprint, plan: Plan) -> None:
    if plan.descriptor.flexible or not fingerprint[0]:
        thread_cache().router.remember(fingerprint, executor_of(plan))
