"""FP8's scales: a tensor's real values are its stored ones times its scale."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from cudnn_attn.checks import tensors as tensor_checks
from cudnn_attn.checks import values
from cudnn_attn.checks.tensors import E4M3, E5M2, FLOATS
from cudnn_attn.descriptor import layouts
from cudnn_attn.errors import invalid
from cudnn_attn.kernels import casts
from cudnn_attn.sequences import Padded, Paged, Seqs

SCALED = ("q", "k", "v", "out", "dout", "dp", "dq", "dk", "dv")
_OF_CACHES = ("k", "v")
AMAX = ("out", "dp", "dq", "dk", "dv")

Scale = Tensor | float | None


@dataclass(frozen=True, eq=False)
class Scales:
    """The scale of each tensor of an FP8 call: one fp32 number on the device, or a float.

    Tensors are read at each call. A scale left at None is 1 for a tensor that comes or goes in FP8,
    and is chosen by the call for one that it quantises itself. `out` defaults to `v`. For an FP8
    cache, `k` and `v` may also be `(hg,)`, with a number for each key head. For a paged one they
    may be `(pages, page size, hg)`, with a number for each token too, which `append_kv` writes.

    Args:
        dp: The scale of the scores' gradient, inside the backward.
        amax: fp32 `(5,)`, which receives the largest magnitude of out, dp, dq, dk and dv.
    """

    q: Scale = None
    k: Scale = None
    v: Scale = None
    _: KW_ONLY
    out: Scale = None
    dout: Scale = None
    dp: Scale = None
    dq: Scale = None
    dk: Scale = None
    dv: Scale = None
    amax: Tensor | None = None

    def __post_init__(self) -> None:
        for name in SCALED:
            _check_scale(f"scales.{name}", getattr(self, name), name in _OF_CACHES)
        if self.amax is not None:
            amax = tensor_checks.plain_tensor("amax", self.amax)
            tensor_checks.tensor("amax", amax, (len(AMAX),), torch.float32, amax.device)

    @property
    def _are_by_token(self) -> bool:
        return is_by_token(self.k) or is_by_token(self.v)

    def _of_forward(self) -> list[Tensor]:
        return [x for x in (self.q, self.k, self.v, self.out) if isinstance(x, Tensor)]


def is_by_token(scale: object) -> bool:
    return isinstance(scale, Tensor) and scale.dim() == 3 and scale.numel() > 1


def along_keys(scale: Tensor, order: str) -> Tensor:
    """A checked scale of k or v, shaped to broadcast over that tensor in this order."""
    if is_by_token(scale):
        return layouts.from_by_token(scale[..., None], order)
    return layouts.along_heads(scale, order)


def check_scales(
    scales: object, q: Tensor, k: Tensor, seqs: Seqs | None, order: str, is_pool: bool = False
) -> Scales:
    """The scales of a call with this q and k, with every float made a tensor."""
    is_pool, hg = is_pool or isinstance(seqs, Paged), k.shape[layouts.head_axis(order)]
    if not isinstance(scales, Scales):
        expected = "a Scales" + ", since k is in FP8" * (k.dtype is E4M3)
        raise invalid("scales", type(scales).__name__, expected)
    if k.dtype is not E4M3:
        if q.dtype is torch.float64:
            raise invalid("q", q.dtype, "dtype bfloat16, float16 or float32, to quantise")
        if isinstance(seqs, Paged):
            raise invalid("k", k.dtype, f"dtype {E4M3}, as a pool is not quantised at each call")
        indexed = isinstance(seqs, Padded) and seqs.kv_batch_index is not None
        if indexed and (scales.k is None or scales.v is None):
            raise invalid("scales", "no k or no v", "both, with a kv_batch_index")
    on_device = {}
    for name in (*SCALED, "amax"):
        scale = getattr(scales, name)
        if scale is not None and k.dtype != q.dtype and name not in _OF_CACHES:
            raise invalid(f"scales.{name}", "a value", "None, since only k and v are in FP8")
        if isinstance(scale, Tensor):
            tensor_checks.on_device(f"scales.{name}", scale, q.device)
            if is_by_token(scale):
                _check_by_token(f"scales.{name}", scale, k, order, is_pool and k.dtype != q.dtype)
            elif name in _OF_CACHES and scale.numel() > 1:
                is_cache = k.dtype is E4M3 and (q.dtype is not E4M3 or is_pool)
                if len(scale) != hg or not is_cache:
                    expected = f"one number, or for an FP8 cache one for each of {hg} key heads"
                    raise invalid(f"scales.{name}", f"{len(scale)} numbers", expected)
        on_device[name] = scale if name == "amax" else _as_tensor(scale, q)
    return Scales(**on_device)


def _check_by_token(name: str, scale: Tensor, k: Tensor, order: str, is_fp8_pool: bool) -> None:
    got = f"shape {tuple(scale.shape)}"
    if not is_fp8_pool:
        raise invalid(name, got, "no number for each token, unless only a paged cache is in FP8")
    shape = tuple(k.shape[layouts.key_order(order, True).index(axis)] for axis in "bsh")
    if scale.shape != shape:
        raise invalid(name, got, f"(pages, page size, hg) = {shape}")
    if max(scale.stride()[1:]) >= 2**31:
        raise invalid(name, f"strides {scale.stride()}", "under 2**31 within a page")


def quantize(x: Tensor, dtype: torch.dtype = E4M3, *, scale: Scale = None) -> tuple[Tensor, Tensor]:
    """`(stored, scale)`: `x / scale` in FP8, contiguous, and that scale as an fp32 tensor.

    Values beyond the dtype's range saturate. By default the scale puts the largest finite one just
    at its end. Nothing is read back, and no gradient flows.
    """
    if tensor_checks.plain_tensor("x", x).dtype not in FLOATS[:3]:
        raise invalid("x", x.dtype, "dtype bfloat16, float16 or float32")
    if dtype not in (E4M3, E5M2):
        raise invalid("dtype", dtype, f"{E4M3} or {E5M2}")
    _check_scale("scale", scale)
    if isinstance(scale, Tensor):
        tensor_checks.on_device("scale", scale, x.device)
    given = _as_tensor(scale, x)
    chosen: Tensor = _fitting_scale(x.detach(), dtype) if given is None else given
    return _quantize(x.detach(), dtype, chosen), chosen


def _check_scale(name: str, scale: object, by_head: bool = False) -> None:
    if isinstance(scale, Tensor):
        fits = scale.numel() == 1 or (by_head and scale.dim() in (1, 3) and scale.numel() > 1)
        if scale.dtype is not torch.float32 or not fits:
            expected = (
                "one float32 number" + ", or one for each key head, or each token too" * by_head
            )
            raise invalid(name, f"{scale.dtype} of shape {tuple(scale.shape)}", expected)
    elif scale is not None:
        values.positive(name, scale)


def _as_tensor(scale: Any, beside: Tensor) -> Tensor | None:
    if isinstance(scale, Tensor):
        plain = (scale.detach() if scale.requires_grad else scale).resolve_neg()
        if is_by_token(scale):
            return plain
        return plain.squeeze() if scale.dim() and scale.numel() == 1 else plain.contiguous()
    return None if scale is None else beside.new_full((), float(scale), dtype=torch.float32)


@torch.library.custom_op("cudnn_attn::fitting_scale", mutates_args=())
def _fitting_scale(x: Tensor, dtype: torch.dtype) -> Tensor:
    return casts.fitting_scale(x, dtype)


@torch.library.custom_op("cudnn_attn::quantize", mutates_args=())
def _quantize(x: Tensor, dtype: torch.dtype, scale: Tensor) -> Tensor:
    return casts.recast(
        x, dtype, to_scale=tensor_checks.tensor("scale", scale, (), torch.float32, x.device)
    )


_fitting_scale.register_fake(lambda x, dtype: x.new_empty((), dtype=torch.float32))
_quantize.register_fake(lambda x, dtype, scale: x.new_empty(x.shape, dtype=dtype))

torch.export.register_dataclass(Scales, serialized_type_name="cudnn_attn.Scales")
