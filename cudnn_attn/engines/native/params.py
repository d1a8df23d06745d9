"""The structs of csrc/common/params.cuh, and the other kernel params, field for field."""

from typing import Annotated, NamedTuple

from cudnn_attn.kernels.dropout import DropoutParams
from cudnn_attn.kernels.mask_tiles import MaskSource, TileMap
from cudnn_attn.kernels.programs import NO_PROGRAM, ProgramParams
from cudnn_attn.kernels.structs import Rows, SeqlenParams
from cudnn_attn.runtime.params import Int32, TensorMap, packed


class Strides(NamedTuple):
    batch: int = 0
    token: int = 0
    head: int = 0


class Operand(NamedTuple):
    map: TensorMap
    strides: Strides
    offset: int


class Problem(NamedTuple):
    out: Strides
    lse: Strides
    dq: Strides
    dk: Strides
    dv: Strides
    stats_rows: int
    sequences: Int32
    packed: Int32
    rows: Int32
    keys: Int32
    heads: Int32
    group: Int32
    d: Int32
    d_v: Int32
    low: Int32
    high: Int32
    origin: Int32
    sink_tokens: Int32
    per_sequence_offset: Int32
    scale: float
    softcap: float
    factor: float
    group_inverse: Int32


class Addresses(NamedTuple):
    """`Tensors` in C."""

    out: int
    lse: int
    sink_logits: int
    slopes: int
    slopes_stride: int
    bias: int
    bias_strides: Strides
    shown_keys: int
    dout: int = 0
    dlse: int = 0
    dq: int = 0
    dk: int = 0
    dv: int = 0
    stats: int = 0
    dq_accum: int = 0
    dq_turns: int = 0


class Tiling(NamedTuple):
    tokens: Int32
    units: Int32
    heads: Int32
    chunks: Int32
    section_tiles: Int32
    last_section_tiles: Int32
    falling_tiles: Int32


class Schedule(NamedTuple):
    header: int = 0
    begin: int = 0
    end: int = 0
    of_tiles: int = 0


class QSplits(NamedTuple):
    counts: int = 0
    of_tickets: int = 0
    of_slots: int = 0
    partials: int = 0
    resident: Int32 = 0
    most_slots: Int32 = 0
    whole_tiles: Int32 = 0
    of_heads: Int32 = 0
    of_queries: Int32 = 0


UNSPLIT = packed(QSplits())


class Fp8Scales(NamedTuple):
    q: int = 0
    k: int = 0
    v: int = 0
    of_rows: int = 0
    of_blocks: int = 0


class Extras(NamedTuple):
    mask: MaskSource = packed(MaskSource())
    mask_tiles: TileMap = packed(TileMap())
    bias_tiles: TileMap = packed(TileMap())
    group_shares_tiles: Int32 = True
    dbias_entries: Int32 = -1
    dbias: int = 0
    dbias_strides: Strides = packed(Strides())
    program: ProgramParams = NO_PROGRAM
    dropout: DropoutParams = packed(DropoutParams())
    max_scores: int = 0
    scales: Fp8Scales = packed(Fp8Scales())


class Gate(NamedTuple):
    least: Int32 = 0
    most: Int32 = 0


OPEN = packed(Gate())


class Params(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    dout: Operand
    out: Operand
    problem: Problem
    tensors: Addresses
    tiling: Tiling
    schedule: Schedule
    splits: QSplits
    counter: int
    gate: Gate
    extras: Extras


class TangentParams(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    common: Params
    out: int
    lse: int


class Quantizing(NamedTuple):
    common: Params
    q: Rows
    k: Rows
    to_q: Rows
    to_k: Rows
    dtype: int


class Listing(NamedTuple):
    schedule: Schedule
    by_keys: bool
    tokens: int
    is_stable: bool


class Listings(NamedTuple):
    sides: Annotated[tuple[Listing, ...], 2]
    seqs: SeqlenParams


class KeyBias(NamedTuple):
    shown_keys: int
    bias: int
    strides: Strides
    keys: int


class SplitLists(NamedTuple):
    counts: int = 0
    of_work_tiles: int = 0
    of_partials: int = 0


class SplitRule(NamedTuple):
    rows: Int32
    group: Int32
    key_heads: Int32
    block: Int32
    widest: Int32
    slots: Int32
    shortest: Int32
    most_partials: Int32


class CacheScale(NamedTuple):
    data: int = 0
    page_stride: int = 0
    token_stride: Int32 = 0
    head_stride: Int32 = 0


class Tree(NamedTuple):
    visible: int = 0
    depths: int = 0
    drafts: int = 0
    sequence_stride: int = 0
    row_stride: int = 0
    column_stride: int = 0


class Cache(NamedTuple):
    data: int
    head_stride: int
    page_step: int
    unit: Int32
    token_step: Int32


class ServingParams(NamedTuple):
    common: Params
    q: Rows
    q_rope: Rows
    k: Cache
    v: Cache
    seqs: SeqlenParams
    rule: SplitRule
    lists: SplitLists
    k_scale: CacheScale
    v_scale: CacheScale
    tree: Tree
    partial_outs: int
    partial_lses: int
    partial_rows: Int32
    page_inverse: Int32
    flags: int
    ready: int


class SplitListing(NamedTuple):
    schedule: Schedule
    lists: SplitLists
    seqs: SeqlenParams
    rule: SplitRule
