"""What FlashAttention-3 adds to a call: descales, `qv`, chunks, and options for speed."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

import cudnn_attn as ca

from .._arguments import invalid, tensor
from .._flash_append import sequences_of
from .._flash_options import number, score_options
from ._chunks import attention

FP8 = torch.float8_e4m3fn
DENSE, PACKED = "batch, tokens, heads, d", "tokens, heads, d"
_DESCALES = ("q_descale", "k_descale", "v_descale")
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]  # of q, k and v


def options_of(
    scores: tuple[Any, Any, Any, Any], attention_chunk: object, sm_margin: object, pack_gqa: object
) -> dict[str, Any]:
    """For a `Call`. `scores` are `softmax_scale`, `causal`, `window_size` and `softcap`."""
    chunk = number(attention_chunk)
    if isinstance(chunk, bool) or not isinstance(chunk, int | Integral) or chunk < 0:
        raise invalid("attention_chunk", repr(attention_chunk), "an integer of 0 or more")
    if not isinstance(pack_gqa, bool | None):
        raise invalid("pack_gqa", repr(pack_gqa), "True, False or None")
    return score_options(*scores, alibi_slopes=None) | {"sm_margin": sm_margin, "chunk": int(chunk)}


def batch_of(name: str, x: Tensor, bounds_name: str, cu_seqlens: Tensor | None) -> int:
    """How many sequences `x` has. With `cu_seqlens` it is packed."""
    tensor(name, x, DENSE if cu_seqlens is None else PACKED)
    if cu_seqlens is None:
        return x.shape[0]
    whole = tensor(bounds_name, cu_seqlens, "batch + 1").dtype in (torch.int32, torch.int64)
    if not whole or not cu_seqlens.shape[0] or cu_seqlens.device != x.device:
        got = f"{len(cu_seqlens)} of {cu_seqlens.dtype} on {cu_seqlens.device}"
        raise invalid(bounds_name, got, f"one or more integers on {x.device}")
    return cu_seqlens.shape[0] - 1


def widened(x: Any) -> Any:
    """Anything but an FP8 tensor stays as it is, for a later check to judge."""
    return x.bfloat16() if getattr(x, "dtype", None) is FP8 else x


class Call:
    """`attention` with descales, `qv` and chunks, which are checked when this is made.

    A descale has a number for each sequence and key head, and sequences may share a page. So those
    of q and k go onto the queries, that of v onto the output, and k and v stay as they are.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        qv: Tensor | None,
        descales: Descales,
        options: dict[str, Any],
        v_name: str = "v",
    ) -> None:
        # An FP8 cache gets no gradient, so then the kernels read wider copies.
        widens = _need_gradients(k, v)
        self.k: Tensor = widened(k) if widens else k
        self.v: Tensor = widened(v) if widens else v
        self.qv = qv
        self.cu_seqlens: Tensor | None = getattr(options["seqs"], "cu_seqlens_q", None)
        b = batch_of("q", q, "cu_seqlens_q", self.cu_seqlens)
        scales = ca.Scales() if self.k.dtype is FP8 else None
        self.options: dict[str, Any] = options | {"scales": scales}
        self.chunk: int = self.options.pop("chunk")
        self.descales = {n: x for n, x in zip(_DESCALES, descales, strict=True) if x is not None}
        if (q.dtype is FP8) != (k.dtype is FP8):
            raise invalid("q", q.dtype, f"the dtype of the keys, {k.dtype}")
        if (v.dtype is FP8) != (k.dtype is FP8):
            raise invalid(v_name, v.dtype, f"the dtype of the keys, {k.dtype}")
        for name, x in self.descales.items():
            if k.dtype is not FP8:
                raise invalid(name, "a value", "None, since the keys are not in FP8")
            _require(name, x, (b, k.shape[-2]), torch.float32, q.device)
        if self.descales and (not k.shape[-2] or q.shape[-2] % k.shape[-2]):
            raise invalid("q", f"{q.shape[-2]} heads", f"a multiple of the keys' {k.shape[-2]}")
        if self.qv is not None:
            if k.dtype is FP8:
                raise invalid("qv", "a value", "None, since the keys are in FP8")
            _require("qv", self.qv, (*q.shape[:-1], v.shape[-1]), q.dtype, q.device)
            _require(v_name, v, (*k.shape[:-1], v.shape[-1]), k.dtype, k.device)

    def check(self, q: Tensor) -> None:
        ca.describe(*self._operands(q, _like_side_by_side), **self.options)

    def run(self, q: Tensor, pads: Tensor | None = None) -> Any:
        results = attention(*self._operands(q, _side_by_side), self.chunk, pads, self.options)
        if not self.options["return_lse"]:
            return self._scaled(results, "v_descale")
        return self._scaled(results[0], "v_descale"), results[1]

    def _operands(self, q: Tensor, join: Callable[..., Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """With `qv`, a score is `qv @ v + q @ k`: one product, over keys that start with v."""
        q = self._scaled(widened(q), "q_descale", "k_descale")
        if self.qv is None:
            return q, self.k, self.v
        keys = join(self.v, self.k)
        return torch.cat([self.qv, q], -1), keys, keys[..., : self.v.shape[-1]]

    def _scaled(self, x: Tensor, *names: str) -> Tensor:
        factors = [self.descales[name] for name in names if name in self.descales]
        if not factors or not factors[0].numel():
            return x
        by_token: Tensor = torch.stack(factors).prod(0)[sequences_of(x, self.cu_seqlens)]
        groups: Tensor = x.unflatten(-2, (by_token.shape[-1], -1))
        return (groups * by_token[..., None, None]).to(x.dtype).flatten(-3, -2)


def _require(
    name: str, x: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if (tuple(tensor(name, x).shape), x.dtype, x.device) != (shape, dtype, device):
        got = f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
        raise invalid(name, got, f"{dtype} of shape {shape} on {device}")


def _need_gradients(a: Tensor, b: Tensor) -> bool:
    return torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)


def _like_side_by_side(a: Tensor, b: Tensor) -> Tensor:
    """Only the shape, with no copy of a cache."""
    return a.new_empty(a.shape[-1] + b.shape[-1]).expand(*a.shape[:-1], -1)


def _side_by_side(a: Tensor, b: Tensor) -> Tensor:
    """A view, if they are already so in one tensor. A view would lose `b`'s gradient."""
    if not (_need_gradients(a, b) or torch.compiler.is_compiling()):
        follows = b.storage_offset() == a.storage_offset() + a.shape[-1]
        shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        if shared and follows and a.stride() == b.stride() and a.stride(-1) == 1:
            return a.as_strided((*a.shape[:-1], a.shape[-1] + b.shape[-1]), a.stride())
    return torch.cat([a, b], -1)
