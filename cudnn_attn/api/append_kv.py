"""`append_kv`: new keys and values into a cache."""

from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api import call as calls
from cudnn_attn.api.rope import check_angles
from cudnn_attn.api.seqs_schema import SEQS, flatten_seqs, unflatten_seqs
from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.tensors import E4M3, has_memory
from cudnn_attn.descriptor import layouts
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.append import Tokens, append
from cudnn_attn.plans import call_checks
from cudnn_attn.runtime import settings
from cudnn_attn.runtime.faults import checking_now, raise_earlier
from cudnn_attn.runtime.launches import assumed, entry_point, recorded, step
from cudnn_attn.runtime.torch_private import is_traced
from cudnn_attn.scales import Scales, check_scales, is_by_token
from cudnn_attn.sequences import Paged, Seqs
from cudnn_attn.sequences.seqlen_info import SeqlenInfo

_INTEGERS = (torch.int32, torch.int64)


@entry_point
def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    seqs: Seqs | None,
    *,
    q: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    scales: Scales | None = None,
    layout: str = "bshd",
    slot_mapping: Tensor | None = None,
) -> Tensor | None:
    """Writes each sequence's new tokens as the last ones of its cache, in place, in one kernel.

    A sequence whose length is 0 is idle, and its tokens are skipped. Any other token that has no
    slot is an error, and is never written elsewhere. No gradient flows.

    Args:
        k_cache: The k of `attention`, in the dtype of `k` or in FP8.
        v_cache: Its v.
        k: The new keys, laid out like the queries, with `hg` heads.
        v: The new values.
        seqs: What `attention` is about to get, so its key lengths already count the new tokens.
            With a `slot_mapping` and no RoPE it may be None. The caches are then pools, and k may
            be `(tokens, hg, d)`, of which the tokens past the last slot are skipped.
        q: Queries that get RoPE at the same positions as the keys.
        rotary_cos: `(positions, pairs)`. The first `2 * pairs` elements of a head are rotated.
        rotary_sin: Likewise.
        rotary_interleaved: Pairs neighbouring elements, as GPT-J does, and not those that are
            `pairs` apart, as Llama does.
        scales: With an FP8 cache, its `k` and `v`. One with a number for each token is written: the
            largest finite magnitude of the token's head, over 448.
        layout: As for `attention`.
        slot_mapping: Each new token's slot, `page * page size + place in the page`, which then
            stands in for the page table. A negative one skips it. It is int32 or int64, `(tokens,)`
            or `(b, s)`. Without pages, a batch entry of the cache counts as one.

    Returns:
        The rotated queries, if `q` was given.
    """
    order = calls.order_of(layout, seqs)
    k_cache = calls.in_key_order(k_cache, layout, seqs)
    v_cache = calls.in_key_order(v_cache, layout, seqs)
    given = Tokens(k_cache, v_cache, k, v, q, rotary_cos, rotary_sin, slot_mapping)
    if seqs is None and tensor_checks.plain_tensor("k", k).dim() == 3 and slot_mapping is not None:
        given, order = _as_one_entry(given, order), "bshd"
        k_cache, v_cache, k, v, *_, slot_mapping = given
    interleaved = values.flag("rotary_interleaved", rotary_interleaved)
    _check(given, interleaved, seqs, order)
    stored = _stored_scales(scales, given, seqs, order)
    if is_traced() or not (has_memory(k) and has_memory(k_cache)):
        name = "append_kv_with_scales" if any(map(is_by_token, stored)) else "append_kv"
        rotated: Tensor = getattr(torch.ops.cudnn_attn, name)(
            *(k_cache, v_cache, *(x if x is None else x.detach() for x in given[2:7])),
            *(*stored, interleaved, order, *flatten_seqs(k, k_cache, seqs, order)),
            *(seqs.page_table if isinstance(seqs, Paged) else None, slot_mapping),
        )
        return None if q is None else rotated
    step(torch.autograd.graph.increment_version, (k_cache, v_cache))
    return _run(given, stored, interleaved, seqs, order)


def _as_one_entry(given: Tokens, order: str) -> Tokens:
    """The packed tokens that have slots as a batch of one, with views of the pools in "bshd"."""
    names = "k_cache", "v_cache", "k", "v", "slot_mapping"
    k_cache, v_cache, k, v, slots = map(tensor_checks.plain_tensor, names, (*given[:4], given[7]))
    if slots.dim() != 1 or slots.shape[0] > k.shape[0]:
        expected = f"shape (tokens,), with at most k's {k.shape[0]}"
        raise invalid("slot_mapping", f"shape {tuple(slots.shape)}", expected)
    if v.shape[:-1] != k.shape[:-1]:
        expected = f"k's shape {tuple(k.shape)} in all but the last axis"
        raise invalid("v", f"shape {tuple(v.shape)}", expected)
    pools = (
        layouts.by_token(x, order) if x.dim() == 4 and order != "bshd" else x
        for x in (k_cache, v_cache)
    )
    new = (x.detach().narrow(0, 0, slots.shape[0]).unsqueeze(0) for x in (k, v))
    return Tokens._make((*pools, *new, *given[4:7], slots.unsqueeze(0)))


