"""`S_dmask`: the attention weights, negative where dropout has dropped them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import cudnn_attn as ca

_ROUNDING = 128  # of both its lengths
_KEYS = 256  # that one call reads out


def signed_weights(q: Tensor, k: Tensor, seqs: Any, options: dict[str, Any]) -> Tensor:
    """`(b, h, s_q, s_kv)`. Each is an output over one-hot values, so it holds for any option.

    `options` have the call's `rng`, and an engine whose draws do not depend on v's head size.
    """
    s_q, s_kv, device = q.shape[-3], k.shape[-3], q.device
    places = torch.arange(s_kv, device=device)
    if isinstance(seqs, ca.Packed):
        starts = (seqs.cu_seqlens_q if seqs.cu_seqlens_kv is None else seqs.cu_seqlens_kv).long()
        places = places - starts[torch.bucketize(places, starts, right=True) - 1]
        s_q, s_kv = seqs.max_len_q or s_q, seqs.max_len_kv or s_kv
    q, k, parts = q.detach(), k.detach(), []
    whole: dict[str, Any] = options | {"dropout_p": 0.0}
    flat: dict[str, Any] = options | {"alibi_slopes": None}  # so that no weight rounds to 0
    for first in range(0, max(s_kv, 1), _KEYS):
        one_hot = places[:, None, None] == torch.arange(first, first + _KEYS, device=device)
        v = one_hot.to(k.dtype).expand(*k.shape[:-1], -1).contiguous()
        weights = ca.attention(q, k, v, seqs=seqs, **whole)
        kept = ca.attention(torch.zeros_like(q), k, v, seqs=seqs, **flat) != 0
        parts.append(weights.where(kept, -weights))
    rows = torch.cat(parts, -1)[..., :s_kv]
    if isinstance(seqs, ca.Packed):
        tokens = seqs.cu_seqlens_q[:-1, None] + torch.arange(s_q, device=device)
        tokens = tokens.where(tokens < seqs.cu_seqlens_q[1:, None], -1)
        rows = pad(rows, (0, 0, 0, 0, 0, 1))[tokens]
    return pad(rows.transpose(1, 2), (0, -s_kv % _ROUNDING, 0, -s_q % _ROUNDING))


def engine_for(q: Tensor) -> str | None:
    """Any but `cudnn`, whose draws depend on its graph."""
    if not q.is_cuda or (major := torch.cuda.get_device_capability(q.device)[0]) < 8:
        return None
    is_wide = q.element_size() > 2 and not torch.is_autocast_enabled("cuda")
    return None if is_wide else "sm90" if major == 9 else "sm80"
