"""PyTorch's two fused kernels, behind the interface that `matmul` also has.

These are the operators under `scaled_dot_product_attention`, which itself hides the LSE.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from cudnn_attn.checks.values import round_up
from cudnn_attn.descriptor.band import Band
from cudnn_attn.engines.spec import Spec

_aten = torch.ops.aten
_Sizes = tuple[Tensor | None, Tensor | None, int, int]  # both cu_seqlens, and both maxima
_Window = tuple[int, int] | None


class Block(NamedTuple):
    """Some rows with all the keys that they see, each `(batch, heads, tokens, d)`."""

    q: Tensor
    k: Tensor
    v: Tensor
    added: Tensor | None = None  # to the scores, with -inf for the hidden ones. It broadcasts
    band: Band = Band()  # only in place of `added`, and only one that the operator takes
    kept: Tensor | None = None  # by dropout


class Results(NamedTuple):
    """What a backward reads. The LSE, `(batch, heads, rows, 1)`, is +inf if a row sees no key."""

    out: Tensor
    lse: Tensor
    dout: Tensor
    dlse: Tensor | None = None


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dscores: Tensor | None = None  # for the bias


class Operator(Protocol):
    name: str

    def forward(self, spec: Spec, block: Block) -> tuple[Tensor, Tensor]:
        """The output and the LSE. A row that sees no key gets 0 and -inf."""

    def backward(self, spec: Spec, block: Block, results: Results) -> Gradients: ...


class Flash:
    """FlashAttention-2, whose diagonal is the bottom-right one."""

    name = "flash_attention"

    @staticmethod
    def takes(band: Band, s_q: int, s_kv: int) -> bool:
        causal = band.low is None and band.high == s_kv - s_q >= 0
        return not band.bounded or causal or (s_q == s_kv and band.holds_diagonal)

    def forward(self, spec: Spec, block: Block) -> tuple[Tensor, Tensor]:
        out, lse = flash_forward(tuple(map(_as_bshd, block[:3])), *self._arguments(spec, block))
        return out.transpose(1, 2), lse[..., None]

    def backward(self, spec: Spec, block: Block, results: Results) -> Gradients:
        operands = map(_as_bshd, (results.dout, *block[:3], results.out))
        lse = results.lse[..., 0].contiguous()
        found = flash_backward((*operands, lse), *self._arguments(spec, block))
        return Gradients(*(x.transpose(1, 2) for x in found))

    @staticmethod
    def _arguments(spec: Spec, block: Block) -> tuple[_Sizes, float, bool, _Window]:
        s_q, s_kv, band = block.q.shape[2], block.k.shape[2], block.band
        is_causal, window = band.low is None and band.high == s_kv - s_q, None
        if band.bounded and not is_causal:
            left = s_kv - 1 if band.low is None else -band.low
            window = left, s_kv - 1 if band.high is None else band.high
        return (None, None, s_q, s_kv), spec.scale, is_causal, window


def flash_forward(
    operands: tuple[Tensor, ...], sizes: _Sizes, scale: float, is_causal: bool, window: _Window
) -> tuple[Tensor, Tensor]:
    """From q, k and v, the output and the LSE."""
    options = _flash_options(scale, window)
    out, lse, *_ = _aten._flash_attention_forward(
        *operands, *sizes, 0.0, is_causal, False, **options
    )
    return out, lse


def flash_backward(
    operands: tuple[Tensor, ...], sizes: _Sizes, scale: float, is_causal: bool, window: _Window
) -> tuple[Tensor, ...]:
    """From dout, q, k, v, the output and the LSE, the three gradients."""
    no_rng, options = operands[0].new_empty(2, dtype=torch.uint64), _flash_options(scale, window)
    return tuple(
        _aten._flash_attention_backward(
            *operands, *sizes, 0.0, is_causal, no_rng, no_rng, **options
        )
    )


def _flash_options(scale: float, window: _Window) -> dict[str, object]:
    left, right = window or (None, None)
    return {"scale": scale, "window_size_left": left, "window_size_right": right}


class Efficient:
    """The memory-efficient kernel, which takes fp32, any head size and a bias."""

    name = "efficient_attention"

    @staticmethod
    def takes(band: Band, s_q: int, s_kv: int) -> bool:
        return band.low is None and band.high in (None, 0, max(s_kv - s_q, 0))

    def forward(self, spec: Spec, block: Block) -> tuple[Tensor, Tensor]:
        out, lse, *_ = _aten._efficient_attention_forward(
            *self._operands(spec, block),
            *(None, None, None, None, 0.0, _causal_type(block.band), True),
            scale=spec.scale,
        )
        out, lse = out.transpose(1, 2), lse[:, :, : block.q.shape[2], None]
        if block.added is None:
            return out, lse
        blind = block.added.amax(-1, keepdim=True) == -math.inf
        return out.masked_fill_(blind, 0), lse.masked_fill_(blind, -math.inf)

    def backward(self, spec: Spec, block: Block, results: Results) -> Gradients:
        s_q, s_kv = block.q.shape[2], block.k.shape[2]
        lse = pad(results.lse[..., 0], (0, -s_q % 32), value=math.inf).contiguous()
        no_rng = torch.empty((), dtype=torch.int64, device="cpu")
        dq, dk, dv, dscores = _aten._efficient_attention_backward(
            _as_bshd(results.dout).contiguous(),
            *self._operands(spec, block),
            _as_bshd(results.out).contiguous(),
            *(None, None, s_q, s_kv, lse, 0.0, no_rng, no_rng),
            *(_causal_type(block.band), spec.dbias),
            scale=spec.scale,
            num_splits_key=1 if spec.deterministic else None,
        )
        if spec.h > spec.hg:
            dk, dv = (x.unflatten(2, (spec.hg, -1)).sum(3, dtype=torch.float32) for x in (dk, dv))
        return Gradients(dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2), dscores)

    @staticmethod
    def _operands(spec: Spec, block: Block) -> tuple[Tensor | None, ...]:
        q, k, v = map(_as_bshd, block[:3])
        if spec.h > spec.hg:
            k, v = (x.repeat_interleave(spec.h // spec.hg, 2) for x in (k, v))
        added, keys = block.added, k.shape[1]
        if added is None:
            return q, k, v, None
        if added.dtype != q.dtype or not _is_aligned(added):
            rows = q.new_empty((*added.shape[:-1], round_up(keys, 16)))
            added = rows[..., :keys].copy_(added)
        return q, k, v, added.expand(*block.q.shape[:3], keys)


def _causal_type(band: Band) -> int:
    """No mask, a top-left one or a bottom-right one."""
    return 0 if band.high is None else 2 if band.high else 1


def _is_aligned(x: Tensor) -> bool:
    *outer, last = x.stride()
    return last == 1 and x.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in outer)


def aligned_rows(x: Tensor) -> Tensor:
    return x if _is_aligned(x) else x.new_empty(x.shape).copy_(x)


def _as_bshd(x: Tensor) -> Tensor:
    return aligned_rows(x.transpose(1, 2))
