"""Where each sequence's tokens are, and which keys each row sees, in PyTorch.

Whatever the caller's values are, the results lie inside the tensors. `SeqlenSide::span` in
kernels/csrc/common.cuh clamps in the same way. Nothing here reports a value that is out of range.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.descriptor.band import Band
from cudnn_attn.sequences.seqlen_info import SeqlenInfo, SeqlenSide


class Spans(NamedTuple):
    """Each sequence's first row and its length: `(b,)` int64, in bounds and never overlapping."""

    starts: Tensor
    lens: Tensor
    rows: int  # the size of the tensor's token axis
    packed: bool

    @staticmethod
    def of_queries(info: SeqlenInfo) -> "Spans":
        return _clamped(info, info.side_q)

    @staticmethod
    def of_keys(info: SeqlenInfo) -> "Spans":
        return _clamped(info, info.side_kv)

    def locate(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each row of the tensor: its sequence, its position there, and whether it is real.

        Each has shape `(b, rows)`, or `(1, rows)` when packed.
        """
        row = torch.arange(self.rows, device=self.starts.device)[None]
        if self.packed:
            sequence = (torch.searchsorted(self.starts, row, right=True) - 1).clamp(min=0)
        else:
            sequence = torch.arange(len(self.starts), device=row.device)
            sequence = sequence[:, None].expand(-1, self.rows)
        position = row - self.starts[sequence]
        return sequence, position, (position >= 0) & (position < self.lens[sequence])

    def real(self) -> Tensor:
        return self.locate()[2]


def _clamped(info: SeqlenInfo, side: SeqlenSide) -> Spans:
    starts, lens, packed, rows = side[:4]
    if starts is None:
        starts = torch.zeros(info.b, dtype=torch.int64, device=info.device)
    else:
        starts = starts.long().clamp(0, rows)
    if packed:
        bounds = starts.cummax(0).values
        starts, most = bounds[:-1], bounds.diff()
    else:
        most = rows - starts
    lens = most if lens is None else torch.minimum(most, lens.long().clamp(min=0))
    return Spans(starts, lens.clamp(max=side.longest), rows, packed)


class KeyRanges(NamedTuple):
    """What a band shows each row of q. Each field is shaped like the results of `Spans.locate`.

    Keys are counted along k's token axis. A row sees those from `first` up to `past`, and its sink
    tokens from `origin` up to `past_sinks`. Both ranges of a padding row are empty.
    """

    sequence: Tensor
    position: Tensor  # within its sequence
    real: Tensor
    diagonal: Tensor  # the position of the key from which the band's bounds count
    origin: Tensor  # its sequence's first key
    first: Tensor
    past: Tensor
    past_sinks: Tensor

    @staticmethod
    def of(q: Spans, kv: Spans, band: Band) -> "KeyRanges":
        sequence, position, real = q.locate()
        origin, count = kv.starts[sequence], kv.lens[sequence].where(real, 0)
        diagonal = position + (kv.lens - q.lens)[sequence] if band.per_sequence_offset else position
        past = (
            count if band.high is None else (diagonal + band.high + 1).clamp(min=0).minimum(count)
        )
        first = torch.zeros_like(past) if band.low is None else (diagonal + band.low).clamp(min=0)
        ends = (origin + x for x in (first.minimum(past), past, past.clamp(max=band.sinks)))
        return KeyRanges(sequence, position, real, diagonal, origin, *ends)


def seen_keys(info: SeqlenInfo, band: Band) -> Tensor:
    """Whether the band shows each key to some query of its sequence. Shaped like `Spans.real`."""
    q, kv = Spans.of_queries(info), Spans.of_keys(info)
    sequence, position, seen = kv.locate()
    queries = q.lens[sequence]
    distance = position - (kv.lens - q.lens)[sequence] if band.per_sequence_offset else position
    seen = seen & (queries > 0)
    if band.high is not None:
        seen = seen & (distance < queries + band.high)
    if band.low is not None:
        seen = seen & ((distance >= band.low) | (position < band.sinks))
    return seen


def seen_pages(info: SeqlenInfo, band: Band) -> Tensor:
    """Whether the band shows some key of each entry of the page table."""
    q, kv = Spans.of_queries(info).lens[:, None], Spans.of_keys(info).lens[:, None]
    first = torch.arange(0, info.keys, max(info.page_size, 1), device=info.device)
    shift, past = (kv - q) * band.per_sequence_offset, (first + info.page_size).minimum(kv)
    seen = (q > 0) & (first < kv)
    if band.high is not None:
        seen = seen & (first < q + shift + band.high)
    if band.low is not None:
        seen = seen & ((past > shift + band.low) | (first < band.sinks))
    return seen
