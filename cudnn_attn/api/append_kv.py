"""`append_kv`: new keys and values into a cache."""

from typing import Any

import torch
from torch import Tensor

from cudnn_attn.api import call as calls
from cudnn_attn.api.rope import check_angles
from cudnn_attn.api.seqs_schema import SEQS, flatten_seqs, unflatten_seqs
from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.tensors import E4M3
from cudnn_attn.descriptor import layouts
from cudnn_attn.errors import invalid
from cudnn_attn.kernels.append import Angles, Transfer, append
from cudnn_attn.plans import call_checks
from cudnn_attn.runtime import settings
from cudnn_attn.scales import Scales, check_scales
from cudnn_attn.sequences import Paged, Seqs
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans
from cudnn_attn.sequences.value_checks import check_values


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

    Returns:
        The rotated queries, if `q` was given.
    """
    if seqs is None:
        raise invalid("seqs", None, "a Padded, a Packed or a Paged")
    order = calls.order_of(layout, seqs)
    k_cache, v_cache = (calls.in_key_order(x, layout, seqs) for x in (k_cache, v_cache))
    _check(k_cache, v_cache, k, v, q, rotary_cos, rotary_sin, seqs, order)
    if values.flag("rotary_interleaved", rotary_interleaved) and rotary_cos is None:
        raise invalid("rotary_interleaved", True, "False, unless rotary_cos is given")
    if k_cache.dtype is E4M3:
        scales = check_scales(scales, k, k_cache, seqs)
    elif scales is not None:
        raise invalid("scales", type(scales).__name__, "None, unless the cache is in FP8")
    arguments = (
        *(k_cache, v_cache),
        *(x if x is None else x.detach() for x in (k, v, q, rotary_cos, rotary_sin)),
        *((None, None) if scales is None else (scales.k, scales.v)),
        *(bool(rotary_interleaved), order, *flatten_seqs(k, k_cache, seqs, order)),
        seqs.page_table if isinstance(seqs, Paged) else None,
    )
    rotated: Tensor = torch.ops.cudnn_attn.append_kv(*arguments)
    return None if q is None else rotated


def _check(
    k_cache: Any, v_cache: Any, k: Any, v: Any, q: Any, cos: Any, sin: Any, seqs: Seqs, order: str
) -> None:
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
    if cos is None and sin is None:
        if q is not None:
            raise invalid("q", "a tensor", "None, unless rotary_cos is given")
        return
    check_angles(cos, sin, k)


def _check_values(info: SeqlenInfo, cos: Tensor | None) -> None:
    check_values(info)
    new, held = Spans.of_queries(info).lens.tolist(), Spans.of_keys(info).lens.tolist()
    for i, (count, length) in enumerate(zip(new, held, strict=True)):
        if length < count:
            raise invalid(f"lens_kv[{i}]", length, f"a length that counts its {count} new tokens")
        if count and cos is not None and length > len(cos):
            raise invalid("rotary_cos", f"{len(cos)} positions", f"{length}, for sequence {i}")


def _append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, q: Tensor | None, *rest: Any
) -> Tensor:
    cos, sin, k_scale, v_scale, interleaved, order, *flat = rest
    seqs = unflatten_seqs(*flat)
    assert seqs is not None
    _check(k_cache, v_cache, k, v, q, cos, sin, seqs, order)  # the operator can be called directly
    info, rotated = (
        SeqlenInfo.of(k, k_cache, seqs, order),
        _rotated_shape(k_cache, v_cache, k, v, q),
    )
    if settings.checking():
        _check_values(info, cos)
    if not (k.numel() and info.b):
        return rotated.zero_()
    transfers = [Transfer(k, k_cache, k_scale), Transfer(v, v_cache, v_scale)]
    transfers += [] if q is None else [Transfer(q, rotated)]
    transfers = [
        t if t.new.stride(-1) == 1 else t._replace(new=t.new.contiguous()) for t in transfers
    ]
    append(transfers, None if cos is None else Angles(cos, sin, interleaved), info, order)
    return rotated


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
    f" {SEQS}, Tensor? page_table) -> Tensor",
).register_fake(_rotated_shape)
