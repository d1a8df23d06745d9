"""The table of cuDNN workarounds.

Rows apply from the top down, and each sees the problem as the rows above it have left it.
docs/workarounds.md lists them, and a test keeps that list true.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum

from cudnn_attn.engines.cudnn.remedies import dense, flexible, ragged, realign
from cudnn_attn.engines.cudnn.remedies import dense_decode as decode
from cudnn_attn.engines.cudnn.remedies import paged as pages
from cudnn_attn.engines.cudnn.remedies import score_mod as scores
from cudnn_attn.engines.cudnn.remedies import split_kv as slots
from cudnn_attn.engines.rewrites import gradients, heads, operands, sinks
from cudnn_attn.engines.rewrites.base import Remedy, Switch
from cudnn_attn.engines.spec import Spec
from cudnn_attn.runtime.target import Site


class Kind(StrEnum):
    WRONG = "wrong result"
    REFUSED = "refused"
    SLOW = "slow"


@dataclass(frozen=True)
class Quirk:
    reason: str
    fix: str
    _: KW_ONLY
    kind: Kind
    applies: Callable[[Spec], object]
    remedy: Remedy
    test: str  # the case in tests/workaround_cases.py that shows it
    since: tuple[int, int] | None = None  # the first cuDNN version that may need it
    below: tuple[int, int] | None = None  # the first cuDNN version known not to need it
    gpus: tuple[int, ...] | None = None  # major compute capabilities; None is every GPU

    def holds(self, spec: Spec, site: Site) -> bool:
        version = divmod(site.version // 100, 100)
        if (self.since and version < self.since) or (self.below and version >= self.below):
            return False
        return (not self.gpus or site.sm // 10 in self.gpus) and bool(self.applies(spec))

    def __str__(self) -> str:
        return f"{self.reason}: {self.fix}"


HOPPER = (9,)

# Their ragged backward reads a dense LSE, and sizes its workspace by the declared lengths.
AMPERE_STYLE = (8, 12)


def _moves_with_backward(spec: Spec) -> bool:
    """A dropout mask follows the graph's rows, so a forward with one must move as well."""
    return spec.movable and (spec.backward or spec.dropout > 0)


# The cudnn_intervals engine shares these two rows.
SINK_LOGITS = Quirk(
    "sink logits are refused with one query and in a ragged backward",
    "a small kernel joins them to the result",
    kind=Kind.REFUSED,
    applies=lambda s: s.sink_logits,
    remedy=sinks.join_sink_logits,
    test="sink_logits",
)
SCALE_SIGN = Quirk(
    "a scale that is not positive gives NaN",
    "its sign moves into q",
    kind=Kind.WRONG,
    applies=lambda s: s.scale <= 0,
    remedy=operands.move_sign_into_queries,
    test="negative_scale",
)

