"""`SeqlenInfo`: any kind of batch in the one form that checks, engines and kernels read."""

from typing import NamedTuple

import torch
from torch import Tensor

from cudnn_attn.checks.ranges import Fault
from cudnn_attn.descriptor import layouts
from cudnn_attn.sequences import Packed, Padded, Seqs


class Limit(NamedTuple):
    """A length that a pass cannot go beyond. A longer sequence is cut to it, and is this fault."""

    length: int
    fault: Fault | None  # None for a launch that is redone if it has cut anything


class SeqlenSide(NamedTuple):
    """The queries' or the keys' half of a batch, with the faults that name its two tensors."""

    starts: Tensor | None
    lens: Tensor | None
    packed: bool
    rows: int
    limit: Limit | None
    bad_start: Fault
    bad_length: Fault

    @property
    def longest(self) -> int:
        return self.rows if self.limit is None else self.limit.length


_OF_QUERIES = (Fault.STARTS_Q, Fault.LENS_Q), (Fault.CU_SEQLENS_Q, Fault.USED_Q)
_OF_KEYS = (Fault.STARTS_KV, Fault.LENS_KV), (Fault.CU_SEQLENS_KV, Fault.USED_KV)


class SeqlenInfo(NamedTuple):
    """A `Padded`, a `Packed`, a `Paged` or a dense batch, with the sizes of its tensors.

    The key side's defaults are filled in. The values are the caller's, and not yet clamped:
    `spans` does that in PyTorch, and `SeqlenSide::span` in kernels/csrc/common.cuh on the GPU.
    """

    b: int  # the number of sequences
    rows: int  # the size of q's token axis
    keys: int  # that of k's, or the keys that a row of the page table can name
    batch_kv: int  # k's batch entries or pages
    packed_q: bool
    packed_kv: bool
    device: torch.device
    starts_q: Tensor | None = None  # `cu_seqlens` when packed, so with `b + 1` entries
    lens_q: Tensor | None = None
    max_len_q: int | None = None  # a hint, which may be too small
    starts_kv: Tensor | None = None
    lens_kv: Tensor | None = None
    max_len_kv: int | None = None
    kv_batch_index: Tensor | None = None
    page_table: Tensor | None = None
    page_size: int = 0
    limit_q: Limit | None = None
    limit_kv: Limit | None = None

    @staticmethod
    def of(q: Tensor, k: Tensor, seqs: Seqs | None, order: str) -> "SeqlenInfo":
        if isinstance(seqs, Packed):
            sizes = seqs.cu_seqlens_q.shape[0] - 1, q.shape[0], k.shape[0], 1, True, True, q.device
            queries = seqs.cu_seqlens_q, seqs.used_q, seqs.max_len_q
            return SeqlenInfo(*sizes, *queries, *_packed_keys(seqs))
        keys_in = layouts.key_order(order, paged=True)
        keys, batch_kv = k.shape[keys_in.index("s")], k.shape[keys_in.index("b")]
        rows = q.shape[layouts.token_axis(order)]
        if seqs is None or isinstance(seqs, Padded):
            sizes = q.shape[order.index("b")], rows, keys, batch_kv, False, False, q.device
            if seqs is None:
                return SeqlenInfo(*sizes)
            starts_kv, lens_kv = seqs.starts_kv, seqs.lens_kv
            if lens_kv is None:
                starts_kv, lens_kv = seqs.starts_q if starts_kv is None else starts_kv, seqs.lens_q
            columns = seqs.starts_q, seqs.lens_q, None, starts_kv, lens_kv, None
            return SeqlenInfo(*sizes, *columns, seqs.kv_batch_index)
        b, entries = seqs.page_table.shape
        sizes = b, rows, keys * entries, batch_kv, order == "thd", False, q.device
        columns_q = seqs.cu_seqlens_q, None, seqs.max_len_q
        return SeqlenInfo(*sizes, *columns_q, None, seqs.lens_kv, None, None, seqs.page_table, keys)

    @property
    def longest_q(self) -> int:
        """The most queries to expect in a sequence."""
        return self.rows if self.max_len_q is None else min(self.rows, self.max_len_q)

    @property
    def longest_kv(self) -> int:
        return self.keys if self.max_len_kv is None else min(self.keys, self.max_len_kv)

    @property
    def side_q(self) -> SeqlenSide:
        columns, faults = (self.starts_q, self.lens_q), _OF_QUERIES[self.packed_q]
        return SeqlenSide(*columns, self.packed_q, self.rows, self.limit_q, *faults)

    @property
    def side_kv(self) -> SeqlenSide:
        """A tensor that both sides read has the name that it has among the queries."""
        of_queries, own = _OF_QUERIES[self.packed_q], _OF_KEYS[self.packed_kv]
        bad_start = (of_queries if self.starts_kv is self.starts_q else own)[0]
        bad_length = (of_queries if self.lens_kv is self.lens_q else own)[1]
        columns = self.starts_kv, self.lens_kv
        return SeqlenSide(*columns, self.packed_kv, self.keys, self.limit_kv, bad_start, bad_length)

    @property
    def shared(self) -> bool:
        """Whether both sides read the very same tensors, as in self-attention."""
        same_tensors = self.starts_q is self.starts_kv and self.lens_q is self.lens_kv
        return same_tensors and self.max_len_q == self.max_len_kv

    @property
    def pads_queries(self) -> bool:
        """Whether some rows of q may belong to no sequence."""
        return self.starts_q is not None or self.lens_q is not None

    def kv_entries(self) -> Tensor:
        """The batch entry of k and v that each sequence reads, clamped."""
        if self.kv_batch_index is None:
            return torch.arange(self.b, device=self.device)
        return self.kv_batch_index.long().clamp(0, self.batch_kv - 1)

    def bounded(self, s_q: int, s_kv: int) -> "SeqlenInfo":
        """For a pass that relies on these bounds."""
        return self._limited(Limit(s_q, Fault.MAX_LEN_Q), Limit(s_kv, Fault.MAX_LEN_KV))

    def on_trial(self, s_q: int, s_kv: int) -> "SeqlenInfo":
        """For a launch on guessed bounds."""
        return self._limited(Limit(s_q, None), Limit(s_kv, None))

    def within_table(self, rows: int, keys: int) -> "SeqlenInfo":
        """For a bias or a mask of these lengths. One row serves every query."""
        rows = self.rows if rows == 1 else rows
        return self._limited(Limit(rows, Fault.BIAS_ROWS), Limit(keys, Fault.BIAS_KEYS))

    def _limited(self, of_q: Limit, of_kv: Limit) -> "SeqlenInfo":
        q = of_q if of_q.length < (self.limit_q or (self.rows,))[0] else self.limit_q
        kv = of_kv if of_kv.length < (self.limit_kv or (self.keys,))[0] else self.limit_kv
        is_same = q is self.limit_q and kv is self.limit_kv
        return self if is_same else SeqlenInfo._make((*self[:-2], q, kv))


def _packed_keys(seqs: Packed) -> tuple[Tensor, Tensor | None, int | None]:
    """`cu_seqlens_kv`, `used_kv` and `max_len_kv`, with their defaults filled in."""
    bounds, used, max_len = seqs.cu_seqlens_kv, seqs.used_kv, seqs.max_len_kv
    if bounds is None:
        bounds, used = seqs.cu_seqlens_q, seqs.used_q if used is None else used
    if max_len is None and bounds is seqs.cu_seqlens_q and used is seqs.used_q:
        max_len = seqs.max_len_q
    return bounds, used, max_len
