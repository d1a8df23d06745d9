"""`tune`."""

import torch

from cudnn_attn.checks.values import Device
from cudnn_attn.descriptor import FADescriptor, resolve
from cudnn_attn.engines import tunings
from cudnn_attn.engines.spec import PassKind, Spec
from cudnn_attn.errors import invalid
from cudnn_attn.masks import Mask
from cudnn_attn.plans.cache import caches
from cudnn_attn.plans.explain import Explanation, explain_on
from cudnn_attn.plans.inputs import ScoreMod
from cudnn_attn.plans.manager import as_device
from cudnn_attn.plans.plan import executor_of
from cudnn_attn.plans.warming import warm
from cudnn_attn.runtime.target import Target
from cudnn_attn.sequences import Seqs
from cudnn_attn.sequences.lengths import refuse_capture
from cudnn_attn.tuning.samples import Sample
from cudnn_attn.tuning.search import Search


def tune(
    desc: FADescriptor,
    *,
    device: Device = None,
    seqs: Seqs | None = None,
    mask: Mask | None = None,
    score_mod: ScoreMod | None = None,
) -> Explanation:
    """Times every kernel that serves each pass, and keeps the fastest that is right.

    The winners go to the disk store, and `attention` uses them for this descriptor from then on.
    It compiles each candidate, which takes seconds. A CPU has one engine, so nothing is timed.

    Args:
        desc: As from `describe`, for a call that should use the result.
        device: The current GPU by default.
        seqs: Typical lengths, in place of random ones.
        mask: A typical mask, which a descriptor with `mask_b` needs.
        score_mod: The function, which a descriptor with a `score_mod` needs.

    Returns:
        What `explain` now gives, with each candidate's time.
    """
    resolved, where = resolve(desc), as_device(device)
    if resolved.top_k:
        raise invalid(
            "desc.top_k", resolved.top_k, "0, as top-k keys have no kernels to choose from"
        )
    if resolved.has_mask != isinstance(mask, Mask):
        expected = "a Mask, since the descriptor has mask_b" if resolved.has_mask else "None"
        raise invalid("mask", type(mask).__name__, expected)
    if bool(resolved.score_mod) != (score_mod is not None):
        expected = "the descriptor's function" if resolved.score_mod else "None"
        raise invalid("score_mod", type(score_mod).__name__, expected)
    if not all((*resolved.q_shape, *resolved.k_shape, resolved.b, resolved.s_q, resolved.s_kv)):
        raise invalid("desc", desc, "a problem with some queries and keys, to time")
    target = Target.of(where)
    if target.index is None:
        return explain_on(desc, target)
    refuse_capture("desc", where, "a call before the capture")
    named = {"seqs": seqs, "mask": mask, "score_mod": score_mod}
    given = {name: x for name, x in named.items() if x is not None}
    with torch.cuda.device(where), torch.no_grad():
        samples = [Sample(resolved, where, given) for _ in range(2)]
        samples[1].lower_scores()
        found = [
            Search(Spec.of(desc, PassKind.usual(resolved, backward)), target, samples).run()
            for backward in (False, True)[: 1 + resolved.is_training]
        ]
    for backward, tuning in enumerate(found):
        tunings.keep(desc, bool(backward), target, tuning)
    for cache in caches(all_threads=True):
        if executor := cache.router.exact(desc, where):
            executor.passes = {}
        cache.forget_launches()  # a tuned shape also leaves its flexible plan
    (plan,) = warm(desc, device=where)
    executor_of(plan).build(PassKind.usual(resolved, backward=False))
    return explain_on(desc, target)
