"""`context_parallel_attention`: its checks, and the choice of strategy."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from ..compat._arguments import invalid, tensor
from ._agreement import agree, fact
from ._heads import over_heads
from ._layout import Held, held_by, joined
from ._links import Group, Link, links_of, place
from ._ring_call import around_ring, band_of, refused_by_ring

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(ca.attention).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}
_USUAL_FACTS = {name: fact(x) for name, x in (_DEFAULTS | {"strategy": None}).items()}
_LARGE_ODD_NUMBER = 0x1B873593A4093823


@torch.compiler.disable  # type: ignore[untyped-decorator]
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    strategy: str | None = None,
    **options: Any,
) -> Any:
    """`attention` over sequences that `shard` has spread over ranks. Every rank must call it.

    Args:
        q: This rank's shard of the queries, and k and v likewise.
        group: A process group or a `DeviceMesh`; all ranks by default. On a mesh of two axes, the
            first is a ring and the second trades heads.
        strategy: "all_to_all", "ring", or None to choose from the heads and the mask.
        options: Those of `attention`. They describe the whole batch, and are the same on all ranks.

    Returns:
        This rank's shard of the output, or of `(out, lse)`. The gradient of a bias or of sink
        logits is this rank's term of a sum over the ranks, like that of any weight.
    """
    links, named, options = links_of(group), options | {"strategy": strategy}, _DEFAULTS | options
    packed = isinstance(options["seqs"], ca.Packed)
    order = "thd" if packed else str(options["layout"]).lower()
    given, axis = {"q": q, "k": k, "v": v}, max(order.find("s"), 0)
    if isinstance(q, Tensor) and torch.is_autocast_enabled(q.device.type):
        given = {name: _autocast(x) for name, x in given.items()}
    # Nothing raises before the ranks agree, so that none is left waiting for another.
    facts = _USUAL_FACTS | {name: fact(x) for name, x in sorted(named.items())}
    facts |= {name: fact(x, axis) for name, x in given.items()}
    tokens = [x.shape[axis] if isinstance(x, Tensor) and x.dim() > axis else 0 for x in (q, k, v)]
    facts["v"] += " with other tokens than k" * (tokens[1] != tokens[2])
    sizes = agree(links, facts, tokens[:2], beside=q)
    if not (checked := _checked(*facts.items(), *sizes)):
        whole, seqs = _check(given, options, axis, sizes, tokens[1] == tokens[2]), options["seqs"]
        held = held_by("q", sizes[0], seqs), held_by("k", sizes[1], seqs, keys=True)
        checked.append((whole, held))
    whole, held = checked[0]
    strategy = _choose(strategy, links, whole, options)

    in_order = order in ("thd", "bshd")
    q, k, v = (x if in_order else x.permute(*map(order.index, "bshd")) for x in given.values())
    options["layout"] = "bshd"
    if isinstance(whole.out_tensor_type, ca.TensorType):  # for a rank that gets no head
        options["out_dtype"] = whole.out_tensor_type.dtype
    if not isinstance(options["alibi_slopes"], Tensor | None):
        usual = options["alibi_slopes"]
        options["alibi_slopes"] = ca.usual_slopes(whole.h, device=q.device) if usual else None
    if options["dropout_p"]:  # ranks that were seeded alike must still draw masks of their own
        rng = (
            torch.randint(2**62, (2,), device=q.device)
            if options["rng"] is None
            else options["rng"]
        )
        options["rng"] = rng + place(links)[0] * _LARGE_ODD_NUMBER % 2**62
    else:
        options["rng"] = None
    with torch.autocast(q.device.type, enabled=False):
        out, lse = _attend(links, strategy, held, q, k, v, options)
    out = (out if in_order else out.permute(*map("bshd".index, order))).contiguous()
    return out if lse is None else (out, lse.contiguous())


def _autocast(x: Any) -> Any:
    narrows = isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return x.to(torch.get_autocast_dtype(x.device.type)) if narrows else x


@functools.lru_cache(maxsize=64)
def _checked(*facts: object) -> list[tuple[ca.FADescriptor, Held]]:
    """Holds what the checks found once such a call has passed, so that later layers skip them."""
    return []


def _check(
    given: dict[str, Any],
    options: dict[str, Any],
    axis: int,
    sizes: Sequence[Sequence[int]],
    as_many_values: bool,
) -> ca.FADescriptor:
    """Describes the whole call, so that every rank raises the same error, if any."""
    for name in ("batch_invariant", "out", "score_mod", "max_scores", "q_rope"):
        if options[name] is not _DEFAULTS[name]:
            raise invalid(name, fact(options[name]), f"{_DEFAULTS[name]}, over several ranks")
    if isinstance(options["seqs"], ca.Paged):
        raise invalid("seqs", "a Paged", "None, a Padded or a Packed")
    if not as_many_values:
        raise invalid("v", "another number", "as many tokens as k")
    whole = []
    for (name, x), counts in zip(given.items(), (*sizes, sizes[1]), strict=True):
        shape = [sum(counts) if i == axis else n for i, n in enumerate(tensor(name, x).shape)]
        whole.append(x.new_empty(()).expand(shape))
    return ca.describe(*whole, **options)


def _choose(
    asked: object, links: Sequence[Link], whole: ca.FADescriptor, options: dict[str, Any]
) -> str:
    """The strategy of the first link. A second one always trades heads."""
    if asked not in (None, "all_to_all", "ring"):
        raise invalid("strategy", repr(asked), "'all_to_all', 'ring' or None")
    refused = refused_by_ring(options, whole.h)
    if asked == "ring" and len(links) > 1:
        raise invalid("strategy", "'ring'", "None or 'all_to_all' on a mesh of two axes")
    if asked == "ring" and refused:
        raise invalid(
            refused, fact(options[refused]), "strategy='all_to_all' for it, as a ring takes none"
        )
    if asked or refused or not whole.b:
        return str(asked) if asked and whole.b else "all_to_all"
    band, ranks = band_of(options), links[0].size
    tokens = whole.s_kv if whole.tokens_kv is None else whole.tokens_kv
    # A ring sends only the keys within a window's reach of a cut.
    narrow = None not in band[:2] and sum(filter(None, band[:2])) < tokens // (2 * ranks)
    return "ring" if len(links) > 1 or narrow or (whole.hg or whole.h) % ranks else "all_to_all"


def _attend(
    links: Sequence[Link],
    strategy: str,
    held: Held,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """In "bshd", or packed. The last link goes first, and leaves its ranks' tokens joined."""
    if not links:
        results = ca.attention(q, k, v, **options)
        return (results[0], results[1]) if options["return_lse"] else (results, None)
    *outer, link = links
    if strategy == "ring" and not outer and link.size > 1:
        return around_ring(link, held, q, k, v, options)
    before, after = _teams(held, link.size, place(outer)[0])
    inner = functools.partial(_attend, outer, strategy, after)
    if link.size == 1:
        return inner(q, k, v, options)
    return over_heads(link, before, inner, q, k, v, options)


@functools.lru_cache(maxsize=16)
def _teams(held: Held, size: int, own: int) -> tuple[Held, Held]:
    """The tokens on the ranks of one team of this size, and those of each team together."""
    teams = [[side[i : i + size] for i in range(0, len(side), size)] for side in held]
    q, k = (tuple(joined(run for runs in team for run in runs) for team in side) for side in teams)
    return (teams[0][own], teams[1][own]), (q, k)
