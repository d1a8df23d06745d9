"""The sequences of PyTorch's `varlen_attn`, and of the aten operators under it."""

from typing import Any

from torch import Tensor

import cudnn_attn as ca

from ._arguments import invalid, tensor
from ._flash_options import in_pages, number, packed_of


def batch_of(
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Any,
    max_q: Any,
    max_k: Any,
    seqused_k: Tensor | None,
    block_table: Tensor | None,
) -> tuple[Tensor, Tensor, ca.Packed | ca.Paged]:
    """k, v and `seqs` for `attention`."""
    if block_table is None:
        seqs = packed_of(cu_q, cu_k, max_q, max_k, used_kv=seqused_k)
        return tensor("k", k, "tokens, heads, d"), v, seqs
    if seqused_k is None:
        raise invalid("seqused_k", None, "the lengths of the keys, since there is a block_table")
    k, v, table = in_pages(k, v, block_table)
    return k, v, ca.Paged(table, seqused_k, cu_seqlens_q=cu_q, max_len_q=number(max_q))
