"""Launches the kernels of split_kv.cu, which says what a slot is."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor.band import Band
from cudnn_attn.kernels.structs import Rows, band_words, page_table_words, sides_words
from cudnn_attn.runtime.jit import THREADS, launch, load
from cudnn_attn.sequences import Sides
from cudnn_attn.sequences.spans import Extent

_FILE = "split_kv.cu"


class Slotting(NamedTuple):
    """How a plan cuts its batches into slots."""

    b: int  # the most sequences
    most: int  # queries in each
    wave: int  # slots that fill the GPU once
    width: int  # entries in a slot's page table
    band: Band
    extras: tuple[int, int, int, int]

    @staticmethod
    def of(b: int, most: int, wave: int, width: int, band: Band, paged: bool) -> "Slotting":
        left, right = band.low is not None, band.high is not None
        extras = int(band.sinks > 0), int(left and paged), left * (most - 1), right * (most - 1)
        return Slotting(b, most, wave, width, band, extras)

    @property
    def slots(self) -> int:
        return (self.wave if self.b == 1 else 2 * self.wave + self.b) + self.b * sum(self.extras)


class Slots(NamedTuple):
    q: Tensor
    lens_q: Tensor
    lens_kv: Tensor
    k_pages: Tensor
    v_pages: Tensor
    seen_by: Tensor
    sequences: Tensor


def load_kernels(index: int) -> None:
    for name in ("plan_slots", "merge_slots"):
        load(_FILE, name, index)


def plan_slots(
    how: Slotting,
    q: Rows,
    sides: Sides,
    extent: Extent,
    limits: tuple[int, int],
    strides: tuple[int, ...],
) -> Slots:
    """`strides` are k's of batch and tokens, and then v's, in the units of the graph's pages."""
    slots, heads, d = how.slots, q.size("h", 0), q.size("d", 0)
    column, table = round_up(slots, 4), round_up(slots * how.width, 4)
    sizes = column, column, table, table, column, 4 * extent.count
    memory = q.tensor.new_empty(sum(sizes), dtype=torch.int32).split_with_sizes(sizes)
    made = Slots(q.tensor.new_empty((slots, heads * how.most, d)), *memory)
    words = [
        x.data_ptr() for x in (made.lens_q, made.lens_kv, made.seen_by, made.sequences, made.q)
    ]
    words += (made.k_pages.data_ptr(), *strides[:2], made.v_pages.data_ptr(), *strides[2:])
    words += (*q.words(), heads, how.most, d // 8, extent.count, how.width, how.wave)
    words += (*how.extras, how.band.sinks, *band_words(how.band))
    words += (*sides_words(sides, extent, limits), *page_table_words(sides, extent))
    launch(_FILE, "plan_slots", q.tensor.get_device(), (slots, 1), words)
    return made


def merge_slots(
    how: Slotting, made: Slots, parts: Tensor, lses: Tensor, out: Rows, lse: Rows | None
) -> None:
    count, heads, ways = len(made.sequences) // 4, out.size("h", 0), 1
    while ways < THREADS // 16 and 2 * ways * count < how.wave:
        ways *= 2
    words = [*out.words(), *(lse.words() if lse else (0, 0, 0, 0))]
    words += (x.data_ptr() for x in (parts, lses, made.seen_by, made.sequences))
    words += (heads, how.most, out.size("d", 0) // 8, count, how.slots, sum(how.extras), ways)
    words.append(parts.dtype is torch.bfloat16)
    blocks = -(-count * heads * how.most * ways * 16 // THREADS)
    launch(_FILE, "merge_slots", parts.get_device(), (blocks, 1), words)
