"""`append_kv`: new keys and values into a cache."""

from typing import Any, cast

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
from cudnn_attn.kernels.append import Angles, Transfer, append
from cudnn_attn.plans import call_checks
from cudnn_attn.runtime import settings
from cudnn_attn.runtime.torch_private import is_intercepted
from cudnn_attn.scales import Scales, check_scales
from cudnn_attn.sequences import Paged, Seqs, columns
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans
from cudnn_attn.sequences.value_checks import check_values

Given = tuple[Any, ...]  # k_cache, v_cache, k, v, q, rotary_cos, rotary_sin and slot_mapping

_INTEGERS = (torch.int32, torch.int64)
_accepted: set[tuple[object, ...]] = set()


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    seqs: Seqs,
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

    A token that has no slot among those of its own sequence is dropped. No gradient flows.

    Args:
        k_cache: The k of `attention`, in the dtype of `k` or in FP8.
        v_cache: Its v.
        k: The new keys, laid out like the queries, with `hg` heads.
        v: The new values.
        seqs: What `attention` is about to get, so its key lengths already count the new tokens.
        q: Queries that get RoPE at the same positions as the keys.
        rotary_cos: `(positions, pairs)`. The first `2 * pairs` elements of a head are rotated.
        rotary_sin: Likewise.
        rotary_interleaved: Pairs neighbouring elements, as GPT-J does, and not those that are
            `pairs` apart, as Llama does.
        scales: With an FP8 cache, its `k` and `v`.
        layout: As for `attention`.
        slot_mapping: Each new token's slot, `page * page size + place in the page`, which then
            stands in for the page table. A negative one skips it. It is int32 or int64, `(tokens,)`
            or `(b, s)`. Without pages, a batch entry of the cache counts as one.

    Returns:
        The rotated queries, if `q` was given.
    """
    if seqs is None:
        raise invalid("seqs", None, "a Padded, a Packed or a Paged")
    order = calls.order_of(layout, seqs)
    k_cache, v_cache = (calls.in_key_order(x, layout, seqs) for x in (k_cache, v_cache))
    given = k_cache, v_cache, k, v, q, rotary_cos, rotary_sin, slot_mapping
    traced = torch.compiler.is_compiling() or is_intercepted()
    (_check if traced else _check_once)(given, seqs, order)
    if values.flag("rotary_interleaved", rotary_interleaved) and rotary_cos is None:
        raise invalid("rotary_interleaved", True, "False, unless rotary_cos is given")
    if k_cache.dtype is E4M3:
        scales = check_scales(scales, k, k_cache, seqs, k.shape[layouts.head_axis(order)])
    elif scales is not None:
        raise invalid("scales", type(scales).__name__, "None, unless the cache is in FP8")
    stored = (None, None) if scales is None else (scales.k, scales.v)
    k, v, q, cos, sin = map(_detached, given[2:7])
    if traced or not (has_memory(k) and has_memory(k_cache)):
        rotated: Tensor = torch.ops.cudnn_attn.append_kv(
            *(k_cache, v_cache, k, v, q, cos, sin, *stored, bool(rotary_interleaved), order),
            *flatten_seqs(k, k_cache, seqs, order),
            *(seqs.page_table if isinstance(seqs, Paged) else None, slot_mapping),
        )
        return None if q is None else rotated
    tensors = k_cache, v_cache, k, v, q, cos, sin, slot_mapping
    torch.autograd.graph.increment_version([k_cache, v_cache])
    return _write(tensors, stored, bool(rotary_interleaved), seqs, order)


def _detached(x: Any) -> Any:
    return x if x is None else (x.detach() if x.requires_grad else x).resolve_neg()


def _check_once(given: Given, seqs: Seqs, order: str) -> None:
    """Every layer of a model makes the same call, so an equal one is not checked again."""
    tensors = *given, *(named := columns(seqs)).values()
    if not all(x is None or (type(x) is Tensor and x.layout is torch.strided) for x in tensors):
        return _check(given, seqs, order)
    facts = [
        x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg())
        for x in tensors
    ]
    if (fingerprint := (order, *named, *facts)) not in _accepted:
        _check(given, seqs, order)
        if len(_accepted) >= 1024:
            _accepted.clear()
        _accepted.add(fingerprint)


def _check(given: Given, seqs: Seqs, order: str) -> None:
    k_cache, v_cache, k, v, q, cos, sin, slots = given
    tensor_checks.floats("k", k)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        tensor_checks.plain_tensor(name, cache)
        steps = zip(cache.shape, cache.stride(), strict=True)
        if cache.dim() and (cache.stride(-1) != 1 or any(n > 1 and step == 0 for n, step in steps)):
            raise invalid(name, f"strides {cache.stride()}", "contiguous rows that do not overlap")
        if not torch.compiler.is_compiling() and cache.is_neg():
            raise invalid(name, "a negated view", "a tensor whose memory holds its values")
        if cache.requires_grad:
            raise invalid(name, "one that requires a gradient", "a tensor outside autograd")
    call_checks.agree(k, k_cache, v_cache, seqs, order, names=("k", "k_cache", "v_cache"))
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
        return
    check_angles(cos, sin, k)


def _check_values(info: SeqlenInfo, cos: Tensor | None, slots: Tensor | None) -> None:
    check_values(info)
    room = info.batch_kv * (info.page_size or info.keys)
    if slots is not None and slots.numel() and (last := int(slots.max())) >= room:
        raise invalid("slot_mapping", last, f"slots below {room}, which is all that the cache has")
    new, held = Spans.of_queries(info).lens.tolist(), Spans.of_keys(info).lens.tolist()
    for i, (count, length) in enumerate(zip(new, held, strict=True)):
        if length < count:
            raise invalid(f"lens_kv[{i}]", length, f"a length that counts its {count} new tokens")
        if count and cos is not None and length > len(cos):
            raise invalid("rotary_cos", f"{len(cos)} positions", f"{length}, for sequence {i}")


def _write(
    given: Given, scales: tuple[Any, Any], interleaved: bool, seqs: Seqs, order: str
) -> Tensor | None:
    k_cache, v_cache, k, v, q, cos, sin, slots = given
    info = SeqlenInfo.of(k, k_cache, seqs, order)
    if settings.checking():
        _check_values(info, cos, slots)
    rotated: Any = None if q is None else q.new_empty(size=q.shape)
    if not (k.numel() and info.b):
        return None if q is None else rotated.zero_()
    transfers = [Transfer(k, k_cache, scales[0]), Transfer(v, v_cache, scales[1])]
    transfers += [] if q is None else [Transfer(q, rotated)]
    transfers = [
        t if t.new.stride(-1) == 1 else t._replace(new=t.new.contiguous()) for t in transfers
    ]
    append(transfers, None if cos is None else Angles(cos, sin, interleaved), info, order, slots)
    return cast(Tensor | None, rotated)


def _append(k_cache: Tensor, v_cache: Tensor, k: Tensor, *rest: Any) -> Tensor:
    """The operator, which can be called directly. The dispatcher may omit its last argument."""
    v, q, cos, sin, k_scale, v_scale, interleaved, order, *flat = rest
    seqs, slots = unflatten_seqs(*flat[:9]), flat[9] if len(flat) > 9 else None
    assert seqs is not None
    _check(given := (k_cache, v_cache, k, v, q, cos, sin, slots), seqs, order)
    if k_scale is not None or v_scale is not None:
        hg = k.shape[layouts.head_axis(order)]
        scales: Any = check_scales(Scales(k=k_scale, v=v_scale), k, k_cache, seqs, hg)
        k_scale, v_scale = scales.k, scales.v
    rotated = _write(given, (k_scale, v_scale), interleaved, seqs, order)
    return k.new_empty(0) if rotated is None else rotated


def _rotated_shape(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, q: Tensor | None, *_: Any
) -> Tensor:
    return k.new_empty(0 if q is None else q.shape)


torch.library.custom_op(
    "cudnn_attn::append_kv",
    _append,
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor? q, Tensor? cos,"
    " Tensor? sin, Tensor? k_scale, Tensor? v_scale, bool interleaved, str order,"
    f" {SEQS}, Tensor? page_table, Tensor? slot_mapping=None) -> Tensor",
).register_fake(_rotated_shape)
