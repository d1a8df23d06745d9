"""Split-KV, which spreads a decode step over the whole GPU. See ../kernels/csrc/split_kv.cu."""

import functools
import math

import torch

from cudnn_attn.checks.values import next_power_of_2
from cudnn_attn.descriptor import layouts
from cudnn_attn.descriptor.band import Band
from cudnn_attn.descriptor.buckets import FEW_QUERIES, is_decode_step
from cudnn_attn.engines.args import CACHES, Name
from cudnn_attn.engines.cudnn.graph.spec import PAGE_STRIDE, GraphSpec
from cudnn_attn.engines.cudnn.kernels.pages import MOST_PAGES
from cudnn_attn.engines.cudnn.kernels.split_kv import SplitKV, combine_splits, plan_splits
from cudnn_attn.engines.cudnn.remedies import GraphArgs, Lower, Runner
from cudnn_attn.engines.spec import GRID_LIMIT
from cudnn_attn.kernels.structs import Rows

_BLOCKS_PER_MULTIPROCESSOR = 2
_MOST_FOLDED = 64  # queries and heads of a group that the decode kernel takes at once
_LARGEST_CHUNK = 16  # queries
_MIXED_QUERIES = 4
_LONG = 256  # fewer keys are not worth splitting


def _can_split(spec: GraphSpec) -> bool:
    plain = not (spec.backward or spec.bias or spec.mask or spec.dropout or spec.slopes_b)
    plain = plain and not spec.score_mod and spec.h * _LARGEST_CHUNK <= GRID_LIMIT
    return plain and spec.s_kv > _LONG and spec.kv_dtype == spec.dtype and spec.dtype.itemsize == 2


def _chunk(spec: GraphSpec, queries: int) -> int:
    return max(min(queries, _LARGEST_CHUNK, _MOST_FOLDED * spec.hg // spec.h), 1)


def is_decode(spec: GraphSpec) -> bool:
    """Many queries qualify only where a prefill kernel, with a block for each head, leaves room."""
    if not _can_split(spec) or (spec.s_q == 1 and not spec.ragged):
        return False
    if _chunk(spec, spec.s_q) == spec.s_q <= FEW_QUERIES:
        return True
    has_room = spec.b * spec.h <= _BLOCKS_PER_MULTIPROCESSOR * spec.multiprocessors
    return has_room and not spec.descriptor.is_training and is_decode_step(1, spec.s_q, spec.s_kv)


def needs_splits(spec: GraphSpec) -> bool:
    """Whether one query would take longer on a block for each key head than the host does here."""
    is_long = spec.s_kv > 4096 and spec.b * spec.hg < spec.multiprocessors
    return _can_split(spec) and spec.s_q == 1 and is_long


def may_hold_decodes(spec: GraphSpec) -> bool:
    """Inference over a cache, which is paged or has other lengths than the queries."""
    cache = spec.page_size > 0 or (spec.band.per_sequence_offset and not spec.lse)
    return _can_split(spec) and spec.packed and cache and spec.s_q > FEW_QUERIES


def split_keys(spec: GraphSpec, lower: Lower) -> Runner:
    def clear_padding(args: GraphArgs) -> None:
        if args.seqlens is not None and args.seqlens.pads_queries:
            args.write_empty(backward=False)

    return _split_kv(spec, lower, spec.s_q, clear_padding)


def split_off_decodes(spec: GraphSpec, lower: Lower) -> Runner:
    """The device decides which sequences are short. The prefill zeroes their rows, as padding."""
    most = _chunk(spec, _MIXED_QUERIES)
    return _split_kv(spec, lower, most, lower(spec.replace(skip_up_to=most)))


def _split_kv(spec: GraphSpec, lower: Lower, longest: int, other_rows: Runner) -> Runner:
    """A chunk of a sequence's queries becomes more heads of one query, which read each key once."""
    most = _chunk(spec, longest)
    page = spec.page_size or next_power_of_2(spec.s_kv)  # one holds a whole sequence
    keys = max(spec.s_kv, page)
    wave = _BLOCKS_PER_MULTIPROCESSOR * spec.multiprocessors
    wave, paged = max(wave // spec.hg, 1), spec.page_size > 0
    how = SplitKV.of(spec.b, most, -(-longest // most), wave, keys // page, spec.band, paged)
    units = {name: _unit(spec, name) for name in CACHES}
    inner = lower(
        spec.replace(
            order="bhsd",
            b=how.splits,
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
            strided=tuple((name, spec.stride(name)._replace(batch=units[name])) for name in CACHES),
        )
    )
    batch_axis, lse_axes = spec.key_order.find("b"), layouts.lse_axes(spec.order)
    unsplit = functools.cache(lambda: lower(spec))  # for a cache too wide to number its pages

    def run(args: GraphArgs) -> None:
        q, info, strides = args.q, args.batch(spec.order), []
        for name, unit in units.items():
            batch = args[name].stride(batch_axis) // unit if info.batch_kv > 1 else 0
            token = spec.stride(name).token // unit
            strides.append((batch, token))
            if (info.batch_kv - 1) * batch + (info.page_size or info.keys) * token > MOST_PAGES:
                return unsplit()(args)
        other_rows(args)
        made = plan_splits(how, q, spec.order, info, strides)
        parts = q.new_empty((*made.q.shape[:2], spec.d_v))
        lses = q.new_empty(made.q.shape[:2], dtype=torch.float32)
        operands = made._asdict() | {"out": parts, "lse": lses}
        inner((args | {"q": operands.pop("q")}).bind(operands))  # a later remedy may rewrite q
        lse = Rows() if args.lse is None else Rows.of(args.lse, lse_axes)
        combine_splits(how, made, parts, lses, Rows.of(args.out, spec.order), lse)

    return run


def _unit(spec: GraphSpec, name: Name) -> int:
    """The stride of the graph's pages: the largest that lets one start at any key."""
    stride = spec.stride(name)
    if spec.page_size:
        return math.gcd(stride.batch, stride.token)
    return stride.token if spec.packed else PAGE_STRIDE
