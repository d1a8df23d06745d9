"""What `FlopCounterMode` counts. As for PyTorch's own attention, hidden scores count too."""

from typing import Any

from torch import Tensor

from cudnn_attn.api.op_arguments import decode, order_of, sequences, views_of
from cudnn_attn.api.views import Operands
from cudnn_attn.checks.tensors import has_memory
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans


def forward(q: Tensor, k: Tensor, v: Tensor, *encoded: Any, out_val: object = None) -> int:
    return 2 * _scores((q, k, v), encoded) * (q.shape[-1] + v.shape[-1])


def backward(*arguments: Any, out_val: object = None) -> int:
    """The scores are computed again."""
    q, k, v = arguments[4:7]
    return 2 * _scores((q, k, v), arguments[7:10]) * int(3 * q.shape[-1] + 2 * v.shape[-1])


def _scores(operands: Operands, encoded: tuple[Any, ...]) -> int:
    """Each sequence counts with its own lengths, or with the longest where they have no values."""
    q, k, _ = views_of(named := decode(*encoded)).of_inputs(operands)
    seqs, order = sequences(named), order_of(q, named)
    info = SeqlenInfo.of(q, k, seqs, order)
    pairs = info.b * info.longest_q * info.longest_kv
    if seqs is not None and has_memory(q):
        pairs = int((Spans.of_queries(info).lens * Spans.of_keys(info).lens).sum())
    return pairs * q.shape[order.index("h")]
