"""Range checks for code that reads lengths, pages or indices in PyTorch, and in no kernel of ours.

On a CPU they raise at once. On a GPU a small kernel reports, as runtime/faults.py describes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.descriptor.band import Band
from cudnn_attn.kernels.ragged import span_table
from cudnn_attn.kernels.structs import CSRC, address
from cudnn_attn.runtime.faults import reporter
from cudnn_attn.runtime.jit import THREADS, Kernel
from cudnn_attn.runtime.launches import step
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import seen_pages
from cudnn_attn.sequences.value_checks import check_values


class _Indices(NamedTuple):
    values: int
    used: int
    count: int  # type: ignore[assignment]
    least: int
    most: int
    fault: int


CHECK_INDICES = Kernel(CSRC / "check_indices.cu", "check_indices", _Indices)


def check_lengths(info: SeqlenInfo) -> None:
    """All of a batch's values but its page table."""
    if info.device.type == "cuda":
        span_table(info, (), Band(), info.b)
    elif info.device.type == "cpu":
        step(check_values, info)


def checked_pages(info: SeqlenInfo, band: Band) -> Tensor:
    """The page table, clamped. An entry is checked only if some query sees one of its keys."""
    assert info.page_table is not None
    return checked_indices(info.page_table, info.batch_kv, Fault.PAGE_TABLE, seen_pages(info, band))


def checked_indices(
    indices: Tensor, size: int, fault: Fault, used: Tensor | None = None, least: int = 0
) -> Tensor:
    """In int64, and clamped from `least` to below `size`. Those that are not `used` go unchecked.

    It can be compiled, exported and captured.
    """
    return _checked_indices(indices, used, least, size - 1, fault.name)  # type: ignore[no-any-return]


@torch.library.custom_op("cudnn_attn::checked_indices", mutates_args=())
def _checked_indices(
    indices: Tensor, used: Tensor | None, least: int, most: int, fault: str
) -> Tensor:
    safe = indices.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    used = None if used is None else used.expand(safe.shape).contiguous()
    if not safe.is_cuda:
        bad = (safe < least) | (safe > most)
        for i in (bad if used is None else bad & used).flatten().nonzero()[:1, 0].tolist():
            raise Fault[fault].error(int(safe.flatten()[i]), i)
        return safe.clamp_(least, most)
    if count := safe.numel():
        report = reporter(safe.device, Fault[fault])
        params = _Indices(safe.data_ptr(), address(used), count, least, most, report)
        CHECK_INDICES.launch(safe.device, params, -(-count // THREADS))
    return safe


def _vmapped(
    info: Any, axes: tuple[int | None, ...], indices: Tensor, used: Tensor | None, *rest: Any
) -> tuple[Tensor, int]:
    """The mapped axis goes last, where it does not disturb how `used` broadcasts."""

    def moved(x: Tensor, axis: int | None) -> Tensor:
        x = x[..., None] if axis is None else x.movedim(axis, -1)
        return x.expand(*x.shape[:-1], info.batch_size)

    used = None if used is None else moved(used, axes[1])
    found = _checked_indices(moved(indices, axes[0]), used, *rest)
    return found, found.dim() - 1


_checked_indices.register_fake(lambda x, *_: x.new_empty(x.shape, dtype=torch.int64))
_checked_indices.register_vmap(_vmapped)


def check_strays(strays: Tensor, fault: Fault) -> None:
    """Of a function, as functions/strays.py finds them: all but 0 are out of range."""
    checked_indices(strays, 1, fault)
