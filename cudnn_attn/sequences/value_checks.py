"""`CUDNN_ATTN_CHECK=1`: reads the lengths back, and names the first that would be clamped."""

from torch import Tensor

from cudnn_attn.errors import invalid
from cudnn_attn.sequences.lengths import is_capturing
from cudnn_attn.sequences.seqlen_info import SeqlenInfo


def check_values(info: SeqlenInfo) -> None:
    if is_capturing(info.device):
        raise invalid("CUDNN_ATTN_CHECK", 1, "0 while a CUDA graph is captured")
    check = _check_packed if info.packed_q else _check_padded
    check("q", info.starts_q, info.lens_q, info.rows, info.longest_q)
    if info.page_table is not None:
        return _check_pages(info)
    check("kv", info.starts_kv, info.lens_kv, info.keys, info.longest_kv)
    for i, entry in enumerate(_values(info.kv_batch_index)):
        _within(f"kv_batch_index[{i}]", entry, 0, info.batch_kv - 1, "a batch entry of k")


def _check_pages(info: SeqlenInfo) -> None:
    assert info.page_table is not None
    rows = zip(_values(info.lens_kv), info.page_table.tolist(), strict=True)
    for i, (length, pages) in enumerate(rows):
        _within(f"lens_kv[{i}]", length, 0, info.keys, "the room in a row of page_table")
        for j, page in enumerate(pages[: -(-length // info.page_size)]):
            _within(f"page_table[{i}, {j}]", page, 0, info.batch_kv - 1, "a page of the pool")


def _check_packed(
    side: str, starts: Tensor | None, lens: Tensor | None, rows: int, longest: int
) -> None:
    name, bounds, used = f"cu_seqlens_{side}", _values(starts), _values(lens)
    for i, bound in enumerate(bounds):
        meaning = "no less than the entry before, and within the tokens"
        _within(f"{name}[{i}]", bound, bounds[i - 1] if i else 0, rows, meaning)
    for i in range(len(bounds) - 1):
        source, length = f"{name}[{i + 1}] - {name}[{i}]", bounds[i + 1] - bounds[i]
        if used:
            _within(f"used_{side}[{i}]", used[i], 0, length, f"the room in {name}")
            source, length = f"used_{side}[{i}]", used[i]
        meaning = f"max_len_{side}, or the longest length that the plan or the bias holds"
        _within(source, length, 0, longest, meaning)


def _check_padded(
    side: str, starts: Tensor | None, lens: Tensor | None, rows: int, longest: int
) -> None:
    firsts = _values(starts)
    for i, first in enumerate(firsts):
        _within(f"starts_{side}[{i}]", first, 0, rows, "the padded length")
    for i, length in enumerate(_values(lens)):
        most = min(longest, rows - (firsts[i] if firsts else 0))
        _within(f"lens_{side}[{i}]", length, 0, most, "the rows from its start on")


def _values(column: Tensor | None) -> list[int]:
    return [] if column is None else column.tolist()


def _within(name: str, value: int, least: int, most: int, meaning: str) -> None:
    if not least <= value <= most:
        raise invalid(name, value, f"a value from {least} to {most} ({meaning})")
