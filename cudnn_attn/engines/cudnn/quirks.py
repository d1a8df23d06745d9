"""The table of cuDNN workarounds.

Rows apply from the top down, and each sees the problem as the rows above it have left it.
docs/workarounds.md lists them, and a test keeps that list true.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cudnn_attn.engines.cudnn.graph.spec import GraphSpec
from cudnn_attn.engines.cudnn.kernels.dense_decode import DENSE_PAGES
from cudnn_attn.engines.cudnn.kernels.pages import STAGE_PAGES
from cudnn_attn.engines.cudnn.kernels.split_kv import COMBINE_SPLITS, PLAN_SPLITS
from cudnn_attn.engines.cudnn.remedies import (
    GraphArgs,
    Switch,
    batch,
    dense,
    dense_decode,
    flexible,
    fp8,
    heads,
    operands,
    paged,
    ragged,
    realign,
    score_mod,
    sink_tokens,
    split_kv,
    tight_bounds,
)
from cudnn_attn.engines.rewrites import base
from cudnn_attn.engines.rewrites.base import Kind
from cudnn_attn.engines.rewrites.filled_rows import filled_rows
from cudnn_attn.engines.rewrites.fp8 import WIDEN_FP8
from cudnn_attn.engines.rewrites.gradients import LSE_GRADIENT, SHARED_KEYS
from cudnn_attn.engines.rewrites.operands import SCALE_SIGN
from cudnn_attn.engines.rewrites.sinks import SINK_LOGITS
from cudnn_attn.engines.rewrites.trees import TREE_AS_BIAS
from cudnn_attn.engines.rewrites.unseen import UNSEEN_KEYS
from cudnn_attn.engines.spec import GRID_LIMIT
from cudnn_attn.kernels.casts import RECAST
from cudnn_attn.kernels.merge import MERGE_STATES
from cudnn_attn.kernels.ragged import MOVE_ROWS, PREPARE_RAGGED

Quirk = base.Quirk[GraphSpec, GraphArgs]

HOPPER = (9,)
BLACKWELL = (10,)

# Their ragged backward reads a dense LSE, and sizes its workspace by the declared lengths.
AMPERE_STYLE = (8, 12)


def _moves_with_backward(spec: GraphSpec) -> bool:
    """A dropout mask follows the graph's rows, so a forward with one must move as well."""
    return spec.movable and (spec.backward or spec.dropout > 0)


# The default form of a graph. It is not among the rows below, since `tune` tries both forms.
COMPOSITE_FORWARD = Quirk(
    "a unified forward is up to 8% slower",
    "the graph is composite",
    kind=Kind.SLOW,
    below=(9, 25),
    gpus=HOPPER,
    applies=lambda s: not (s.backward or s.bias or s.has_scales) and max(s.d, s.d_v) <= 256,
    remedy=Switch("composite"),
    test="packed_causal",
)

_AS_PAGES = Quirk(
    "a ragged forward with one query splits no keys",
    "each head's keys become one page of a paged graph",
    kind=Kind.SLOW,
    applies=dense_decode.is_dense_decode,
    remedy=dense_decode.run_as_pages,
    kernels=(DENSE_PAGES,),
    test="growing_cache",
)

