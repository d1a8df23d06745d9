"""The remedies that spread a decode step over the whole GPU. kernels/slots.cu has the scheme."""

import math

import torch

from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.buckets import FEW_QUERIES
from cudnn_attn.engines.base import Runner, Tensors, write_empty
from cudnn_attn.engines.rewrites.base import Lower
from cudnn_attn.engines.spec import PAGE_STRIDE, Spec
from cudnn_attn.errors import UnsupportedError
from cudnn_attn.kernels.split_kv import Slotting, merge_slots, plan_slots
from cudnn_attn.kernels.structs import Rows
from cudnn_attn.sequences import WHOLE_BATCH
from cudnn_attn.sequences.spans import Extent

_WAVE = 264  # blocks: two for each multiprocessor of an H100
_MOST_FOLDED = 64  # queries for each key head, beyond which a prefill kernel does better
_MIXED_QUERIES = 4
_LONG = 256  # fewer keys are not worth splitting


def _can_slot(spec: Spec) -> bool:
    plain = not (spec.backward or spec.bias or spec.mask or spec.dropout or spec.slopes_b)
    return plain and spec.s_kv > _LONG and spec.kv_dtype == spec.dtype and spec.dtype.itemsize == 2


def is_decode(spec: Spec) -> bool:
    """One query in a dense graph needs no help."""
    folded = spec.s_q * spec.h // spec.hg
    several = 1 < spec.s_q <= FEW_QUERIES and folded <= _MOST_FOLDED
    return _can_slot(spec) and (several or (spec.s_q == 1 and spec.ragged))


def may_hold_decodes(spec: Spec) -> bool:
    """Inference over a cache, which is paged or has other lengths than the queries."""
    cache = spec.page_size > 0 or (spec.band.floating and not spec.lse)
    return _can_slot(spec) and spec.packed and cache and spec.s_q > FEW_QUERIES


def run_in_slots(spec: Spec, lower: Lower) -> Runner:
    inner = _slots(spec, lower, spec.s_q)

    def run(tensors: Tensors) -> None:
        queries = tensors.get("sides", WHOLE_BATCH).q
        if queries.starts is not None or queries.lens is not None:  # some rows may be padding
            write_empty(tensors, backward=False)
        inner(tensors)

    return run


def split_off_decodes(spec: Spec, lower: Lower) -> Runner:
    """The device decides which sequences are short. The prefill zeroes their rows, as padding."""
    most = max(min(_MIXED_QUERIES, _MOST_FOLDED * spec.hg // spec.h), 1)
    prefill, decode = lower(spec), _slots(spec, lower, most)

    def run(tensors: Tensors) -> None:
        prefill(tensors | {"served": most})
        decode(tensors)

    return run


def _slots(spec: Spec, lower: Lower, most: int) -> Runner:
    """A sequence's queries become more heads of one query, so its keys are read only once."""
    page = spec.page_size or 1 << (spec.s_kv - 1).bit_length()  # one holds a whole sequence
    keys = max(spec.s_kv, page)
    how = Slotting.of(
        spec.b, most, max(_WAVE // spec.hg, 1), keys // page, spec.band, spec.page_size > 0
    )
    units = {name: _unit(spec, name) for name in "kv"}
    inner = lower(
        spec.but(
            order="bhsd",
            b=how.slots,
            b_kv=0,
            h=spec.h * most,
            s_q=1,
            s_kv=keys,
            band=Band(),
            ragged=False,
            flexible=False,
            tokens_q=0,
            tokens_kv=0,
            lse=True,
            page_size=page,
            strided=tuple((name, spec.stride(name)._replace(batch=units[name])) for name in "kv"),
        )
    )
    batch_axis, lse_axes = spec.key_order.find("b"), layouts.lse_axes(spec.order)

    def run(tensors: Tensors) -> None:
        q, sides = tensors["q"], tensors.get("sides", WHOLE_BATCH)
        extent = Extent.of(q, tensors["k"], sides, spec.order)
        strides: tuple[int, ...] = ()
        for name, unit in units.items():
            batch = tensors[name].stride(batch_axis) // unit if extent.batch_kv > 1 else 0
            strides += (batch, spec.stride(name).token // unit)
            if (extent.batch_kv - 1) * batch + (extent.page_size or extent.keys) * strides[
                -1
            ] >= 2**31:
                raise UnsupportedError(
                    {"cudnn": f"{name} is too large to address in a decode step"}
                )
        made = plan_slots(how, Rows(q, spec.order), sides, extent, (spec.s_q, spec.s_kv), strides)
        parts = q.new_empty((*made.q.shape[:2], spec.d_v))
        lses = q.new_empty(made.q.shape[:2], dtype=torch.float32)
        inner(tensors | made._asdict() | {"out": parts, "lse": lses})
        lse = Rows(tensors["lse"], lse_axes) if spec.lse else None
        merge_slots(how, made, parts, lses, Rows(tensors["out"], spec.order), lse)

    return run


def _unit(spec: Spec, name: str) -> int:
    """The stride of the graph's pages: the largest that lets one start at any key."""
    stride = spec.stride(name)
    if spec.page_size:
        return math.gcd(stride.batch, stride.token)
    return stride.token if spec.packed else PAGE_STRIDE