def _stored_scales(scales: object, given: Tokens, seqs: Seqs | None, order: str) -> tuple[Any, Any]:
    if given.k_cache.dtype is E4M3:
        checked = check_scales(scales, given.k, given.k_cache, seqs, order, is_pool=seqs is None)
        for name, x in (("scales.k", checked.k), ("scales.v", checked.v)):
            if is_by_token(x):
                _check_writable(name, getattr(scales, name[-1]))
        return checked.k, checked.v
    if scales is not None:
        raise invalid("scales", type(scales).__name__, "None, unless the cache is in FP8")
    return None, None


def _check_writable(name: str, x: Tensor) -> None:
    if any(n > 1 and step == 0 for n, step in zip(x.shape, x.stride(), strict=True)):
        raise invalid(name, f"strides {x.stride()}", "elements that do not overlap")
    if not torch.compiler.is_compiling() and x.is_neg():
        raise invalid(name, "a negated view", "a tensor whose memory holds its values")
    if x.requires_grad:
        raise invalid(name, "one that requires a gradient", "a tensor outside autograd")


def _check(given: Tokens, interleaved: bool, seqs: Seqs | None, order: str) -> None:
    k_cache, v_cache, k, v, q, cos, sin, slots = given
    if seqs is None and (slots is None or cos is not None):
        expected = "a Padded, a Packed or a Paged, unless there is a slot_mapping and no rotary_cos"
        raise invalid("seqs", None, expected)
    tensor_checks.floats("k", k)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        _check_writable(name, tensor_checks.plain_tensor(name, cache))
        if cache.dim() and cache.stride(-1) != 1:
            raise invalid(name, f"strides {cache.stride()}", "contiguous rows")
    names = "k", "k_cache", "v_cache"
    call_checks.agree(k, k_cache, v_cache, seqs, order, names=names, is_pool=seqs is None)
    heads = layouts.head_axis(order)
    if k.shape[heads] != k_cache.shape[heads]:
        raise invalid("k", f"{k.shape[heads]} heads", f"{k_cache.shape[heads]}, like k_cache")
    tensor_checks.tensor("v", v, (*k.shape[:-1], v_cache.shape[-1]), k.dtype, k.device)
    if q is not None:
        shape = list(k.shape)
        shape[heads] = q.shape[heads] if tensor_checks.plain_tensor("q", q).dim() == k.dim() else 1
        tensor_checks.tensor("q", q, tuple(shape), k.dtype, k.device)
    if slots is not None:
        if tensor_checks.plain_tensor("slot_mapping", slots).dtype not in _INTEGERS:
            raise invalid("slot_mapping", slots.dtype, "torch.int32 or torch.int64")
        tokens = tuple(k.shape[order.index(axis)] for axis in ("t" if order == "thd" else "bs"))
        tensor_checks.tensor("slot_mapping", slots, tokens, slots.dtype, k.device)
    if cos is None and sin is None:
        if q is not None:
            raise invalid("q", "a tensor", "None, unless rotary_cos is given")
        if interleaved:
            raise invalid("rotary_interleaved", True, "False, unless rotary_cos is given")
        return
    check_angles(cos, sin, k)


def _run(
    given: Tokens, scales: tuple[Any, Any], interleaved: bool, seqs: Seqs | None, order: str
) -> Tensor | None:
    raise_earlier(given.k.device)
    info = SeqlenInfo.of(given.k, given.k_cache, seqs, order)
    if not (given.k.numel() and info.b):
        return None if given.q is None else given.q.new_zeros(given.q.shape)
    if assumed(settings.checking):
        return step(_append_and_wait, given, scales, interleaved, info, order)
    return append(given, scales, interleaved, info, order)


def _append_and_wait(given: Tokens, *rest: Any) -> Tensor | None:
    with checking_now(given.k.device):
        return append(given, *rest)


@recorded
def _append(k_cache: Tensor, v_cache: Tensor, k: Tensor, *rest: Any) -> Tensor:
    """The operator, which can be called directly. The dispatcher may omit its last argument."""
    v, q, cos, sin, k_scale, v_scale, interleaved, order, *flat = rest
    seqs, slots = unflatten_seqs(*flat[:9]), flat[9] if len(flat) > 9 else None
    given = Tokens(k_cache, v_cache, k, v, q, cos, sin, slots)
    _check(given, interleaved, seqs, order)
    scales = Scales(k=k_scale, v=v_scale) if k_cache.dtype is E4M3 else None
    stored = _stored_scales(scales, given, seqs, order)
    rotated = _run(given, stored, interleaved, seqs, order)
    return k.new_empty((0,)) if rotated is None else rotated


def _rotated_shape(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, q: Tensor | None, *_: Any
) -> Tensor:
    return k.new_empty(0 if q is None else q.shape)


def _define(name: str, writes_scales: bool) -> None:
    k, v = ("(c!)", "(d!)") if writes_scales else ("", "")
    torch.library.custom_op(
        f"cudnn_attn::{name}",
        _append,
        mutates_args=("k_cache", "v_cache", *("k_scale", "v_scale") * writes_scales),
        schema="(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor? q,"
        f" Tensor? cos, Tensor? sin, Tensor{k}? k_scale, Tensor{v}? v_scale, bool interleaved,"
        f" str order, {SEQS}, Tensor? page_table, Tensor? slot_mapping=None) -> Tensor",
    ).register_fake(_rotated_shape)


_define("append_kv", writes_scales=False)
_define("append_kv_with_scales", writes_scales=True)
