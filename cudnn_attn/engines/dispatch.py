"""Chooses the engine for one pass: cuDNN where it can, and the reference where it cannot."""

import contextlib
import dataclasses
import functools
import warnings

import torch

from cudnn_attn.descriptor import FADescriptor, buckets, resolve
from cudnn_attn.descriptor.resolved import Resolved
from cudnn_attn.engines import reference, tunings
from cudnn_attn.engines.base import Choice, Pass, Tensors, Variant
from cudnn_attn.engines.cudnn import engine as cudnn
from cudnn_attn.engines.cudnn import fp8
from cudnn_attn.engines.flex import engine as intervals
from cudnn_attn.engines.rewrites import sm_margin as margin
from cudnn_attn.engines.rules import RULES
from cudnn_attn.errors import FallbackWarning, UnsupportedError
from cudnn_attn.kernels import casts
from cudnn_attn.kernels import merge as joins
from cudnn_attn.runtime import settings
from cudnn_attn.runtime.target import Site

_warned: set[str] = set()


def usual_variant(desc: Resolved, backward: bool) -> Variant:
    """The pass that a descriptor stands for, when no call says more."""
    if backward:
        return Variant(True, dbias=desc.bias_requires_grad)
    return Variant(False, lse=desc.is_training)


def choose(
    descriptor: FADescriptor,
    variant: Variant,
    where: torch.device | Site,
    *,
    dry: bool,
    only: Choice | None = None,
    tuned_as: FADescriptor | None = None,
) -> Pass:
    """The pass that serves this request, with the refusals of the engines ahead of its own.

    A tuned choice comes first, and then those of the rules. With `only`, no other is tried.
    `tuned_as` is the FP8 descriptor that this one stands in for.
    """
    desc = resolve(descriptor)
    if desc.has_scales:
        on_gpu = isinstance(where, Site) or where.type == "cuda"
        widened = functools.partial(
            choose, variant=variant, where=where, dry=dry, only=only, tuned_as=descriptor
        )
        return fp8.build(descriptor, variant, _site(where) if on_gpu else None, widened, dry)
    try:
        site = _site(where)
        built_as = _with_dropout(descriptor, site) if desc.dropout_probability else desc
    except UnsupportedError as error:
        return _fall_back(desc, variant, error.reasons)
    refusals: dict[str, str] = {}
    choices = (
        {only: "it was asked for"}
        if only
        else _in_order(desc, tuned_as or descriptor, variant, site)
    )
    for choice, reason in choices.items():
        try:
            if choice.engine == intervals.NAME:
                chosen = intervals.build(desc, variant, site, dry=dry)
            else:
                chosen = cudnn.build(built_as, variant, site, choice, dry=dry)
        except UnsupportedError as error:
            refusals |= error.reasons
        else:
            refusals.pop(chosen.engine, None)
            return dataclasses.replace(chosen, refusals=refusals, choice=choice, reason=reason)
    if desc.dropout_probability:
        reason = "would not draw the dropout mask that cuDNN draws in the other pass"
        raise UnsupportedError(refusals | {reference.NAME: reason})
    return _fall_back(desc, variant, refusals)


def _in_order(
    desc: Resolved, tuned_as: FADescriptor, variant: Variant, site: Site
) -> dict[Choice, str]:
    tuned, choices = tunings.find(tuned_as, variant.backward, site), {}
    if tuned:
        choices[tuned.choice] = "tune chose it"
    for rule in RULES:
        if rule.holds(desc, variant, site):
            choices.setdefault(rule.choice, rule.reason)
    return choices


def build(
    desc: FADescriptor, variant: Variant, device: torch.device, only: Choice | None = None
) -> Pass:
    """A pass ready to run. On a GPU, the reference engine never goes unremarked."""
    chosen = choose(desc, variant, device, dry=False, only=only)
    if device.type != "cuda":
        return chosen
    if desc.has_sink_logits or desc.sink_tokens:
        joins.load_kernels(device.index)
    if resolve(desc).has_scales:
        casts.load_kernels(device.index)
    if desc.sm_margin:
        confined = margin.confined(chosen.run, device.index, desc.sm_margin)
        chosen = dataclasses.replace(chosen, run=confined)
    if chosen.engine != reference.NAME:
        return chosen

    def refuse_if_strict() -> None:
        if settings.strict():
            reason = "forbidden on a GPU by CUDNN_ATTN_STRICT=1"
            raise UnsupportedError({**chosen.refusals, reference.NAME: reason})

    def run(tensors: Tensors) -> None:
        refuse_if_strict()
        chosen.run(tensors)

    refuse_if_strict()
    reasons = "; ".join(f"{engine}: {reason}" for engine, reason in chosen.refusals.items())
    if reasons not in _warned:
        message = f"the {variant.direction} pass runs on the slow reference engine ({reasons})"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _warned.add(reasons)
    return dataclasses.replace(chosen, run=run)


@functools.lru_cache(maxsize=256)
def stays_on_cudnn(desc: FADescriptor, device: torch.device) -> bool:
    """Whether no pass of the descriptor would fall back on this device."""
    if device.type != "cuda":
        return True
    variants = [usual_variant(resolve(desc), backward) for backward in {False, desc.is_training}]
    return all(choose(desc, each, device, dry=True).engine != reference.NAME for each in variants)


def _with_dropout(descriptor: FADescriptor, site: Site) -> Resolved:
    """What cuDNN builds a descriptor with dropout as.

    Each engine and graph draws its own mask, so one of them must serve both passes. That goes for
    inference too: a checkpointed layer runs first as inference, then as training.
    """
    preferred = buckets.for_dropout(descriptor, free=buckets.spare_room_is_free(site.sm))
    if preferred is not descriptor:
        with contextlib.suppress(UnsupportedError):
            return _check(resolve(preferred), site)
    return _check(resolve(descriptor), site)


def _check(desc: Resolved, site: Site) -> Resolved:
    for backward in (False, True):
        cudnn.build(desc, usual_variant(desc, backward), site, dry=True)
    return desc


def _site(where: torch.device | Site) -> Site:
    if isinstance(where, Site):
        return where
    if where.type != "cuda":
        raise UnsupportedError({cudnn.NAME: f"needs a CUDA device, not {where.type}"})
    return Site.of_gpu(where.index)


def _fall_back(desc: Resolved, variant: Variant, refusals: dict[str, str]) -> Pass:
    return dataclasses.replace(reference.build(desc, variant), refusals=refusals)
