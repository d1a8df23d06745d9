"""Checks a batch's values on the host, as `SeqlenSide::span` in common.cuh does on a GPU."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.sequences.seqlen_info import SeqlenInfo, SeqlenSide


def check_values(info: SeqlenInfo) -> None:
    """All but the page table. The keys of a sequence with no queries may be anywhere."""
    queries = _checked_lengths(info.side_q, [1] * info.b)
    _checked_lengths(info.side_kv, queries)
    for i, entry in enumerate(_values(info.kv_batch_index)):
        if queries[i] and not 0 <= entry < info.batch_kv:
            raise Fault.KV_BATCH_INDEX.error(entry, i)


def _checked_lengths(side: SeqlenSide, is_used: Sequence[int]) -> list[int]:
    starts, given, lengths = _values(side.starts) or [0] * len(is_used), _values(side.lens), []
    floors = itertools.accumulate((min(x, side.rows) for x in starts), max, initial=0)
    for i, (used, start, floor) in enumerate(zip(is_used, starts, floors, strict=False)):
        end = starts[i + 1] if side.packed else side.rows
        lengths.append(length := given[i] if given else end - start)
        if not used:
            continue
        if not floor * side.packed <= start <= side.rows:
            raise side.bad_start.error(start, i)
        if not start <= end <= side.rows:
            raise side.bad_start.error(end, i + 1)
        if not 0 <= length <= end - start:
            raise side.bad_length.error(length, i)
        if side.limit and side.limit.fault and length > side.limit.length:
            raise side.limit.fault.error(length, i)
    return lengths


def _values(column: Tensor | None) -> list[int]:
    return [] if column is None else column.tolist()
