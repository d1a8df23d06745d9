"""What `FlopCounterMode` counts. As for PyTorch's own attention, hidden scores count too."""

from typing import Any

from cudnn_attn.api.op_schema import Arguments
from cudnn_attn.checks.tensors import has_memory
from cudnn_attn.sequences.seqlen_info import SeqlenInfo
from cudnn_attn.sequences.spans import Spans


def forward(*arguments: Any, out_val: object = None, **named: Any) -> int:
    a = Arguments(*arguments, **named)
    return 2 * _scores(a) * (a.q.shape[-1] + a.v.shape[-1])


def backward(*arguments: Any, out_val: object = None, **named: Any) -> int:
    """The scores are computed again."""
    a = Arguments(*arguments[4:], **named)
    return 2 * _scores(a) * (3 * a.q.shape[-1] + 2 * a.v.shape[-1])


def _scores(a: Arguments) -> int:
    """Each sequence counts with its own lengths, or with the longest where they have no values."""
    seqs = a.sequences()
    info = SeqlenInfo.of(a.q, a.k, seqs, a.order)
    pairs = info.b * info.longest_q * info.longest_kv
    if seqs is not None and has_memory(a.q):
        pairs = int((Spans.of_queries(info).lens * Spans.of_keys(info).lens).sum())
    return pairs * a.q.shape[a.order.index("h")]