QUIRKS = (
    SINK_LOGITS,
    Quirk(
        "a ragged forward with one query splits no keys",
        "each head's keys become one page of a paged graph",
        kind=Kind.SLOW,
        gpus=HOPPER,
        applies=decode.is_dense_decode,
        remedy=decode.run_as_pages,
        test="growing_cache",
    ),
    Quirk(
        "a dense graph serves one shape",
        "a ragged one with room to spare serves them all",
        kind=Kind.REFUSED,
        applies=lambda s: s.flexible,
        remedy=flexible.run_as_ragged,
        test="any_length",
    ),
    Quirk(
        "a backward takes no gradient for the LSE",
        "a second, narrow backward adds it",
        kind=Kind.REFUSED,
        applies=lambda s: s.dlse,
        remedy=gradients.second_backward,
        test="lse_gradient",
    ),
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
        "strides must be positive multiples of 16 bytes, with a contiguous last axis",
        "the tensor is copied",
        kind=Kind.REFUSED,
        applies=operands.unreadable,
        remedy=operands.copy_unreadable,
        test="odd_strides",
    ),
    Quirk(
        "a decode step splits no keys when it is ragged or windowed, or has several queries",
        "its keys are cut into even slots on the device, and the results merged",
        kind=Kind.SLOW,
        gpus=HOPPER,
        applies=slots.is_decode,
        remedy=slots.run_in_slots,
        test="speculative_decode",
    ),
    Quirk(
        "a prefill kernel is slow on the decode steps in its batch",
        "they get a launch of their own",
        kind=Kind.SLOW,
        gpus=HOPPER,
        applies=slots.may_hold_decodes,
        remedy=slots.split_off_decodes,
        test="mixed_batch",
    ),
    Quirk(
        "a window with sink tokens skips no tiles on its left",
        "the window and the sinks run apart, and are merged",
        kind=Kind.SLOW,
        applies=sinks.can_split,
        remedy=sinks.split_off_sink_tokens,
        test="sink_tokens",
    ),
    Quirk(
        "sequences that share keys overwrite one another's key gradients",
        "each gets its own, and they are added",
        kind=Kind.WRONG,
        applies=lambda s: s.backward and s.b_kv,
        remedy=gradients.sum_shared_keys,
        test="shared_keys",
    ),
    Quirk(
        "a band may not leave queries or keys idle at the edges",
        "they are cut off, and their results zeroed",
        kind=Kind.REFUSED,
        applies=lambda s: not s.ragged and s.movable and dense.has_idle_rows(s),
        remedy=dense.trim,
        test="idle_rows",
    ),
    Quirk(
        "the band beside a mask may not leave any idle either",
        "the graph is ragged, and a small kernel fills them",
        kind=Kind.REFUSED,
        applies=lambda s: not s.ragged and dense.has_idle_rows(s),
        remedy=flexible.run_as_ragged,
        test="mask_with_idle_rows",
    ),
    Quirk(
        "a causal backward skips no tiles unless its diagonal is top-left",
        "it runs as a rectangle and a top-left triangle",
        kind=Kind.SLOW,
        gpus=HOPPER,
        applies=lambda s: s.backward and s.movable and not s.ragged and dense.worth_splitting(s),
        remedy=dense.split_at_diagonal,
        test="offset_causal",
    ),
    Quirk(
        "a windowed backward skips no tiles unless its right edge is the top-left diagonal",
        "idle queries go in front",
        kind=Kind.SLOW,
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
        "an idle query goes in front",
        kind=Kind.REFUSED,
        applies=lambda s: _moves_with_backward(s) and not s.ragged and s.s_q == s.s_kv == 1,
        remedy=dense.prepend_queries,
        test="single_token",
    ),
    Quirk(
        "a dense forward with one query gets ALiBi wrong",
        "an idle query goes in front",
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
                or (s.band.floating and s.band.high is not None and (s.bias or s.dropout))
            )
        ),
        remedy=realign.realign_queries,
        test="bottom_right_with_bias",
    ),
    Quirk(
        "a ragged backward skips no tiles unless its right edge is the top-left diagonal",
        "each sequence's queries move there",
        kind=Kind.SLOW,
        gpus=HOPPER,
        applies=lambda s: _moves_with_backward(s) and s.ragged and realign.worth_realigning(s),
        remedy=realign.realign_queries,
        test="packed_two_sided_window",
    ),
    Quirk(
        "a backward gives a wrong dq past its first 2**31 elements",
        "it runs a few heads at a time",
        kind=Kind.WRONG,
        applies=lambda s: s.backward and heads.is_too_large(s),
        remedy=heads.split_heads,
        test="too_many_elements",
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
        "it is declared with two",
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
        "it is declared with two queries",
        kind=Kind.REFUSED,
        applies=lambda s: _moves_with_backward(s) and s.ragged and s.s_q == s.s_kv == 1,
        remedy=Switch("two_queries"),
        test="ragged_single_token",
    ),
    Quirk(
        "a ragged score_mod with one query may get positions wrong",
        "it is declared with two",
        kind=Kind.WRONG,
        applies=lambda s: s.ragged and s.s_q == 1 and s.written and (s.slopes_b or s.band.bounded),
        remedy=Switch("two_queries"),
        test="alibi_padded_decode",
    ),
    Quirk(
        "a ragged graph over pages refuses one query",
        "it is declared with two",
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
        remedy=gradients.bias_gradient_apart,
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
        remedy=scores.stage_slopes,
        test="alibi",
    ),
    Quirk(
        "there are no masks but bands",
        "a score_mod compares positions with the mask's edges",
        kind=Kind.REFUSED,
        applies=lambda s: s.mask,
        remedy=scores.stage_edges,
        test="mask_by_key",
    ),
    Quirk(
        "a backward misreads a score_mod's operand of one row",
        "every row is declared, at stride 0",
        kind=Kind.WRONG,
        applies=lambda s: s.backward and s.mask and not s.mask.by_row,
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
        applies=lambda s: not s.backward and s.written,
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
        "a ragged backward ends on whichever sequence comes last",
        "the longest go first",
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
        "NaN in the tail of a last page reaches real rows",
        "that page is read from a copy with a tail of zeros",
        kind=Kind.WRONG,
        applies=lambda s: s.ragged and s.page_size > 2 and s.kv_dtype == s.dtype,
        remedy=Switch("spare_pages"),
        test="paged_prefill",
    ),
    Quirk(
        "a page number outside the pool is read out of bounds",
        "the table is clamped, in a copy",
        kind=Kind.WRONG,
        applies=lambda s: s.ragged and s.page_size,
        remedy=pages.check_pages,
        test="paged_prefill",
    ),
    Quirk(
        "a score_mod misreads the lengths, but for a band's own bounds",
        "their difference is one more operand",
        kind=Kind.WRONG,
        applies=lambda s: s.reads_shifts and not s.shifts,
        remedy=scores.stage_shifts,
        test="alibi_for_each_sequence",
    ),
    Quirk(
        "NaN in the padding of a bias reaches real rows",
        "that padding is zeroed, in a copy",
        kind=Kind.WRONG,
        since=(9, 25),
        applies=lambda s: s.ragged and s.bias,
        remedy=ragged.clear_bias_padding,
        test="bias_padding",
    ),
    Quirk(
        "after a score_mod, NaN in the padding of a bias reaches real rows",
        "that padding is zeroed, in a copy",
        kind=Kind.WRONG,
        below=(9, 25),
        applies=lambda s: s.ragged and s.bias and s.written,
        remedy=ragged.clear_bias_padding,
        test="softcap_bias_padding",
    ),
    Quirk(
        "padding rows, and sequences with no keys, are not written",
        "a small kernel fills them",
        kind=Kind.WRONG,
        applies=lambda s: s.ragged,
        remedy=ragged.fill_idle_rows,
        test="no_keys",
    ),
    Quirk(
        "only a kernel of the frontend reads an FP8 cache, and it checks each buffer's shape",
        "it gets views of those shapes",
        kind=Kind.REFUSED,
        applies=lambda s: s.kv_dtype != s.dtype,
        remedy=pages.shape_for_frontend,
        test="fp8_cache",
    ),
    Quirk(
        "frontend 1.35 takes twice the room that a packed backward's grouped heads need",
        "it is told of half the keys",
        kind=Kind.SLOW,
        below=(9, 28),
        gpus=HOPPER,
        applies=ragged.has_idle_workspace,
        remedy=ragged.declare_half_the_keys,
        test="packed_causal",
    ),
)
