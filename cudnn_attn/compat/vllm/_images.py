"""Image tokens, which see the later tokens of their own image as well as the past.

The scheduled tokens of each image become one more sequence, whose keys end where the image does.
A second call, with no causal mask, attends those and replaces their rows. Unlike a mask, that
needs no other kernel, and keeps the tiles that the band skips.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cudnn_attn as ca


class Images(NamedTuple):
    rows: Tensor  # of the step's queries
    seqs: ca.Paged
    longest: int  # of the whole images, in tokens


def images_of(batch: Any) -> Images | None:
    """From vLLM's `CommonAttentionMetadata`, whose ranges of positions include their ends."""
    if not batch.mm_req_doc_ranges or not any(batch.mm_req_doc_ranges.values()):
        return None
    # These lengths are exact while a request is in its prompt, where its images are.
    starts, lens = batch.query_start_loc_cpu.tolist(), batch.seq_lens_cpu_upper_bound.tolist()
    rows: list[int] = []
    found = []
    for request, ranges in batch.mm_req_doc_ranges.items():
        shift = starts[request + 1] - lens[request]  # from a position to its row
        for first, last in ranges:
            begin, end = max(first, starts[request] - shift), min(last + 1, lens[request])
            if begin < end:
                rows += range(begin + shift, end + shift)
                found.append((request, end, end - begin, last + 1 - first))
    if not found:
        return None
    requests, lens_kv, lens_q, sizes = zip(*found, strict=True)
    columns = rows, requests, lens_kv, list(itertools.accumulate(lens_q, initial=0))
    table = batch.block_table_tensor
    staged = torch.tensor([*itertools.chain(*columns)], device="cpu", pin_memory=table.is_cuda)
    on_device = staged.to(table.device, non_blocking=True).split([len(x) for x in columns])
    rows_of, requests_of, lens_of, bounds = on_device
    seqs = ca.Paged(table[requests_of], lens_of, cu_seqlens_q=bounds, max_len_q=max(lens_q))
    return Images(rows_of, seqs, max(sizes))