QUIRKS: Sequence[base.Quirk[Any, Any]] = (
    TREE_AS_BIAS,
    replace(
        WIDEN_FP8,
        reason="FP8 crashes on an empty sequence, and gives an inexact dq",
        kind=Kind.WRONG,
        below=(9, 24),
        applies=lambda s: s.fp8 and (s.backward or s.ragged or s.flexible),
        test="fp8_packed",
    ),
    replace(
        WIDEN_FP8,
        reason="an FP8 backward skips no tiles, which makes it slower than bf16",
        kind=Kind.SLOW,
        applies=lambda s: s.fp8 and s.backward and s.band.bounded,
        test="fp8_causal",
    ),
    replace(
        WIDEN_FP8,
        reason=f"an FP8 sum of more than {fp8.MOST_TERMS} terms comes out too small",
        kind=Kind.WRONG,
        applies=fp8.sums_too_many,
        test="fp8_many_keys",
    ),
    Quirk(
        "the FP8 kernels read and write only FP8",
        "wider tensors are cast, and the scales are passed on",
        kind=Kind.REFUSED,
        applies=lambda s: s.has_scales,
        remedy=fp8.run_in_fp8,
        kernels=(RECAST,),
        test="fp8",
    ),
    SINK_LOGITS,
    filled_rows(caps_weights=False),
    Quirk(
        "a ragged backward launches CTAs for every declared token of every declared sequence",
        "it runs on a graph that declares the call's own sizes, rounded up to powers of 2",
        kind=Kind.SLOW,
        since=(9, 25),
        gpus=HOPPER + BLACKWELL,
        applies=tight_bounds.may_declare_too_much,
        remedy=tight_bounds.declare_less,
        test="many_documents",
    ),
    replace(_AS_PAGES, since=(9, 28)),
    replace(
        _AS_PAGES,
        below=(9, 28),
        applies=lambda s: dense_decode.is_dense_decode(s) and not split_kv.needs_splits(s),
    ),
    Quirk(
        "a graph fixes the stride of heads, which grows with a head-major cache",
        "each key head becomes a batch entry, so the cache is not copied",
        kind=Kind.SLOW,
        applies=flexible.is_head_major_decode,
        remedy=flexible.heads_as_batch,
        test="growing_drafts",
    ),
    Quirk(
        "a dense graph serves one shape",
        "a ragged graph that declares larger sizes serves many",
        kind=Kind.REFUSED,
        applies=lambda s: s.flexible,
        remedy=flexible.run_as_ragged,
        test="any_length",
    ),
    LSE_GRADIENT,
    Quirk(
        "head sizes must be multiples of 8, and of 16 in a backward sized by tokens",
        "they are padded with zeros",
        kind=Kind.REFUSED,
        applies=lambda s: s.d % operands.head_multiple(s) or s.d_v % operands.head_multiple(s),
        remedy=operands.round_head_sizes,
        test="odd_head_size",
    ),
    Quirk(
        "a ragged backward skips keys when d is over 192 and d_v is from 65 to 128",
        "d_v is padded to 256",
        kind=Kind.WRONG,
        below=(9, 26),
        gpus=HOPPER,
        applies=lambda s: s.ragged and s.backward and 192 < s.d <= 256 and 64 < s.d_v <= 128,
        remedy=operands.widen_values,
        test="wide_keys_narrow_values",
    ),
    Quirk(
        "a score_mod may give a wrong output when d is at most 128 and d_v is larger",
        "d is padded to d_v",
        kind=Kind.WRONG,
        gpus=BLACKWELL,
        applies=lambda s: s.d <= 128 < s.d_v and s.needs_score_mod,
        remedy=operands.widen_keys,
        test="narrow_keys_wide_values",
    ),
    Quirk(
        "a backward takes no head sizes over 128 but 192/128 and 256/256",
        "both are padded to 256",
        kind=Kind.REFUSED,
        gpus=BLACKWELL,
        applies=lambda s: (
            s.backward
            and 128 < max(s.d, s.d_v) <= 256
            and (s.d, s.d_v) not in ((192, 128), (256, 256))
        ),
        remedy=operands.widen_both,
        test="narrow_keys_wide_values",
    ),
    Quirk(
        "strides must be positive multiples of 16 bytes within 2 GiB, with a contiguous last axis",
        "the tensor is copied",
        kind=Kind.REFUSED,
        applies=operands.unreadable,
        remedy=operands.copy_unreadable,
        test="odd_strides",
    ),
    Quirk(
        "a decode step splits no keys when it is ragged or windowed, or has several queries",
        "split-KV: its keys are cut evenly on the device, and the results merged",
        kind=Kind.SLOW,
        applies=split_kv.is_decode,
        remedy=split_kv.split_keys,
        kernels=(PLAN_SPLITS, COMBINE_SPLITS),
        test="speculative_decode",
    ),
    Quirk(
        "the one kernel that splits a dense decode step's keys does not repeat bit for bit",
        "split-KV takes its place",
        kind=Kind.SLOW,
        below=(9, 28),
        applies=lambda s: not s.has_lengths and split_kv.needs_splits(s),
        remedy=split_kv.split_keys,
        kernels=(PLAN_SPLITS, COMBINE_SPLITS),
        test="dense_decode",
    ),
    Quirk(
        "a prefill kernel is slow on the decode steps in its batch",
        "they get a launch of their own",
        kind=Kind.SLOW,
        gpus=HOPPER,
        applies=split_kv.may_hold_decodes,
        remedy=split_kv.split_off_decodes,
        kernels=(PLAN_SPLITS, COMBINE_SPLITS),
        test="mixed_batch",
    ),
    Quirk(
        "a window with sink tokens skips no tiles on its left",
        "the window and the sinks run apart, and are merged",
        kind=Kind.SLOW,
        applies=sink_tokens.can_split,
        remedy=sink_tokens.split_off_sink_tokens,
        kernels=(MERGE_STATES,),
        test="sink_tokens",
    ),
    SHARED_KEYS,
    Quirk(
        "a band may not hide its first or last queries or keys altogether",
        "they are cut off, and their results zeroed",
        kind=Kind.REFUSED,
        applies=lambda s: not s.ragged and s.movable and dense.has_idle_rows(s),
        remedy=dense.trim,
        test="idle_rows",
    ),
    Quirk(
        "a band beside a mask may not hide them either",
        "the graph is ragged, and a small kernel fills them",
        kind=Kind.REFUSED,
        applies=lambda s: not s.ragged and dense.has_idle_rows(s),
        remedy=flexible.run_as_ragged,
        test="mask_with_idle_rows",
    ),
    Quirk(
        "a dense score_mod with one query may get positions wrong",
        "the graph is ragged, and can so declare two",
        kind=Kind.WRONG,
        applies=lambda s: not s.ragged and s.s_q == 1 and s.score_mod,
        remedy=flexible.run_as_ragged,
        test="score_mod_decode",
    ),
    replace(UNSEEN_KEYS, applies=lambda s: s.reads_unseen_front),
    Quirk(
        "a causal backward skips no tiles unless its diagonal is top-left",
        "it runs as a rectangle and a top-left triangle",
        kind=Kind.SLOW,
        below=(9, 28),
        gpus=HOPPER,
        applies=lambda s: s.backward and s.movable and not s.ragged and dense.worth_splitting(s),
        remedy=dense.split_at_diagonal,
        test="offset_causal",
    ),
    Quirk(
        "a windowed backward skips no tiles unless its right edge is the top-left diagonal",
        "queries of zeros are prepended until it is",
        kind=Kind.SLOW,
        below=(9, 28),
        gpus=HOPPER,
        applies=lambda s: (
            _moves_with_backward(s)
            and not s.ragged
            and s.band.high
            and dense.worth_prepending(s.band.hull, s.s_q, s.s_kv)
        ),
        remedy=dense.prepend_queries,
        test="offset_window",
    ),
    Quirk(
        "a dense backward refuses one query with one key",
        "a query of zeros is prepended, and its result dropped",
        kind=Kind.REFUSED,
        applies=lambda s: _moves_with_backward(s) and not s.ragged and s.s_q == s.s_kv == 1,
        remedy=dense.prepend_queries,
        test="single_token",
    ),
    Quirk(
        "a dense forward with one query gets ALiBi wrong",
        "a query of zeros is prepended, and its result dropped",
        kind=Kind.WRONG,
        applies=lambda s: not s.ragged and s.s_q == 1 and s.slopes_b,
        remedy=dense.prepend_queries,
        test="alibi_decode",
    ),
    Quirk(
        "a ragged band takes no offset, nor bottom-right alignment with a bias or dropout",
        "each sequence's queries move to a top-left diagonal",
        kind=Kind.REFUSED,
        applies=lambda s: (
            s.ragged
            and s.movable
            and (
                not s.band.holds_diagonal
                or (
                    s.band.per_sequence_offset and s.band.high is not None and (s.bias or s.dropout)
                )
            )
        ),
        remedy=realign.realign_queries,
        test="bottom_right_with_bias",
    ),
    Quirk(
        "a ragged backward skips no tiles unless its right edge is the top-left diagonal",
        "each sequence's queries are shifted until it is",
        kind=Kind.SLOW,
        below=(9, 28),
        gpus=HOPPER,
        applies=lambda s: _moves_with_backward(s) and s.ragged and realign.worth_realigning(s),
        remedy=realign.realign_queries,
        test="packed_two_sided_window",
    ),
    Quirk(
        "a backward gives a wrong dq past its first 2**31 elements",
        "it runs a few heads at a time",
        kind=Kind.WRONG,
        applies=heads.is_too_large,
        remedy=heads.split_heads,
        test="too_many_elements",
    ),
    Quirk(
        f"a launch takes at most {GRID_LIMIT} heads",
        "it runs a part of them at a time",
        kind=Kind.REFUSED,
        applies=lambda s: s.h > GRID_LIMIT,
        remedy=heads.split_heads,
        test="too_many_heads",
    ),
    Quirk(
        "a backward sized by tokens gives a wrong dq, or crashes, unless q has dq's strides",
        "q is made contiguous",
        kind=Kind.WRONG,
        applies=lambda s: s.backward and s.by_tokens and s.stride("q") != s.stride("dq"),
        remedy=operands.copy_queries,
        test="packed_fused_qkv",
    ),
    Quirk(
        "a ragged graph with one query writes the LSE of only each group's first head",
        "the graph declares two queries",
        kind=Kind.WRONG,
        below=(9, 27),
        applies=lambda s: (
            s.ragged
            and s.s_q == 1
            and (s.dropout or (s.lse and s.h != s.hg))
            and s.kv_dtype == s.dtype
        ),
        remedy=Switch("two_queries"),
        test="ragged_decode_lse",
    ),
    Quirk(
        "a ragged backward refuses one query with one key",
        "the graph declares two queries",
        kind=Kind.REFUSED,
        applies=lambda s: _moves_with_backward(s) and s.ragged and s.s_q == s.s_kv == 1,
        remedy=Switch("two_queries"),
        test="ragged_single_token",
    ),
    Quirk(
        "a ragged score_mod with one query may get positions wrong",
        "the graph declares two queries",
        kind=Kind.WRONG,
        applies=lambda s: (
            s.ragged
            and s.s_q == 1
            and s.needs_score_mod
            and (s.slopes_b or s.score_mod or s.band.bounded)
        ),
        remedy=Switch("two_queries"),
        test="alibi_padded_decode",
    ),
    Quirk(
        "a ragged graph over pages refuses one query",
        "the graph declares two queries",
        kind=Kind.REFUSED,
        applies=lambda s: s.ragged and s.page_size and s.s_q == 1 and s.kv_dtype == s.dtype,
        remedy=Switch("two_queries"),
        test="short_paged_decode",
    ),
    Quirk(
        "a bias must be contiguous and post-scale, and its gradient has every row",
        "any other is converted",
        kind=Kind.REFUSED,
        applies=lambda s: s.bias,
        remedy=operands.stage_bias,
        test="pre_scale_bias",
    ),
    Quirk(
        "with softcap, a bias's gradient is refused or wrong",
        "a second backward computes it",
        kind=Kind.WRONG,
        applies=lambda s: s.dbias and s.softcap,
        remedy=score_mod.bias_gradient_apart,
        test="softcap_bias_padding",
    ),
    Quirk(
        "a bias over a single key is misread",
        "a second, hidden key is added",
        kind=Kind.WRONG,
        applies=lambda s: s.bias and s.s_kv == 1,
        remedy=operands.add_hidden_key,
        test="one_key_bias",
    ),
    Quirk(
        "a backward misreads a bias of one row",
        "every row is declared, at stride 0",
        kind=Kind.WRONG,
        applies=lambda s: s.backward and s.bias and s.bias.one_row,
        remedy=Switch("bias_all_rows"),
        test="one_row_bias",
    ),
    Quirk(
        "built-in ALiBi is causal, with only the usual slopes",
        "a score_mod reads them from a tensor",
        kind=Kind.REFUSED,
        applies=lambda s: s.slopes_b,
        remedy=score_mod.stage_slopes,
        test="alibi",
    ),
    Quirk(
        "a graph's score_mod takes no Python function",
        "its traced steps become pointwise operations, and its numbers operands",
        kind=Kind.REFUSED,
        applies=lambda s: s.score_mod,
        remedy=score_mod.stage_operands,
        test="score_mod",
    ),
    Quirk(
        "there are no masks but bands",
        "a score_mod compares positions with the mask's edges",
        kind=Kind.REFUSED,
        applies=lambda s: s.mask,
        remedy=score_mod.stage_edges,
        test="mask_by_key",
    ),
    Quirk(
        "a backward misreads a score_mod's operand of one row",
        "every row is declared, at stride 0",
        kind=Kind.WRONG,
        applies=lambda s: s.backward and s.edges and not s.edges.by_row,
        remedy=Switch("edges_all_rows"),
        test="mask_by_key",
    ),
    Quirk(
        "a score_mod misreads an operand with a number for each sequence",
        "every row is declared, at stride 0",
        kind=Kind.WRONG,
        applies=lambda s: s.slopes_b > 1 or s.reads_shifts,
        remedy=Switch("scalars_all_rows"),
        test="alibi_for_each_sequence",
    ),
    Quirk(
        "a forward with a score_mod skips no tiles",
        "the graph is composite",
        kind=Kind.SLOW,
        applies=lambda s: not s.backward and s.needs_score_mod,
        remedy=Switch("composite"),
        test="softcap",
    ),
    SCALE_SIGN,
    Quirk(
        "a dense backward over a partly filled tile gives NaN for very negative logits",
        "it takes a padding mask of full lengths",
        kind=Kind.WRONG,
        applies=lambda s: s.backward and not s.ragged and (s.s_q % 128 or s.s_kv % 128),
        remedy=Switch("full_lengths"),
        test="negative_logits",
    ),
    Quirk(
        "a dense window refuses more queries than keys",
        "it takes a padding mask of full lengths",
        kind=Kind.REFUSED,
        applies=lambda s: not s.ragged and s.band.low is not None and s.s_q > s.s_kv,
        remedy=Switch("full_lengths"),
        test="tall_window",
    ),
    Quirk(
        "a forward with lengths picks an Ampere kernel",
        "the graph is composite",
        kind=Kind.SLOW,
        below=(9, 25),
        gpus=HOPPER,
        applies=lambda s: (
            not s.backward and (s.ragged or s.full_lengths) and s.s_q > 1 and s.kv_dtype == s.dtype
        ),
        remedy=Switch("composite"),
        test="packed_causal",
    ),
    Quirk(
        "nearby dropout offsets give almost the same mask",
        "the offset is mixed into the seed",
        kind=Kind.WRONG,
        applies=lambda s: s.dropout,
        remedy=operands.mix_offset_into_seed,
        test="dropout",
    ),
    Quirk(
        "an inference forward may draw another dropout mask than a training one",
        "the graph is composite",
        kind=Kind.WRONG,
        below=(9, 28),
        applies=lambda s: not s.backward and s.dropout,
        remedy=Switch("composite"),
        test="dropout",
    ),
    Quirk(
        "a ragged backward refuses a ragged LSE",
        "it is copied to a dense one",
        kind=Kind.REFUSED,
        gpus=AMPERE_STYLE,
        applies=lambda s: s.backward and s.ragged,
        remedy=Switch("dense_lse"),
        test="packed_causal",
    ),
    Quirk(
        "a ragged backward can start its longest sequence last, and then waits for it",
        "the sequences are sorted, longest first",
        kind=Kind.SLOW,
        gpus=HOPPER,
        applies=ragged.can_reorder,
        remedy=Switch("longest_first"),
        test="packed_causal",
    ),
    Quirk(
        "a padding mask lets NaN in the padding of k and v reach real rows",
        "ragged offsets keep the padding unread",
        kind=Kind.WRONG,
        applies=lambda s: s.ragged and not s.packed,
        remedy=ragged.address_by_offsets,
        test="stale_cache",
    ),
    Quirk(
        "packed queries that overlap give a wrong dq",
        "the offsets are clamped so that they never overlap",
        kind=Kind.WRONG,
        applies=lambda s: s.packed,
        remedy=ragged.address_by_offsets,
        test="decreasing_offsets",
    ),
    Quirk(
        "the unified kernel can give NaN over pages with no causal mask",
        "the graph is composite",
        kind=Kind.WRONG,
        since=(9, 25),
        gpus=HOPPER,
        applies=lambda s: s.ragged and s.page_size and s.kv_dtype == s.dtype,
        remedy=Switch("composite"),
        test="short_paged_decode",
    ),
    Quirk(
        "NaN in a page's slots past the last key, or behind a window, reaches real rows",
        "such a page is read from a copy with zeros in them",
        kind=Kind.WRONG,
        applies=lambda s: (
            s.ragged and s.page_size > (2 if s.band.low is None else 1) and s.kv_dtype == s.dtype
        ),
        remedy=Switch("spare_pages"),
        test="paged_prefill",
    ),
    Quirk(
        "a page number outside the pool is read out of bounds, and a page behind a window is read",
        "a copy of the table names other pages",
        kind=Kind.WRONG,
        applies=lambda s: s.ragged and s.page_size,
        remedy=paged.check_pages,
        kernels=(STAGE_PAGES,),
        test="paged_prefill",
    ),
    Quirk(
        "a score_mod misreads the lengths, but for a band's own bounds",
        "their difference is one more operand",
        kind=Kind.WRONG,
        applies=lambda s: s.reads_shifts and not s.shifts,
        remedy=score_mod.stage_shifts,
        test="alibi_for_each_sequence",
    ),
    Quirk(
        "NaN in the padding of a bias reaches real rows",
        "that padding is zeroed, in a copy",
        kind=Kind.WRONG,
        applies=lambda s: s.ragged and s.bias,
        remedy=ragged.clear_bias_padding,
        test="bias_padding",
    ),
    Quirk(
        "padding rows, and sequences with no keys, are not written",
        "a small kernel fills them",
        kind=Kind.WRONG,
        applies=lambda s: s.ragged,
        remedy=ragged.fill_idle_rows,
        kernels=(PREPARE_RAGGED, MOVE_ROWS),
        test="no_keys",
    ),
    Quirk(
        "only a kernel of the frontend reads an FP8 cache, and it checks each buffer's shape",
        "it gets views of those shapes",
        kind=Kind.REFUSED,
        applies=lambda s: s.kv_dtype != s.dtype,
        remedy=paged.shape_for_frontend,
        test="fp8_cache",
    ),
    Quirk(
        f"a launch takes at most {GRID_LIMIT} sequences",
        "it runs a part of them at a time",
        kind=Kind.REFUSED,
        applies=lambda s: s.b > GRID_LIMIT,
        remedy=batch.split_batch,
        test="too_many_sequences",
    ),
    Quirk(
        "the stream-K kernel for one query can differ in its last bit from call to call",
        "cuDNN's next plan is taken",
        kind=Kind.WRONG,
        below=(9, 28),
        applies=lambda s: not s.backward and s.declared_rows == 1,
        remedy=Switch("no_stream_k"),
        test="speculative_decode",
    ),
    Quirk(
        "frontend 1.35 takes twice the workspace that a packed GQA backward needs",
        "the workspace is declared for half the key tokens",
        kind=Kind.SLOW,
        below=(9, 28),
        gpus=HOPPER,
        frontend="1.35",
        applies=lambda s: s.backward and s.by_tokens and s.h > s.hg,
        remedy=ragged.declare_half_the_keys,
        test="packed_causal",
    ),
)
